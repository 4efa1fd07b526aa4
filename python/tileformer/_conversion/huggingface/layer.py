"""What stands before one of transformers' layers among the bases.

The subclasses keep transformers' names, by which FSDP's and Accelerate's settings find the layers.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._blocks.call import Layers
from ..._blocks.description import from_text
from ..._dispatch.feed_forward import fuse_feed_forward, run_split, splits_layers
from ..._dispatch.fused import fuse
from ..._dispatch.masks import MaskNames
from ..._dispatch.padding import can_pack, plan_packing, run_decoders_packed, run_packed, run_zeroed
from ..._dispatch.paths import choose, warn_once
from ..._dispatch.reading import Reader, at_path
from ..._ops.masks import Masks, hidden_positions
from ..._runtime.sharding import arrived
from ..._runtime.tracing import can_leave_graph, outside_graph, untraced
from . import caches, relay
from .arguments import by_name, is_requested
from .attention import NAME
from .call import Call, read_call, run_call, slides
from .family import Family, Feeds
from .former import former_name, is_replaced
from .functions import why_replaced
from .lazy_mask import LazyMask
from .probe import disagreement
from .reader import describe, describe_feed_forward, describe_without_memory
from .steps import make_step, why_not_a_step

PLAIN_ATTENTION = (NAME, "sdpa", "eager")  # the others may have rules of their own
ZEROED = "_padding_is_zeroed"  # by the encoder, which tells its layers so among their arguments
_NAMES = MaskNames("attention_mask", "attention_mask")
_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


class Layer(nn.Module):
    family: ClassVar[Family]
    skip_padding = False
    save_memory = False
    fp8 = False
    _keeps_first_position = False  # for a head that reads it, though it may be padding

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Layer):  # reverted, under a wrapper that still holds this method
            return type(self).forward(self, hidden_states, *args, **kwargs)
        family, is_zeroed = self.family, kwargs.pop(ZEROED, False)
        arguments = by_name(family.positional, args, kwargs) if args else kwargs
        if arguments is None:
            return super().forward(hidden_states, *args, **kwargs)  # which refuses them
        returns_tuple, results = family.returns_tuple, None
        if family.is_decoder and not torch.compiler.is_compiling():
            results = relay.resume(self, hidden_states, arguments)
        if results is None:
            forward = super().forward

            def stock(x: Tensor) -> Sequence[Any]:
                if splits_layers() and self._can_split():
                    return (self._run_split(x, args, kwargs, arguments),)
                result = forward(x, *args, **kwargs)
                return result if returns_tuple else (result,)

            results = self._run(arrived(hidden_states), arguments, stock, is_zeroed)
        return results if returns_tuple else results[0]

    @classmethod
    def _has_decoders(cls) -> bool:
        return cls.family.is_decoder

    def _read_call(self, x: Tensor, arguments: dict[str, Any]) -> Call | str:
        return read_call(self, x, arguments)

    def _complete(
        self, fused: Layers, x: Tensor, call: Call, arguments: dict[str, Any]
    ) -> tuple[Layers, tuple[Any, ...]]:
        """Adds what the children would have made, and gives the results that follow the output."""
        return fused, ()

    def _run(
        self,
        x: Tensor,
        arguments: dict[str, Any],
        stock: Callable[[Tensor], Sequence[Any]],
        is_zeroed: bool,
    ) -> Sequence[Any]:
        """The output, and any other results. `stock` gets them from the children."""
        call = self._read_call(x, arguments)
        if isinstance(call, str):
            choose(x, module=self, unfused_because=call)
            return stock(x)
        if call.past is not None:
            return self._go_on(x, call, arguments) or stock(x)
        skips = self.skip_padding and call.masks.padding is not None
        if skips and x.is_cuda and can_leave_graph():
            return outside_graph(self._run, x, arguments, stock, is_zeroed)
        fused = fuse_layers([self], x, call, arguments)
        fused, others = (None, ()) if fused is None else self._complete(fused, x, call, arguments)

        def run(x: Tensor) -> Sequence[Any]:
            if fused is None:
                return stock(x)
            return self._finish(run_call(fused, x, call), call), *others

        if not skips:
            if self.skip_padding and _hides_by_query(call.masks, arguments):
                warn_once("not skipping padding, because the mask has a row for each query")
            return run(x)
        results = self._run_packed(fused, x, call, arguments) if fused and can_pack() else None
        if results is not None:
            return self._finish(results, call), *others
        return run(x) if is_zeroed else self._run_zeroed(run, x, call.masks)

    def _can_split(self) -> bool:
        return self.family.experts is None and not self.family.returns_tuple

    def _run_split(
        self, x: Tensor, args: Sequence[Any], kwargs: dict[str, Any], arguments: dict[str, Any]
    ) -> Tensor:
        def call_children(layer: Layer) -> Tensor:
            return super().forward(x, *args, **kwargs)

        def why_called(_: nn.Module) -> str | None:
            return self._why_called(arguments)

        row = self.family.blocks[-1]
        assert isinstance(row, Feeds)
        owner, norm = (path.partition(".")[0] for path in (row.first[0], row.join.norm))
        entrance = norm if self.family.norm_first else owner
        output = run_split(self, call_children, entrance, describe_feed_forward, owner, why_called)
        return self._clamped(output)

    def _go_on(self, x: Tensor, call: Call, arguments: dict[str, Any]) -> Sequence[Any] | None:
        """From its cache, with any padding computed. None if the children must be called."""
        fused = fuse_layers([self], x, call, arguments)
        if fused is None:
            return None
        fused, others = self._complete(fused, x, call, arguments)
        has_own_bias = self.family.hands_on_bias and arguments.get("position_bias") is None
        step, shared = make_step(fused, x, call, others), None if has_own_bias else arguments
        return relay.run(step, self, _reader(self, call), fused.tensors[0], x, shared)

    def _finish(self, results: Sequence[Tensor], call: Call) -> Tensor:
        output = results[0]
        if call.cache is not None:
            caches.fill(call.cache, call.attentions, results[1:], call.rotation)
        if self.family.experts is not None:
            return self.family.experts.run(self, output)
        return self._clamped(output)

    def _clamped(self, output: Tensor) -> Tensor:
        if self.family.clamps_float16 and output.dtype is torch.float16:
            return output.clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)
        return output

    def _run_packed(
        self, fused: Layers, x: Tensor, call: Call, arguments: dict[str, Any]
    ) -> Sequence[Tensor] | None:
        """None if the padding has to be computed."""
        if any(block.drop_path for block in from_text(fused.descriptions[0]).blocks):
            return None
        # Other layers know the mask by the same tensor. Looking at a lazy one would build it.
        mask: Any = arguments["attention_mask"]
        mask = call.masks.padding if isinstance(mask, LazyMask) else mask
        # Where layers with and without a window take turns, each kind has a mask of its own.
        kind = "sliding" if slides(at_path(self, self.family.attentions[0])) else ""
        if self.family.is_decoder:
            is_padded = call.memory is not None and call.memory.masks.padding is not None
            memory_mask = arguments["encoder_attention_mask"] if is_padded else None
            return run_decoders_packed(
                self,
                fused,
                x,
                mask,
                memory_mask,
                kind=kind,
                predicts=True,
                returns_keys=call.cache is not None,
            )
        plan = plan_packing(self, fused, x, mask, kind)
        if self._keeps_first_position and (plan.moved or plan.shortest == 0):
            warn_once(
                "computing the padding, because it is not all behind real tokens, and the model's "
                "head reads the first position"
            )
            return None
        return [run_packed(fused, x, plan)]

    def _run_zeroed(
        self, run: Callable[[Tensor], Sequence[Any]], x: Tensor, masks: Masks
    ) -> Sequence[Any]:
        assert masks.padding is not None
        rows = masks.padding[:, 0, 0]
        real = rows if rows.dtype is torch.bool else ~hidden_positions(rows)
        if self.family.is_decoder:
            real = real | F.pad(real[:, 1:], (0, 1))  # and the positions that predict them
        hidden = real[:, :1] > real if self._keeps_first_position else ~real
        others: list[Any] = []

        def output_of(x: Tensor) -> Tensor:
            results = run(x)
            others.extend(results[1:])
            return results[0]

        return run_zeroed(output_of, x, hidden, True, _NAMES), *others

    def _why_called(self, arguments: dict[str, Any]) -> str | None:
        """The reasons that do not lie in the modules themselves, which are plain."""
        family = self.family
        attention = at_path(self, family.attentions[0])
        config, implementation = attention.__dict__.get("config"), "eager"
        if config is not None:  # otherwise its attention is its own
            implementation, former = config._attn_implementation, former_name(attention)
            if implementation not in PLAIN_ATTENTION:
                return f"attn_implementation is {implementation}"
            for function in (implementation, former):
                if is_replaced(function, type(attention).__module__):
                    return f"the attention function named {function} is replaced"
            if (cap := family.attends.softcap) is not None:
                if implementation == "sdpa" and getattr(attention, cap) is not None:
                    return 'its scores have a cap, which "sdpa" lacks'
                implementation = "eager"  # which our attention then follows
            implementation = (former or "sdpa") if implementation == NAME else implementation
        if family.functions and (reason := why_replaced(family.functions, attention)):
            return reason
        if is_requested("output_attentions", config, arguments):
            return "output_attentions=True asks for the probabilities"
        for name, value in arguments.items():
            if value is not None and name in family.unserved:
                return f"{name} is given"
        return self._probe(implementation)

    def _probe(self, attention: str) -> str | None:
        path = self.family.activation
        activation = None if path is None else at_path(self, path)
        kind = type(activation) if isinstance(activation, nn.Module) else activation
        return _disagreement(self.family.key, kind, attention)


class ChunkedLayer(Layer):
    """One whose feed-forward block is a method, and so stays fused beside a composed attention."""

    def _can_split(self) -> bool:
        return False

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        x = attention_output
        if (x.is_cuda or splits_layers()) and x.dim() == 3 and not is_replaced("sdpa", ""):
            reader = describe_feed_forward
            if fused := fuse_feed_forward(self, reader, x, "output", lambda _: self._probe("sdpa")):
                return fused.run(x)
        return super().feed_forward_chunk(x)  # type: ignore[misc]


def fuse_layers(
    layers: Sequence[Any], x: Tensor, call: Call, arguments: dict[str, Any]
) -> Layers | None:
    def why_called(layer: Any) -> str | None:
        reason = None if call.past is None else why_not_a_step(layer, x, call, arguments)
        return reason or layer._why_called(arguments)

    masks, memory = call[:2]
    arrange_memory = None if memory is None else lambda _: memory
    others = why_called, None, arrange_memory, call.rotation
    reader, on_cache = _reader(layers[0], call), call.past is not None
    fused = fuse(layers, reader, x, lambda _: masks, *others, on_cache=on_cache)
    return fused if fused is None or call.window is None else fused.within(*call.window)


def _reader(layer: Any, call: Call) -> Reader:
    return describe_without_memory if call.memory is None and layer.family.has_memory else describe


def _hides_by_query(masks: Masks, arguments: dict[str, Any]) -> bool:
    """A position bias hides nothing."""
    return masks.general is not None and arguments.get("attention_mask") is not None


@untraced
def _disagreement(key: str, activation: Any, attention: str) -> str | None:
    return disagreement(Family.by_key[key], activation, attention)
