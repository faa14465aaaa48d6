"""The posterior of the label model's three parameters, on a grid.

They are the rater noise's share ρ of the variance that the predictions leave, the predictions' scale a, and
the flip rate ε. Their likelihood is expectation propagation's estimate of the marginal one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .propagation import Cavities, Propagation
from .raters import estimate_reliabilities
from .votes import Votes

# The prior is flat in the error rate that the rater noise causes where the prediction is 0: asin(√ρ)/π.
ERROR_RATE_STEP = 1 / 24
_NOISE_SHARES = [math.sin(math.pi * index * ERROR_RATE_STEP) ** 2 for index in range(12)]
# σ(x) ≈ Φ(x/1.7).
_LOGIT_SCALES = torch.logspace(-1.5, 1.5, 61, dtype=torch.float64)
_SCALES = _LOGIT_SCALES / 1.7
_FLIP_RATE_STEP = 0.01
_FLIP_RATES = torch.arange(_FLIP_RATE_STEP / 2, 0.5, _FLIP_RATE_STEP, dtype=torch.float64)
# More votes than this change the three parameters too little to be worth their time.
_MAX_SCORED_VOTES = 8192
_VOTES_PER_CHUNK = 128
_ROUNDS_PER_NOISE_SHARE = 2
_SWEEPS_PER_ROUND = 6
_NEGLIGIBLE_LOG_RATIO = 10
_SAMPLE_COUNT = 40


class Sample(NamedTuple):
    """One value of the parameters, with the [votes] cavities for its ρ and the [votes] ε."""

    cavities: Cavities
    scale: float
    noise_share: float
    flip_rates: Tensor

    def compute_error_probabilities(self, biases: Tensor) -> Tensor:
        """Return [votes] P(d < 0) once these [votes] parts of the predictions are removed from d."""
        thresholds = self.scale * biases
        return self.cavities.compute_error_probabilities(
            self.scale, self.noise_share, self.flip_rates, thresholds
        )


@dataclass(frozen=True)
class Posterior:
    """A distribution over the grid.

    Attributes:
        log_densities: [noise shares, scales, flip rates], unnormalized.
        cavities: By the index of each noise share that is not negligible.
        reliabilities: [votes] the factor by which the rater scales 1 − 2ε.
    """

    log_densities: Tensor
    cavities: dict[int, Cavities]
    reliabilities: Tensor

    @classmethod
    def fit(cls, votes: Votes, edge_predictions: Tensor) -> Self:
        """Fit to the votes and the [edges] predictions f, whose mean square is about 1."""
        propagation = Propagation(votes, edge_predictions)
        log_prior = _compute_scale_log_prior(edge_predictions)
        log_prior *= len(votes.edge_clusters.unique()) / len(edge_predictions)
        posterior = cls._search(votes, propagation, log_prior, torch.ones_like(votes.counts))
        if len(votes.raters.unique()) == 1:
            return posterior
        mode = posterior.find_mode()
        probabilities = mode.cavities.compute_vote_probabilities(mode.scale, mode.noise_share)
        return cls._search(votes, propagation, log_prior, estimate_reliabilities(votes, probabilities))

    @classmethod
    def _search(
        cls, votes: Votes, propagation: Propagation, log_prior: Tensor, reliabilities: Tensor
    ) -> Self:
        # The edges of one row share one observation. A review is not a rater's vote.
        row_shares = 1 / votes.edge_clusters.bincount()[votes.edge_clusters[votes.edges]]
        weights = votes.counts * row_shares.where(~propagation.is_connected, 1) * ~votes.is_reviewed
        isolated = _select_components(propagation.components, ~propagation.is_connected)
        connected = _select_components(propagation.components, propagation.is_connected)

        def score_votes(cavities: Cavities, noise_share: float, indices: Tensor) -> Tensor:
            selected = cavities.select(indices)
            return _compute_log_likelihood(selected, noise_share, reliabilities[indices], weights[indices])

        # An isolated vote's likelihood does not depend on ρ: nothing tells its noise from its residual.
        scale, flip_rates = 0.0, _compute_flip_rates(0.05, reliabilities)
        log_prior = log_prior[:, None] + score_votes(propagation.run(0, 0, flip_rates, 0), 0, isolated)
        log_densities = torch.full((len(_NOISE_SHARES), *log_prior.shape), -torch.inf, dtype=torch.float64)
        all_cavities = {}
        # A high ρ converges fastest, and each ρ starts from the previous one's result.
        for index, noise_share in reversed(list(enumerate(_NOISE_SHARES))):
            for _ in range(_ROUNDS_PER_NOISE_SHARE):
                cavities = propagation.run(scale, noise_share, flip_rates, _SWEEPS_PER_ROUND)
                offsets = propagation.compute_log_evidence_offsets(cavities, _SCALES, connected)
                log_density = log_prior + offsets[:, None] + score_votes(cavities, noise_share, connected)
                scale_index, flip_index = torch.unravel_index(log_density.argmax(), log_density.shape)
                scale = _SCALES[scale_index].item()
                flip_rates = _compute_flip_rates(_FLIP_RATES[flip_index].item(), reliabilities)
            log_densities[index], all_cavities[index] = log_density, cavities
            if log_density.max() < log_densities.max() - _NEGLIGIBLE_LOG_RATIO:
                break
        return cls(log_densities, all_cavities, reliabilities)

    def find_mode(self) -> Sample:
        return self._build_sample(self.log_densities.argmax())

    def draw_samples(self, noise_share_index: int | None = None) -> list[Sample]:
        """Return a deterministic, evenly weighted sample, conditional on one ρ if its index is given."""
        log_densities = self.log_densities
        if noise_share_index is not None:
            is_other = torch.arange(len(_NOISE_SHARES)) != noise_share_index
            log_densities = log_densities.masked_fill(is_other[:, None, None], -torch.inf)
        levels = (torch.arange(_SAMPLE_COUNT, dtype=torch.float64) + 0.5) / _SAMPLE_COUNT
        indices = torch.searchsorted(log_densities.flatten().softmax(0).cumsum(0), levels)
        return list(map(self._build_sample, indices))

    def find_noise_share_indices(self) -> tuple[int, int]:
        """Return the indices of the ends of ρ's central 95% interval."""
        return _find_interval_indices(self.log_densities.logsumexp((1, 2)))

    def summarize_flip_rate(self) -> tuple[float, tuple[float, float]]:
        """Return the mean of ε and its central 95% interval, extended to the edges of its bins."""
        log_densities = self.log_densities.logsumexp((0, 1))
        lower, upper = _FLIP_RATES[list(_find_interval_indices(log_densities))].tolist()
        interval = round(lower - _FLIP_RATE_STEP / 2, 2), round(upper + _FLIP_RATE_STEP / 2, 2)
        return (log_densities.softmax(0) @ _FLIP_RATES).item(), interval

    def _build_sample(self, flat_index: Tensor) -> Sample:
        share_index, scale_index, flip_index = torch.unravel_index(flat_index, self.log_densities.shape)
        flip_rates = _compute_flip_rates(_FLIP_RATES[flip_index].item(), self.reliabilities)
        return Sample(
            self.cavities[int(share_index)],
            _SCALES[scale_index].item(),
            _NOISE_SHARES[share_index],
            flip_rates,
        )


