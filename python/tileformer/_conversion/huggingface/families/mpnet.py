"""MPNet. Its attention is its own: it adds a position bias, and the masks of "eager"."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mpnet import modeling_mpnet as mpnet

from ...._dispatch.patches import unpatched
from ...._dispatch.readback import read_once
from ...._ops.masks import Masks
from ...._runtime.internals import unexpanded
from ...._runtime.tensors import KERNEL_DTYPES, can_read_back
from ..attention import as_added
from ..call import UNUSUAL, Call
from ..family import Attends, Family, Join, paths
from ..layer import Layer
from .shared import BERT_FEEDS, sized

_COMPUTE_BIAS = unpatched(mpnet.MPNetEncoder.compute_position_bias)
_BUCKET: Any = unpatched(mpnet.MPNetEncoder.relative_position_bucket)


class MPNetLayer(Layer, mpnet.MPNetLayer):
    family = Family(
        mpnet.MPNetLayer,
        sized(mpnet.MPNetConfig),
        {
            "attention": mpnet.MPNetAttention,
            "attention.attn": mpnet.MPNetSelfAttention,
            "intermediate": mpnet.MPNetIntermediate,
            "output": mpnet.MPNetOutput,
        },
        [
            Attends(
                "attention.attn",
                paths("attention.attn", "q", "k", "v"),
                "attention.attn.o",
                "attention.attn.dropout",
                Join("attention.LayerNorm", "attention.dropout"),
                scale=None,
            ),
            BERT_FEEDS,
        ],
        serves=["position_bias"],
        returns_tuple=True,
    )

    def _read_call(self, x: Tensor, arguments: dict[str, Any]) -> Call | str:
        mask, bias = arguments.get("attention_mask"), arguments.get("position_bias")
        if x.dim() != 3 or not all(added is None or _fits(added, x) for added in (mask, bias)):
            return UNUSUAL
        if bias is not None and bias.stride(0) == 0:
            bias = unexpanded(bias)
        padding = None
        if mask is not None and mask.size(0) == x.size(0) and can_read_back(mask):
            padding = read_once(self, mask, lambda: _as_padding(mask), "rows")
        if mask is not None and padding is None:
            bias = mask if bias is None else bias + mask
        return Call(Masks(padding, bias, False, True))


class MPNetEncoder(mpnet.MPNetEncoder):
    def compute_position_bias(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """transformers copies it for each sequence. Every layer would read and write them all."""
        compute = super().compute_position_bias
        if args or kwargs or mpnet.MPNetEncoder.compute_position_bias is not _COMPUTE_BIAS:
            return compute(x, *args, **kwargs)
        return compute(x[:1]).expand(x.size(0), -1, -1, -1)

    @staticmethod
    def relative_position_bucket(relative_position: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """transformers works out each pair's on the CPU, which can take longer than the layers."""
        bucket, distances = mpnet.MPNetEncoder.relative_position_bucket, relative_position
        is_on_host = (
            distances.is_cpu and distances.dtype is torch.int64 and can_read_back(distances)
        )
        if bucket is _BUCKET and is_on_host and distances.numel():
            least, most = map(int, distances.aminmax())
            if most - least < distances.numel():
                each_once = torch.arange(least, most + 1, device="cpu")
                return bucket(each_once, *args, **kwargs).take(distances - least)
        return bucket(distances, *args, **kwargs)


def _fits(added: Any, x: Tensor) -> bool:
    is_float = isinstance(added, Tensor) and added.dtype in KERNEL_DTYPES
    return is_float and added.dim() == 4 and added.size(3) == x.size(1)


def _as_padding(mask: Tensor) -> Tensor | None:
    """[batch, 1, 1, keys], in which True keeps, if the mask hides those keys and says no more."""
    keeps = mask[:, :1, :1] == 0
    is_padding = mask.eq(as_added(keeps, mask.dtype)).all() & keeps.any(3).all()
    return keeps if not mask.requires_grad and is_padding else None
