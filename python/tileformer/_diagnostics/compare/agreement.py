"""Running both sides so that their results can be compared."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._dispatch.fp8 import IN_FP8
from ..explain import Report, Row, recorded_choices, report
from . import differences, padding, sides
from .differences import Worst
from .snapshot import Generators, Values
from .step import Step
from .tensors import on_host

_UNCONVERTED = "Nothing that this model ran could be converted."
_FP8 = (
    "FP8 keeps 4 significant bits, so it is expected to move a layer's results by several percent. "
    "The differences without it are those to judge the conversion by."
)


class Agreement:
    """Every run starts from the same values and the same generators, and has dropout off."""

    def __init__(self, step: Step, values: Values, generators: Generators) -> None:
        self._step, self._values, self._generators = step, values, generators
        self._by_eval = self._had_dropout = self._ran_fp8 = False
        self.notes: list[str] = []

    def measure(self, own: Sequence[sides.Side]) -> list[tuple[Worst, Worst | None]]:
        """For our side, and then for any without FP8: of the outputs, and of the gradients."""
        with sides.fast_path_off():
            outputs = self._compare_outputs(own[1:])
            stock, ours = self._gradients(sides.stock), self._gradients(sides.ours)
            gradients = [differences.of_gradients(ours, stock)]
            if gradients[0] is not None:
                self._note_non_finite("gradients", gradients[0], ours, stock)
            del ours  # so that the host holds two sides' at most
            gradients += [differences.of_gradients(self._gradients(s), stock) for s in own[1:]]
        self._note_fast_path(outputs[-1], own[-1])
        if self._ran_fp8:
            self.notes.append(_FP8)
        return list(zip(outputs, gradients, strict=True))

    def _compare_outputs(self, others: Sequence[sides.Side]) -> list[Worst]:
        stock = self._stock_outputs()
        if not stock:
            raise ValueError("the model returned no tensor, so there is nothing to compare")
        with self._on(sides.ours):
            with recorded_choices() as choices:
                ours = self._forward()
            rows = report(self._step.model, choices)
        self.notes[:0] = _path_notes(rows) if choices else self._unconverted_notes()
        self._ran_fp8 = any(IN_FP8 in row.reason for row in rows)
        self._find_real_tokens(ours, stock)
        worst = differences.of_outputs(ours, stock, self._step.real_tokens)
        if worst.name not in ours.keys() & stock.keys():
            self.notes.append(f"Only one side returned {worst.name}.")
        elif ours[worst.name].shape != stock[worst.name].shape:
            self.notes.append(f"The sides' shapes of {worst.name} differ.")
        self._note_non_finite("outputs", worst, ours, stock)
        real = self._step.real_tokens
        return [worst, *(differences.of_outputs(self._outputs(s), stock, real) for s in others)]

    def _unconverted_notes(self) -> list[str]:
        if not self._step.gpus:
            return [f"{_UNCONVERTED} Both sides ran on stock operators, and not on a GPU."]
        return [f"{_UNCONVERTED} The sides differ only where it calls tileformer itself."]

    def _stock_outputs(self) -> dict[str, Tensor]:
        """Also finds out what it takes to stop the model drawing random numbers."""
        outputs = self._outputs(sides.stock)
        self._values.restore()
        is_training = any(module.training for module in self._step.model.modules())
        if self._generators.has_torch_drawn() and is_training:
            self._by_eval = True
            outputs = self._outputs(sides.stock)
        if self._by_eval or self._had_dropout:
            how = "in eval mode" if self._by_eval else "with dropout off"
            self.notes.append(
                f"Random draws differ between the sides, so the differences were measured {how}. "
                "Time and memory are as the model trains."
            )
        if self._generators.has_torch_drawn():
            self.notes.append(
                "The model draws random numbers even in eval mode. Both sides had the same seed, "
                "but the differences may come from other draws."
            )
        return outputs

    def _find_real_tokens(self, ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> None:
        model = self._step.model
        if not any(vars(module).get("skip_padding") for module in model.modules()):
            return
        with self._on(sides.ours), sides.no_kernels():
            paddings = padding.watch(model)
            self._step.forward(self._step.prepare())
        if not paddings:
            return
        for name in filter(ours.__contains__, stock):
            real = padding.real_tokens(ours[name], stock[name], paddings)
            if real is not None and ours[name].shape == stock[name].shape:
                self._step.real_tokens[name] = real
        self.notes.append(
            "skip_padding is on, so the outputs' padded positions were left out. A large "
            "difference can mean that the model reads them, as pooling without the mask does."
        )

    def _note_fast_path(self, worst: Worst, side: sides.Side) -> None:
        """The differences are from stock's training path, but a user may have been on the other."""
        attentions = [m for m in self._step.model.modules() if isinstance(m, nn.MultiheadAttention)]
        if all(m.training for m in attentions) or not torch.backends.mha.get_fastpath_enabled():
            return
        ours, stock = self._outputs(side), self._outputs(sides.stock)
        fast = differences.of_outputs(ours, stock, self._step.real_tokens).difference
        if worst.difference >= 0 and not fast <= 4 * worst.difference + 1e-5:  # either may be NaN
            self.notes.append(
                f"Stock was timed on its eval fast path, whose outputs differ by {fast:.1e}. The "
                "table's difference is from its training path, which tileformer follows."
            )

    def _note_non_finite(
        self, kind: str, worst: Worst, ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]
    ) -> None:
        if worst.difference < torch.inf:
            return
        for side, tensors in (("Stock", stock), ("tileformer", ours)):
            if worst.name in tensors and not tensors[worst.name].isfinite().all():
                self.notes.append(f"{side}'s {kind} have NaN or inf, in {worst.name}.")

    @contextlib.contextmanager
    def _on(self, side: sides.Side) -> Iterator[None]:
        self._values.restore_again()
        self._generators.restore()
        with side(self._step.model):
            self._had_dropout = sides.turn_off_dropout(self._step.model, by_eval=self._by_eval)
            yield

    def _forward(self) -> dict[str, Tensor]:
        outputs = self._step.forward(self._step.prepare())
        self._step.look_for_reentrant_checkpoints(outputs.values())
        return {name: on_host(output) for name, output in outputs.items()}

    def _outputs(self, side: sides.Side) -> dict[str, Tensor]:
        with self._on(side):
            return self._forward()

    def _gradients(self, side: sides.Side) -> dict[str, Tensor]:
        if not torch.is_grad_enabled():
            return {}
        with self._on(side):
            inputs = self._step.prepare()
            self._step.run(inputs)
            leaves = inputs.leaves.items()
            return {name: on_host(leaf.grad) for name, leaf in leaves if leaf.grad is not None}


def _path_notes(rows: Report) -> list[str]:
    if all(row.path == "stock" for row in rows):
        return [f"Both sides ran on stock operators, because {rows[0].reason}."]
    counts = Counter((row.module, _path_note(row)) for row in rows)
    return [f"{count} x {module}, {path}" for (module, path), count in counts.items()]


def _path_note(row: Row) -> str:
    """Of the reason for a fast path, only what follows it about FP8."""
    is_fast = row.path in ("fused", "kernels")
    detail = row.reason.partition("; ")[2] if is_fast else row.reason
    return f"{row.path}: {detail}" if detail else row.path
