"""A training step of Hugging Face's BERT-base, before and after `convert`.

Run it as `python -m benchmarks.huggingface`. The weights are random, so nothing is downloaded.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification

import tileformer

from .timing import race


def make_batch(batch: int, length: int, vocabulary: int, *, padded: bool) -> dict[str, Tensor]:
    """With `padded`, the lengths are spread evenly up to `length`, so half of it is padding."""
    lengths = torch.linspace(1 if padded else length, length, batch).round()[torch.randperm(batch)]
    return {
        "input_ids": torch.randint(vocabulary, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
        "labels": torch.randint(2, (batch,)),
    }


def training_step(model: nn.Module, batch: dict[str, Tensor]) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()

    return step


def check_agreement(models: dict[str, Any], batch: dict[str, Tensor]) -> None:
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        expected, *others = (model.eval()(**batch).logits.float() for model in models.values())
    for logits in others:
        torch.testing.assert_close(logits, expected, atol=0.05, rtol=0.05)
    for model in models.values():
        model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")

    torch.manual_seed(0)
    config = BertConfig(max_position_embeddings=max(512, arguments.length))
    config._attn_implementation = "sdpa"
    with torch.device("cuda"):
        stock = BertForSequenceClassification(config)
        batches = {
            padded: make_batch(arguments.batch, arguments.length, config.vocab_size, padded=padded)
            for padded in (False, True)
        }
    models = {
        "sdpa": stock,
        "convert": tileformer.convert(copy.deepcopy(stock)),
        "skip_padding": tileformer.convert(copy.deepcopy(stock), skip_padding=True),
    }
    print(
        f"BertForSequenceClassification, base, on {torch.cuda.get_device_name()}: forward and "
        f"backward under bfloat16 autocast, batch {arguments.batch}, length {arguments.length}"
    )
    for padded, batch in batches.items():
        with tileformer.strict():
            check_agreement(models, batch)
            seconds = race({name: training_step(model, batch) for name, model in models.items()})
        columns = (
            f"{name} {1e3 * s:.1f} ms ({seconds['sdpa'] / s:.2f}x)" for name, s in seconds.items()
        )
        print(f"{'half padding' if padded else 'no padding':14}" + "   ".join(columns), flush=True)


if __name__ == "__main__":
    main()
