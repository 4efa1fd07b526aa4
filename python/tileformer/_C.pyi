"""The extension, as `csrc/module.cpp` binds it. `csrc/ops/names.h` lists the `str` values."""

from collections.abc import Callable, Sequence

from torch import Tensor, device, dtype

_Maybe = Tensor | None
_Maybes = Sequence[Tensor | None]

LARGEST_TILED_HEAD: int
LARGEST_HOPPER_HEAD: int
LARGEST_FLOAT32_HEAD: int

class AttentionOptions:
    def __init__(
        self, kind: str, scale: float, dropout: float, causal: bool, true_keeps: bool, /
    ) -> None: ...

class LayerOptions:
    heads: int
    longest: int
    batch_first: bool
    norm_first: bool
    causal: bool
    activation: str
    eps: Sequence[float]
    dropout: Sequence[float]
    autocast_dtype: dtype | None
    def __init__(
        self,
        heads: int,
        longest: int,
        batch_first: bool,
        norm_first: bool,
        causal: bool,
        save_memory: bool,
        activation: str,
        attention: str,
        eps: Sequence[float],
        dropout: Sequence[float],
        autocast_dtype: dtype | None,
        /,
    ) -> None: ...

class PackingPlan:
    ranks: Tensor
    first_rows: Tensor
    order: Tensor
    starts: Tensor
    tokens: int
    shortest: int
    longest: int
    biased: bool
    moved: bool

def activation_forward(
    x: Tensor, bias: _Maybe, activation: str, site: str, rate: float, seed: _Maybe, /
) -> Tensor: ...
def activation_backward(
    grad_y: Tensor,
    x: Tensor,
    bias: _Maybe,
    activation: str,
    site: str,
    rate: float,
    seed: _Maybe,
    /,
) -> tuple[Tensor, _Maybe]: ...
def as_input(value: Tensor, index: int, /) -> Tensor: ...
def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: _Maybes,
    seed: _Maybe,
    options: AttentionOptions,
    save: bool,
    /,
) -> tuple[Tensor, _Maybe, _Maybe]: ...
def attention_backward(
    grad_out: Tensor,
    grad_weights: _Maybe,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: _Maybes,
    seed: _Maybe,
    options: AttentionOptions,
    results: _Maybes,
    /,
) -> tuple[Tensor, Tensor, Tensor, _Maybe]: ...
def batched_product(
    a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool, alpha: float, /
) -> Tensor: ...
def draw_seed(like: Tensor, /) -> Tensor: ...
def encoder_layer(
    input: Tensor,
    parameters: _Maybes,
    masks: _Maybes,
    starts: _Maybe,
    options: LayerOptions,
    differentiable: bool,
    /,
) -> Tensor: ...
def fill_allocations(with_nan: bool, /) -> None: ...
def layer_norm_forward(
    input: Tensor, weight: _Maybe, bias: _Maybe, eps: float, save: bool, /
) -> tuple[Tensor, _Maybe]: ...
def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    statistics: Tensor,
    weight: _Maybe,
    wants_input: bool,
    weight_dtype: dtype | None,
    bias_dtype: dtype | None,
    /,
) -> tuple[_Maybe, _Maybe, _Maybe]: ...
def linear_forward(
    input: Tensor, weight: Tensor, bias: _Maybe, autocast_dtype: dtype | None, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def linear_backward(
    grad_output: Tensor,
    input: _Maybe,
    weight: _Maybe,
    input_dtype: dtype | None,
    weight_dtype: dtype | None,
    bias_dtype: dtype | None,
    /,
) -> tuple[_Maybe, _Maybe, _Maybe]: ...
def mask_gradient(grad_scores: Tensor, mask: Tensor, /) -> Tensor: ...
def narrow_gate_words(
    device: device, dtype: dtype, tokens: int, width: int, hidden: int, /
) -> int: ...
def pack_tokens(
    padded: Tensor, plan: PackingPlan, batch_first: bool, padding: _Maybe, /
) -> Tensor: ...
def plan_packing(padding: Tensor, /) -> PackingPlan: ...
def set_reference_backward(backward: Callable[..., _Maybes], /) -> None: ...
def softmax_forward(input: Tensor, /) -> Tensor: ...
def softmax_backward(grad_output: Tensor, output: Tensor, /) -> Tensor: ...
def to_heads(by_token: Tensor, heads: int, parts: int, bias: _Maybe, /) -> Tensor: ...
def to_tokens(by_head: Tensor, /) -> Tensor: ...
def token_sums(by_token: Tensor, /) -> Tensor: ...
def unpack_tokens(packed: Tensor, plan: PackingPlan, batch_first: bool, /) -> Tensor: ...

class CacheLayer:
    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        arrivals: Tensor,
        centres: _Maybe,
        groups: int,
        rotate: bool,
        /,
    ) -> None: ...

def append_kv(
    cache: CacheLayer, queries: _Maybe, keys: Tensor, values: Tensor, counts: _Maybe, to: dtype, /
) -> _Maybe: ...
def decode_attention(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, groups: int, scale: float, /
) -> Tensor: ...
def dequantize_kv(rows: Tensor, head_size: int, groups: int, to: dtype, /) -> Tensor: ...
def quantize_kv(input: Tensor, groups: int, /) -> Tensor: ...
