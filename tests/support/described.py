"""Values on the GPU for a random description."""

import torch

from tileformer._blocks.description import FeedForward, attentions
from tileformer._ops.masks import Rotation


def smooth(description):
    """ReLU's gate flips on rounding. test_layer_accuracy.py replays it."""

    def without_relu(branch):
        is_relu = isinstance(branch, FeedForward) and branch.activation == "relu"
        return branch._replace(activation="silu") if is_relu else branch

    blocks = (block._replace(branch=without_relu(block.branch)) for block in description.blocks)
    return description._replace(blocks=tuple(blocks))


def random_tensors(description, shapes):
    """Where large offsets would add up, and make all tokens alike, they are smaller.

    See `test_keys_and_values_with_a_common_offset`.
    """
    has_head_norms = any(attention.head_norms for attention in attentions(description))
    norms = [n for block in description.blocks for n in (block.norm, block.output_norm) if n]
    norms += [norm for attention in attentions(description) for norm in attention.head_norms]
    is_mild = len(description.blocks) > 2 or has_head_norms
    norm_weights = {norm.weight for norm in norms if not norm.weight_offset}
    tensors = {}
    for name, shape in shapes.items():
        spread = shape[-1] ** -0.5 if shape[1:] else 0.15 if is_mild else 0.7
        tensors[name] = torch.randn(shape, device="cuda") * spread + (
            is_mild and name in norm_weights
        )
    return tensors


def random_rotation(draw, description, x):
    """Its halves differ, so that no symmetry hides a mistake."""
    rotating = [attention for attention in attentions(description) if attention.rotates]
    if not rotating:
        return None
    size = rotating[0].widths(x.size(2))[0] // rotating[0].heads // 2 * 2
    sizes = draw.choice([1, x.size(0)]), x.size(1), draw.choice([size, size, size // 4 * 2])
    angles, dtype = (
        7 * torch.rand(sizes, device="cuda"),
        draw.choice([torch.float32, torch.bfloat16]),
    )
    return Rotation(angles.cos().to(dtype), angles.sin().to(dtype))
