"""A drop-in `nn.TransformerEncoderLayer` on its own CUDA kernels."""

from . import _build

_build.load_extension()  # before anything uses it

from . import _huggingface, functional  # noqa: E402
from ._after_import import after_import as _once_imported  # noqa: E402
from ._attention import MultiheadAttention  # noqa: E402
from ._cache import KVCache  # noqa: E402
from ._compare import compare  # noqa: E402
from ._controls import strict, use_attention  # noqa: E402
from ._convert import convert, revert  # noqa: E402
from ._encoder import TransformerEncoder  # noqa: E402
from ._explain import explain  # noqa: E402
from ._layer import TransformerEncoderLayer  # noqa: E402
from ._norm import LayerNorm  # noqa: E402
from ._operators import flops as _flops  # noqa: E402

__all__ = [
    "KVCache",
    "LayerNorm",
    "MultiheadAttention",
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
for _module_class in (LayerNorm, MultiheadAttention, TransformerEncoder, TransformerEncoderLayer):
    _module_class.__module__ = __name__

_huggingface.offer_attention()
_once_imported("torch.utils.flop_counter", _flops.register)
