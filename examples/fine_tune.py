"""Fine-tunes a Hugging Face causal language model on a text file, with tileformer's layers."""

import argparse
import dataclasses
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tileformer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOOTHING_STEPS = 20  # one batch's loss is noisy
UNTIMED_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Run:
    losses: Tensor
    step_seconds: float

    def smoothed(self) -> Tensor:
        return self.losses.unfold(0, min(SMOOTHING_STEPS, len(self.losses)), 1).mean(1)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="plain text (default: Python's help topics)")
    add("--encoding", default="utf-8-sig", help="of the file (default: UTF-8)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--lora", action="store_true", help="train adapters alone; needs peft")
    add("--compare", action="store_true", help="also train stock, from the same start")
    add("--steps", type=positive, default=300)
    add("--batch", type=positive, default=4, help="sequences in a step")
    add("--context", type=positive, default=512, help="tokens in a sequence")
    add("--learning-rate", type=float, help="default: 2e-5, or 2e-4 with --lora")
    add("--output", type=Path, help="a folder for the trained model, or its adapters")
    return parser


def read_text(file: Path | None, encoding: str) -> str:
    if file is None:
        return "".join(topics.values())
    advice = "name its encoding, as in --encoding utf-16 or --encoding cp1252"
    try:
        text = file.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"cannot read {file}: {error}; {advice}") from error
    if "\0" in text:
        raise ValueError(f"{file} has zero bytes; if it is plain text, {advice}")
    return text


def draw_batches(text: str, tokenizer: Any, options: argparse.Namespace) -> Tensor:
    """[steps, batch, context] tokens, from random places in the text."""
    limit = getattr(AutoConfig.from_pretrained(options.model), "max_position_embeddings", None)
    if not 2 <= options.context <= (limit or options.context):
        raise ValueError(f"--context is {options.context}, but this model takes 2 to {limit}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.context:
        raise ValueError(
            f"{options.file} has {len(tokens)} tokens, fewer than --context, {options.context}"
        )
    windows, generator = tokens.unfold(0, options.context, 1), torch.Generator().manual_seed(0)
    batches = windows[
        torch.randint(len(windows), (options.steps, options.batch), generator=generator)
    ]
    print(f"{len(tokens)} tokens, each seen {batches.numel() / len(tokens):.2f} times on average")
    return batches.to(DEVICE)


def load(options: argparse.Namespace) -> Any:
    """The same weights on every call, the adapters' too."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if options.lora and DEVICE == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    if options.lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
    return model.to(DEVICE).train()


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def print_paths(model: Any, batch: Tensor) -> None:
    with mixed_precision(), torch.no_grad():
        rows = tileformer.explain(model, batch, use_cache=False)
    for (module, path, reason), count in Counter(
        (r.module, r.path, r.reason) for r in rows
    ).items():
        print(f"{count} x {module}: {path}, because {reason}")


def synchronised_time() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(name: str, model: Any, batches: Tensor, rate: float) -> Run:
    steps, parameters = len(batches), [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    losses, untimed = torch.zeros(steps, device=DEVICE), min(UNTIMED_STEPS, steps - 1)
    for step, batch in enumerate(batches):
        if step == untimed:
            started = synchronised_time()
        with mixed_precision():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()
        if (step + 1) % SMOOTHING_STEPS == 0 or step + 1 == steps:
            recent = losses[: step + 1][-SMOOTHING_STEPS:].mean()
            print(f"{name:>10}  step {step + 1:>5}  loss {recent:.4f}", flush=True)
    run = Run(losses.cpu(), (synchronised_time() - started) / (steps - untimed))
    print(f"{name:>10}  {1000 * run.step_seconds:.1f} ms a step")
    return run


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        text = read_text(options.file, options.encoding)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        batches = draw_batches(text, tokenizer, options)
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
        model = load(options)
    except (OSError, ValueError, LookupError, ImportError) as error:
        parser.error(str(error))
    rate = options.learning_rate or (2e-4 if options.lora else 2e-5)

    tileformer.convert(model)
    print_paths(model, batches[0])
    ours = train("tileformer", model, batches, rate)
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
    if options.compare:
        del model
        stock = train("stock", load(options), batches, rate)
        gap = (ours.smoothed() / stock.smoothed() - 1).abs().max()
        print(f"Averaged over {SMOOTHING_STEPS} steps, the losses differ by at most {gap:.3%}.")
        print(f"tileformer trains {stock.step_seconds / ours.step_seconds:.2f} times as fast.")


if __name__ == "__main__":
    main()