def _compute_flip_rates(mean_rate: float | Tensor, reliabilities: Tensor) -> Tensor:
    """Return [..., votes] ε, for [..., 1] mean rates."""
    minimum = _FLIP_RATE_STEP / 2
    return ((1 - (1 - 2 * mean_rate) * reliabilities) / 2).clamp(minimum, 1 - minimum)


def _select_components(components: Tensor, mask: Tensor) -> Tensor:
    """Return the indices of a seeded sample of the masked votes, as whole [votes] components."""
    sizes = components[mask].bincount(minlength=int(components.max()) + 1)
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(0))
    is_selected = sizes[order].cumsum(0) - sizes[order] < _MAX_SCORED_VOTES
    return (mask & torch.isin(components, order[is_selected])).nonzero()[:, 0]


def _compute_log_likelihood(
    cavities: Cavities, noise_share: float, reliabilities: Tensor, weights: Tensor
) -> Tensor:
    """Return the [scales, flip rates] weighted sum of the votes' log-probabilities."""
    probabilities = cavities.compute_vote_probabilities(_SCALES[:, None], noise_share).float()[:, None]
    flip_rates = _compute_flip_rates(_FLIP_RATES[:, None], reliabilities).float()
    total = torch.zeros(len(_SCALES), len(_FLIP_RATES), dtype=torch.float64)
    chunks = (values.split(_VOTES_PER_CHUNK, -1) for values in (probabilities, flip_rates, weights.float()))
    for chunk_probabilities, chunk_rates, chunk_weights in zip(*chunks, strict=True):
        total += chunk_rates.addcmul(1 - 2 * chunk_rates, chunk_probabilities).log_() @ chunk_weights
    return total


def _compute_scale_log_prior(predictions: Tensor) -> Tensor:
    """Return the [scales] unnormalized log-prior of a. It is flat unless the predictions are bimodal.

    Bimodal [edges] predictions have similar magnitudes, so the labels cannot distinguish flips from a low a.
    But two Gaussian modes at ±μ imply a logit scale of 2μ/σ², so each lower one is penalized by the
    log-likelihood ratio of the corresponding two-mode mixtures.
    """
    # The solution of scale = 2μ/σ² and μ² + σ² = 1, the mean square of the predictions.
    means = ((1 + _LOGIT_SCALES**2).sqrt() - 1) / _LOGIT_SCALES
    variances = 1 - means**2
    log_likelihoods = torch.zeros_like(means)
    for chunk in predictions[:, None].split(_MAX_SCORED_VOTES):
        half_logits = chunk * _LOGIT_SCALES / 2
        log_densities = -(chunk**2 + means**2) / (2 * variances) - variances.log() / 2
        log_likelihoods += (half_logits.logaddexp(-half_logits) + log_densities).sum(0)
    return log_likelihoods.cummax(0).values


def _find_interval_indices(log_densities: Tensor) -> tuple[int, int]:
    lower, upper = torch.searchsorted(log_densities.softmax(0).cumsum(0), torch.tensor([0.025, 0.975]))
    return int(lower), int(upper)
