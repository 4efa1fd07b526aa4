"""A pass that repeats is replayed as a graph, and nobody can tell but by its speed."""

import copy
import ctypes
import gc
import threading

import pytest
import torch
from torch.cuda.green_contexts import GreenContext
from torch.profiler import ProfilerActivity, profile

import tileformer
from support.accuracy import assert_identical
from support.layers import each_route, our_layer, padding_mask, run_module
from tileformer import _C

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("deterministic", "one_thread")]


def stack_of(width=160, **options):
    layer = our_layer("cuda", torch.bfloat16, width, hidden=512, dropout=0.1, **options)
    return tileformer.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def tokens(width=160, length=50):
    return torch.randn(4, length, width, device="cuda", dtype=torch.bfloat16)


def step(model, x, seed=0, **arguments):
    """On the host, so that the next step finds the same memory free."""
    torch.manual_seed(seed)
    return {name: t.cpu() for name, t in run_module(model, x, **arguments).items()}


def graph_launches(function):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        function()
    return sum(event.name.startswith("cudaGraphLaunch") for event in profiler.events())


def warm(model, x, **arguments):
    for _ in range(12):
        step(model, x, **arguments)


@each_route
def test_a_replay_reads_the_new_input_weights_mask_and_seed(width):
    model, x, padding = stack_of(width), tokens(width), padding_mask([50, 3, 20, 41], 50, "cuda")
    warm(model, x, src_key_padding_mask=padding)
    assert graph_launches(lambda: step(model, x, src_key_padding_mask=padding)) == 4
    for seed in range(1, 4):
        with torch.no_grad():
            for tensor in (x, *model.parameters()):
                tensor.mul_(0.9)
            padding.copy_(padding.roll(1, 0))
        replayed = step(model, x, seed, src_key_padding_mask=padding)
        launched = step(copy.deepcopy(model), x.clone(), seed, src_key_padding_mask=padding.clone())
        assert_identical(replayed, launched)


@pytest.mark.parametrize("setting", ["rate", "eps", "causal", "precision"])
def test_a_changed_setting_is_not_replayed_over(setting, monkeypatch):
    model, x = stack_of().float(), tokens().float()
    warm(model, x)
    before = step(model, x)
    model.layers[1].dropout2.p += 0.1 * (setting == "rate")
    model.layers[1].norm1.eps += setting == "eps"
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", setting == "precision")
    after = step(model, x, is_causal=setting == "causal")
    assert not torch.equal(before["output 0"], after["output 0"])
    assert_identical(after, step(copy.deepcopy(model), x.clone(), is_causal=setting == "causal"))


def test_it_owns_no_memory_and_survives_empty_cache():
    _C.fill_allocations(False)
    expected = step(model := stack_of(), x := tokens())
    for _ in range(3):
        gc.collect()
        torch.cuda.empty_cache()
        held = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        warm(model, x)
        assert_identical(step(model, x), expected)
        torch.cuda.empty_cache()
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == held


def test_a_side_stream_gets_the_replay():
    model, x, stream = stack_of().eval(), tokens(), torch.cuda.Stream()
    expected, late = step(model, x)["output 0"], x.clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(12):
            late.zero_()
            torch.cuda._sleep(1_000_000)
            assert torch.equal(model(late.copy_(x)).cpu(), expected)


def test_another_thread_may_wait_for_the_device_while_graphs_are_made():
    model, is_done, errors = stack_of(), threading.Event(), []

    def wait_again_and_again():
        try:
            while not is_done.wait(1e-4):
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=wait_again_and_again)
    thread.start()
    try:
        for length in range(10, 40):
            x = tokens(length=length)
            results = [step(model, x) for _ in range(5)]
            assert_identical(results[-1], results[0])
    finally:
        is_done.set()
        thread.join()
    assert errors == []


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def assert_launched_afresh(model, x, expected):
    """cuBLAS promises the same bits only on the same number of multiprocessors."""
    warm(model, x)
    assert graph_launches(lambda: step(model, x)) == 0
    for name, result in step(model, x).items():
        assert (result - expected[name]).norm() <= 0.01 * expected[name].norm()


@each_route
def test_no_replay_takes_a_green_stream_beyond_its_multiprocessors(width):
    model, x, green = stack_of(width), tokens(width), GreenContext.create(num_sms=16)
    expected = step(model, x)
    with torch.cuda.stream(green.Stream()):
        assert_launched_afresh(model, x, expected)


@each_route
def test_a_green_context_stays_current_and_leaves_no_graph_behind(width):
    """On one thread: autograd's own keeps the primary context, and would race with the forward."""
    model, x, green = stack_of(width), tokens(width), GreenContext.create(num_sms=16)
    expected, primary = step(model, x), current_context()
    green.set_context()
    try:
        own = current_context()
        assert_launched_afresh(model, x, expected)
        assert current_context() == own != primary
    finally:
        green.pop_context()
    del green
    warm(model, x)
    assert graph_launches(lambda: step(model, x)) == 4
    assert_identical(step(model, x), expected)
