"""Style effects with the content held equal."""

import pytest
import torch
from support.rows import make_rows
from support.training import tokenize_dataset

from rdpo_lightning.models.features import PairFeatures
from rdpo_lightning.uncertainty.label_model.evidence import LabelEvidence

PAIR_COUNT = 2000


def test_bias_is_measured_and_correlate_of_content_is_not(policy):
    torch.manual_seed(0)
    content = torch.randn(PAIR_COUNT, 2, 30)
    quality = content[..., :2].sum(-1)
    correlate, bias = quality + torch.randn(PAIR_COUNT, 2) > 0, torch.rand(PAIR_COUNT, 2) < 0.5
    styles = torch.stack([correlate, bias], -1).float()
    gumbel_noise = -torch.rand(PAIR_COUNT, 2).log().neg().log()
    order = (quality + bias + gumbel_noise).argsort(descending=True)[..., None]
    # A language model's features show the style as well as the content.
    features = torch.cat([content, styles], -1).take_along_dim(order, 1)
    differences = -features[..., -2:].diff(dim=1)[:, 0].double().numpy()
    split = tokenize_dataset(policy, make_rows(PAIR_COUNT)).split
    effects = LabelEvidence(split, [PairFeatures.from_tensor(features)]).fit_style_effects(differences)
    assert (differences[:, 0] > 0).sum() > 3 * (differences[:, 0] < 0).sum()
    assert effects.coefficients.tolist() == pytest.approx([0, 1], abs=0.3)
