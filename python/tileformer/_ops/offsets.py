"""Checking the offsets of packed sequences, which the kernels take on trust."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# A model gives every layer the same offsets, and only the first waits for the GPU.
_passed = WeakIdKeyDictionary()


def check_offsets(starts: Tensor, tokens: int, longest: int | None, axis: str) -> int:
    """`axis` is "q" or "k". Returns `longest`, which is found if it is None."""
    state = None if starts.is_inference() else starts._version, tokens, longest
    if longest is not None and _passed.get(starts) == state:
        return longest
    on_host = starts.cpu()
    lengths = on_host.diff(prepend=torch.zeros_like(on_host[:1]))
    if on_host[0] != 0 or on_host[-1] != tokens or lengths.min() < 0:
        raise ValueError(
            f"cu_seqlens_{axis} is {on_host}, but must go from 0 to the number of tokens, "
            f"{tokens}, without falling"
        )
    found = int(lengths.max())
    if longest is not None and longest < found:
        raise ValueError(f"max_seqlen_{axis} is {longest}, but a sequence has {found} tokens")
    _passed[starts] = state
    return found if longest is None else longest
