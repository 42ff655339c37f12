"""A sample of each kind of case in the contract benchmark: none is wrong, and not all are refused."""

import pytest
from cases import (
    exits,
    expectations,
    faces,
    gradients,
    idioms,
    jumps,
    laws,
    offsets,
    one_start,
    reused_plans,
    sampled_means,
)


def outcomes(cases):
    found = {repr(case): case.verdict().outcome for case in cases}
    assert "wrong" not in found.values(), found
    return found


@pytest.mark.slow
def test_expectations():
    cases = [case for case in map(expectations.Case, range(20)) if case.family.dim == 1][:5]
    found = outcomes(cases)
    assert all(found[repr(case)] == "right" for case in cases if case.row == "1-D, float64"), found


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, seeds",
    [
        (gradients, [0, 3]),
        (reused_plans, range(3)),
        (faces, range(3)),
        (sampled_means, range(5)),
        (offsets, range(3)),
        (one_start, range(3)),
        (exits, [0, 1, 3]),
        (laws, [0, 2, 6]),
        (jumps, [1, 2, 10, 11]),
        (idioms, range(0, 43, 10)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_other_kinds(kind, seeds):
    found = outcomes(map(kind.Case, seeds))
    assert list(found.values()).count("right") >= len(seeds) / 4, found
