"""Choosing which cases of a large product run in CI."""

from itertools import product

import pytest


def combinations(*axes, one_in):
    """Return all combinations as pytest parameters, and mark all but about one in `one_in` as thorough.

    The others form a Latin square. If an axis has at least `one_in` values, they include every combination of the
    remaining axes. So with three axes of two or more values, `one_in=2` covers every pair of values.
    """
    cases = []
    for numbered in product(*map(enumerate, axes)):
        places, values = zip(*numbered, strict=True)
        cases.append(pytest.param(*values, marks=[pytest.mark.thorough] if sum(places) % one_in else []))
    return cases
