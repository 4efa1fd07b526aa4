"""Running a Hugging Face encoder layer, or a list of them, as the fused op."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _C
from .._fused import FusedLayer, fuse
from .._fusion import Parts
from .._masks import MaskNames, Masks, hidden_positions
from .._padding import can_pack, plan_packing, run_packed, run_zeroed
from .._paths import KERNEL_DTYPES, choose, warn_once
from .._tracing import can_leave_graph, outside_graph
from .anatomy import Anatomy, is_only_recorded, joined, read_parts
from .arguments import is_requested

_NAMES = MaskNames("attention_mask", "attention_mask")


class Layer(nn.Module):
    """Stands before one of transformers' layer classes among the bases."""

    anatomy: ClassVar[Anatomy]
    skip_padding = False
    save_memory = False
    _keeps_first_position = False  # for a head that reads it, though it may be padding

    def _run(
        self, x: Tensor, mask: Any, arguments: dict[str, Any], stock: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`stock` calls the children."""
        skips = self.skip_padding and _is_padding(mask, x)
        if skips and x.is_cuda and can_leave_graph():
            return outside_graph(self._run, x, mask, arguments, stock)
        masks = _arrange(mask, x)
        fused = self._fuse(x, masks, arguments)
        run = fused.run if fused else stock
        if not skips:
            if self.skip_padding and mask is not None:
                warn_once("not skipping padding, because the mask has a row for each query")
            return run(x)
        if fused and can_pack():
            plan = plan_packing(self, fused, x, mask)
            if self._can_follow(plan):
                return run_packed([fused], x, plan)
        assert masks is not None and masks.padding is not None
        hidden = hidden_positions(masks.padding[:, 0, 0])
        if self._keeps_first_position:
            hidden = hidden & ~hidden[:, :1]
        return run_zeroed(run, x, hidden, True, _NAMES)

    def _can_follow(self, plan: _C.PackingPlan) -> bool:
        if self._keeps_first_position and (plan.moved or plan.shortest == 0):
            warn_once(
                "computing the padding, because it is not all behind real tokens, and the model's "
                "head reads the first position"
            )
            return False
        return True

    def _fuse(self, x: Tensor, masks: Masks | None, arguments: dict[str, Any]) -> FusedLayer | None:
        """Chooses the path; None where the children are to be called."""
        parts: Parts | str
        if masks is None or x.dim() != 3:
            parts = "the input or the mask does not have its usual form"
        else:
            parts = read_parts(self, self.anatomy, arguments)
        if masks is None or isinstance(parts, str):
            choose(x, module=self, unfused_because=str(parts))
            return None
        fused = fuse(self, parts, x, masks, self.anatomy.norm_first)
        return None if fused is None else fused._replace(parts=joined(parts))


def run_together(
    layers: Iterable[Any],
    plain_classes: dict[type, Any],
    x: Tensor,
    mask: Any,
    arguments: dict[str, Any],
) -> Tensor | None:
    """The last layer's output, if tokens can stay packed from one to the next."""
    layers = list(layers)
    if not (layers and x.is_cuda and _is_padding(mask, x)):
        return None
    for layer in layers:
        is_plain = is_only_recorded(layer, plain_classes)
        if not (is_plain and layer.skip_padding) or (
            layer.gradient_checkpointing and layer.training
        ):
            return None
    if torch.compiler.is_compiling():
        if not can_leave_graph():
            return None
        return outside_graph(run_together, layers, plain_classes, x, mask, arguments)
    config = layers[0].get_submodule(layers[0].anatomy.attention).config
    if is_requested("output_hidden_states", config, arguments) or not can_pack():
        return None
    masks, packable = _arrange(mask, x), []
    for layer in layers:
        fused = layer._fuse(x, masks, arguments)
        if fused is None:
            return None
        packable.append(fused)
    plan = plan_packing(layers[0], packable[0], x, mask)
    return run_packed(packable, x, plan) if layers[0]._can_follow(plan) else None


def _has_usual_form(mask: Any, x: Tensor) -> bool:
    if not isinstance(mask, Tensor) or mask.dim() != 4 or x.dim() != 3:
        return False
    return mask.size(3) == x.size(1) and (mask.dtype is torch.bool or mask.dtype in KERNEL_DTYPES)


def _is_padding(mask: Any, x: Tensor) -> bool:
    """Whether every head and query of a sequence has the same row of the mask."""
    return (
        _has_usual_form(mask, x)
        and mask.size(0) == x.size(0)
        and mask.size(1) == 1
        and (mask.size(2) == 1 or (mask.size(2) == x.size(1) and mask.stride(2) == 0))
    )


def _arrange(mask: Any, x: Tensor) -> Masks | None:
    """From transformers' [batch, heads, queries, keys], in which True keeps."""
    if mask is None:
        return Masks(None, None, False)
    if not _has_usual_form(mask, x):
        return None
    is_padding = _is_padding(mask, x)
    mask = mask[:, :, :1] if is_padding else mask
    mask = ~mask if mask.dtype is torch.bool else mask
    return Masks(mask, None, False) if is_padding else Masks(None, mask, False)
