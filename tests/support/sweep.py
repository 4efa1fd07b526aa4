"""Runs a family under "eager" and under "tileformer", in each way that changes its masks."""

import copy
import inspect
import math
from typing import NamedTuple
from unittest import mock

import torch

from .families import ADJUSTMENTS, SIZES, VOCABULARY, tiny_model, twin
from .huggingface import transformers

LENGTH = 12
PADDING = 3
SAMPLES = 6400
FEATURES = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "hidden_size")
TOLERANCE = 1e-4  # of the largest logit
CACHES = ("cache", "past_key_values", "cache_params")


class Outcome(NamedTuple):
    verdict: str  # "matched", "ignored", "refused", "unknown name" or "not built"
    detail: str  # the error, or else the cases that "eager" cannot run


class Calls:
    """Each case gives logits, those of padded tokens too."""

    def __init__(self, task, device):
        self.task = task
        self.tokens, self.source = torch.randint(3, VOCABULARY - 1, (2, 2, LENGTH), device=device)
        self.sound = torch.randn(2, SAMPLES, device=device)
        self.ones = torch.ones_like(self.tokens)
        self.right = self.ones.clone()
        self.right[1, -PADDING:] = 0
        self.left = self.right.flip(1)

    def cases(self):
        return {
            "unpadded": lambda model: self.whole(model, None),
            "a mask of ones": lambda model: self.whole(model, self.ones),
            "left padding": lambda model: self.whole(model, self.left),
            "right padding": lambda model: self.whole(model, self.right),
            "logits_to_keep": lambda model: self.last(model, LENGTH),
            "logits_to_keep within the window": lambda model: self.last(model, 3),
            "a cache": lambda model: self.cached(model, None),
            "a cache and left padding": lambda model: self.cached(model, self.left),
            "a static cache": self.static,
        }

    def whole(self, model, mask):
        return self.call(model, 0, LENGTH, mask, use_cache=False).logits

    def last(self, model, length):
        return self.call(model, 0, length, None, logits_to_keep=2).logits

    def cached(self, model, mask, **cache):
        """A prompt and a step within the window, then a chunk and a step past it."""
        logits = []
        for start, stop in ((0, 3), (3, 4), (4, LENGTH - 1), (LENGTH - 1, LENGTH)):
            output = self.call(model, start, stop, mask, use_cache=True, **cache)
            name = next(name for name in CACHES if name in output)
            cache = {name: output[name]}
            logits.append(output.logits)
        return torch.cat(logits, 1)

    def static(self, model):
        """It has more keys than the prompt has queries."""
        name = next(name for name in CACHES if name in inspect.signature(model.forward).parameters)
        cache = transformers.StaticCache(model.config, max_cache_len=LENGTH + 4)
        if model.config.is_encoder_decoder:
            cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
        return self.cached(model, None, **{name: cache})

    def call(self, model, start, stop, mask, **options):
        tokens, seen = self.tokens[:, start:stop], None if mask is None else mask[:, :stop]
        if "decoder_input_ids" not in inspect.signature(model.forward).parameters:
            return model(input_ids=tokens, attention_mask=seen, **options)
        source = {"input_ids": self.source, "attention_mask": mask}
        if self.task == "speech":
            source = self._speech(model, mask)
        return model(**source, decoder_input_ids=tokens, decoder_attention_mask=seen, **options)

    def _speech(self, model, mask):
        own = getattr(model.config, "encoder_config", model.config)
        name, frames = "input_features", 2 * SIZES["max_source_positions"]
        if model.main_input_name in ("input_values", "inputs"):  # a waveform
            name, frames, shape = model.main_input_name, SAMPLES, (SAMPLES,)
        elif hasattr(model.config, "num_mel_bins"):
            shape = (own.num_mel_bins, frames)
        else:
            shape = (frames, next(getattr(own, size) for size in FEATURES if hasattr(own, size)))
        source = {name: self.sound[:, : math.prod(shape)].unflatten(1, shape)}
        if mask is not None:  # sound is always padded at its end
            lengths = mask.sum(1, keepdim=True) * frames // LENGTH
            source["attention_mask"] = (torch.arange(frames, device=mask.device) < lengths).long()
        return source


def _seeded(case, model):
    torch.manual_seed(0)  # a few models sample even in eval
    return case(model)


@torch.no_grad()
def compare(task, family, device):
    """Raises if the logits differ, or on any error that the manual does not give."""
    torch.manual_seed(0)
    cases, errors = Calls(task, device).cases(), []
    for adjustment in ADJUSTMENTS:
        try:
            eager = tiny_model(task, family, adjustment).to(device)
            # On a copy, since a call may rescale the weights.
            assert cases["unpadded"](copy.deepcopy(eager)).isfinite().all()
            break
        except Exception as error:
            errors.append(repr(error))
    else:
        return Outcome("not built", errors[0])
    try:
        ours = twin(eager)
    except KeyError as error:
        assert error.args == ("tileformer",)
        return Outcome("unknown name", repr(error))

    attend = mock.Mock(wraps=transformers.AttentionInterface()["tileformer"])
    left_out, refusal = [], None
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, tileformer=attend):
        for name, case in cases.items():
            try:
                expected = _seeded(case, eager)
            except Exception:
                left_out.append(name)
                continue
            try:
                logits = _seeded(case, ours)
            except ValueError as error:
                if 'attn_implementation="tileformer"' not in str(error):
                    raise
                refusal = str(error)
                continue
            assert logits.shape == expected.shape and logits.isfinite().all(), name
            known = expected.isfinite()  # a few "eager" models turn a padded sequence into NaN
            logits, expected = logits[known], expected[known]
            difference = (logits - expected).abs().max() / expected.abs().max()
            assert difference < TOLERANCE, f"{name}: the logits differ by {difference:.1e}"
    if refusal:
        return Outcome("refused", refusal)
    return Outcome("matched" if attend.called else "ignored", ", ".join(left_out))
