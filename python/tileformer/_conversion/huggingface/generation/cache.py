"""What a `HuggingFaceCache` does during a call of its model.

The call's masks are made first, outside any graph, and there the host checks all that it can. Each
layer then enters, is admitted, and leaves: through `interface.attend`, or as one fused call.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.masking_utils import sdpa_mask

from ...._decoding.cache import KVCache
from ...._runtime.tracing import outside_graph
from . import masks, switch
from .callers import calling_module, config_of_mask
from .layer import Layer
from .rows import Rows, guess_rows

TAG = "_tileformer_layer"
BYPASSED = (
    "the model's attention bypassed its HuggingFaceCache: it must hand the keys that it has just "
    "cached, unchanged and once, to transformers' attention interface"
)


class _Offset(int):
    """transformers passes a cache's sizes to the mask function, which knows ours by this one."""


OFFSET = _Offset(0)


@dataclass
class _Call:
    """What the layers share during one call of the model."""

    start: int  # the positions held before it
    was_initialized: bool
    last_layer: int = -1
    keys: Any = None  # that it has just given to `update`
    # The new tokens' padding by each mask so far, since reading a mask waits for the GPU.
    paddings: list[tuple[Tensor | None, Tensor | None]] = field(default_factory=list)
    # These come from the mask function: the window of each mask, and what a graph switches by.
    windows: list[int | None] = field(default_factory=list)
    switch: Any = None


