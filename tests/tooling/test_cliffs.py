"""The search for slow cases, as far as it runs without a GPU."""

import pytest

from benchmarks.agreement import DisagreementError
from benchmarks.cliffs import cases
from benchmarks.cliffs.__main__ import report
from benchmarks.cliffs.drawing import draw_cases
from benchmarks.cliffs.measuring import check_agreement

SMALL = [
    cases.Attention(2, 4, 2, 3, 9, 8, "learned bias", trains=True),
    cases.Layer(2, 5, 2, 8, 16, "padding", trains=True, precision="amp"),
    cases.Weights(2, 5, 2, 8),
    cases.Softmax((3, 4), 0),
    cases.LayerNorm(3, 4, trains=True),
    cases.Linear(3, 4, 5),
    cases.Chunk(1, 4, 2, 3, 9),
]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: type(case).__name__)
def test_both_sides_of_a_case_must_agree(case):
    with case.conditions():
        ours, stock = case.sides()
        check_agreement(case, ours, stock)
        with pytest.raises(DisagreementError):
            check_agreement(case, lambda: [2 * result for result in ours()], stock)


def test_a_seed_gives_the_same_cases_of_every_kind():
    drawn = draw_cases(300, seed=3)
    assert drawn == draw_cases(300, seed=3) != draw_cases(300, seed=4)
    assert {type(case) for case in drawn} == {type(case) for case in SMALL} - {cases.Chunk}


def test_the_report_lists_the_worst_by_each_clock():
    def row(name, gpu, wall):
        return {"case": name, "gpu_us": [gpu, 10], "wall_us": [wall, 10], "peak_bytes": [1, 2]}

    drawn = [row("fine", 5, 5), row("slow kernel", 30, 11), row("slow host", 9, 20)]
    _, on_gpu, by_wall = report([row("named", 1, 1)], drawn, worst=1).split("\n\n")
    assert "1 of 3" in on_gpu and "slow kernel" in on_gpu and "3.00" in on_gpu
    assert "slow host" in by_wall and "slow kernel" not in by_wall
