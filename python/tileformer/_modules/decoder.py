"""`nn.TransformerDecoder`, which syncs with the host only where it needs the answer."""

from torch import Tensor, nn
from torch.fx import Proxy

from .._dispatch.interception import DECODER_FORWARD
from .._dispatch.padding import can_pack
from .._dispatch.patches import forwards
from .._dispatch.paths import is_left_to_stock
from .._runtime.internals import member
from .._runtime.tracing import can_leave_graph, outside_graph, record_call, scripted_as
from .decoder_layer import MEMORY, TARGET, TransformerDecoderLayer, is_nested
from .replacement import IN_A_LAYER, turn_on_in_parts
from .running import Side, has_padding, pack_and_run
from .stacks import all_layers_skip, any_layer_packs, fuse_stack, looks_causal

_PLAIN_LAYERS = forwards(TransformerDecoderLayer)


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder`, with the same arguments and `state_dict`.

    `skip_padding`, `save_memory` and `fp8` are turned on in its layers, as by `convert`.
    """

    def __init__(
        self,
        decoder_layer: nn.TransformerDecoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        *,
        skip_padding: bool = False,
        save_memory: bool = False,
        fp8: bool = False,
    ) -> None:
        super().__init__(decoder_layer, num_layers, norm)
        options = {"skip_padding": skip_padding, "save_memory": save_memory, "fp8": fp8}
        turn_on_in_parts(self.layers, IN_A_LAYER, options)

    def _call_layers(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """One after the other. TorchScript compiles this in place of `forward`."""
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=False if tgt_is_causal is None else tgt_is_causal,
                memory_is_causal=memory_is_causal,
            )
        if self.norm is not None:
            tgt = self.norm(tgt)
        return tgt

    @scripted_as(_call_layers)
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        tensors = tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        hints = tgt_is_causal, memory_is_causal
        if isinstance(tgt, Proxy) or isinstance(memory, Proxy):
            return record_call(self, TransformerDecoder, *tensors, *hints)
        if is_left_to_stock(self, TransformerDecoder, DECODER_FORWARD, tgt):
            return nn.TransformerDecoder.forward(self, *tensors, *hints)
        if tgt_is_causal is None:
            tgt_is_causal = looks_causal(self, _PLAIN_LAYERS, tgt_mask)
        own = Side(*TARGET, tgt, tgt_key_padding_mask, tgt_mask, bool(tgt_is_causal))
        other = Side(*MEMORY, memory, memory_key_padding_mask, memory_mask, bool(memory_is_causal))
        packs = has_padding(own, other) and any_layer_packs(self, tgt)
        if packs and can_leave_graph():
            return outside_graph(TransformerDecoder.forward, self, *tensors, *hints)
        is_one_call = not is_nested(memory) and (
            not packs or (all_layers_skip(self) and can_pack())
        )
        fused = fuse_stack(self, _PLAIN_LAYERS, own, other) if is_one_call else None
        if fused is None:
            return self._call_layers(*tensors, own.is_causal, other.is_causal)
        output = pack_and_run(self, fused, own, other) if packs else fused.run(tgt)
        norm = member(self, "norm")
        return output if norm is None else norm(output)