class PackedCache(Cache):
    layers: list[Layer]
    _call: _Call | None = None

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        is_compiled = torch.compiler.is_dynamo_compiling()
        return outside_graph(self._mask_sizes, query_length, layer_idx, is_compiled)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        call = self._call
        can_be_traced = call is not None and call.switch is not None and call.last_layer < layer_idx
        if torch.compiler.is_dynamo_compiling() and can_be_traced and not switch.is_in_graph():
            switch.begin_in_graph(self._enter(layer_idx).switch)
        else:
            outside_graph(self._switch_attention, layer_idx)
        call, layer = self._call, self.layers[layer_idx]
        assert call is not None
        call.keys, tagged = key_states, key_states.view_as(key_states)
        if layer.shows_length:
            tagged = tagged[:, :, :1].expand(-1, -1, layer.positions + tagged.size(2), -1)
        setattr(tagged, TAG, self)
        return tagged, value_states

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self.layers:
            layer.check_crop(tokens_to_remove)
        self._call = None
        super().crop(tokens_to_remove)

    def prefetch(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        self.layers[layer_idx].prefetch()

    def reset(self) -> None:
        switch.end()
        self._call = None
        super().reset()

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "HuggingFaceCache has no keys and values to iterate over: it packs its rows"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_call": None}

    def _mask_sizes(self, tokens: int, index: int, is_compiled: bool) -> tuple[int, int]:
        length, offset = super().get_mask_sizes(tokens, index)
        config = config_of_mask()
        is_step = tokens == 1 and length > 1  # whose mask is None, which suits any attention
        if config is None or (not is_step and _withholds_its_cache(calling_module())):
            return length, offset
        switch.begin(config, (self, index, is_compiled))
        return length, OFFSET

    def _create_mask(self, arguments: dict[str, Any], index: int, is_compiled: bool) -> Any:
        """As for "sdpa", but over the new tokens alone where that says it all."""
        layer, tokens = self.layers[index], arguments["q_length"]
        window: Any = arguments.get("local_size")
        slides = window is not None and layer.positions + tokens > window
        if slides and layer.window is not None:
            raise RuntimeError(
                "a HuggingFaceCache that an earlier release saved cannot go past a sliding window "
                f"of {window} tokens"
            )
        is_known = not slides or any(each.sliding_window == window for each in self.layers)
        if not (is_known and masks.is_causal(arguments)):
            dense = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            return sdpa_mask(**{**arguments, **dense})
        shown = arguments.get("attention_mask")
        shown = None if shown is None else masks.fit(shown, layer.positions + tokens)
        new = self._read_shown(layer, arguments["batch_size"], shown)
        if slides and shown is not None and (new is not None or layer.has_gaps()):
            masks.check_window(shown, tokens, window)
        mask = None if new is None else (~new)[:, None, None].expand(-1, 1, tokens, -1).tril()
        call = self._call
        if call is None or call.last_layer >= 0 or window in call.windows:  # it is the first mask
            call = self._call = _Call(layer.positions, layer.is_initialized)
        call.windows.append(window)
        call.paddings.append((mask, new))
        call.switch = switch.prepare(arguments["config"], self)
        if is_compiled and layer.positions == 0:
            self._allocate(arguments)
        return mask

    def _read_shown(self, layer: Layer, batch: int, shown: Tensor | None) -> Tensor | None:
        """Checks a 2-D mask against the held tokens. Returns the new ones' padding, if any."""
        if layer.hides_just_its_own(batch, shown):  # most steps do, with one host sync at most
            return None
        padding, held = None if shown is None else ~shown.expand(batch, -1), layer.positions
        self._check_held_tokens(layer, batch, None if padding is None else padding[:, :held])
        return padding[:, held:] if padding is not None and padding[:, held:].any() else None

    def _allocate(self, arguments: dict[str, Any]) -> None:
        """Ahead of the layers, whose graph that would break. They correct a wrong guess."""
        rows = guess_rows(*(arguments[n] for n in ("config", "batch_size", "dtype", "device")))
        for layer in self.layers:
            if rows is not None and layer.positions == 0:
                layer.prepare(rows)

    def _switch_attention(self, index: int) -> None:
        call = self._call
        if switch.end() is self and call is not None and call.last_layer < index:
            self._undo_call()
            raise RuntimeError(BYPASSED)
        attention = calling_module()
        if attention is None:
            raise NotImplementedError(
                "only a transformers model's attention can update a HuggingFaceCache, which "
                "stores keys as it attends"
            )
        self._enter(index)
        switch.begin(attention.config, purpose=self)

    def _attend(self, q: Tensor, v: Tensor, mask: Tensor | None, *scores: Any) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size].

        `scores` are the scale, the cap, the sinks and the bias.
        """
        call, (scale, cap, sinks, bias) = self._call, scores
        assert call is not None
        k, call.keys = call.keys, None
        batch, heads, tokens, size = k.shape
        rows = Rows(batch, heads, size, v.dtype, k.device)
        stored, padding = self._admit(call, rows, tokens, mask, bias is not None)
        # Under autocast, a rotary embedding leaves queries and keys in float32.
        q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, k, v))
        output = stored._attend(q, k, v, 0, padding, scale, True, cap, sinks, bias)
        self._leave(call.last_layer, tokens, padding)
        return output

    def _enter(self, index: int) -> _Call:
        layer, call = self.layers[index], self._call
        if call is None or call.last_layer >= index:
            call = self._call = _Call(layer.positions, layer.is_initialized)
        call.last_layer = index
        return call

    def _admit(
        self, call: _Call, rows: Rows, tokens: int, mask: Tensor | None, has_bias: bool
    ) -> tuple[KVCache, Tensor | None]:
        """The entered layer's store, and the new tokens' padding."""
        layer = self.layers[call.last_layer]
        if layer.positions != call.start:
            raise RuntimeError(
                f"layer {call.last_layer} of the HuggingFaceCache holds {layer.positions} tokens "
                f"and not {call.start}, as after a call that was interrupted; reset() it"
            )
        padding = self._new_padding(call, mask, rows.batch, tokens)
        if layer.sliding_window not in call.windows:
            layer.check_window(call.windows or [None], tokens)
        if has_bias and not (padding is None and layer.padding is None):
            raise ValueError("HuggingFaceCache cannot serve a position bias beside padded tokens")
        if call.start == 0:
            layer.prepare(rows)
        assert layer.cache is not None
        return layer.cache, padding

    def _leave(self, index: int, tokens: int, padding: Tensor | None) -> None:
        layer = self.layers[index]
        if padding is not None:
            layer.add_padding(padding)
        layer.positions += tokens
        if index + 1 == len(self.layers):
            self._call = None

    def _new_padding(
        self, call: _Call, mask: Tensor | None, batch: int, tokens: int
    ) -> Tensor | None:
        for known, padding in call.paddings:
            if known is mask:
                return padding
        held, padding = masks.split_padding(mask, batch, call.start, tokens)
        if held is not None or not call.windows:
            self._check_held_tokens(self.layers[call.last_layer], batch, held)
        call.paddings.append((mask, padding))
        return padding

    def _check_held_tokens(self, layer: Layer, batch: int, padding: Tensor | None) -> None:
        """One layer speaks for all, unless they have yet to learn where their padding is."""
        for each in [layer] if layer.knows_padding else self.layers:
            if each.positions == layer.positions:
                each.check_held_tokens(batch, padding)

    def _undo_call(self) -> None:
        """A refusal may come from a later layer than the first."""
        call, self._call = self._call, None
        if call is None:
            return
        for layer in self.layers[: call.last_layer + 1]:
            if not call.was_initialized:
                layer.reset()
            elif layer.positions >= call.start:  # if equal, it may have failed after its append
                layer.keep_first(call.start)


def _withholds_its_cache(model: Any) -> bool:
    """Checkpointed layers are given no cache, so the model's own attention gets the mask."""
    return getattr(model, "gradient_checkpointing", False) and model.training
