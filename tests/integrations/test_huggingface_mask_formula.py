"""A window is evaluated once, and no other mask is taken for it."""

from unittest import mock

import pytest
import torch

from support.huggingface import transformers
from tileformer._conversion.huggingface import mask_structure
from tileformer._conversion.huggingface.mask_formula import formula_of

masking = transformers.masking_utils
WINDOWS = [
    masking.sliding_window_causal_mask_function,
    masking.sliding_window_bidirectional_mask_function,
]


@pytest.fixture
def evaluate(monkeypatch):
    monkeypatch.setattr(mask_structure, "_windows", {})
    with mock.patch.object(mask_structure, "_evaluate", wraps=mask_structure._evaluate) as spy:
        yield spy


def find(function, length):
    """It must be the very mask."""
    arguments = {"batch_size": 2, "q_length": length, "kv_length": length}
    arguments |= {"mask_function": function, "allow_is_causal_skip": False}
    dense, found = masking.sdpa_mask(**arguments), mask_structure.find_structure(arguments)
    assert found is None or torch.equal(found.dense(dense.shape, "cpu").expand_as(dense), dense)
    return found


@pytest.mark.parametrize("window", WINDOWS)
def test_only_a_longer_mask_or_another_window_is_evaluated(window, evaluate):
    for size, length, count in (5, 3, 1), (5, 20, 2), (5, 9, 2), (5, 4, 2), (6, 9, 3), (5, 20, 3):
        found = find(window(size), length)
        assert evaluate.call_count == count
        assert (found.left == -1) == (length < size)


def test_a_mask_that_stops_being_a_window(evaluate):
    def function(batch, head, query, key):
        return (key <= query) & ((key > query - 3) | (query > 10))

    assert find(function, 8)[:2] == (2, 0)
    assert find(function, 16) is None


def test_a_function_whose_numbers_change(evaluate):
    def function(batch, head, query, key):
        return abs(query - key) <= size

    for size in (2, 3, 2):
        assert find(function, 9)[:2] == (size, size)


OWNERS = torch.zeros(2, 9, dtype=torch.long)
OPAQUE = {
    "documents": masking.and_masks(WINDOWS[0](5), masking.packed_sequence_mask_function(OWNERS)),
    "a tensor for a number": WINDOWS[0](torch.tensor(5)),
    "a tensor first": lambda b, h, q, k: torch.tensor(True) & (k <= q),
    "each sequence's own": lambda b, h, q, k: abs(q - k) <= b + 1,
    "a branch": lambda b, h, q, k: k <= q if h == 0 else k >= q,
    "the length": lambda b, h, q, k: abs(q - k) <= q.size(2) // 2,
}


@pytest.mark.parametrize("function", OPAQUE.values(), ids=OPAQUE)
def test_any_other_is_evaluated_every_time(function, evaluate):
    assert formula_of(function) is None
    find(function, 9), find(function, 9)
    assert evaluate.call_count == 2
