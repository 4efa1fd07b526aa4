"""Tiny models, each with its batches. Every rank builds the same."""

import torch
from torch import nn

import tileformer
from support.huggingface import LLAMAS, VOCABULARY, build, inputs_for
from support.layers import padding_mask, randomised

WIDTH = 64


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            tileformer.TransformerBlock(WIDTH, 4, 96, kv_heads=2) for _ in range(2)
        )

    def forward(self, x, **arguments):
        for layer in self.layers:
            x = layer(x, **arguments)
        return x


def stock_model(name, device, **options):
    torch.manual_seed(0)
    if name == "Block":
        model = Blocks()
    elif name == "Transformer":
        model = nn.Transformer(WIDTH, 4, 1, 1, 96, 0.0, "gelu", batch_first=True)
    elif name == "timm":
        from timm.models.vision_transformer import Block

        model = nn.Sequential(*(Block(WIDTH, 4, 2, True, init_values=0.5) for _ in range(2)))
    else:
        model = build(name, device, "ForCausalLM" if name in LLAMAS else "Model", **options)
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)
        return model
    return randomised(model).to(device)


def with_lora(model):
    import peft

    is_bert = model.config.model_type == "bert"
    targets = ["query", "value"] if is_bert else ["q_proj", "v_proj", "up_proj", "down_proj"]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def reloaded(model, folder, **options):
    """Through `from_pretrained`, from a folder of this rank's own."""
    folder /= str(torch.distributed.get_rank())
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return type(model).from_pretrained(folder, **options).train()


def padded_batch(name, device):
    """The keywords of a call, and which of the output's tokens are real."""
    padding = padding_mask([17, 5, 11], 17, device)
    x, memory = (torch.randn(3, 17, WIDTH, device=device) for _ in range(2))
    if name == "Block":
        return {"x": x, "padding_mask": padding}, ~padding
    if name == "Transformer":
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding)
        return {"src": memory, "tgt": x, **masks}, torch.ones_like(padding)
    if name == "timm":
        return {"input": x}, torch.ones_like(padding)
    # In float64, "eager" gives NaN to padding whose window has no real token.
    inputs = inputs_for(name, device, (17, 13, 15) if name == "Gemma2" else (17, 5, 11))
    if name in (*LLAMAS, "GPT2", "T5", "Bart"):
        inputs["use_cache"] = False
    return inputs, inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()


def long_batch(name, device, length=64):
    """One without masks, in which every tensor has the tokens along its second axis."""
    x, memory = (torch.randn(2, length, WIDTH, device=device) for _ in range(2))
    positions = torch.arange(length, device=device).repeat(2, 1)
    tokens = torch.randint(2, VOCABULARY, positions.shape, device=device)
    inputs = {
        "Block": {"x": x, "positions": positions},
        "Transformer": {"src": memory, "tgt": x},
        "timm": {"input": x},
    }.get(name, {"input_ids": tokens, "position_ids": positions})
    return inputs, torch.ones_like(positions, dtype=torch.bool)


def layers_of(model):
    """Whether it is converted or not."""
    endings = ("DecoderLayer", "EncoderLayer", "BertLayer", "ViTLayer", "Block")
    found = (m for m in model.modules() if type(m).__name__.endswith(endings))
    return [module for module in found if "Moe" not in type(module).__name__]
