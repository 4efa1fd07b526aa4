"""`HuggingFaceCache` under torch.compile: all layers in one graph, which serves every token."""

import pytest
import torch

from support.generation import EXACT
from support.huggingface import fusing
from support.turns import LEFT, PLAIN, draw_calls, feed
from support.whole_models import redrawn, twins
from tileformer.generation import HuggingFaceCache

ON_A_GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("device", "family", "converted"),
    [
        ("cpu", "Mistral", True),
        ("cpu", "Gemma2", False),
        pytest.param("cuda", "Mistral", True, marks=ON_A_GPU),
        pytest.param("cuda", "Gemma2", False, marks=ON_A_GPU),
        pytest.param("cuda", "Whisper", True, marks=ON_A_GPU),
    ],
)
def test_the_layers_are_one_graph_for_every_token(device, family, converted):
    stock, ours = (model.eval() for model in twins(family, device))
    ours.load_state_dict(redrawn(stock).state_dict())
    model, graphs = ours if converted else stock, []
    calls = draw_calls(family, device, [LEFT[0], *PLAIN[1:2] * 12])  # past any window
    expected, implementation = feed(stock, calls), model.config._attn_implementation

    def backend(graph, _):
        graphs.append([str(n.target) for n in graph.graph.nodes if ".cache_" in str(n.target)])
        return graph.forward

    torch.compiler.reset()
    model.forward, cache = (
        torch.compile(model.forward, backend=backend),
        HuggingFaceCache(model, **EXACT),
    )
    with fusing(device):
        first = feed(model, calls[:3], cache)["results"]
        with torch.compiler.set_stance("fail_on_recompile"):
            results = torch.cat([first, feed(model, calls[3:], cache)["results"]])
    torch.testing.assert_close(results, expected["results"], atol=2e-2, rtol=0)
    operator = f"tileformer.cache_{'layer' if converted else 'attend'}.default"
    assert {tuple(operators) for operators in graphs if operators} == {(operator, operator)}
    assert model.config._attn_implementation == implementation
