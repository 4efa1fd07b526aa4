"""Drop-in transformer layers for PyTorch, on their own CUDA kernels."""
# ruff: noqa: E402

from ._runtime import extension as _extension

_extension.load_extension()  # before anything uses it

from . import functional
from ._blocks import released_operators as _released_operators  # noqa: F401
from ._conversion import huggingface as _transformers
from ._conversion.convert import convert, revert
from ._decoding.cache import KVCache
from ._diagnostics import flops as _flops
from ._diagnostics.compare import compare
from ._diagnostics.explain import explain
from ._dispatch.controls import strict, use_attention
from ._modules import block_parts as _block_parts
from ._modules.attention import MultiheadAttention
from ._modules.block import TransformerBlock
from ._modules.decoder import TransformerDecoder
from ._modules.decoder_layer import TransformerDecoderLayer
from ._modules.encoder import TransformerEncoder
from ._modules.layer import TransformerEncoderLayer
from ._modules.norm import LayerNorm, RMSNorm
from ._modules.transformer import Transformer
from ._runtime.after_import import after_import as _once_imported
from ._runtime.former_names import keep_former_names as _keep_former_names

__all__ = [
    "KVCache",
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "Transformer",
    "TransformerBlock",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "compare",
    "convert",
    "explain",
    "functional",
    "revert",
    "strict",
    "use_attention",
]

# Pickles name a class by its module, and must not depend on how the package is split into files.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
for _class in (_block_parts.BlockAttention, _block_parts.BlockFeedForward):
    _class.__module__, _class.__qualname__ = __name__, f"_{_class.__name__}"
    globals()[_class.__qualname__] = _class
_keep_former_names(
    {
        "_cache": "_decoding.cache",
        "_layer_cache": "_decoding.layer_cache",
        "_huggingface": "_conversion.huggingface",
        "_huggingface.models": "_conversion.huggingface.families",
        "_explain": "_diagnostics.explain",
        "_compare": "_diagnostics.compare",
        "_compare.differences": "_diagnostics.compare.differences",
        "_compare.result": "_diagnostics.compare.result",
    }
)

_transformers.offer_attention()
_once_imported("torch.utils.flop_counter", _flops.register)
