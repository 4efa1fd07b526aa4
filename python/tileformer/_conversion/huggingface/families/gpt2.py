"""GPT-2. A call with `encoder_hidden_states` goes to the children."""

from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.pytorch_utils import Conv1D

from ...._dispatch.patches import forwards
from ..family import Attends, Family, Feeds, Join
from ..layer import Layer


class GPT2Block(Layer, gpt2.GPT2Block):
    family = Family(
        gpt2.GPT2Block,
        lambda width, heads, hidden: gpt2.GPT2Config(n_embd=width, n_head=heads, n_inner=hidden),
        {"attn": gpt2.GPT2Attention, "mlp": gpt2.GPT2MLP},
        [
            Attends(
                "attn",
                ("attn.c_attn",),
                "attn.c_proj",
                "attn.attn_dropout.p",
                Join("ln_1", "attn.resid_dropout"),
            ),
            Feeds(("mlp.c_fc",), "mlp.act", "mlp.c_proj", Join("ln_2", "mlp.dropout")),
        ],
        norm_first=True,
        linears=forwards(Conv1D),
        transposed=True,
        is_decoder=True,
    )
