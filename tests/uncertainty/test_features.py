"""κ from the reference's hidden states."""

import pytest
import torch
from support.models import flatten_trainable_parameters, make_model, save_model

from rdpo_lightning import PreferenceModule
from rdpo_lightning.checkpoint.feature_kappa import FeatureKappa
from rdpo_lightning.models.features import PairFeatures


def fit_kappa(features):
    return FeatureKappa.fit(PairFeatures.from_tensor(features), multiplier=2, ridge=0.5)


@pytest.mark.parametrize("packing", [True, False])
def test_features_are_cached_reference_hidden_state_means(fit_module, tmp_path, monkeypatch, packing):
    options = {"reference": save_model(tmp_path / "reference", seed=1), "packing": packing}
    fit_module(options, trainer={"max_steps": 1})  # Caches log-probabilities without features.
    options["uncertainty"] = "features"
    module = fit_module(options)
    split, features, model = module.data.splits["train"], module.training_context.features, make_model(seed=1)
    assert len(features) == len(split)
    for index, pair_features in enumerate(features):
        for completion, actual in zip(split.get_example(index), pair_features, strict=True):
            input_ids = torch.tensor([[*completion.prompt_ids, *completion.input_ids]]).long()
            hidden_states = model.model(input_ids).last_hidden_state[0]
            expected = hidden_states[len(completion.prompt_ids) - 1 : -1].mean(0)
            torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    kappa = module.uncertainty.kappa
    assert (kappa[:, 0] != kappa[:, 1]).all()
    torch.testing.assert_close(module.uncertainty.shifts, kappa[:, 0] - kappa[:, 1])
    torch.testing.assert_close(FeatureKappa.read(module.export_dir)(features), kappa)

    monkeypatch.delattr(PreferenceModule, "provide_reference")  # A cache miss would call it.
    assert torch.equal(
        flatten_trainable_parameters(fit_module(options)), flatten_trainable_parameters(module)
    )


@pytest.mark.parametrize("seed", range(3))
def test_kappa_matches_eq_19_and_is_larger_in_unobserved_directions(seed):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(12, 12)).Q
    features = torch.randn(200, 2, 4) @ basis[:4] + 7
    unobserved_features = torch.randn(50, 8) @ basis[4:] + 7
    model = fit_kappa(features)
    phi = model.normalize(features).double()
    differences = phi[:, 0] - phi[:, 1]
    precision = 0.196612 * differences.T @ differences + 0.5 * torch.eye(12)
    expected = 2 * (phi @ precision.inverse() * phi).sum(-1).sqrt()
    torch.testing.assert_close(model(features), expected.float(), atol=1e-4, rtol=1e-4)
    assert model(unobserved_features).min() > model(features).max()
    assert (fit_kappa(features.repeat(2, 1, 1))(features) < model(features)).all()
    flipped_model = fit_kappa(features.flip(1))
    torch.testing.assert_close(flipped_model(unobserved_features), model(unobserved_features))


def test_fit_in_chunks_equals_fit_in_one_chunk(monkeypatch):
    torch.manual_seed(0)
    features = torch.randn(50, 2, 6) + torch.tensor([0, 1, -10, 100, 1000, 0])
    features[..., -1] = 0.3
    expected = fit_kappa(features)
    monkeypatch.setattr("rdpo_lightning.models.features.PAIRS_PER_CHUNK", 7)
    actual = fit_kappa(features)
    deviation, mean = torch.std_mean(features, (0, 1), correction=0)
    torch.testing.assert_close((actual.mean, actual.deviation[:-1]), (mean, deviation[:-1]))
    kappa = PairFeatures.from_tensor(features).map_chunks(actual)
    torch.testing.assert_close(kappa, expected(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("indices", [[[0, 1]], [[0, 0]], [[0, 1], [1, 0]], [[0, 1], [2, 3]]], ids=str)
def test_kappa_is_bounded_by_its_prior_with_one_or_two_pairs(indices):
    features = torch.randn(5, 16, generator=torch.Generator().manual_seed(0)) * 30
    kappa = fit_kappa(features[torch.tensor(indices)])(features)
    assert ((kappa >= 0) & (kappa <= 2 / 0.5**0.5 + 1e-5)).all()
