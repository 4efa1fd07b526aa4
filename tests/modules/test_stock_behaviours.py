"""What PyTorch promises of these four modules, checked against formulas and invariants."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from support.layers import our_layer, padding_mask, randomised

CLOSE = {"atol": 2e-5, "rtol": 2e-5}


def attention_on(device, *arguments, **options):
    return randomised(tileformer.MultiheadAttention(*arguments, device=device, **options))


def by_formula(module, query, key, value, hidden):
    """For one sequence, in float64. `hidden` is [heads, queries, keys]."""
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    operands = zip((query, key, value), weights, module.in_proj_bias.chunk(3), strict=True)
    q, k, v = (x.double() @ weight.double().T + bias for x, weight, bias in operands)
    if module.bias_k is not None:
        k, v = torch.cat([k, module.bias_k[0]]), torch.cat([v, module.bias_v[0]])
    if module.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    q, k, v = (x.unflatten(1, (module.num_heads, -1)) for x in (q, k, v))
    scores = torch.einsum("qhn,khn->hqk", q, k) / module.head_dim**0.5
    hidden = F.pad(hidden, (0, len(k) - len(key)))
    probabilities = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    context = torch.einsum("hqk,khn->qhn", probabilities, v).flatten(1)
    return context @ module.out_proj.weight.double().T + module.out_proj.bias, probabilities


@pytest.mark.parametrize("add_bias_kv", [False, True])
@pytest.mark.parametrize("add_zero_attn", [False, True])
def test_attention_takes_each_sequence_and_head_with_its_own_mask(
    device, add_bias_kv, add_zero_attn
):
    module = attention_on(device, 24, 3, 0.0, True, add_bias_kv, add_zero_attn, 10, 7)
    sizes = (5, 2, 24), (8, 2, 10), (8, 2, 7)
    inputs = [torch.randn(size, device=device) for size in sizes]
    hidden, padding = torch.rand(2, 3, 5, 8, device=device) < 0.4, padding_mask([8, 3], 8, device)
    hidden[..., 0] = False
    masks = {"key_padding_mask": padding, "attn_mask": hidden.flatten(0, 1)}
    output, weights = module(*inputs, **masks, average_attn_weights=False)
    for index in range(2):
        sequence = [x[:, index] for x in inputs]
        expected = by_formula(module, *sequence, hidden[index] | padding[index])
        torch.testing.assert_close(
            (output[:, index], weights[index]), expected, check_dtype=False, **CLOSE
        )
        unbatched = module(*sequence, padding[index], attn_mask=hidden[index])
        torch.testing.assert_close(unbatched, (output[:, index], weights[index].mean(0)), **CLOSE)
    alone, no_weights = module(*inputs, **masks, need_weights=False)
    assert no_weights is None
    torch.testing.assert_close(alone, output, **CLOSE)


@pytest.mark.parametrize(
    "wrong",
    [
        {"query": (2, 4, 3, 8)},
        {"key": (4, 8), "value": (4, 8)},
        {"value": (4, 8)},
        {"key_padding_mask": (4,)},
        {"key_padding_mask": (3, 4, 1)},
        {"key_padding_mask": (3, 5)},
        {"attn_mask": (4,)},
        {"attn_mask": (3, 2, 4, 4)},
        {"attn_mask": (4, 5)},
        {"attn_mask": (5, 4, 4)},
        {"query": (4, 8), "key": (4, 8), "value": (4, 8), "attn_mask": (3, 4, 4)},
        {"query": (4, 8), "key": (4, 8), "value": (4, 8), "key_padding_mask": (1, 4)},
    ],
    ids=str,
)
def test_attention_refuses_wrong_shapes_with_stocks_exception(device, wrong):
    shapes = dict.fromkeys(["query", "key", "value"], (4, 3, 8)) | wrong
    arguments = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    with pytest.raises((AssertionError, RuntimeError)) as stocks:
        nn.MultiheadAttention(8, 2, device=device)(**arguments)
    with pytest.raises(stocks.type):
        attention_on(device, 8, 2)(**arguments)


@pytest.mark.parametrize("training", [False, True])
def test_attention_with_mixed_biases_one_head_and_an_empty_batch(device, training):
    module = attention_on(device, 6, 1, batch_first=True).train(training)
    x = torch.randn(2, 1, 6, device=device)
    module.in_proj_bias = None
    with torch.set_grad_enabled(training):
        output, weights = module(x, x, x)
        empty = module(x[:0], x[:0], x[:0])
    assert torch.equal(weights, torch.ones_like(weights))
    torch.testing.assert_close(output, module.out_proj(x @ module.in_proj_weight[12:].T), **CLOSE)
    assert [tensor.shape for tensor in empty] == [(0, 1, 6), (0, 1, 1)]


def test_a_layer_commutes_with_reordering_its_tokens_and_sequences(device):
    layer, x = our_layer(device), torch.randn(4, 70, 64, device=device)
    tokens, sequences = torch.randperm(70), torch.randperm(4)
    torch.testing.assert_close(
        layer(x[sequences][:, tokens]), layer(x)[sequences][:, tokens], **CLOSE
    )


def test_masks_that_hide_nothing_change_nothing(device):
    layer, x = our_layer(device), torch.randn(2, 9, 64, device=device)
    for dtype in (torch.bool, torch.float32):
        masks = (torch.zeros(shape, dtype=dtype, device=device) for shape in ((9, 9), (2, 9)))
        torch.testing.assert_close(layer(x, *masks), layer(x), **CLOSE)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_causal", [None, False, True])
def test_a_causal_stack_gives_a_prefix_the_same_results(device, is_causal, training):
    stack = tileformer.TransformerEncoder(our_layer(device), 3).train(training)
    x = torch.randn(2, 70, 64, device=device)
    mask = nn.Transformer.generate_square_subsequent_mask(70, device)
    with torch.set_grad_enabled(training):
        whole = stack(x, mask, is_causal=is_causal)
        prefix = stack(x[:, :33], mask[:33, :33], is_causal=is_causal)
    torch.testing.assert_close(whole[:, :33], prefix, **CLOSE)


@pytest.mark.parametrize(
    ("name", "function"),
    [("relu", F.relu), ("relu", nn.ReLU()), ("gelu", F.gelu), ("gelu", nn.GELU())],
)
def test_an_activation_may_be_a_name_a_function_or_a_module(device, name, function):
    named, given = (our_layer(device, activation=activation) for activation in (name, function))
    given.load_state_dict(named.state_dict())
    x = torch.randn(2, 9, 64, device=device)
    assert torch.equal(named(x), given(x))


def test_a_stack_takes_a_subclass_or_any_layer_and_ends_in_its_norm(device):
    class Doubling(tileformer.TransformerEncoderLayer):
        def forward(self, src, **masks):
            return 2 * super().forward(src, **masks)

    layer = Doubling(16, 2, dropout=0.0, batch_first=True, device=device)
    stack = tileformer.TransformerEncoder(layer, 2, nn.Tanh()).eval()
    x = torch.randn(2, 9, 16, device=device)
    with torch.no_grad():
        assert torch.equal(stack(x), layer(layer(x)).tanh())
    assert stack.layers[0].linear1.weight is not stack.layers[1].linear1.weight


@pytest.mark.parametrize("shape", [(7,), (5, 7), (3, 5, 7), (4, 3, 5, 7)], ids=str)
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_a_norm_gives_each_group_its_mean_and_deviation(device, shape, options):
    norm = tileformer.LayerNorm(shape, eps=0.0, device=device, **options)
    scale, shift = 1.0 if norm.weight is None else 1.7, 0.0 if norm.bias is None else -0.4
    for parameter, value in zip(norm.parameters(), (scale, shift), strict=False):
        nn.init.constant_(parameter, value)
    groups = norm(3 + 5 * torch.randn(4, 3, 5, 7, device=device)).flatten(-len(shape))
    deviation, mean = torch.std_mean(groups, -1, correction=0)
    assert (deviation - scale).abs().max() < 1e-5
    assert (mean - shift).abs().max() < 1e-5


def test_a_norm_of_a_constant_an_empty_batch_or_the_wrong_shape(device):
    norm = randomised(tileformer.LayerNorm(8, device=device))
    torch.testing.assert_close(norm(torch.full((8,), 1024.0, device=device)), norm.bias)
    norm(torch.empty(0, 3, 8, device=device)).sum().backward()
    assert not norm.weight.grad.any()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(torch.ones(8, 3, device=device))


@pytest.mark.filterwarnings("ignore:tileformer is using stock")
def test_gradcheck_in_float64(device, lenient):
    layer = our_layer(device, torch.float64, 4, 2, 6)
    x = torch.randn(2, 3, 4, device=device, dtype=torch.float64, requires_grad=True)
    padding = padding_mask([3, 2], 3, device)
    assert torch.autograd.gradcheck(lambda x: layer(x, None, padding, True), x)
