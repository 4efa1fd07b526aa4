"""What the ranks run. pytest imports this to name its tests, so it imports nothing slow."""

import dataclasses
from typing import NamedTuple


class Setting(NamedTuple):
    device: str
    backend: str
    ranks: int

    def __str__(self):
        return "-".join(map(str, self))


ON_THE_CPU = Setting("cpu", "gloo", 2)
SETTINGS = ON_THE_CPU, Setting("cuda", "gloo", 2), Setting("cuda", "nccl", 1)


@dataclasses.dataclass(frozen=True)
class Scenario:
    function: str  # in this folder, as "file.name"
    model: str  # for `models.stock_model`
    how: str = ""  # words, which are the function's own or `Run`'s

    def __str__(self):
        return "-".join([self.function.partition(".")[2], self.model, *self.how.split()])

    def has(self, word):
        return word in self.how.split()

    @property
    def launch(self):
        """On a GPU, each has processes of its own."""
        return self.function.partition(".")[0]

    def suits(self, setting):
        """transformers applies no plan to one rank."""
        return setting.ranks > 1 or self.function != "split.tp_plan"


def _each(function, *rows):
    return [Scenario(function, *row.split(" ", 1)) for row in rows]


# "late" is converted after it has been distributed. "lean" has `skip_padding` and `save_memory`.
_ALL = [
    *_each(
        "torch_nn.by_the_accuracy_rule",
        *(
            f"encoder {strategy} {precision} {lean}"
            for strategy in ("ddp", "by_layer", "by_child")
            for precision in ("", "bf16")
            for lean in ("", "lean")
        ),
    ),
    *_each(
        "data.fsdp2",
        *("Llama", "Llama late bf16", "Llama lora", "Llama lora late checkpointed bf16"),
        *("Llama fp8 bf16", "Llama fp8 late lora reentrant bf16", "Llama root_only"),
        *("Llama by_child late", "Llama wrapped late", "Llama kept offloaded", "Llama late lean"),
        *("Qwen3 late checkpointed bf16", "Gemma3Text", "Phi3 bf16", "Mixtral late", "GPT2 late"),
        *("Bert late lean", "Bert root_only lora", "ModernBert", "T5 late", "Bart checkpointed"),
        *("ViT bf16", "timm late", "Transformer late", "Block bf16"),
    ),
    *_each("data.reverted_after_fsdp2", "Llama", "Transformer", "timm"),
    *_each("data.checkpoints", "Llama", "Transformer"),
    *_each(
        "data.ddp",
        *("Llama", "Llama late lora reentrant", "Qwen3 fp8 checkpointed bf16", "Bert lean bf16"),
        *("T5", "timm", "Block"),
    ),
    *_each(
        "zero.zero",
        *("Llama stage1", "Llama stage1 fp8 lora bf16", "Bert stage1 unaligned bf16"),
        *("Llama stage2 unaligned", "Qwen3 stage2 fp8 checkpointed bf16", "T5 stage2 late"),
        *("Llama stage2 lora reentrant", "Transformer stage2"),
        *("Llama stage3", "Qwen3 stage3 lora reentrant bf16", "Gemma3Text stage3 late"),
        *("Bert stage3", "T5 stage3", "Transformer stage3", "Llama stage3 init"),
        *(
            "Llama stage3 leaves",
            "Llama stage3 init leaves late fp8 bf16",
            "Llama stage3 leaves lora reentrant",
        ),
    ),
    *_each(
        "frameworks.accelerator",
        *("Llama ddp bf16", "Llama fsdp2 late lora", "Qwen3 fsdp2 fp8 wrapped bf16"),
        *("Llama stage2 checkpointed bf16", "Llama stage3"),
    ),
    *_each(
        "frameworks.trainer",
        *("Llama ddp lora", "Llama fsdp2 checkpointed bf16", "Llama fsdp2 lora fp8 bf16"),
        *("Llama stage1", "Qwen3 stage2 lora fp8 bf16", "Llama stage3 reentrant"),
    ),
    *_each(
        "split.parallelize_module",
        *("Llama embedding", "Llama late checkpointed bf16", "Gemma2", "Bert", "Block"),
    ),
    *_each("split.tp_plan", "Llama bf16", "Qwen3", "Gemma3Text", "Phi3"),
    *_each(
        "split.context",
        *("Llama", "Llama late lora checkpointed", "Llama loaded hooked", "Llama fp8"),
        *("Qwen3 hooked as_sdpa", "GPT2", "Bert", "timm", "Transformer", "Block"),
    ),
    *_each("split.refusals", "Block"),
]
SCENARIOS = {str(scenario): scenario for scenario in _ALL}
