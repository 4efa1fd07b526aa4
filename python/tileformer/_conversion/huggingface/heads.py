"""Which positions of an encoder's output transformers' own models go on to read.

`skip_padding` leaves zeros at padded positions, so it must not reach a model that reads them.
"""

from typing import Literal

from torch import nn
from transformers import PreTrainedModel

Reads = Literal["real tokens", "first position", "padding"]

# By the ends of their names. A base class leaves the head, and so the promise, to its user.
_READ_REAL_TOKENS = (
    "BertModel",
    "RobertaModel",
    "ViTModel",
    "PreTrainedModel",
    "EncoderDecoderModel",
    "ForMaskedLM",
    "ForTokenClassification",
)
_READ_FIRST_POSITION = (
    "ForImageClassification",
    "ForMultipleChoice",
    "ForNextSentencePrediction",
    "ForPreTraining",
    "ForSequenceClassification",
    "DPREncoder",
    "DPRContextEncoder",
    "DPRQuestionEncoder",
)


def what_it_reads(module: nn.Module) -> Reads:
    """A model that is not listed, such as one for question answering, is taken to read all."""
    if not isinstance(module, PreTrainedModel):
        return "real tokens"
    name = next(
        c for c in type(module).__mro__ if c.__module__.startswith("transformers.")
    ).__name__
    if name.endswith(_READ_REAL_TOKENS):
        return "real tokens" if getattr(module, "pooler", None) is None else "first position"
    return "first position" if name.endswith(_READ_FIRST_POSITION) else "padding"
