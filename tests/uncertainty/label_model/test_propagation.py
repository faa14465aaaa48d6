"""Expectation propagation against Monte Carlo, and against the graph's effective resistance."""

import math

import pytest
import torch
from support.votes import build_votes
from torch.special import ndtr

from rdpo_lightning.uncertainty.label_model.propagation import Cavities, Propagation


@pytest.mark.parametrize("noise_share", [0.0, 0.3, 0.9])
def test_error_probability_equals_simulation(noise_share):
    torch.manual_seed(0)
    means, variance, flip_rate = torch.tensor([-2.0, -0.3, 0.0, 0.5, 2.0]).double(), 0.6, 0.1
    cavities = Cavities(means, torch.zeros(5), torch.full((5,), variance))
    actual = cavities.compute_error_probabilities(1.0, noise_share, torch.full((5,), flip_rate))
    differences = means + math.sqrt(variance) * torch.randn(400_000, 5)
    is_seen_positive = differences + math.sqrt(noise_share) * torch.randn(400_000, 5) > 0
    is_chosen = is_seen_positive ^ (torch.rand(400_000, 5) < flip_rate)
    expected = (is_chosen & (differences < 0)).sum(0) / is_chosen.sum(0)
    torch.testing.assert_close(actual.float(), expected, atol=0.01, rtol=0)


def test_posterior_on_graph_equals_importance_sampling():
    torch.manual_seed(0)
    nodes = torch.tensor([[0, 1], [0, 1], [1, 2], [2, 3], [0, 3], [3, 1], [0, 2]])
    votes, predicted_rewards = build_votes(nodes.numpy()), torch.tensor([0.2, -0.5, 0.4, 0.0]).double()
    edge_predictions = votes.convert_to_edges(-predicted_rewards[nodes].diff()[:, 0])
    flip_rates = torch.full_like(votes.counts, 0.02)
    cavities = Propagation(votes, edge_predictions).run(0.8, 0.4, flip_rates, sweep_count=30)
    actual = cavities.compute_error_probabilities(0.8, 0.4, flip_rates)

    rewards = 0.8 * predicted_rewards + math.sqrt(0.3) * torch.randn(400_000, 4)
    weights = (0.02 + 0.96 * ndtr(-rewards[:, nodes].diff()[..., 0] / math.sqrt(0.4))).prod(1)
    is_wrong = rewards[:, votes.edge_nodes[votes.edges]].diff()[..., 0] * votes.signs > 0
    torch.testing.assert_close(actual, weights @ is_wrong.double() / weights.sum(), atol=0.02, rtol=0)
