"""Small Hugging Face models with random weights, and their inputs."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn

from .layers import padding_mask, randomised
from .stand_in import reference_for_kernels

transformers = pytest.importorskip("transformers")

FAMILIES = ["Bert", "Roberta", "DistilBert", "ViT"]
SEQ2SEQ = ["Bart", "MBart", "Marian", "Whisper"]
VISION = ["ViT", "DeiT", "Dinov2", "CLIPVision", "SiglipVision"]
MORE_FAMILIES = [
    *("XLMRoberta", "Camembert", "Electra", "MPNet", "CLIPText", "SiglipText"),
    *(*VISION[1:], "GPT2", *SEQ2SEQ, "Wav2Vec2"),
]
LLAMAS = [
    *("Llama", "Mistral", "Qwen2", "Qwen3", "Phi3"),
    *("Gemma2", "Gemma3Text", "Qwen3Moe", "Mixtral"),
]
VOCABULARY, WINDOW = 50, 6
_LENGTH, _TARGET_LENGTH = 17, 13
# Each value, and the names that configs give it.
_NAMES = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    64: "hidden_size d_model n_embd dim embedding_size",
    96: "intermediate_size hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim",
    16: "image_size",
    _LENGTH: "max_source_positions",
    4: """num_attention_heads n_head n_heads encoder_attention_heads decoder_attention_heads
        patch_size num_conv_pos_embeddings num_conv_pos_embedding_groups num_mel_bins""",
    2: "num_hidden_layers n_layer n_layers encoder_layers decoder_layers",
    0.1: "initializer_range init_std",
    0.0: "seq_classif_dropout layerdrop mask_time_prob feat_proj_dropout final_dropout",
    (8,): "conv_dim",
    (3,): "conv_kernel conv_stride",
}
_SIZES = {name: value for value, names in _NAMES.items() for name in names.split()}
_RATES = (
    *("dropout", "attention_dropout", "activation_dropout", "hidden_dropout"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
    *("resid_pdrop", "embd_pdrop", "attn_pdrop", "mlp_dropout", "dropout_rate"),
)
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 0}
_LLAMA = {**_TOKENS, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
_SLIDES = {**_LLAMA, "sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}
_GEMMA = {
    **{**_SLIDES, "head_dim": 32, "query_pre_attn_scalar": 20, "attn_logit_softcapping": 1.0},
    "layer_types": ["sliding_attention", "full_attention"],
}
# Every token goes to every expert, or a rounding could change which.
_EXPERTS = dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), 2)
_SPECIAL = {
    "Llama": _LLAMA,
    **dict.fromkeys(("Mistral", "Qwen2"), _SLIDES),
    "Qwen3": {**_LLAMA, "head_dim": 32},
    "Phi3": {**_LLAMA, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
    **dict.fromkeys(("Gemma2", "Gemma3Text"), _GEMMA),
    "Qwen3Moe": {**_LLAMA, **_EXPERTS, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "Mixtral": {**_SLIDES, **_EXPERTS},
    **dict.fromkeys(("CLIPText", "SiglipText", "Marian", "GPT2"), _TOKENS),
    "Whisper": {**_TOKENS, "begin_suppress_tokens": None},
    "ModernBert": {
        **{**_TOKENS, "cls_token_id": 0, "sep_token_id": 3, "norm_eps": 0.01},
        **{"num_hidden_layers": 3, "local_attention": WINDOW},  # the last two have the window
    },
    "T5": {
        **{"d_ff": 96, "d_kv": 32, "num_heads": 4, "num_layers": 2, "layer_norm_epsilon": 0.01},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
        "feed_forward_proj": "gated-gelu",
    },
    "Dinov2": {"layerscale_value": 0.5, "mlp_ratio": 2},
}


def build(family, device, task="Model", dropout=0.0, **options):
    config_class = getattr(transformers, f"{family}Config")
    fields = {field.name for field in dataclasses.fields(config_class)}
    sizes = _SIZES | dict.fromkeys(_RATES, dropout) | _SPECIAL.get(family, {})
    if family in LLAMAS:  # some releases give Gemma 2 an "sdpa" that ignores its cap
        attention = "eager" if family == "Gemma2" else "sdpa"
        options = {"attn_implementation": attention, "experts_implementation": "eager", **options}
    if family == "T5":
        options = {"decoder_start_token_id": 0, **options}
    own = {name: copy.deepcopy(sizes[name]) for name in fields & sizes.keys()}
    name = (family + task).replace("Gemma3TextForCausalLM", "Gemma3ForCausalLM")
    return randomised(getattr(transformers, name)(config_class(**own | options))).to(device).train()


def inputs_for(family, device, lengths=(17, 5, 11)):
    mask, batch = (~padding_mask(list(lengths), _LENGTH, device)).long(), len(lengths)
    if family in VISION:
        pixels = {"pixel_values": torch.randn(batch, 3, 16, 16, device=device)}
        return pixels | ({"attention_mask": mask} if family == "ViT" else {})
    if family == "Wav2Vec2":
        sound = torch.randn(batch, 3 * _LENGTH, device=device)
        return {"input_values": sound, "attention_mask": mask.repeat_interleave(3, 1)}
    tokens = torch.randint(2, VOCABULARY, mask.shape, device=device)
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if family == "Whisper":
        inputs = {"input_features": torch.randn(batch, 4, 2 * _LENGTH, device=device)}
    if family in (*SEQ2SEQ, "T5"):
        inputs["decoder_input_ids"] = tokens.flip(1)[:, :_TARGET_LENGTH]
        inputs["decoder_attention_mask"] = mask.roll(1, 0)[:, :_TARGET_LENGTH]
    return inputs


def fused_layers(model):
    return [module for module in model.modules() if hasattr(module, "family")]


def with_key_biases_joined(tensors):
    """Softmax ignores the keys' bias, so its gradient is rounding error alone, and has no scale.

    It is judged together with the queries', as it is in `in_proj_bias`.
    """
    for key, query in (("key", "query"), ("k_lin", "q_lin"), ("k_proj", "q_proj"), (".k", ".q")):
        for name in [name for name in tensors if name.endswith(f"{key}.bias")]:
            partner = name.removesuffix(f"{key}.bias") + f"{query}.bias"
            tensors[name] = torch.cat([tensors[name], tensors[partner]])
    return tensors


def fusing(device, packs=False):
    """Off the GPU, the reference stands in for the kernels, so the rest of a fused call runs."""
    return contextlib.nullcontext() if device == "cuda" else reference_for_kernels(packs)


class RealTokens(nn.Module):
    """A base model's last hidden states, without the padding, for `run_module`."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)

    def forward(self, attention_mask, **inputs):
        output = self.model(attention_mask=attention_mask, **inputs)
        return output.last_hidden_state * attention_mask[..., None]
