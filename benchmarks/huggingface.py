"""A training step of Hugging Face's BERT-base, before and after `convert`.

Run it as `python -m benchmarks.huggingface`. The weights are random, so nothing is downloaded.
"""

import argparse
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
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
    parameters = list(model.parameters())

    def step() -> None:
        for parameter in parameters:  # as an optimizer's zero_grad does
            parameter.grad = None
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()

    return step


@torch.no_grad()
def check_agreement(stock: nn.Module, ours: nn.Module, batch: dict[str, Tensor]) -> None:
    """Without dropout. Math attention spares the seconds in which cuDNN would build kernels."""
    with torch.autocast("cuda", torch.bfloat16):
        with sdpa_kernel(SDPBackend.MATH):
            expected = stock.eval()(**batch).logits
        torch.testing.assert_close(ours.eval()(**batch).logits, expected, atol=0.05, rtol=0)
    stock.train()
    ours.train()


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
    print(
        f"BertForSequenceClassification, base, on {torch.cuda.get_device_name()}: forward and "
        f"backward under bfloat16 autocast, batch {arguments.batch}, length {arguments.length}"
    )
    ours = copy.deepcopy(stock)
    for padded, batch in batches.items():
        tileformer.convert(ours, skip_padding=padded)
        with tileformer.strict():
            check_agreement(stock, ours, batch)
            steps = {"sdpa": training_step(stock, batch), "ours": training_step(ours, batch)}
            seconds = race(steps)
        print(
            f"{'half padding, skip_padding' if padded else 'no padding':28}"
            f"sdpa {1e3 * seconds['sdpa']:.1f} ms, converted {1e3 * seconds['ours']:.1f} ms: "
            f"{seconds['sdpa'] / seconds['ours']:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
