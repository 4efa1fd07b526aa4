"""What a pretrained model loses in perplexity to an INT4 cache, by KVCache's options, or to FP8."""

import argparse
import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import tileformer
from tileformer.generation import HuggingFaceCache

from .device import DEVICE, ON_GPU
from .precisions import fp8_accounts

PROMPT = 128  # tokens that open a window, and are not scored
CHUNK = 384
LONGEST_DEFAULT_CONTEXT = 2048
FP8_TOKENS = 16384  # in a call, since few tokens stay in 16 bits
PROSE_TOPICS = ("execmodel", "objects", "naming", "exceptions", "types", "assignment", "calls")
FORMATS = [
    {"groups": 1, "rotate": False, "centre": False},
    {"groups": 4, "rotate": False, "centre": False},
    *({"groups": g, "rotate": True, "centre": c} for c in (False, True) for g in (1, 2, 4)),
]


# Takes [batch, length] tokens, and returns log probabilities for those after the prompt.
Predictor = Callable[[Tensor], Tensor]


def predict(model: Any, tokens: Tensor, *, autocast: bool = False) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        logits = model(tokens, use_cache=False).logits
    return logits[:, PROMPT:].log_softmax(-1)


def predict_from_cache(model: Any, options: dict[str, Any], tokens: Tensor) -> Tensor:
    """Every key and value behind the predictions comes from the cache."""
    # Later releases of transformers rename this argument, and **kwargs would swallow a wrong name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: HuggingFaceCache(model, tokens.size(1), **options)}
    model(tokens[:, :PROMPT], **cache, logits_to_keep=1)
    chunks = tokens[:, PROMPT:].split(CHUNK, dim=1)
    return torch.cat([model(c, **cache).logits.log_softmax(-1) for c in chunks], dim=1)


def measure(predictors: Sequence[Predictor], batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Losses, and KL divergences from the first predictor: each [predictors, scored tokens]."""
    figures: list[list[Tensor]] = [[] for _ in predictors]
    with tqdm(total=len(batches) * len(predictors), disable=None) as progress:
        for batch in batches:
            for index, predictor in enumerate(predictors):
                predicted = predictor(batch[:, :-1]).flatten(0, 1)
                if index == 0:
                    exact = predicted
                loss = F.nll_loss(predicted, batch[:, PROMPT + 1 :].flatten(), reduction="none")
                figures[index].append(
                    torch.stack([loss, (exact.exp() * (exact - predicted)).sum(1)])
                )
                progress.update()
    losses, divergences = torch.stack([torch.cat(parts, dim=1) for parts in figures], dim=1)
    return losses, divergences


def print_table(labels: Sequence[str], losses: Tensor, divergences: Tensor, digits: int) -> None:
    """`labels` are the first cells of the header, and of each row."""
    print(f"{losses.size(1)} tokens scored\n")
    print(f"| {labels[0]} | Perplexity | Lost, with its standard error | KL, nats |")
    print("|---" * (labels[0].count("|") + 4) + "|")
    print(f"| {labels[1]} | {losses[0].mean().exp():.2f} | | |")
    for label, loss, divergence in zip(labels[2:], losses[1:], divergences[1:], strict=True):
        change = loss - losses[0]
        error = change.std() / len(change) ** 0.5
        lost = f"{change.mean().expm1():.{digits}%} ± {error:.{digits}%}"
        kl = f"{divergence.mean():.{digits + 2}f}"
        print(f"| {label} | {loss.mean().exp():.2f} | {lost} | {kl} |")


def report_caches(model: Any, windows: Tensor) -> None:
    predictors: list[Predictor] = [functools.partial(predict, model)]
    labels = ["Groups | Rotated | Centred", "unquantised | |"]
    for options in FORMATS:
        predictors.append(functools.partial(predict_from_cache, model, options))
        flags = " | ".join("yes" if options[name] else "no" for name in ("rotate", "centre"))
        labels.append(f"{options['groups']} | {flags}")
    print_table(labels, *measure(predictors, windows.split(1)), digits=1)


def report_fp8(model: Any, windows: Tensor) -> None:
    """Stock in float32, against ours under bfloat16 autocast, without and with `fp8`."""
    plain, fp8 = (_converted(model, fp8) for fp8 in (False, True))
    fewest_windows = math.ceil(FP8_TOKENS / (windows.size(1) - 1))
    batches = windows.tensor_split(max(1, len(windows) // fewest_windows))
    with torch.autocast(DEVICE, torch.bfloat16):
        accounts = fp8_accounts(fp8, batches[-1][:, :-1], use_cache=False)  # the smallest batch
    print("\n".join(f"{n} layers, {text}" for text, n in accounts.items()) or "No layer has FP8")
    predictors = [
        functools.partial(predict, m, autocast=m is not model) for m in (model, plain, fp8)
    ]
    labels = ["Precision", "float32", "bfloat16", "FP8"]
    print_table(labels, *measure(predictors, batches), digits=2)


def _converted(model: Any, fp8: bool) -> Any:
    """Its logits stay in float32. GPT-2's are near -100, where bfloat16 has steps of a half."""
    model = copy.deepcopy(model)
    head = model.get_output_embeddings()
    in_float32 = torch.autocast(DEVICE, enabled=False)(head.forward)
    head.forward = lambda hidden: in_float32(hidden.float())
    return tileformer.convert(model, fp8=fp8)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/perplexity", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file (default: Python's reference)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, help="tokens in a window")
    parser.add_argument("--windows", type=int, help="spread evenly over the text")
    parser.add_argument("--fp8", action="store_true", help="measure FP8, on bfloat16 weights")
    arguments = parser.parse_args()
    if arguments.context is not None and arguments.context <= PROMPT + 1:
        parser.error(f"--context must be over {PROMPT + 1}")
    if arguments.windows is not None and arguments.windows < 1:
        parser.error("--windows must be positive")
    if arguments.fp8 and not ON_GPU:
        parser.error("--fp8 needs a CUDA GPU, and PyTorch finds none")
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else default_text()
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = torch.tensor(tokenizer.encode(text, verbose=False))
        dtype = torch.bfloat16 if arguments.fp8 else torch.float32
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).float()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    positions = getattr(model.config, "max_position_embeddings", LONGEST_DEFAULT_CONTEXT)
    context = arguments.context or min(positions, LONGEST_DEFAULT_CONTEXT)
    count = arguments.windows or (math.ceil(FP8_TOKENS / context) if arguments.fp8 else 2)
    spacing = len(tokens) // count
    if spacing <= context:
        parser.error(f"the text has {len(tokens)} tokens, but needs {count * (context + 1)}")

    windows = tokens.unfold(0, context + 1, spacing)[:count]
    report = report_fp8 if arguments.fp8 else report_caches
    print(f"{arguments.model} on {DEVICE}")
    with torch.no_grad():
        report(model.to(DEVICE), windows.to(DEVICE))


def default_text() -> str:
    """Chapters of the language reference, which ships with Python, with paragraphs unwrapped."""
    paragraphs = "\n\n".join(topics[name] for name in PROSE_TOPICS).split("\n\n")
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


if __name__ == "__main__":
    main()
