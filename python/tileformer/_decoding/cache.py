"""`KVCache`: its checks, and what it does to all of its layers at once."""

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.tensors import autocast_dtype, needs_gradient
from . import kv_format
from .emptiness import is_capturing
from .functions import check_device, softmax_scale
from .kv_format import HALF_DTYPES, HEAD_SIZES
from .layer_cache import CacheFormat, LayerCache

_FORMAT_VERSION = 1


class KVCache:
    """The keys and values of `batch` sequences of up to `capacity` tokens, allocated once.

    With `bits=4`, rows are as from `quantize_kv(x, groups)`. `centre` first takes the bias that the
    prompt shows off the keys, and `rotate` turns keys and queries by a Hadamard matrix: attention
    is blind to both, and both make 4 bits go further. With `bits=16`, rows are stored as they are,
    in `dtype`.
    """

    def __init__(
        self,
        layers: int,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_size: int,
        *,
        bits: int = 4,
        groups: int = 4,
        rotate: bool = True,
        centre: bool = True,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
    ) -> None:
        names = ("layers", "batch", "capacity", "kv_heads", "head_size")
        for name, size in zip(names, (layers, batch, capacity, kv_heads, head_size), strict=True):
            if operator.index(size) < 1:
                raise ValueError(f"{name} is {size}, but must be positive")
        if head_size > HEAD_SIZES[-1]:
            raise ValueError(f"head_size is {head_size}, but must be at most {HEAD_SIZES[-1]}")
        if bits not in (4, 16):
            raise ValueError(f"bits is {bits!r}, but must be 4 or 16")
        if dtype not in HALF_DTYPES:
            raise TypeError(f"dtype is {dtype}, but must be torch.bfloat16 or torch.float16")
        kv_format.check_groups(groups)
        if bits == 4:
            format = CacheFormat(int(head_size), torch.uint8, groups, bool(rotate), bool(centre))
        else:
            format = CacheFormat(int(head_size), dtype, groups=0, rotate=False, centre=False)
        place = torch.get_default_device() if device is None else torch.device(device)
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            self._layers = [
                LayerCache(format, batch, capacity, kv_heads, place) for _ in range(layers)
            ]

    @classmethod
    def for_model(cls, model: nn.Module, batch: int, capacity: int, **options: Any) -> "KVCache":
        """For `model`'s encoder layers and `TransformerBlock`s, on their device, in their dtype."""
        modules = (module for _, module in model.named_modules(remove_duplicate=False))
        layers = [(m, heads) for m in modules if (heads := _cached_heads(m)) is not None]
        shapes = {heads for _, heads in layers}
        if len(shapes) != 1:
            raise ValueError(
                "model must hold TransformerBlocks or TransformerEncoderLayers with one number and "
                f"size of heads, but has {sorted(shapes) or 'none'}"
            )
        weight = _output_weight(layers[0][0])
        dtype = autocast_dtype(weight.device.type) or weight.dtype
        if dtype in HALF_DTYPES:
            options.setdefault("dtype", dtype)
        options.setdefault("device", weight.device)
        return cls(len(layers), batch, capacity, *shapes.pop(), **options)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer: int) -> "KVCache":
        """A cache of that layer alone, which shares its contents with this one."""
        view = copy.copy(self)
        view._layers = [self._layers[operator.index(layer)]]
        return view

    @property
    def capacity(self) -> int:
        return self._layers[0].keys.size(1)

    @property
    def lengths(self) -> Tensor:
        """A copy of each sequence's count of tokens, in the first layer: int32, on the device."""
        return self._layers[0].lengths.clone()

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int = 0,
        *,
        padding: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """Appends `k` and `v`, and returns the new tokens' causal attention over their sequence.

        `q` is [B, S, H, D], and so is the result. `k` and `v` are [B, S, Hkv, D]. Tokens that are
        True in `padding`, [B, S], are left out, and give zeros.
        """
        if torch.compiler.is_dynamo_compiling():
            eager = torch.compiler.disable(KVCache.attend)
            return eager(self, q, k, v, layer, padding=padding, scale=scale)
        return self._attend(q, k, v, layer, padding, scale, padding_attends=False)

    def append(
        self, k: Tensor, v: Tensor, layer: int = 0, *, padding: Tensor | None = None
    ) -> None:
        """`attend`, without the attention."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(KVCache.append)(self, k, v, layer, padding=padding)
        _check_tokens(self._layers[layer], k, v, padding)
        self._layers[layer].append(k.detach(), v.detach(), padding)

    def reorder(self, sources: Tensor | Sequence[int]) -> None:
        """For beam search: sequence `i` becomes a copy of sequence `sources[i]`, in place."""
        sources = self._one_for_each_sequence(sources, "sources")
        if not is_capturing(sources) and ((sources < 0) | (sources >= len(sources))).any():
            raise IndexError(
                f"sources is {sources.tolist()}, but must be from 0 to {len(sources) - 1}"
            )
        for layer in self._layers:
            layer.reorder(sources)

    def truncate(self, lengths: Tensor | Sequence[int] | int) -> None:
        """Keeps at most this many tokens: one count for all sequences, or one for each."""
        if isinstance(lengths, int):
            if lengths < 0:
                raise ValueError(f"lengths is {lengths}, but must not be negative")
            lengths = min(lengths, self.capacity)
        else:
            lengths = self._one_for_each_sequence(lengths, "lengths").clamp(0, self.capacity).int()
        for layer in self._layers:
            layer.truncate(lengths)

    def reset(self) -> None:
        self.truncate(0)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the contents, with tokens up to the longest sequence, and their format."""
        lengths = torch.stack([layer.lengths for layer in self._layers])
        longest = int(lengths.max())
        unused = torch.arange(longest, device=lengths.device) >= lengths[..., None]
        state = {**self._description(), "lengths": lengths}
        for name in ("keys", "values"):
            rows = torch.stack([getattr(layer, name)[:, :longest] for layer in self._layers])
            state[name] = rows.masked_fill_(unused[..., None, None], 0)
        if centres := [layer.centres for layer in self._layers if layer.centres is not None]:
            state["centres"] = torch.stack(centres)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From a cache of the same format and sizes. Any capacity that holds the tokens will do."""
        for name, own in self._description().items():
            if state.get(name) != own:
                raise ValueError(f"the state's {name} is {state.get(name)}, but must be {own}")
        tokens = self._check_saved_tensors(state)
        for index, layer in enumerate(self._layers):
            layer.keys[:, :tokens].copy_(state["keys"][index])
            layer.values[:, :tokens].copy_(state["values"][index])
            layer.lengths.copy_(state["lengths"][index])
            if layer.centres is not None:
                layer.centres.copy_(state["centres"][index])
                layer.emptiness.after_shrinking(layer.lengths)
            layer.longest = tokens

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: int,
        padding: Tensor | None,
        scale: float | None,
        padding_attends: bool,
    ) -> Tensor:
        part = self._layers[layer]
        _check_tokens(part, k, v, padding)
        _check_queries(q, k)
        arguments = q, k, v, padding, softmax_scale(scale, q.size(3)), padding_attends
        if needs_gradient((q, k, v)):
            return _AttendWithoutGradient.apply(part, *arguments)
        return part.attend(*arguments)

    def _selected(self, sources: Tensor) -> "KVCache":
        """A new cache, whose sequence `i` is a copy of sequence `sources[i]`."""
        selected = copy.copy(self)
        selected._layers = [layer.selected(sources) for layer in self._layers]
        return selected

    def _description(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, **self._layers[0].format._asdict()}

    def _check_saved_tensors(self, state: Mapping[str, Any]) -> int:
        """Returns the number of tokens."""
        first, keys = self._layers[0], state.get("keys")
        tokens = keys.size(2) if isinstance(keys, Tensor) and keys.dim() == 5 else 0
        if tokens > self.capacity:
            raise ValueError(f"the state has {tokens} tokens, but the capacity is {self.capacity}")
        rows = first.keys[:, :tokens]
        own = {"keys": rows, "values": rows, "lengths": first.lengths, "centres": first.centres}
        for name, like in own.items():
            if like is None:
                continue
            saved, expected = state.get(name), ((len(self), *like.shape), like.dtype)
            found = (tuple(saved.shape), saved.dtype) if isinstance(saved, Tensor) else saved
            if found != expected:
                raise ValueError(f"the state's {name} is {found}, but must be {expected}")
        if ((state["lengths"] < 0) | (state["lengths"] > tokens)).any():
            raise ValueError(f"the state's lengths must be from 0 to its {tokens} tokens")
        return tokens

    def _one_for_each_sequence(self, values: Tensor | Sequence[int], name: str) -> Tensor:
        like = self._layers[0].lengths
        tensor = torch.as_tensor(values, device=like.device)
        if tensor.is_floating_point() or tensor.dtype is torch.bool or tensor.shape != like.shape:
            raise ValueError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but must be "
                f"{len(like)} integers"
            )
        return tensor.long()


class _AttendWithoutGradient(torch.autograd.Function):
    """A model's weights usually require gradients, so the error waits until one is asked for."""

    @staticmethod
    def forward(ctx: Any, layer: LayerCache, *arguments: Any) -> Tensor:
        return layer.attend(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("attention through a KVCache has no gradient; train without cache=")


def _cached_heads(module: Any) -> tuple[int, int] | None:
    """The number and size of its key heads, if it is a layer that takes `cache=`."""
    if isinstance(module, nn.TransformerEncoderLayer):
        return module.self_attn.num_heads, module.self_attn.head_dim
    return module._cached_heads() if hasattr(type(module), "_cached_heads") else None


def _output_weight(layer: Any) -> Tensor:
    attention = layer.self_attn
    return (attention.out_proj if hasattr(attention, "out_proj") else attention.o_proj).weight


def _check_tokens(layer: LayerCache, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
    batch, _, heads, _ = layer.keys.shape
    size, shape = layer.format.head_size, k.shape
    if v.shape != shape or (*shape[:1], *shape[2:]) != (batch, heads, size):
        raise ValueError(
            f"k has shape {tuple(shape)} and v has {tuple(v.shape)}, but this cache takes "
            f"[{batch}, tokens, {heads}, {size}]: its batch, tokens, its KV heads and head size"
        )
    if v.dtype != k.dtype or not k.is_floating_point():
        raise TypeError(f"k is {k.dtype} and v is {v.dtype}, but they need one floating dtype")
    if padding is not None and (padding.dtype is not torch.bool or padding.shape != shape[:2]):
        raise ValueError(
            f"padding is {padding.dtype} of shape {tuple(padding.shape)}, but must be torch.bool "
            f"of shape {tuple(shape[:2])}: the new tokens alone"
        )
    check_device(layer.keys.device, "the cache", k=k, v=v, padding=padding)


def _check_queries(q: Tensor, k: Tensor) -> None:
    if (
        q.dim() != 4
        or q.shape[:2] != k.shape[:2]
        or q.size(2) % k.size(2)
        or q.size(3) != k.size(3)
    ):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but must have k's {tuple(k.shape)}, "
            "with any multiple of its heads"
        )
    if q.dtype != k.dtype:
        raise TypeError(f"q is {q.dtype}, but must be k's {k.dtype}")
    check_device(k.device, "the cache", q=q)
