"""Trains a small encoder or a small Llama on several processes, with DDP or FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py \\
        --model llama --strategy fsdp

The encoder learns to reverse sequences of random tokens, and the Llama, which needs transformers,
to repeat them. Without a GPU it runs on the CPU.
"""

import argparse
import gc
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tileformer

VOCABULARY, LENGTH, WIDTH, BATCH = 16, 8, 64, 32


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(
            *(
                tileformer.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
                for _ in range(2)
            )
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions))


def llama() -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 4 * WIDTH}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    others = {"initializer_range": 0.05, "use_cache": False}
    config = AutoConfig.for_model("llama", **sizes, **counts, **others)
    return tileformer.convert(AutoModelForCausalLM.from_config(config))  # or from_pretrained


def predict(model: nn.Module, kind: str, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the tokens that they should give."""
    if kind == "encoder":
        return model(tokens), tokens.flip(1)
    return model(torch.cat([tokens, tokens[:, :-1]], 1)).logits[:, -LENGTH:], tokens


def join_group() -> torch.device:
    """NCCL needs a GPU for each process. Where there are fewer, gloo lets processes share them."""
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def distribute(model: Any, strategy: str, device: torch.device) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    layers = model.layers if isinstance(model, Reverser) else model.model.layers
    for module in (*layers, model):  # a layer that is sharded whole stays fused
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)  # the same weights everywhere
    model = llama() if arguments.model == "llama" else Reverser()
    model = distribute(model.to(device), arguments.strategy, device)
    torch.manual_seed(1 + dist.get_rank())  # but other data and dropout masks
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    use_autocast = device.type == "cuda" and arguments.strategy == "ddp"
    for step in range(1, arguments.steps + 1):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
            logits, targets = predict(model, arguments.model, tokens)
        loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step in (1, arguments.steps) or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.3f}")
    if arguments.checkpoint:
        checkpoint.save(get_model_state_dict(model), checkpoint_id=arguments.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains tileformer layers under torchrun.")
    parser.add_argument("--model", choices=["encoder", "llama"], default="encoder")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", help="a folder for weights, which stock layers load too")
    arguments = parser.parse_args()

    train(arguments, join_group())
    # The model must go before the group. As its last owner, DDP would wait for gloo's threads
    # while holding the GIL, which they may need.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
