"""Simulated labels for the label model."""

import numpy as np
import torch

from rdpo_lightning.uncertainty.label_model.votes import Comparisons, Votes


def build_votes(nodes, counts=None, raters=None, is_reviewed=None, tie_count=0):
    """Return the votes of [comparisons, 2] completion IDs, the chosen one first. Any ties come last."""
    size = len(nodes)
    counts = np.tile([1.0, 0.0], (size, 1)) if counts is None else np.array(counts, float)
    counts[size - tie_count :] = 0.5
    comparisons = Comparisons(
        nodes=np.asarray(nodes),
        counts=counts,
        rows=np.arange(size),
        raters=np.full(size, -1) if raters is None else np.asarray(raters),
        is_reviewed=np.zeros(size, bool) if is_reviewed is None else np.asarray(is_reviewed),
        is_ranked=np.zeros(size, bool),
        pair_count=size - tie_count,
    )
    return Votes.build(comparisons)


def build_isolated_votes(pair_count, copy_count=1):
    return build_votes(np.tile(np.arange(2 * pair_count).reshape(-1, 2), (copy_count, 1)))


def sample_linear_labels(seed, flip_rate, pair_count=2000, feature_dim=40):
    """Return [pairs, feature_dim] differences labelled by a noisy linear reward, and [pairs] flip flags."""
    torch.manual_seed(seed)
    differences = torch.randn(pair_count, feature_dim) * torch.linspace(2, 0.5, feature_dim)
    true_labels = differences[:, :3].sum(1) > torch.rand(pair_count).logit() * 0.3
    is_flipped = torch.rand(pair_count) < flip_rate
    return differences * torch.where(true_labels ^ is_flipped, 1.0, -1.0)[:, None], is_flipped


def sample_graph_labels(seed, prompt_count=6, node_count=14, repeat_count=1, deviation=1.5):
    """Return the [pairs, 2] nodes of Bradley–Terry labels on complete graphs, and [pairs] error flags."""
    generator = np.random.default_rng(seed)
    rewards = generator.normal(0, deviation, prompt_count * node_count)
    edges = np.column_stack(np.triu_indices(node_count, 1))
    nodes = np.concatenate([edges + node_count * index for index in range(prompt_count)] * repeat_count)
    is_first_chosen = -np.diff(rewards[nodes])[:, 0] > generator.logistic(size=len(nodes))
    nodes = np.where(is_first_chosen[:, None], nodes, nodes[:, ::-1])
    return nodes, torch.from_numpy(np.diff(rewards[nodes])[:, 0] > 0)
