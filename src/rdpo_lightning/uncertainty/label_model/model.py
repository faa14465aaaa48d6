"""The label model's result."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .posterior import ERROR_RATE_STEP, Posterior, Sample
from .votes import Votes

# Random labels often reach three standard errors, because the model selects among many principal components.
_MIN_STANDARD_ERRORS = 4
# The rater noise is called determined if its 95% interval spans at most this many steps of its grid.
_MAX_DETERMINED_STEPS = 5
# Near-certain predictions leave no close pairs, so the error rate's interval can be this narrow regardless.
_MAX_DETERMINED_WIDTH = 0.05


@dataclass(frozen=True)
class LabelModel:
    """A Bradley–Terry model of the labels, with a residual reward for each completion and random flips.

    Attributes:
        predictions: [pairs] the reward difference that the other labels imply, with a mean square of 1 or 0.
        p_wrong: [pairs] the posterior probability that the rejected completion is the better one.
        p_wrong_lower: [pairs] the same, under the least rater noise that the labels allow.
        review_values: [pairs] the expected number of wrong labels that a review of the pair would identify.
        error_rate: The mean of `p_wrong`.
        error_interval: A 95% credible interval of the share of wrong labels.
        noise_rate: The posterior mean of ε, the share of labels that are flipped at random.
        noise_interval: The central 95% credible interval of ε.
        is_rater_noise_determined: Whether repeated votes or shared completions measure the rater noise.
        informative: Whether the predictions agree with the labels beyond chance.
    """

    predictions: Tensor
    p_wrong: Tensor
    p_wrong_lower: Tensor
    review_values: Tensor
    error_rate: float
    error_interval: tuple[float, float]
    noise_rate: float
    noise_interval: tuple[float, float]
    is_rater_noise_determined: bool
    informative: bool

    @classmethod
    def fit(cls, votes: Votes, pair_predictions: Tensor, pair_biases: Tensor | None = None) -> Self:
        """Fit to the votes.

        Args:
            pair_predictions: [pairs] with a mean square of 1, each made without its group's labels.
            pair_biases: [pairs] the part of each prediction that affects the label but not the reward.
        """
        biases = torch.zeros_like(votes.counts)
        if pair_biases is not None:
            biases = votes.convert_to_edges(pair_biases)[votes.edges] * votes.signs
        posterior = Posterior.fit(votes, votes.convert_to_edges(pair_predictions))
        lower_index, upper_index = posterior.find_noise_share_indices()
        p_wrong, error_rates = _average_error_probabilities(votes, posterior.draw_samples(), biases)
        p_wrong_lower, _ = _average_error_probabilities(votes, posterior.draw_samples(lower_index), biases)
        mode = posterior.find_mode()
        vote_predictions = mode.cavities.compute_means(mode.scale)
        cluster_sums = votes.edge_clusters[votes.edges].bincount(vote_predictions * votes.counts)
        predictions = _average_over_edges(votes, vote_predictions * votes.signs) * votes.pair_signs
        noise_rate, noise_interval = posterior.summarize_flip_rate()
        return cls(
            predictions=(predictions / predictions.square().mean().sqrt().clamp(min=1e-12)).float(),
            p_wrong=p_wrong.float(),
            p_wrong_lower=p_wrong_lower.float(),
            review_values=_compute_review_values(votes, p_wrong).float(),
            error_rate=p_wrong.mean().item(),
            error_interval=_compute_error_interval(votes, p_wrong, error_rates),
            noise_rate=noise_rate,
            noise_interval=noise_interval,
            is_rater_noise_determined=upper_index - lower_index <= _MAX_DETERMINED_STEPS,
            informative=bool(cluster_sums.sum() > _MIN_STANDARD_ERRORS * cluster_sums.norm()),
        )

    @property
    def agreement(self) -> float:
        """The fraction of labels that match the sign of the prediction. A zero counts as half."""
        return (self.predictions.sign().mean().item() + 1) / 2

    def __str__(self) -> str:
        if not self.informative:
            return "These labels cannot be predicted from each other, so nothing shows which are wrong."
        agreement = f"Predictions from the other labels agree with {self.agreement:.0%}."
        errors, flips = (
            f"{lower:.0%} to {upper:.0%}" for lower, upper in (self.error_interval, self.noise_interval)
        )
        lower, upper = self.error_interval
        if self.is_rater_noise_determined or upper - lower <= _MAX_DETERMINED_WIDTH:
            return f"About {self.error_rate:.0%} of the labels are wrong ({errors}, at 95%). {agreement}"
        return (
            f"About {self.noise_rate:.0%} of the labels look flipped at random ({flips}, at 95%). "
            f"Counting errors on close pairs, {errors} are wrong; repeated votes would narrow that. "
            f"{agreement}"
        )


def _average_over_edges(votes: Votes, vote_values: Tensor) -> Tensor:
    """Return [pairs] the mean of [votes] values over each pair's edge."""
    sums = votes.edges.bincount(vote_values * votes.counts)
    return (sums / votes.edges.bincount(votes.counts))[votes.pair_edges]


def _average_error_probabilities(
    votes: Votes, samples: list[Sample], biases: Tensor
) -> tuple[Tensor, Tensor]:
    """Return [pairs] the mean probability of a wrong label, and [samples] its mean over the pairs."""
    # The sum of an edge's reviews: 0 if it has none, or if they contradict each other.
    review_signs = _average_over_edges(votes, votes.signs * votes.is_reviewed).sign()
    total, error_rates = torch.zeros(len(votes.pair_edges), dtype=torch.float64), []
    for sample in samples:
        expected_signs = (1 - 2 * sample.compute_error_probabilities(biases)) * votes.signs
        expected_signs = _average_over_edges(votes, expected_signs).where(review_signs == 0, review_signs)
        p_wrong = ((1 - expected_signs * votes.pair_signs) / 2).masked_fill(votes.is_pair_reviewed, 0)
        total += p_wrong
        error_rates.append(p_wrong.mean().item())
    return total / len(samples), torch.tensor(error_rates, dtype=torch.float64)


def _compute_error_interval(votes: Votes, p_wrong: Tensor, error_rates: Tensor) -> tuple[float, float]:
    """Widen the 95% range of [samples] rates by the variance of the count, and by the grid's resolution."""
    cluster_deviations = votes.pair_clusters.bincount((p_wrong * (1 - p_wrong)).sqrt())
    margin = max(1.96 * cluster_deviations.norm().item() / len(p_wrong), ERROR_RATE_STEP / 2)
    lower, upper = error_rates.quantile(torch.tensor([0.025, 0.975], dtype=torch.float64)).tolist()
    return round(max(lower - margin, 0), 2), round(min(upper + margin, 1), 2)


def _compute_review_values(votes: Votes, p_wrong: Tensor) -> Tensor:
    """Return [pairs] the sum of an edge's `p_wrong` for its likeliest error, and 0 for its other pairs."""
    has_review = votes.edges.bincount(votes.is_reviewed.double()) > 0
    edge_values = votes.pair_edges.bincount(p_wrong, len(has_review)).masked_fill(has_review, 0)
    ranks = p_wrong.argsort(descending=True, stable=True).argsort()
    best_ranks = ranks.new_zeros(len(has_review))
    best_ranks.scatter_reduce_(0, votes.pair_edges, ranks, "amin", include_self=False)
    return edge_values[votes.pair_edges] * (ranks == best_ranks[votes.pair_edges])
