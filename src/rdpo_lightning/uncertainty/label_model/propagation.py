"""The posterior of reward differences on the comparison graph, by expectation propagation (Minka 2001).

A vote's difference is d = a·f + u⁺ − u⁻, with a prediction f and a residual u ~ N(0, (1 − ρ)/2) for each
completion. Its rater sees d plus noise N(0, ρ), and reports the opposite with probability ε.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from .votes import Votes, find_components

# Without it, reviewed labels that contradict each other would have no posterior.
_REVIEW_ERROR_RATE = 1e-4
_DAMPING = 0.5
# Bounds the memory of a batch's [components, size, size] matrices.
_MAX_BATCH_ENTRIES = 2**22
# The [quantiles] midpoints of equally likely intervals of the standard normal distribution.
_NOISE_QUANTILES = ndtri((torch.arange(24, dtype=torch.float64) + 0.5) / 24)


class Cavities(NamedTuple):
    """The distribution N(a·slope + intercept, variance) of each vote's d, given all other votes. [votes]."""

    slopes: Tensor
    intercepts: Tensor
    variances: Tensor

    def select(self, indices: Tensor) -> Cavities:
        return Cavities(*(values[indices] for values in self))

    def compute_means(self, scale: float | Tensor) -> Tensor:
        return scale * self.slopes + self.intercepts

    def compute_vote_probabilities(self, scale: float | Tensor, noise_share: float) -> Tensor:
        """Return [..., votes] the probability of each vote if ε = 0, for a [..., 1] scale a."""
        return ndtr(self.compute_means(scale) / (self.variances + noise_share).sqrt())

    def compute_error_probabilities(
        self, scale: float, noise_share: float, flip_rates: Tensor, thresholds: Tensor | float = 0.0
    ) -> Tensor:
        """Return [votes] P(d < threshold), given all votes and their [votes] ε."""
        means, deviations = self.compute_means(scale), self.variances.sqrt()
        p_below = ndtr((thresholds - means) / deviations)
        # [quantiles, votes] the probability that d plus this noise is negative.
        p_opposite = ndtr((_NOISE_QUANTILES[:, None] * math.sqrt(noise_share) - means) / deviations)
        p_vote, p_joint = 1 - p_opposite.mean(0), (p_below - p_opposite).clamp(min=0).mean(0)
        reliabilities = 1 - 2 * flip_rates
        p_wrong = (flip_rates * p_below + reliabilities * p_joint) / (flip_rates + reliabilities * p_vote)
        return p_wrong.clamp(0, 1)


class _Batch(NamedTuple):
    """Components of one size.

    Attributes:
        vote_indices: [n] their votes.
        components: [n] each vote's component, counted within the batch.
        nodes: [2, n] each vote's winner and loser, counted within the component.
    """

    vote_indices: Tensor
    components: Tensor
    nodes: Tensor
    size: int


