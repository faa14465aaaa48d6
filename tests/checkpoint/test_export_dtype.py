"""The rounding ratio that chooses an export's dtype."""

import math

import pytest
import torch

from rdpo_lightning.checkpoint.export_dtype import choose_dtype, compute_rounding_ratio


@pytest.mark.parametrize(("update", "expected"), [(0, 0), (2**-10, 1), (2**-7, 0), (2**-7 + 2**-9, 0.2)])
def test_ratio_has_known_value(update, expected):
    initial = torch.ones(3, dtype=torch.bfloat16)  # The next bf16 value is 1 + 2⁻⁷.
    assert compute_rounding_ratio([(initial.float() + update, initial)], torch.bfloat16) == pytest.approx(
        expected
    )


def test_overflow_selects_float32():
    parameters = [(torch.tensor([1e5]), torch.zeros(1))]
    assert compute_rounding_ratio(parameters, torch.float16) == math.inf
    assert choose_dtype("auto", torch.float16, lambda _: parameters) == torch.float32
