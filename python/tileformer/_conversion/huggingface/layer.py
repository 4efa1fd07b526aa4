"""What stands before one of transformers' encoder layers, or their loop, among the bases.

The subclasses keep transformers' names, by which FSDP's and Accelerate's settings find the layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ... import _C
from ..._blocks.call import Layers
from ..._dispatch.children import PlainClasses, difference, watched_everywhere
from ..._dispatch.fused import fuse
from ..._dispatch.masks import MaskNames
from ..._dispatch.padding import can_pack, plan_packing, run_packed, run_zeroed
from ..._dispatch.paths import choose, warn_once
from ..._dispatch.reading import at_path
from ..._ops.masks import Masks, hidden_positions
from ..._runtime.tensors import KERNEL_DTYPES
from ..._runtime.tracing import can_leave_graph, outside_graph, through_operators, untraced
from .arguments import is_requested
from .attention import NAME
from .former import former_name, is_replaced
from .lazy_mask import LazyMask, as_dense
from .probe import disagreement
from .reader import RECORDER, Family

PLAIN_ATTENTION = (NAME, "sdpa", "eager")  # the others may have rules of their own
_NAMES = MaskNames("attention_mask", "attention_mask")
_ZEROED = "_padding_is_zeroed"  # by the encoder, which tells its layers so among their arguments


class Layer(nn.Module):
    family: ClassVar[Family]
    skip_padding = False
    save_memory = False
    _keeps_first_position = False  # for a head that reads it, though it may be padding

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not isinstance(self, Layer):  # reverted, under a wrapper that still holds this method
            return type(self).forward(self, hidden_states, attention_mask, *args, **kwargs)
        forward, is_zeroed = super().forward, kwargs.pop(_ZEROED, False)
        # BERT's further positions are the encoder's states, their mask, and the cache.
        has_cache = len(args) > 2 and args[2] is not None
        arguments = {**kwargs, "cache": args[2]} if has_cache else kwargs
        return self._run(
            hidden_states,
            attention_mask,
            arguments,
            lambda x: forward(x, attention_mask, *args, **kwargs),
            is_zeroed,
        )

    def _run(
        self,
        x: Tensor,
        mask: Any,
        arguments: dict[str, Any],
        stock: Callable[[Tensor], Tensor],
        is_zeroed: bool,
    ) -> Tensor:
        """`stock` calls the children."""
        masks = _arrange(mask, x)
        if masks is None:
            choose(
                x, module=self, unfused_because="the input or the mask does not have its usual form"
            )
        skips = self.skip_padding and masks is not None and masks.padding is not None
        if skips and x.is_cuda and can_leave_graph():
            return outside_graph(self._run, x, mask, arguments, stock, is_zeroed)
        fused = None if masks is None else _fuse([self], x, masks, arguments)
        run = fused.run if fused else stock
        if not skips:
            if self.skip_padding and mask is not None:
                warn_once("not skipping padding, because the mask has a row for each query")
            return run(x)
        if fused and can_pack():
            plan = plan_packing(self, fused, x, mask)
            if self._can_follow(plan):
                return run_packed(fused, x, plan)
        assert masks is not None
        return run(x) if is_zeroed else self._run_zeroed(run, x, masks)

    def _run_zeroed(self, run: Callable[[Tensor], Tensor], x: Tensor, masks: Masks) -> Tensor:
        assert masks.padding is not None
        rows = masks.padding[:, 0, 0]
        real = rows if rows.dtype is torch.bool else ~hidden_positions(rows)
        hidden = real[:, :1] > real if self._keeps_first_position else ~real
        return run_zeroed(run, x, hidden, True, _NAMES)

    def _can_follow(self, plan: _C.PackingPlan) -> bool:
        if self._keeps_first_position and (plan.moved or plan.shortest == 0):
            warn_once(
                "computing the padding, because it is not all behind real tokens, and the model's "
                "head reads the first position"
            )
            return False
        return True

    def _why_called(self, arguments: dict[str, Any]) -> str | None:
        """The reasons that do not lie in the modules themselves, which are plain."""
        attention = at_path(self, self.family.attention)
        config, former = attention.config, former_name(attention)
        implementation = config._attn_implementation
        if implementation not in PLAIN_ATTENTION:
            return f"attn_implementation is {implementation}"
        for function in (implementation, former):
            if is_replaced(function, type(attention).__module__):
                return f"the attention function named {function} is replaced"
        if is_requested("output_attentions", config, arguments):
            return "output_attentions=True asks for the probabilities"
        if arguments.get("is_causal"):
            return "the attention is causal"
        for name, value in arguments.items():
            if value is not None and name in self.family.unserved:
                return f"{name} is given"
        return self._probe((former or "sdpa") if implementation == NAME else implementation)

    def _probe(self, attention: str) -> str | None:
        activation = at_path(self, self.family.activation)
        kind = type(activation) if isinstance(activation, nn.Module) else activation
        return _disagreement(type(self), kind, attention)


class ChunkedLayer(Layer):
    """One whose feed-forward block is a method, and so stays fused beside a composed attention."""

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        x = attention_output
        if x.is_cuda and x.dim() == 3 and not is_replaced("sdpa", ""):
            # A path is recorded for a module, and the layer has its own.
            owner, reader = at_path(self, "output"), self.family.describe_feed_forward
            fused = fuse([self], reader, x, lambda _: Masks(), lambda _: self._probe("sdpa"), owner)
            if fused:
                return fused.run(x)
        return super().feed_forward_chunk(x)  # type: ignore[misc]


class Encoder(nn.Module):
    _layers: ClassVar[PlainClasses]
    _stock: ClassVar[PlainClasses]  # transformers' class
    _output: Any = BaseModelOutputWithPastAndCrossAttentions

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(self, Encoder):  # reverted, as above
            return type(self).forward(self, hidden_states, attention_mask, *args, **kwargs)
        is_usual = not args and kwargs.get("past_key_values") is None
        if is_usual and all(cls.forward is own for cls, own in self._stock.items()):
            output = self._run_together(hidden_states, attention_mask, kwargs)
            if output is not None:
                return self._output(last_hidden_state=output)
        return super().forward(hidden_states, attention_mask, *args, **kwargs)

    def _run_together(self, x: Tensor, mask: Any, arguments: dict[str, Any]) -> Tensor | None:
        """The last layer's output, if they can be one call or share the zeroing of padding."""
        layers, masks = list(at_path(self, "layer")), _arrange(mask, x)
        if not (layers and x.is_cuda) or masks is None:
            return None
        skips = mask is not None and getattr(layers[0], "skip_padding", False)
        for layer in layers:
            if difference(layer, self._layers, RECORDER) is not None:
                return None
            if (layer.training and layer.gradient_checkpointing) or (
                mask is not None and layer.skip_padding != skips
            ):
                return None
        if skips and masks.padding is None:
            return None
        if skips and can_leave_graph():
            return outside_graph(self._run_together, x, mask, arguments)
        if through_operators() or (skips and not can_pack()):
            return None
        attention = at_path(layers[0], layers[0].family.attention)
        if is_requested("output_hidden_states", getattr(attention, "config", None), arguments):
            return None
        fused = _fuse(layers, x, masks, arguments)
        if fused is None:
            if not skips or watched_everywhere():
                return None
            forward, arguments = super().forward, {**arguments, _ZEROED: True}
            return layers[0]._run_zeroed(lambda x: forward(x, mask, **arguments)[0], x, masks)
        if not skips:
            return fused.run(x)
        plan = plan_packing(layers[0], fused, x, mask)
        return run_packed(fused, x, plan) if layers[0]._can_follow(plan) else None


@untraced
def _disagreement(cls: type[Layer], activation: Any, attention: str) -> str | None:
    return disagreement(cls.family, activation, attention)


def _fuse(
    layers: Sequence[Any], x: Tensor, masks: Masks, arguments: dict[str, Any]
) -> Layers | None:
    def why_called(layer: Any) -> str | None:
        return layer._why_called(arguments)

    return fuse(layers, layers[0].family.describe, x, lambda _: masks, why_called)


def _arrange(mask: Any, x: Tensor) -> Masks | None:
    """From transformers' [batch, heads, queries, keys], in which True keeps. None if unusual."""
    if x.dim() != 3:
        return None
    if mask is None:
        return Masks()
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return None
    (batch, heads, queries, keys), length = mask.shape, x.size(1)
    if keys != length or not (mask.dtype is torch.bool or mask.dtype in KERNEL_DTYPES):
        return None
    has_one_row = queries == 1 or (queries == length and mask.stride(2) == 0)
    if has_one_row and heads == 1 and batch == x.size(0):
        return Masks(mask[:, :, :1], None, False, True)
    return Masks(None, as_dense(mask) if isinstance(mask, LazyMask) else mask, False, True)
