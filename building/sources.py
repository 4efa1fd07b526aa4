"""Which files make the library, and which the binding.

The library has the kernels and the plans, and knows neither PyTorch nor Python. The binding is all
that does.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOST_FLAGS = ["-std=c++20", "-O2", "-g0"]
BINDING_FLAGS = [*HOST_FLAGS, "-DNDEBUG", "-fvisibility=hidden"]

_BINDING = ("csrc/ops/", "csrc/bindings/", "csrc/module.cpp")
# Reading PyTorch's and the standard library's headers is most of the time that these files take.
# So each group is compiled as one file, and no two files of a group can share a private name.
_GROUPS = {
    "ops": ("csrc/ops/",),
    "bindings": ("csrc/bindings/", "csrc/module.cpp"),
    "layer": ("csrc/layer/",),
}


def find(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(f"csrc/**/{pattern}"))


def of_binding() -> list[str]:
    return [source for source in find("*.cpp") if source.startswith(_BINDING)]


def of_library() -> list[str]:
    return [source for source in find("*.cu") + find("*.cpp") if not source.startswith(_BINDING)]


def grouped(sources: list[str], folder: Path) -> list[str]:
    """What to compile in their place. Each group's file is written to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    units, rest = [], sources
    for name, prefixes in _GROUPS.items():
        members = [Path(source) for source in rest if source.startswith(prefixes)]
        if not members:
            continue
        rest = [source for source in rest if not source.startswith(prefixes)]
        text = "".join(f'#include "{each.relative_to("csrc")}"  // NOLINT\n' for each in members)
        unit = folder / f"all_{name}.cpp"
        if not unit.exists() or unit.read_text() != text:  # or ninja would compile it again
            unit.write_text(text)
        units.append(str(unit))
    return units + rest
