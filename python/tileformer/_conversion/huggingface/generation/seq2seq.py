"""A `HuggingFaceCache` for a model with an encoder, whose layers test for `EncoderDecoderCache`."""

from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache


class PackedPair(EncoderDecoderCache):
    """Self-attention's part is packed. The memory's keys and values stay as they are."""

    is_updated: dict[int, bool]

    def __init__(self, packed: Cache) -> None:
        super().__init__(packed, DynamicCache())
        self.layers = packed.layers

    def check_dynamic_cache(self, method: str) -> None:
        """Both parts have every such method."""

    def reset(self) -> None:
        """In some releases, a `DynamicCache` that is reset keeps its length."""
        self.self_attention_cache.reset()
        self.cross_attention_cache, self.is_updated = DynamicCache(), {}
