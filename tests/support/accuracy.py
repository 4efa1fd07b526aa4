"""The accuracy rule: against float64, at most twice stock's error, plus a floor."""

import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HALF_DTYPES = DTYPES[1:]


def short(value):
    """A readable test id."""
    return str(value).removeprefix("torch.").replace(" ", "")


@contextlib.contextmanager
def stock_training_path():
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def same_operators_off_the_gpu(device):
    """There both sides run PyTorch's attention, and its backends differ in accuracy."""
    return contextlib.nullcontext() if device == "cuda" else stock_training_path()


def assert_accurate(ours, stock, reference, precision, stock_reference=None):
    """Each argument maps names to tensors. Stock may have a reference of its own."""
    _judge_sizes(_error_sizes(ours, stock, reference, stock_reference or reference), precision)


def assert_accurate_on_average(draws, precision):
    """The rule on each error's mean over `draws`, which are as in `assert_accurate_over_draws`.

    Pretrained models' errors have heavy tails. There the largest of all draws is luck too: by that,
    PyTorch's default attention breaks the rule against its own math kernel.
    """
    each = [_error_sizes(*draw) for draw in draws]
    _judge_sizes({name: sum(s[name] for s in each) / len(each) for name in each[0]}, precision)


def _error_sizes(ours, stock, reference, stock_reference):
    """By tensor and norm: our error, stock's, and the reference itself."""
    assert ours.keys() == reference.keys()
    sizes = {}
    for name, exact in reference.items():
        assert ours[name].shape == exact.shape, name
        assert ours[name].dtype == stock[name].dtype, name
        if exact.numel() == 0:
            continue
        error = ours[name].double() - exact
        stock_error = stock[name].double() - stock_reference[name]
        for order in (torch.inf, 2):
            norms = [torch.linalg.vector_norm(t, order) for t in (error, stock_error, exact)]
            sizes[f"{name}, {order}-norm"] = torch.stack(norms)
    return sizes


def _judge_sizes(sizes, precision):
    floor = 2 * torch.finfo(precision).eps
    rows = torch.stack([*sizes.values()]).tolist() if sizes else []  # one sync, not dozens
    failures = [
        f"{name}: {own:.3g}; stock {stocks:.3g} of {scale:.3g}"
        for name, (own, stocks, scale) in zip(sizes, rows, strict=True)
        if not own <= 2 * stocks + floor * scale
    ]
    assert not failures, "inaccurate: " + "; ".join(failures)


def assert_accurate_over_draws(first, draw_again, precision):
    """`first` and each draw are `assert_accurate`'s results: ours, stock's, and a reference each.

    For a tensor of a few elements, the ratio of two rounding errors is luck. So results that break
    the rule are judged again, together with those from other values in the same shapes.
    """

    def judge(ours, stock, reference, stock_reference):
        assert_accurate(ours, stock, reference, precision, stock_reference)

    try:
        judge(*first)
    except AssertionError:
        sides = zip(first, *(draw_again() for _ in range(15)), strict=True)
        judge(*({name: torch.stack([r[name] for r in side]) for name in side[0]} for side in sides))


def output_gradient(output, index=0):
    """The same values at every precision."""
    generator = torch.Generator(output.device).manual_seed(1234 + index)
    values = torch.randn(output.shape, generator=generator, device=output.device)
    return values.bfloat16().half().to(output.dtype)


def differentiate(outputs, leaves):
    """The outputs and the gradients of the named leaves, by name."""
    outputs = [t for t in (outputs if isinstance(outputs, tuple) else [outputs]) if t is not None]
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    results = {f"output {i}": output.detach() for i, output in enumerate(outputs)}
    if leaves:
        upstream = [output_gradient(output, i) for i, output in enumerate(outputs)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results.update(zip(leaves, gradients, strict=True))
    return results


def run_function(function, tensors, cast=None):
    leaves = {name: t.detach().to(cast or t.dtype).requires_grad_() for name, t in tensors.items()}
    return differentiate(function(*leaves.values()), leaves)


def check_function(ours, stock, precision=None, **tensors):
    """Checks `ours(*tensors)` and every gradient by the rule, with `stock` as the peer."""
    results = run_function(ours, tensors)
    with stock_training_path():
        peer = run_function(stock, tensors)
        reference = run_function(stock, tensors, torch.float64)
    assert_accurate(results, peer, reference, precision or next(iter(tensors.values())).dtype)


def assert_identical(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name


def awkward(tensor):
    """The same values, with reversed and doubled strides, at an unaligned address."""
    sizes = tensor.shape[::-1]
    storage = tensor.new_zeros(2 * tensor.numel() + 1)[1::2]
    return storage.view(sizes).permute(*reversed(range(tensor.dim()))).copy_(tensor)


def unaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
