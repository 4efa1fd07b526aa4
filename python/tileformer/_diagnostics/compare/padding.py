"""Finding the padded positions in a model's outputs, where `skip_padding` is meant to differ."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._modules.block import TransformerBlock
from .differences import of_output


def watch(model: nn.Module) -> list[Tensor]:
    """Within our side. The list gets the distinct masks that are skipped: [batch, length]."""
    found: list[Tensor] = []

    def record(hidden: Tensor) -> None:
        hidden = torch.atleast_2d(hidden.cpu())
        if hidden.any() and not any(torch.equal(hidden, known) for known in found):
            found.append(hidden)

    def read_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("key_padding_mask", kwargs.get("padding_mask"))
        if mask is not None:
            record(mask.isneginf() if mask.is_floating_point() else mask)

    def read_output(_: nn.Module, __: Any, output: Any) -> None:
        record(~(output[0] if isinstance(output, tuple) else output).any(-1))

    for layer in model.modules():
        if not vars(layer).get("skip_padding"):
            continue
        if isinstance(
            layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer | TransformerBlock
        ):
            layer.self_attn.register_forward_pre_hook(read_mask, with_kwargs=True)
        elif hasattr(type(layer), "family"):  # Hugging Face's masks have many forms
            layer.register_forward_hook(read_output, prepend=True)
    return found


def real_tokens(ours: Tensor, stock: Tensor, paddings: list[Tensor]) -> Tensor | None:
    """A mask that broadcasts to this output, unless it has no axes of tokens, as after pooling.

    Where sizes coincide, the axes are those by which the padding explains the most.
    """
    layouts = [~hidden for padding in paddings for hidden in _layouts(padding, stock.shape)]
    if len(layouts) < 2:
        return next(iter(layouts), None)
    differences = torch.tensor([of_output(ours, stock, real) for real in layouts], device="cpu")
    return layouts[differences.nan_to_num(torch.inf).argmin()]


def _layouts(padding: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    for mask in (padding, padding.T):
        for form in (mask, mask.flatten()):
            for axes in itertools.combinations(range(len(shape)), form.dim()):
                if tuple(shape[axis] for axis in axes) == form.shape:
                    yield form.reshape([n if axis in axes else 1 for axis, n in enumerate(shape)])
