"""Error rates and error probabilities on simulated labels."""

import numpy as np
import pytest
import torch
from support.votes import build_isolated_votes, build_votes, sample_graph_labels, sample_linear_labels
from torchmetrics.functional.classification import binary_auroc

from rdpo_lightning.uncertainty.label_model.held_out import predict_held_out, stack_predictions
from rdpo_lightning.uncertainty.label_model.model import LabelModel


def fit_to_views(votes, *views):
    return LabelModel.fit(
        votes, stack_predictions([predict_held_out(view, votes.pair_groups) for view in views])
    )


def fit_to_graph(nodes, **options):
    votes = build_votes(nodes, **options)
    return LabelModel.fit(votes, torch.zeros(len(votes.pair_edges), dtype=torch.float64))


def assert_calibrated(probabilities, is_wrong, tolerance):
    for mask in (probabilities > 0.5, probabilities <= 0.5):
        assert abs(probabilities[mask].mean() - is_wrong[mask].float().mean()) < tolerance


@pytest.mark.parametrize("flip_rate", [0.0, 0.1, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_fit_recovers_noise_rate_with_calibrated_probabilities(seed, flip_rate):
    differences, is_flipped = sample_linear_labels(seed, flip_rate)
    model = fit_to_views(build_isolated_votes(2000), torch.randn(2000, 30), differences)
    assert model.informative
    assert not model.is_rater_noise_determined
    assert model.noise_rate == pytest.approx(flip_rate, abs=0.04)
    assert model.noise_interval[0] <= model.noise_rate <= model.noise_interval[1]
    assert model.p_wrong_lower.mean() == pytest.approx(model.noise_rate, abs=0.01)
    if flip_rate > 0:
        assert binary_auroc(model.p_wrong, is_flipped.long()) > 0.95
        assert_calibrated(model.p_wrong_lower, is_flipped, 0.08)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("pair_count", [1, 2, 30, 300])
def test_duplicated_random_labels_are_uninformative(seed, pair_count):
    torch.manual_seed(seed)
    views = [torch.randn(pair_count, 200).repeat(3, 1), torch.zeros(3 * pair_count, 1)]
    model = fit_to_views(build_isolated_votes(pair_count, copy_count=3), *views)
    assert not model.informative
    assert model.p_wrong.isfinite().all()


def test_copies_of_rows_do_not_hide_flips():
    differences, _ = sample_linear_labels(0, 0.2, pair_count=500)
    expected = fit_to_views(build_isolated_votes(500), differences)
    actual = fit_to_views(build_isolated_votes(500, copy_count=2), differences.repeat(2, 1))
    assert (actual.p_wrong[:500] - expected.p_wrong).abs().mean() < 0.02


@pytest.mark.parametrize(
    "shape",
    [{}, {"prompt_count": 300, "node_count": 2, "repeat_count": 5}, {"prompt_count": 1, "node_count": 35}],
    ids=["complete graphs", "repeated votes", "one prompt"],
)
@pytest.mark.parametrize("seed", range(2))
def test_rater_noise_is_found_without_features(seed, shape):
    nodes, is_wrong = sample_graph_labels(seed, **shape)
    model = fit_to_graph(nodes)
    assert model.informative
    assert model.is_rater_noise_determined
    assert model.error_rate == pytest.approx(is_wrong.float().mean().item(), abs=0.04)
    assert model.error_interval[0] <= is_wrong.float().mean() <= model.error_interval[1]
    assert_calibrated(model.p_wrong, is_wrong, 0.15)


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_on_graph_are_uninformative(seed):
    nodes, _ = sample_graph_labels(seed, deviation=0)
    assert not fit_to_graph(nodes).informative


def test_pairs_from_one_ranking_are_no_evidence_for_each_other():
    edges = np.column_stack(np.triu_indices(4, 1))
    assert not fit_to_graph(np.concatenate([edges + 4 * index for index in range(100)])).informative


def test_opposite_labels_have_complementary_probabilities_and_one_review_value():
    nodes, _ = sample_graph_labels(0, prompt_count=2)
    model = fit_to_graph(np.concatenate([nodes, nodes[:1, ::-1]]))
    assert model.p_wrong[0] + model.p_wrong[-1] == pytest.approx(1)
    assert sorted(model.review_values[[0, -1]].tolist()) == pytest.approx([0, 1])


def test_vote_counts_equal_repeated_rows():
    nodes, _ = sample_graph_labels(0, prompt_count=100, node_count=2, repeat_count=4)
    first_wins = (nodes[:, 0] < nodes[:, 1]).reshape(4, 100).sum(0)
    is_first_chosen = nodes[:100, :1] < nodes[:100, 1:]
    counts = np.column_stack([first_wins, 4 - first_wins])
    actual = fit_to_graph(nodes[:100], counts=np.where(is_first_chosen, counts, counts[:, ::-1]))
    torch.testing.assert_close(actual.p_wrong, fit_to_graph(nodes).p_wrong[:100], atol=0.01, rtol=0)


def test_large_vote_counts_give_near_certain_labels():
    nodes = np.arange(200).reshape(-1, 2)
    shares = np.linspace(0.7, 1, 100)
    model = fit_to_graph(nodes, counts=np.column_stack([5000 * shares, 5000 * (1 - shares)]))
    assert model.p_wrong.max() < 0.02


def test_tie_moves_probability_toward_half():
    nodes, _ = sample_graph_labels(0, prompt_count=100, node_count=2, repeat_count=3)
    before = fit_to_graph(nodes).p_wrong
    index = before.argmin()
    after = fit_to_graph(np.concatenate([nodes, nodes[[index] * 4], [[0, 900]]]), tie_count=5).p_wrong
    assert 1.5 * before[index] < after[index] < 0.5


def test_reviewed_label_is_certain_and_settles_its_repetitions():
    nodes, _ = sample_graph_labels(0, prompt_count=2, repeat_count=2)
    before = fit_to_graph(nodes)
    index = before.p_wrong.argmax().item()
    after = fit_to_graph(nodes, is_reviewed=np.arange(len(nodes)) == index)
    is_same, is_opposite = ((nodes == pair).all(1) for pair in (nodes[index], nodes[index, ::-1]))
    assert before.p_wrong[index] > 0.9
    assert (after.p_wrong[is_same] == 0).all()
    assert (after.p_wrong[is_opposite] == 1).all()
    assert not after.review_values[is_same | is_opposite].any()
    assert (after.p_wrong - before.p_wrong)[~is_same & ~is_opposite].abs().max() > 0.02


def test_rater_column_discounts_adversarial_rater():
    nodes, is_wrong = sample_graph_labels(0, prompt_count=200, node_count=2, repeat_count=3, deviation=3)
    raters = np.random.default_rng(0).integers(5, size=len(nodes))
    nodes = np.where(raters[:, None] == 0, nodes[:, ::-1], nodes)
    is_wrong = (is_wrong ^ torch.from_numpy(raters == 0)).float()
    without_raters, with_raters = (fit_to_graph(nodes, raters=column).p_wrong for column in (None, raters))
    assert (with_raters - is_wrong).square().mean() < 0.7 * (without_raters - is_wrong).square().mean()
    assert with_raters[raters == 0].mean() > 0.7
