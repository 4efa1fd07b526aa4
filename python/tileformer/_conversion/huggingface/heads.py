"""Which positions of their layers' output transformers' own models go on to read.

`skip_padding` leaves zeros at padded positions, so it must not reach a model that reads them.
"""

import re
from typing import Literal

from torch import nn
from transformers import PreTrainedModel

Reads = Literal["real tokens", "first position", "padding"]

# By their names, and the first match holds. A base class leaves the head, and so the promise, to
# its user.
_READS: tuple[tuple[Reads, str], ...] = (
    # These take a mean, the last position, or whichever frames the caller has picked.
    ("padding", "(CLIP|Dinov2|Siglip)ForImageClassification"),
    ("padding", "GPT2ForSequenceClassification|Wav2Vec2ForPreTraining"),
    ("real tokens", ".*(Bert|Roberta|ViT|PreTrained|EncoderDecoder)Model"),
    ("real tokens", "(Camembert|DeiT|Electra|GPT2|MPNet|Wav2Vec2)Model|Dinov2Encoder"),
    ("real tokens", ".*For(MaskedLM|TokenClassification)|ElectraForPreTraining|GPT2LMHeadModel"),
    ("real tokens", "(Llama|Mistral|Mixtral|Phi3|Qwen2|Qwen3|Qwen3Moe|Gemma2)(Model|ForCausalLM)"),
    ("real tokens", "Gemma3TextModel|Gemma3ForCausalLM"),
    # A decoder reads the encoder's output under the encoder's mask.
    ("real tokens", "(M?Bart|Marian|Whisper)(Model|MTModel|Encoder|Decoder|DecoderWrapper)"),
    ("real tokens", "(M?Bart|Marian|Whisper)For(ConditionalGeneration|CausalLM)"),
    ("real tokens", "T5(Model|EncoderModel|Stack|ForConditionalGeneration)"),
    ("real tokens", "(M?Bart|T5)ForSequenceClassification"),  # at the last end-of-text token
    ("first position", ".*For(Image|Sequence)Classification"),
    ("first position", ".*For(MultipleChoice|NextSentencePrediction|PreTraining)"),
    ("first position", "DPR(Context|Question)?Encoder|Dinov2Model"),
    # Text is pooled at its first end-of-text token. That is real, unless it is also left padding.
    ("first position", "CLIP(Text|Vision)?Model(WithProjection)?"),
)


def what_it_reads(module: nn.Module) -> Reads:
    """A model that is not listed, such as one for question answering, is taken to read all."""
    if not isinstance(module, PreTrainedModel):
        return "real tokens"
    name = next(
        c for c in type(module).__mro__ if c.__module__.startswith("transformers.")
    ).__name__
    summary = getattr(getattr(module, "sequence_summary", None), "summary_type", "first")
    has_convolutions = name == "Wav2Vec2Model" and module.adapter is not None
    if summary != "first" or has_convolutions:
        return "padding"
    reads: Reads = next((kind for kind, names in _READS if re.fullmatch(names, name)), "padding")
    has_pooler = getattr(module, "pooler", None) is not None
    return "first position" if reads == "real tokens" and has_pooler else reads
