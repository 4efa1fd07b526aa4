"""What an INT4 cache costs a pretrained model in perplexity, by KVCache's options."""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from tileformer.generation import HuggingFaceCache

PROMPT = 128  # tokens that open a window, and are not scored
CHUNK = 384
PROSE_TOPICS = ("execmodel", "objects", "naming", "exceptions", "types", "assignment", "calls")
FORMATS = [
    {"groups": 1, "rotate": False, "centre": False},
    {"groups": 4, "rotate": False, "centre": False},
    *({"groups": g, "rotate": True, "centre": c} for c in (False, True) for g in (1, 2, 4)),
]


def predictions(model: Any, window: Tensor, options: dict[str, Any] | None) -> Tensor:
    """Log probabilities after the prompt. Every key and value behind them comes from the cache."""
    if options is None:
        return model(window[None], use_cache=False).logits[0, PROMPT:].log_softmax(-1)
    # Later releases of transformers rename this argument, and **kwargs would swallow a wrong name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: HuggingFaceCache(model, len(window), **options)}
    model(window[None, :PROMPT], **cache, logits_to_keep=1)
    chunks = window[None, PROMPT:].split(CHUNK, dim=1)
    return torch.cat([model(c, **cache).logits[0].log_softmax(-1) for c in chunks])


def measure(model: Any, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Losses and KL divergences from the unquantised model: [1 + formats, scored tokens]."""
    losses, divergences = [], []
    with tqdm(total=len(windows) * (1 + len(FORMATS)), disable=None) as progress:
        for window in windows:
            for options in (None, *FORMATS):
                predicted = predictions(model, window[:-1], options)
                if options is None:
                    exact = predicted
                losses.append(F.nll_loss(predicted, window[PROMPT + 1 :], reduction="none"))
                divergences.append((exact.exp() * (exact - predicted)).sum(-1))
                progress.update()

    def by_format(rows: list[Tensor]) -> Tensor:
        return torch.stack(rows).unflatten(0, (len(windows), -1)).transpose(0, 1).flatten(1)

    return by_format(losses), by_format(divergences)


def print_table(losses: Tensor, divergences: Tensor) -> None:
    print("| Groups | Rotated | Centred | Perplexity | Lost, with its standard error | KL, nats |")
    print("|---|---|---|---|---|---|")
    print(f"| unquantised | | | {losses[0].mean().exp():.2f} | | |")
    for options, loss, divergence in zip(FORMATS, losses[1:], divergences[1:], strict=True):
        change = loss - losses[0]
        lost = f"{change.mean().expm1():.1%} ± {change.std() / len(change) ** 0.5:.1%}"
        flags = " | ".join("yes" if options[name] else "no" for name in ("rotate", "centre"))
        figures = f"{loss.mean().exp():.2f} | {lost} | {divergence.mean():.3f}"
        print(f"| {options['groups']} | {flags} | {figures} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/perplexity", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file (default: Python's reference)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=2, help="spread evenly over the text")
    arguments = parser.parse_args()
    if arguments.context <= PROMPT + 1 or arguments.windows < 1:
        parser.error(f"--context must be over {PROMPT + 1}, and --windows positive")
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else default_text()
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = torch.tensor(tokenizer.encode(text, verbose=False))
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    spacing = len(tokens) // arguments.windows
    if spacing <= arguments.context:
        needed = arguments.windows * (arguments.context + 1)
        parser.error(f"the text has {len(tokens)} tokens, but needs {needed}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = tokens.unfold(0, arguments.context + 1, spacing)[: arguments.windows]
    with torch.no_grad():
        losses, divergences = measure(model.to(device), windows.to(device))
    print(f"{arguments.model} on {device}, {losses.size(1)} tokens scored\n")
    print_table(losses, divergences)


def default_text() -> str:
    """Chapters of the language reference, which ships with Python, with paragraphs unwrapped."""
    paragraphs = "\n\n".join(topics[name] for name in PROSE_TOPICS).split("\n\n")
    return "\n\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


if __name__ == "__main__":
    main()