class Propagation:
    """Approximates each vote's likelihood by a Gaussian in its d.

    The precisions weight the graph's Laplacian L, so the variance of a difference is its effective
    resistance in L + 2I/(1 − ρ), as in the paper's A.4.

    Args:
        edge_predictions: [edges] f.

    Attributes:
        components: [votes] the connected component of each.
        is_connected: [votes] whether any other vote is evidence about this one's residuals.
    """

    def __init__(self, votes: Votes, edge_predictions: Tensor) -> None:
        self._votes = votes
        self._predictions = edge_predictions[votes.edges] * votes.signs
        self._precisions = torch.zeros_like(self._predictions)
        self._weighted_means = torch.zeros_like(self._predictions)
        nodes = votes.edge_nodes[votes.edges]
        nodes = nodes.where(votes.signs[:, None] > 0, nodes.flip(1))
        node_components = torch.from_numpy(find_components(nodes.numpy(), int(nodes.max()) + 1))
        components, sizes = node_components[nodes[:, 0]], node_components.bincount()
        first_nodes = sizes.cumsum(0) - sizes
        local_nodes = node_components.argsort(stable=True).argsort() - first_nodes[node_components]
        self.components = components
        self._log_determinants = torch.zeros_like(self._predictions)
        self.is_connected = (components.bincount()[components] > 1) | (votes.counts > 1)
        self._batches = []
        for size in sizes[components[self.is_connected]].unique().tolist():
            indices = (self.is_connected & (sizes[components] == size)).nonzero()[:, 0]
            _, ranks = components[indices].unique(return_inverse=True)
            batch_size = _MAX_BATCH_ENTRIES // size**2
            for first_rank in range(0, int(ranks.max()) + 1, batch_size):
                mask = (ranks >= first_rank) & (ranks < first_rank + batch_size)
                batch_nodes = local_nodes[nodes[indices[mask]]].T
                self._batches.append(_Batch(indices[mask], ranks[mask] - first_rank, batch_nodes, size))

    def run(self, scale: float, noise_share: float, flip_rates: Tensor, sweep_count: int) -> Cavities:
        """Refine the approximation for a, ρ and [votes] ε, starting from the previous call's."""
        is_reviewed = self._votes.is_reviewed
        flip_rates = flip_rates.masked_fill(is_reviewed, _REVIEW_ERROR_RATE)
        for _ in range(sweep_count if self._batches else 0):
            cavities = self._compute_cavities(noise_share)
            means, variances = cavities.compute_means(scale), cavities.variances
            deviations = (variances + noise_share * ~is_reviewed).sqrt()
            z_scores, reliabilities = means / deviations, 1 - 2 * flip_rates
            densities = (-(z_scores**2) / 2).exp() / math.sqrt(2 * math.pi)
            # The first and the negative second derivative of the vote's log-probability in the mean.
            gradients = reliabilities * densities / deviations / (flip_rates + reliabilities * ndtr(z_scores))
            curvatures = (gradients * (gradients + z_scores / deviations)).clamp(min=0)
            precisions = curvatures / (1 - variances * curvatures)
            weighted_means = gradients + precisions * (means + variances * gradients)
            self._precisions.lerp_(precisions, _DAMPING)
            self._weighted_means.lerp_(weighted_means, _DAMPING)
        return self._compute_cavities(noise_share)

    def compute_log_evidence_offsets(self, cavities: Cavities, scales: Tensor, indices: Tensor) -> Tensor:
        """Return [scales] the log marginal likelihood, less the votes' log-probabilities under `cavities`.

        `cavities` is the last run's result, and `indices` selects the votes of whole components.
        """
        counts, predictions = self._votes.counts[indices], scales[:, None] * self._predictions[indices]
        precisions, weighted_means = self._precisions[indices], self._weighted_means[indices]
        cavities, held_out_counts = cavities.select(indices), counts.clamp(max=1)
        means, variances = cavities.compute_means(scales[:, None]), cavities.variances
        factors = 1 + variances * precisions * held_out_counts
        posterior_means = (means + variances * weighted_means * held_out_counts) / factors
        # Twice the log-integral of the Gaussians: all together under the prior, and each under its cavity.
        joint = weighted_means * predictions + (weighted_means - precisions * predictions) * posterior_means
        single = weighted_means * means + (weighted_means - precisions * means) * posterior_means
        single -= factors.log() / held_out_counts
        return ((joint - single) @ counts - self._log_determinants[indices].sum()) / 2

    def _compute_cavities(self, noise_share: float) -> Cavities:
        # The isolated votes keep these values, which are the prior's.
        slopes, intercepts = self._predictions.clone(), torch.zeros_like(self._predictions)
        variances = torch.full_like(slopes, 1 - noise_share)
        for batch in self._batches:
            indices = batch.vote_indices
            counts, predictions = self._votes.counts[indices], self._predictions[indices]
            precisions, weighted_means = self._precisions[indices], self._weighted_means[indices]
            sources = torch.stack([-precisions * predictions, weighted_means], 1) * counts[:, None]
            solution = _solve(batch, precisions * counts, sources, 2 / (1 - noise_share))
            residuals, resistances, self._log_determinants[indices] = solution
            held_out_counts = counts.clamp(max=1)
            remainders = 1 - resistances * precisions * held_out_counts
            slopes[indices] = (predictions + residuals[:, 0]) / remainders
            intercepts[indices] = (
                residuals[:, 1] - resistances * weighted_means * held_out_counts
            ) / remainders
            variances[indices] = resistances / remainders
        return Cavities(slopes, intercepts, variances)


def _solve(batch: _Batch, weights: Tensor, sources: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return [n, k] B(L + λI)⁻¹Bᵀ sources, [n] effective resistances, and [n] shares of log det(I + L/λ).

    B is the votes' incidence matrix, L = Bᵀ diag(weights) B, and `sources` is [n, k].
    """
    components, (winners, losers) = batch.components, batch.nodes
    shape = int(components.max()) + 1, batch.size
    adjacency = weights.new_zeros(*shape, batch.size)
    adjacency.index_put_((components, winners, losers), weights, accumulate=True)
    adjacency = adjacency + adjacency.mT
    factor = torch.linalg.cholesky(torch.diag_embed(adjacency.sum(-1) + ridge) - adjacency)
    covariance = torch.cholesky_inverse(factor)
    log_determinants = (factor.diagonal(0, 1, 2) ** 2 / ridge).log().sum(1) / components.bincount()
    node_sources = sources.new_zeros(*shape, sources.shape[1])
    node_sources.index_put_((components, winners), sources, accumulate=True)
    node_sources.index_put_((components, losers), -sources, accumulate=True)
    residuals = covariance @ node_sources
    resistances = (
        covariance[components, winners, winners]
        + covariance[components, losers, losers]
        - 2 * covariance[components, winners, losers]
    )
    differences = residuals[components, winners] - residuals[components, losers]
    return differences, resistances, log_determinants[components]
