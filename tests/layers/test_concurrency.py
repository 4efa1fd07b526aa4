"""CUDA graphs, side streams and threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tileformer
from support.accuracy import assert_identical
from support.layers import each_route, our_layer, padding_mask, run_module

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("deterministic")]
each_autocast = pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["fp32", "amp"])


def stack_of(width, **options):
    layer = our_layer("cuda", width=width, hidden=512, **options)
    return tileformer.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Training:
    """A model and its optimizer, stepping on a batch that is overwritten in place."""

    def __init__(self, model, autocast):
        self.model, self.autocast = model, autocast
        self.optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
        self.x = torch.zeros(16, 130, model.layers[0].linear1.in_features, device="cuda")
        self.padding = torch.zeros(16, 130, dtype=torch.bool, device="cuda")

    def load(self, seed):
        torch.manual_seed(seed)
        self.x.normal_()
        self.padding.copy_(padding_mask(torch.randint(1, 131, (16,)).tolist(), 130, "cuda"))

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", self.autocast, self.autocast is not None, cache_enabled=False):
            loss = self.model(self.x, src_key_padding_mask=self.padding).sin().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@each_route
@each_autocast
def test_a_captured_step_trains_as_eager_does_dropout_included(width, autocast):
    model = stack_of(width, dropout=0.1)
    eager, captured = Training(model, autocast), Training(copy.deepcopy(model), autocast)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        captured.load(0)
        captured.step()
    torch.cuda.current_stream().wait_stream(stream)
    eager.load(0)
    eager.step()
    with torch.cuda.graph(graph):
        loss = captured.step()
    for seed in (1, 2, 3):
        captured.load(seed)
        graph.replay()
        eager.load(seed)
        assert torch.equal(loss, eager.step())
    assert_identical(captured.model.state_dict(), model.state_dict())


def test_make_graphed_callables():
    layer, x = our_layer("cuda"), torch.randn(4, 33, 64, device="cuda")
    graphed = torch.cuda.make_graphed_callables(
        copy.deepcopy(layer), (torch.zeros_like(x).requires_grad_(),)
    )
    assert_identical(run_module(graphed, x), run_module(layer, x))


def jobs_for(width, autocast):
    """One model on two batches, each with the results that it gives alone."""
    model, jobs = stack_of(width), []
    for batch, length in ((16, 300), (40, 70)):
        x = torch.randn(batch, length, width, device="cuda")
        padding = padding_mask([length - 1 - i for i in range(batch)], length, "cuda")

        def job(x=x, padding=padding):
            return run_module(model, x, autocast=autocast, src_key_padding_mask=padding)

        jobs.append(job)
    return model, jobs


@each_route
@each_autocast
def test_two_streams_at_once(width, autocast):
    _, jobs = jobs_for(width, autocast)
    expected, streams = [job() for job in jobs], [torch.cuda.Stream() for _ in jobs]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both queues fill, and then drain together
    results = []
    for job, stream in [*zip(jobs, streams, strict=True)] * 3:
        with torch.cuda.stream(stream):
            results.append(job())
    torch.cuda.synchronize()
    for result, alone in zip(results, expected * 3, strict=True):
        assert_identical(result, alone)


@each_autocast
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("own_streams", [False, True])
def test_two_threads_share_a_model(autocast, skip_padding, own_streams):
    model, jobs = jobs_for(160, autocast)
    tileformer.convert(model, skip_padding=skip_padding)
    expected, start = [job() for job in jobs], threading.Barrier(2)
    torch.cuda.synchronize()

    def repeat(job, alone):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            start.wait()
            for _ in range(10):
                assert_identical(job(), alone)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, jobs, expected))
