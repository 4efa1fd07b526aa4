"""A user can tell from a profile what each kernel is."""

import re
from pathlib import Path

import pytest
import torch

from support.layers import each_route, kernel_names, our_layer

SOURCES = Path(__file__).parents[2] / "csrc"
SHOWN = 52  # characters of a long name, in the profiler's table

# clang-format starts a line with each of these.
LANDMARK = re.compile(
    r"^namespace ?(?P<opened>[\w:]*) \{$"
    r"|^(?P<closed>\}  // namespace)"
    r"|^__global__ void[^{]*?\b(?P<kernel>[a-z]\w*)\(",
    re.MULTILINE,
)


def kernels_in(source):
    """Their names as a profile gives them, up to the template arguments."""
    namespaces = []
    for landmark in LANDMARK.finditer(source):
        if landmark["kernel"]:
            yield "void " + "::".join([*namespaces, landmark["kernel"]])
        elif landmark["closed"]:
            namespaces.pop()
        else:
            namespaces.append(landmark["opened"] or "(anonymous namespace)")


@pytest.fixture(scope="module")
def declared():
    sources = [path.read_text() for path in SOURCES.rglob("*.cu*")]
    names = [name for source in sources for name in kernels_in(source)]
    assert len(names) == sum(source.count("__global__") for source in sources) > 0
    return names


def test_a_name_is_the_packages_and_has_several_words(declared):
    form = re.compile(r"void tileformer(::\w+)*::[a-z0-9]+(_[a-z0-9]+)+")
    assert [name for name in declared if not form.fullmatch(name) or "kernel" in name] == []


def test_names_differ_within_what_the_profiler_shows(declared):
    shown = [name[:SHOWN] for name in declared]
    assert [name for name in shown if shown.count(name) > 1] == []


@pytest.mark.gpu
@each_route
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["fp32", "autocast"])
def test_a_profile_has_those_names(declared, autocast, width):
    layer, x = our_layer("cuda", width=width), torch.randn(4, 200, width, device="cuda")
    ours = [name for name in kernel_names(layer, x, autocast) if "tileformer" in name]
    heads = {"void " + re.split(r"[<(]", name)[0].removeprefix("void ") for name in ours}
    assert len(heads) >= 5
    assert heads <= set(declared)
