"""Small Hugging Face models with random weights, and their inputs."""

import pytest
import torch
from torch import nn

from .layers import padding_mask, randomised

transformers = pytest.importorskip("transformers")

FAMILIES = ["Bert", "Roberta", "DistilBert", "ViT"]
VOCABULARY = 50


def build(family, device, task="Model", dropout=0.0, **options):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "DistilBert":
        sizes |= {"hidden_dim": 96, "dropout": dropout, "attention_dropout": dropout}
        sizes |= {"seq_classif_dropout": 0.0}
    else:
        sizes |= {"intermediate_size": 96, "hidden_dropout_prob": dropout}
        sizes |= {"attention_probs_dropout_prob": dropout}
    sizes |= {"image_size": 16, "patch_size": 4} if family == "ViT" else {"vocab_size": VOCABULARY}
    config = getattr(transformers, f"{family}Config")(**sizes, initializer_range=0.1, **options)
    return randomised(getattr(transformers, family + task)(config)).to(device).train()


def inputs_for(family, device, lengths=(17, 5, 11)):
    mask = (~padding_mask(list(lengths), 17, device)).long()
    if family == "ViT":
        pixels = torch.randn(len(lengths), 3, 16, 16, device=device)
        return {"pixel_values": pixels, "attention_mask": mask}
    tokens = torch.randint(2, VOCABULARY, mask.shape, device=device)
    return {"input_ids": tokens, "attention_mask": mask}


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
