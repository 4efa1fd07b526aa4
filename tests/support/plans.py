"""Descriptions and their plans, which need no GPU."""

import torch

from tileformer import _C
from tileformer._blocks.description import (
    Adapter,
    Attention,
    Block,
    Description,
    FeedForward,
    Norm,
    Projection,
    attentions,
    from_text,
    tensor_names,
)


def random_description(random, width, heads, hidden):
    """With the shape of each of its tensors. `random` is a `random.Random`."""
    shapes = {}
    is_plain = random.random() < 0.3  # none of the rarer options, so that the fastest steps show

    def now_and_then(share=0.3):
        return not is_plain and random.random() < share

    def named(shape, is_there=True):
        if is_there:
            shapes[f"tensor {len(shapes)}"] = shape
        return [*shapes][-1] if is_there else None

    def rate():
        return random.choice([0.0, 0.0, 0.25])

    def adapter(parts, outputs, inputs):
        rank = random.choice([1, 5, 16])
        names = named((rank, inputs)), named((outputs, rank))
        return Adapter(random.randrange(parts), *names, rank, random.choice([0.5, 1.0]), rate())

    def projection(outputs, inputs, parts=1, is_whole=True):
        each, transposed = outputs // parts, parts == 1 and is_whole and now_and_then(0.2)
        weights = [named((inputs, each) if transposed else (each, inputs)) for _ in range(parts)]
        missing = random.randrange(2) if parts > 1 and now_and_then() else None
        biases = [named((each,), p != missing) for p in range(parts * (random.random() < 0.7))]
        count = random.randint(1, 3) * ((is_whole or parts > 1) and now_and_then())
        adapters = tuple(adapter(parts, each, inputs) for _ in range(count))
        return Projection((*weights,), (*biases,), transposed, now_and_then(), adapters)

    def norm(size, has_weight, has_bias):
        return Norm(named((size,), has_weight), named((size,), has_bias), 1e-5)

    def attention(cross):
        is_affine, count = random.random() < 0.7, 2 * now_and_then(0.2)
        norms = tuple(norm(width // heads, is_affine, is_affine) for _ in range(count))
        first = projection(3 * width, width, random.choice([1, 3]), not (cross or norms))
        scale = 0.1 if now_and_then() else None
        return Attention(first, heads, rate(), projection(width, width), scale, cross, norms)

    def feed_forward():
        activation = random.choice(["relu", "gelu", "gelu_tanh", "silu", "quick_gelu"])
        return FeedForward(projection(hidden, width), activation, rate(), projection(width, hidden))

    def block(kind):
        branch = feed_forward() if kind == "f" else attention(kind == "c")
        scale = named((width,), norm_first and now_and_then())
        drop_path = 0.25 * (norm_first and now_and_then())
        own_norm = norm(width, random.random() < 0.8, random.random() < 0.8)
        return Block(own_norm, branch, rate(), scale, drop_path)

    order = random.choice(["af", "af", "af", "acf", "acf", "acf", "a", "c", "f", "fa", "ff", "fca"])
    norm_first, *flags = (random.random() < 0.5 for _ in range(3))
    description = Description(tuple(map(block, order)), norm_first, *flags)
    return description, {name: shapes[name] for name in tensor_names(description)}


def can_pack(description):
    return not any(block.drop_path for block in description.blocks)


def can_return_keys(description):
    return not any(attention.head_norms for attention in attentions(description))


def inner_widths(description, shapes):
    lasts = [block.branch.last for block in description.blocks]
    return [shapes[last.weights[0]][0 if last.transposed else 1] for last in lasts]


def saved_buffers(saved, input, descriptions, tensors, extras, starts, options):
    """By name, the bytes that the last block saved, given the arguments of `_C.run_layers`."""
    description, gpu = from_text(descriptions[0]), torch.cuda.get_device_properties(input.device)
    sides = input, input if extras[-1] is None else extras[-1]
    along, is_packed = int(description.batch_first), starts[0] is not None
    sizes = input.size(1 - along), *(side.size(along) for side in sides)
    sizes = (len(starts[0]) - 1, *options.longest) if is_packed else sizes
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
        [side.size(1) for side in sides] if is_packed else None,
    ).plan_forward(True)
    is_saved = [allocation[1] for allocation in plan.allocations()]
    buffers = [b for b in plan.buffers() if b[1] >= 0 and is_saved[b[1]]]
    return {name: saved[offset : offset + size] for name, _, offset, size in buffers}
