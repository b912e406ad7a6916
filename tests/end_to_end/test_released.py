"""The same seeds give the first release's samples, and its gradients within rounding."""

import json

import pytest
import released
import torch
from harness import SUPPORT

EXPECTED = json.loads((SUPPORT / "released.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("recipe", released.RECIPES)
def test_samples_and_gradients_are_the_releases(recipe, tmp_path):
    samples, gradients = released.run(recipe, tmp_path)
    assert samples == EXPECTED[recipe]["samples"]
    for gradient, expected in zip(gradients, map(torch.tensor, EXPECTED[recipe]["gradients"]), strict=True):
        assert (torch.tensor(released.sketch(gradient)) - expected).norm() < 2e-4 * expected.norm()
