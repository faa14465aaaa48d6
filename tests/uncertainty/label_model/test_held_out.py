"""Cross-validated predictions from features."""

import pytest
import torch
from support.votes import sample_linear_labels

from rdpo_lightning.models.features import PairFeatures
from rdpo_lightning.uncertainty.label_model import held_out
from rdpo_lightning.uncertainty.label_model.held_out import compute_view, predict_held_out


@pytest.mark.parametrize("seed", range(3))
def test_prediction_is_invariant_to_rotation_scale_and_held_out_label(seed):
    differences, _ = sample_linear_labels(seed, 0.2, pair_count=300)
    group_ids = torch.arange(300)
    expected = predict_held_out(differences, group_ids)
    rotation = torch.linalg.qr(torch.randn(40, 40)).Q
    actual = predict_held_out(5 * differences @ rotation, group_ids)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)

    differences[0] *= -1
    assert abs(predict_held_out(differences, group_ids)[0] + expected[0]) < 0.02


def test_projection_of_wide_features_keeps_predictions(monkeypatch):
    torch.manual_seed(0)
    features = torch.randn(300, 2, 40) @ torch.randn(40, 40)
    features[:, 0] += 2
    monkeypatch.setattr(held_out, "_MAX_COMPONENTS", 40)
    full_view = compute_view(PairFeatures.from_tensor(features))
    monkeypatch.setattr(held_out, "_MAX_COMPONENTS", 8)
    view = compute_view(PairFeatures.from_tensor(features))
    assert view.shape == (300, 8)
    expected, actual = (predict_held_out(values, torch.arange(300)) for values in (full_view, view))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
