"""A `KVCache`'s `state_dict`.

Version 1 has every token, in tensors with the layers first. Version 2 is for a cache with windows:
`keys` and `values` are lists, since layers hold different numbers of tokens, and a sequence's first
row is that of the position in `starts`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .kv_format import positions_in_ring
from .layer_store import MOST_TOKENS, LayerStore, take_rows


def state_of(layers: Sequence[LayerStore]) -> dict[str, Any]:
    lengths = torch.stack([layer.lengths for layer in layers])
    starts = torch.stack([layer.first_held() for layer in layers])
    state, counts = {**_description(layers), "lengths": lengths}, lengths - starts
    most = counts.amax(1).tolist()
    if state["version"] == 1:
        most = [max(most)] * len(layers)
    keys: list[Tensor] = []
    values: list[Tensor] = []
    for layer, start, count, tokens in zip(layers, starts, counts, most, strict=True):
        unused = (torch.arange(tokens, device=count.device) >= count[:, None])[..., None, None]
        for saved, rows in zip((keys, values), layer.rows_from(start, tokens), strict=True):
            saved.append(rows.masked_fill_(unused, 0).contiguous())
    if state["version"] == 1:
        state.update(keys=torch.stack(keys), values=torch.stack(values))
    else:
        state.update(keys=keys, values=values, starts=starts)
    if centres := [layer.centres for layer in layers if layer.centres is not None]:
        state["centres"] = torch.stack(centres)
    return state


def load_state(layers: Sequence[LayerStore], state: Mapping[str, Any]) -> None:
    """A cache with windows takes version 1 too."""
    for name, own in _description(layers, state.get("version") != 1).items():
        if state.get(name) != own:
            raise ValueError(f"the state's {name} is {state.get(name)}, but must be {own}")
    starts = _check_tensors(layers, state)
    longest = state["lengths"].amax(1).tolist()
    for layer, tokens in zip(layers, longest, strict=True):
        layer.reserve(tokens)
    for index, layer in enumerate(layers):
        layer.lengths.copy_(state["lengths"][index])
        layer.longest, layer.dropped = longest[index], int(starts[index].max())
        layer.is_even = False
        if layer.oldest is not None:
            layer.oldest.copy_(starts[index])
        _load_rows(layer, state["keys"][index], state["values"][index])
        if layer.centres is not None:
            layer.centres.copy_(state["centres"][index])
            layer.emptiness.after_shrinking(layer.lengths)


def _description(layers: Sequence[LayerStore], with_windows: bool = True) -> dict[str, Any]:
    windows, format = [layer.window for layer in layers], layers[0].format._asdict()
    if with_windows and any(windows):
        return {"version": 2, **format, "windows": windows}
    return {"version": 1, **format}


def _load_rows(layer: LayerStore, keys: Tensor, values: Tensor) -> None:
    used = min(layer.longest, layer.rows)
    for own, saved in ((layer.keys, keys), (layer.values, values)):
        if layer.oldest is None or used == 0:
            own[:, :used].copy_(saved[:, :used])
            continue
        positions = positions_in_ring(layer.lengths, layer.rows)[:, :used]
        places = (positions - layer.oldest[:, None]).clamp(0, saved.size(1) - 1)
        own[:, :used].copy_(take_rows(saved.contiguous(), places.to(saved.device)))


def _check_tensors(layers: Sequence[LayerStore], state: Mapping[str, Any]) -> Tensor:
    """Returns the starts."""
    first, has_starts = layers[0], state["version"] == 2
    like = {"lengths": first.lengths, "centres": first.centres}
    for name, own in {**like, "starts": first.lengths if has_starts else None}.items():
        if own is not None:
            _check_tensor(name, state.get(name), (len(layers), *own.shape), own.dtype)
    lengths = state["lengths"]
    starts = state["starts"] if has_starts else torch.zeros_like(lengths)
    tokens = _check_rows(layers, state)
    counts = lengths - starts
    if ((counts < 0) | (counts > lengths.new_tensor(tokens)[:, None])).any():
        raise ValueError(f"the state's lengths must be from 0 to its {max(tokens)} tokens")
    windows = lengths.new_tensor(
        [min(layer.window or MOST_TOKENS, MOST_TOKENS) for layer in layers]
    )
    if ((starts < 0) | ((starts > 0) & (counts < windows[:, None]))).any():
        raise ValueError("the state's starts must leave each sequence its window")
    needed = max(*tokens, int(lengths.max()))
    if needed > (first.capacity or MOST_TOKENS):
        raise ValueError(f"the state has {needed} tokens, but the capacity is {first.capacity}")
    return starts


def _check_rows(layers: Sequence[LayerStore], state: Mapping[str, Any]) -> list[int]:
    """Returns each layer's number of rows."""
    (batch, _, *row), dtype = layers[0].keys.shape, layers[0].format.dtype

    def check(keys: Any, values: Any, *leading: int) -> int:
        tokens = keys.size(-3) if isinstance(keys, Tensor) and keys.dim() == 4 + len(leading) else 0
        if tokens > (layers[0].capacity or MOST_TOKENS):
            raise ValueError(
                f"the state has {tokens} tokens, but the capacity is {layers[0].capacity}"
            )
        for name, saved in (("keys", keys), ("values", values)):
            _check_tensor(name, saved, (*leading, batch, tokens, *row), dtype)
        return tokens

    both: Any = state.get("keys"), state.get("values")
    if state["version"] == 1:
        return [check(*both, len(layers))] * len(layers)
    if not all(isinstance(saved, list | tuple) and len(saved) == len(layers) for saved in both):
        raise ValueError(f"the state's keys and values must be lists of {len(layers)} tensors")
    return [check(*pair) for pair in zip(*both, strict=True)]


def _check_tensor(name: str, saved: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    found = (tuple(saved.shape), saved.dtype) if isinstance(saved, Tensor) else saved
    if found != (shape, dtype):
        raise ValueError(f"the state's {name} is {found}, but must be {(shape, dtype)}")
