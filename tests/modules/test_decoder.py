"""`nn.Transformer` and `nn.TransformerDecoderLayer`, whose children `convert` reaches."""

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import stock_training_path
from support.layers import PRECISIONS, check_module, converted, padding_mask, randomised

OPTIONS = {"dim_feedforward": 96, "dropout": 0.0, "activation": "gelu"}


def causal(length, device):
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-fp16"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_whole_transformer(device, precision, norm_first):
    if device == "cpu" and precision != "fp32":
        pytest.skip("the kernels' precisions")
    dtype, autocast = PRECISIONS[precision]
    model = nn.Transformer(64, 4, 1, 2, norm_first=norm_first, device=device, **OPTIONS)
    source, target = (torch.randn(n, 3, 64, device=device, dtype=dtype) for n in (70, 33))
    padding = padding_mask([70, 9, 41], 70, device)
    check_module(
        randomised(model).to(dtype),
        source,
        target,
        autocast=autocast,
        tgt_mask=causal(33, device),
        src_key_padding_mask=padding,
        memory_key_padding_mask=padding,
    )


def test_inference_with_padding(device):
    stock = randomised(nn.Transformer(64, 4, 2, 1, batch_first=True, device=device, **OPTIONS))
    source, target = (torch.randn(3, length, 64, device=device) for length in (20, 7))
    padding = padding_mask([18, 9, 3], 20, device)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        output = converted(stock.eval())(source, target, **masks)
        with stock_training_path():
            torch.testing.assert_close(output, stock(source, target, **masks), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_decoder_layers_attention_and_norms_are_on_the_kernels():
    layer = tileformer.convert(nn.TransformerDecoderLayer(64, 4, device="cuda", **OPTIONS))
    target, memory = (torch.randn(length, 3, 64, device="cuda") for length in (7, 20))
    report = tileformer.explain(layer, target, memory, causal(7, "cuda"), tgt_is_causal=True)
    assert {row.name: (row.path, row.attention) for row in report} == {
        "": ("composed", ""),
        **dict.fromkeys(["self_attn", "multihead_attn"], ("kernels", "portable")),
        **dict.fromkeys(["norm1", "norm2", "norm3"], ("kernels", "")),
    }
