"""The kernels equal the reference, over random descriptions."""

import random

import pytest
import torch

from support import replay
from support.accuracy import assert_accurate, differentiate
from support.layers import PRECISIONS
from support.plans import random_description
from tileformer._blocks.call import Layers
from tileformer._blocks.description import Attention, FeedForward, projections, to_text
from tileformer._blocks.reference import Reference
from tileformer._ops.masks import Masks

pytestmark = pytest.mark.gpu


def smooth(description):
    """ReLU's gate flips on rounding. test_layer_accuracy.py replays it."""

    def without_relu(branch):
        is_relu = isinstance(branch, FeedForward) and branch.activation == "relu"
        return branch._replace(activation="silu") if is_relu else branch

    blocks = (block._replace(branch=without_relu(block.branch)) for block in description.blocks)
    return description._replace(blocks=tuple(blocks))


@pytest.mark.parametrize("seed", range(96))
def test_a_random_description(seed):
    draw = random.Random(seed)
    heads, head_size = draw.choice([2, 6]), draw.choice([20, 32, 64])
    width, batch, length = heads * head_size, draw.choice([3, 16]), draw.choice([37, 200])
    description, shapes = random_description(draw, width, heads, draw.choice([100, 512]))
    description, (dtype, autocast) = smooth(description), draw.choice([*PRECISIONS.values()])
    has_hopper = torch.cuda.get_device_capability() == (9, 0) and (autocast or dtype).itemsize == 2
    kind = draw.choice(["portable", "materialised", *["hopper"] * 2 * has_hopper])
    hidden = torch.rand(batch, 1, 1, length, device="cuda") < 0.5
    masks = Masks(draw.choice([None, hidden]), None, draw.random() < 0.3, draw.random() < 0.5)

    sizes = (batch, length) if description.batch_first else (length, batch)
    values = {"input": torch.randn(*sizes, width, device="cuda")}
    for name, shape in shapes.items():
        values[name] = torch.randn(shape, device="cuda") * (shape[-1] ** -0.5 if shape[1:] else 0.7)
    frozen = set(draw.sample([*values], draw.choice([0, 0, len(values) // 2])))
    if seed % 3 == 0 and any(isinstance(block.branch, Attention) for block in description.blocks):
        values["bias"] = torch.randn(1, draw.choice([1, heads]), length, length, device="cuda")
    # A key's bias has no gradient but rounding, so it is judged with the query's and the value's.
    biases = [p.biases for p in projections(description) if len(p.biases) > 1]
    frozen -= {names[-1] for names in biases}
    dropout_seed = replay.next_seed()

    def results(function, as_dtype):
        leaves = {
            n: v.to(dtype).to(as_dtype).requires_grad_(n not in frozen) for n, v in values.items()
        }
        x, tensors = leaves["input"], {name: leaves[name] for name in shapes}
        found = differentiate(
            function(x, tensors, masks._replace(general=leaves.get("bias"))), leaves
        )
        for names in biases:
            found[names[-1]] = torch.cat([found.pop(name) for name in names if name in found])
        return found

    def kernels(x, tensors, masks):
        texts, batch_first = [to_text(description)], description.batch_first
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            return Layers(texts, [[*tensors.values()]], batch_first, masks, kind).run(x)

    def reference(cast):
        return lambda x, tensors, masks: Reference(description, tensors, masks, cast, dropout_seed)(
            x
        )

    ours = results(kernels, dtype)
    peer, exact = results(reference(autocast), dtype), results(reference(None), torch.float64)
    assert_accurate(ours, peer, exact, autocast or dtype)
