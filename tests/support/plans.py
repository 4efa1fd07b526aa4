"""Descriptions and their plans, which need no GPU."""

import torch

from tileformer import _C
from tileformer._blocks.description import (
    Attention,
    Block,
    Description,
    FeedForward,
    Norm,
    Projection,
    from_text,
    tensor_names,
)


def random_description(random, width, heads, hidden):
    """With the shape of each of its tensors. `random` is a `random.Random`."""
    shapes = {}

    def named(shape, is_there=True):
        if is_there:
            shapes[f"tensor {len(shapes)}"] = shape
        return [*shapes][-1] if is_there else None

    def projection(outputs, inputs, parts=1):
        weights = tuple(named((outputs // parts, inputs)) for _ in range(parts))
        count = parts * (random.random() < 0.7)
        return Projection(weights, tuple(named((outputs // parts,)) for _ in range(count)))

    def rate():
        return random.choice([0.0, 0.0, 0.25])

    def attention(parts):
        return Attention(
            projection(3 * width, width, parts), heads, rate(), projection(width, width)
        )

    def feed_forward():
        activation = random.choice(["relu", "gelu", "gelu_tanh", "silu"])
        return FeedForward(projection(hidden, width), activation, rate(), projection(width, hidden))

    def block(branch):
        weight, bias = (named((width,), random.random() < 0.8) for _ in range(2))
        return Block(Norm(weight, bias, 1e-5), branch, rate())

    order = random.choice(["af", "af", "af", "af", "a", "f", "fa", "ff"])
    branches = [attention(random.choice([1, 3])) if b == "a" else feed_forward() for b in order]
    flags = (random.random() < 0.5 for _ in range(3))
    description = Description(tuple(map(block, branches)), *flags)
    return description, {name: shapes[name] for name in tensor_names(description)}


def inner_widths(description, shapes):
    return [shapes[block.branch.last.weights[0]][1] for block in description.blocks]


def saved_buffers(saved, input, descriptions, tensors, masks, starts, options):
    """By name, the bytes that the last block saved, given the arguments of `_C.run_layers`."""
    description, gpu = from_text(descriptions[0]), torch.cuda.get_device_properties(input.device)
    sizes = input.shape[:2] if description.batch_first else input.shape[1::-1]
    sizes = sizes if starts is None else (len(starts) - 1, options.longest)
    shapes = dict(zip(tensor_names(description), (t.shape for t in tensors[0]), strict=True))
    plan = _C.Problem(
        descriptions[0],
        (*sizes, input.size(2)),
        inner_widths(description, shapes),
        input.dtype,
        [tensor.dtype for tensor in tensors[0]],
        options,
        10 * gpu.major + gpu.minor,
        gpu.multi_processor_count,
        0,
        None if starts is None else input.size(1),
    ).plan_forward(True)
    is_saved = [allocation[1] for allocation in plan.allocations()]
    buffers = [b for b in plan.buffers() if b[1] >= 0 and is_saved[b[1]]]
    return {name: saved[offset : offset + size] for name, _, offset, size in buffers}
