"""Builds and runs the GoogleTest programs in `host`, on the real headers and on broken ones."""

import shutil

import pytest

from support.host import HOST_PROGRAMS, SOURCES, build_and_run


@pytest.mark.parametrize("test", sorted(path.name for path in HOST_PROGRAMS.glob("*_test.cpp")))
def test_passes(test, tmp_path):
    result = build_and_run(test, SOURCES, tmp_path)
    assert result.returncode == 0, result.stdout[:4000]


@pytest.mark.parametrize(
    ("right", "wrong", "caught_by"),
    [
        ("Swizzle<kSwizzleBits, 3, 3>", "Swizzle<kSwizzleBits, 3, 4>", "SharedLayout.Ldmatrix"),
        ("row < valid_rows - own.row && ", "", "TileCopy.TouchesEachElementOnce"),
    ],
    ids=["wrong swizzle", "missing remainder predicate"],
)
def test_a_planted_fault_is_caught(right, wrong, caught_by, tmp_path):
    header = shutil.copytree(SOURCES, tmp_path / "csrc") / "common" / "shared_tile.cuh"
    assert header.read_text().count(right) == 1
    header.write_text(header.read_text().replace(right, wrong))
    result = build_and_run("shared_tile_test.cpp", tmp_path / "csrc", tmp_path)
    assert f"[  FAILED  ] {caught_by}" in result.stdout
