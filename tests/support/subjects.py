"""One of each thing that has an autograd function, beside its stock twin."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from tileformer import functional as TF

from .layers import padding_mask, randomised, stock_decoder_layer, stock_layer

SHAPE = (3, 10, 32)  # of the input


class Call(nn.Module):
    """`function(module, x)`, which goes on calling a copy's own module."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, x):
        return self.function(self.module, x)


def padding_for(x):
    return padding_mask([10, 3, 6], 10, x.device).roll(2, 1)


def real_tokens(layer, x):
    padding = padding_for(x)
    return layer(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0.0)


def learned_mask(layer, x):
    bias = layer.linear2.bias[:10, None] * layer.linear1.bias[:10]
    return layer(x.transpose(0, 1), bias).transpose(0, 1)


def decoded(layer, x):
    padding = padding_for(x)
    output = layer(x, x[:, 3:].flip(2), None, None, padding, padding[:, :7])
    return output.masked_fill(padding[..., None], 0.0)


def with_weights(attention, x):
    output, weights = attention(x, x[:, :7], x[:, 3:], padding_for(x)[:, :7])
    return output + weights.square().sum(-1, keepdim=True)


def single_kernels(linear, x):
    q, k, v = TF.transform_0213(TF.linear(x, linear.weight), 4, 3, linear.bias)
    probs = TF.softmax(TF.attention_scores(q, k, 0.25), -1)
    kept = ~padding_for(x)[:, None, None]
    grouped = TF.scaled_dot_product_attention(q, k[:, :2], v[:, :2], kept, enable_gqa=True)
    return TF.transform4d_0213(TF.attention_context(probs, v) + grouped)


def single_operators(linear, x):
    q, k, v = linear(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    probs = F.softmax(0.25 * q @ k.mT, -1).to(q.dtype)
    kept = ~padding_for(x)[:, None, None]
    k2, v2 = (t[:, :2].repeat_interleave(2, 1) for t in (k, v))
    context = probs @ v + F.scaled_dot_product_attention(q, k2, v2, kept)
    return context.transpose(1, 2).flatten(2)


def _layer(device, **options):
    return stock_layer(device, width=32, hidden=48, **options)


def _decoder(device, p):
    return Call(stock_decoder_layer(device, width=32, hidden=48, dropout=p), decoded)


def _hooked(layer):
    layer.linear1.register_forward_hook(lambda *_: None)
    return layer


_STOCK = {
    "post-norm": lambda device, p: _layer(device, dropout=p),
    "pre-norm": lambda device, p: _layer(device, dropout=p, norm_first=True, bias=False),
    "save_memory": lambda device, p: _layer(device, dropout=p, activation=nn.SiLU()),
    "skip_padding": lambda device, p: Call(_layer(device, dropout=p), real_tokens),
    "learned mask": lambda device, p: Call(
        _layer(device, dropout=p, batch_first=False), learned_mask
    ),
    "decoder": _decoder,
    "packed decoder": _decoder,
    "composed": lambda device, p: _hooked(_layer(device, dropout=p)),
    "norm": lambda device, p: randomised(nn.LayerNorm(32, device=device)),
    "weights": lambda device, p: Call(
        randomised(nn.MultiheadAttention(32, 4, p, batch_first=True, device=device)), with_weights
    ),
    "functional": lambda device, p: Call(nn.Linear(32, 96, device=device), single_operators),
}
SUBJECTS = [*_STOCK]


def twins(name, device, dropout=0.0):
    """Stock's and ours, which take a tensor of `SHAPE` and return one."""
    stock = _STOCK[name](device, dropout)
    if name == "functional":
        return stock, Call(copy.deepcopy(stock.module), single_kernels)
    options = {"skip_padding": name in ("skip_padding", "packed decoder")}
    options["save_memory"] = name == "save_memory"
    return stock, tileformer.convert(copy.deepcopy(stock), **options)


def tokens(device, dtype=torch.float32):
    return torch.randn(SHAPE, device=device, dtype=dtype, requires_grad=True)
