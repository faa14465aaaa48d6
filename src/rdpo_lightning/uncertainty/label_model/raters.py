"""How reliable each rater is, compared with the others."""

import torch
from torch import Tensor

from .votes import Votes

# The [rates] flip rates that a rater can have. Above 0.5, a rater mostly gives the opposite label.
_FLIP_RATES = torch.tensor([0.005, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9], dtype=torch.float64)
_EM_STEPS = 50


def estimate_reliabilities(votes: Votes, vote_probabilities: Tensor) -> Tensor:
    """Return [votes] the rater's 1 − 2ε divided by its mean over all votes, or 1 if the rater is unknown.

    A rater's ε is the posterior mean given their other votes. Its prior is fitted to all raters, so a rater
    with few votes stays near the mean.

    Args:
        vote_probabilities: [votes] the probability of each vote if ε = 0, given the other votes.
    """
    is_used = (votes.raters >= 0) & ~votes.is_reviewed
    reliabilities = torch.ones_like(vote_probabilities)
    _, raters = votes.raters[is_used].unique(return_inverse=True)
    if not raters.any():
        return reliabilities
    likelihoods = _FLIP_RATES + (1 - 2 * _FLIP_RATES) * vote_probabilities[is_used, None]
    log_likelihoods = likelihoods.log() * votes.counts[is_used, None].clamp(max=1)
    rater_sums = log_likelihoods.new_zeros(int(raters.max()) + 1, len(_FLIP_RATES))
    rater_sums.index_add_(0, raters, log_likelihoods)
    log_prior = -10 * _FLIP_RATES
    for _ in range(_EM_STEPS):
        log_prior = (rater_sums + log_prior).softmax(1).mean(0).log()
    posteriors = (rater_sums[raters] - log_likelihoods + log_prior).softmax(1)
    estimates = posteriors @ (1 - 2 * _FLIP_RATES)
    reliabilities[is_used] = estimates / estimates.mean().clamp(min=0.1)
    return reliabilities
