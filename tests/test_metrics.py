"""Per-pair metrics, against known values."""

import pytest
import torch

from rdpo_lightning.metrics import compute_pair_metrics
from rdpo_lightning.objectives import PairScores


def test_pair_metrics_match_known_values():
    scores = PairScores(
        logps=torch.tensor([[-6.0, -5.0]]),
        reference_logps=torch.tensor([[-6.2, -4.4]]),
        beta=0.5,
        lengths=torch.tensor([[3, 4]]),
        votes=torch.ones(1, 2),
    )
    assert {name: value.item() for name, value in compute_pair_metrics(scores).items()} == pytest.approx(
        {
            "rewards/chosen": 0.1,
            "rewards/rejected": -0.3,
            "rewards/margins": 0.4,
            "rewards/accuracies": 1,
            "rewards/longer_wins": 0,
            "logps/chosen": -6,
            "logps/rejected": -5,
            "logps/gap": -1,
            "logps/accuracies": 0,
            "nll": 2,
        },
        abs=1e-6,
    )
