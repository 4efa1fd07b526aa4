"""The two branches of a `TransformerBlock`, whose `forward`s are its composed and stock paths."""

from collections.abc import Callable

from torch import Tensor, nn

from .._decoding.cache import KVCache
from .._dispatch.attention import attend
from .._dispatch.interception import SDPA, replaced
from .._ops.masks import Masks
from .._ops.variant import UNBOUNDED, Variant
from .rotary import rotate

MakeLinear = Callable[[int, int], nn.Linear]


class BlockAttention(nn.Module):
    """Its numbers of heads are whatever its projections give, as when those are sharded."""

    def __init__(
        self,
        linear: MakeLinear,
        norm: Callable[[int], nn.Module] | None,
        *,
        width: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        causal: bool,
        window: int | None,
        dropout: float,
    ) -> None:
        super().__init__()
        self.head_dim, self.is_causal, self.sliding_window = head_size, causal, window
        self.attention_dropout = dropout
        self.q_proj = linear(width, heads * head_size)
        self.k_proj = linear(width, kv_heads * head_size)
        self.v_proj = linear(width, kv_heads * head_size)
        self.o_proj = linear(heads * head_size, width)
        self.q_norm = None if norm is None else norm(head_size)
        self.k_norm = None if norm is None else norm(head_size)

    def reach(self) -> tuple[int, int]:
        """How many keys a query sees on each side of its own."""
        if self.sliding_window is None:
            return UNBOUNDED, UNBOUNDED
        others = int(self.sliding_window) - 1
        return others, 0 if self.is_causal else others

    def dropout_rate(self) -> float:
        return self.attention_dropout if self.training else 0.0

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        q, k, v = (
            linear(x).unflatten(2, (-1, self.head_dim))
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )

        def prepared(heads: Tensor, norm: nn.Module | None) -> Tensor:
            if norm is not None:  # under autocast, its weight has the dtype of `x`
                heads = norm(heads.to(x.dtype))
            if position_embeddings is not None:
                heads = rotate(heads, position_embeddings)
            return heads.to(v.dtype)

        q, k = prepared(q, self.q_norm), prepared(k, self.k_norm)
        if cache is not None:
            self.check_cache(cache)
            return self.o_proj(cache.attend(q, k, v, padding=padding_mask).flatten(2))
        padding = None if padding_mask is None else padding_mask[:, None, None]
        context, _ = attend(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            Masks(padding, None, self.is_causal),
            Variant(*self.reach()),
            self.dropout_rate(),
            None,
            module=self,
            intercepted=replaced(SDPA),
        )
        return self.o_proj(context.transpose(1, 2).flatten(2))

    def check_cache(self, cache: KVCache) -> None:
        own, layer = self.sliding_window, cache._layers[0]
        if not self.is_causal:
            reason = "its attention is not causal"
        elif own != layer.window and (layer.reach or (own and own < (layer.capacity or own + 1))):
            reason = (
                f"its window is {own} and the cache's is {layer.window}; KVCache.for_model gives "
                "each layer its own"
            )
        elif self.dropout_rate() > 0:
            reason = "self_attn applies dropout; call eval() first"
        else:
            return
        raise RuntimeError(f"cache= cannot serve this block, because {reason}")


class BlockFeedForward(nn.Module):
    def __init__(
        self,
        linear: MakeLinear,
        activation: Callable[[Tensor], Tensor],
        *,
        width: int,
        hidden: int,
        gated: bool,
    ) -> None:
        super().__init__()
        self.gate_proj = linear(width, hidden) if gated else None
        self.up_proj = linear(width, hidden)
        self.down_proj = linear(hidden, width)
        self.act_fn = activation

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(x)))
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
