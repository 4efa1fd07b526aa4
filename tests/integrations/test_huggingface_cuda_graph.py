"""A converted model's step as a CUDA graph, replayed on other batches than the one it captured."""

import pytest
import torch

from support.huggingface import FAMILIES, LLAMAS, MORE_FAMILIES, fused_layers, inputs_for
from support.whole_models import assert_close, fused, real, twins

pytestmark = pytest.mark.gpu

# Around the layers, transformers' own code copies from the host, or waits for the GPU.
UNCAPTURABLE = "MPNet", "Wav2Vec2", "Qwen3Moe", "Mixtral"
CAPTURABLE = [
    family
    for family in (*FAMILIES, *MORE_FAMILIES, *LLAMAS, "ModernBert", "T5")
    if family not in UNCAPTURABLE
]
UNPADDED = 17, 17, 17


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def step(model, inputs):
    """The real tokens' states, and the layers' gradients."""
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    states = real(model(**inputs).last_hidden_state, mask)
    leaves = [parameter for layer in fused_layers(model) for parameter in layer.parameters()]
    return states.detach(), torch.autograd.grad(states.sin().mean(1).sum(), leaves)


def check_replays(model, inputs, batches):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(model, inputs)
    with torch.cuda.graph(graph, stream=stream):
        results = fused(model, lambda: step(model, inputs))
    for batch in batches:
        for name, values in batch.items():
            inputs[name].copy_(values)
        graph.replay()
        assert_close(results, step(model, batch))


@pytest.mark.parametrize("family", CAPTURABLE)
@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.filterwarnings("ignore:tileformer is not skipping padding")
def test_a_replay_follows_its_tokens_and_masks(family, lean):
    batches = [inputs_for(family, "cuda", lengths) for lengths in [(17, 12, 14), UNPADDED]]
    lean = lean and "Siglip" not in family  # its heads read the padding
    options = {"use_cache": False} if family in LLAMAS else {}  # a window's cache is not capturable
    model = twins(family, "cuda", lean=lean, **options)[1]
    check_replays(model, inputs_for(family, "cuda", UNPADDED), batches)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "GPT2"])
def test_a_replay_follows_its_packed_documents(family):
    def documents(length):
        positions = torch.arange(17, device="cuda").repeat(3, 1) % length
        return {"input_ids": inputs_for(family, "cuda")["input_ids"], "position_ids": positions}

    model = twins(family, "cuda", use_cache=False)[1]
    check_replays(model, documents(17), [documents(5), documents(9), documents(17)])
