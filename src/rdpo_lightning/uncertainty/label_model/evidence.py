"""Everything that is known about a split's labels, and the models that are fitted to it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.split import Split
from ...models.features import PairFeatures
from ...reports.regression import Regression, fit_logistic_regression
from .held_out import compute_view, predict_held_out, stack_predictions
from .model import LabelModel
from .votes import Comparisons, Votes


class LabelEvidence:
    """The votes, the completions' features and lengths, and the scores of any outside judges.

    Args:
        reward_scores: [pairs, 2] from a reward model. The split's `judge_scores` column is used as well.
    """

    def __init__(
        self, split: Split, feature_sets: Sequence[PairFeatures], reward_scores: Tensor | None = None
    ) -> None:
        self._split = split
        self._votes = Votes.build(Comparisons.from_split(split))
        self._views = list(map(compute_view, feature_sets))
        score_sets = [torch.from_numpy(split.get_completion_field("judge_score").copy())]
        score_sets += [] if reward_scores is None else [reward_scores]
        self._score_differences = [(scores[:, 0] - scores[:, 1]).nan_to_num() for scores in score_sets]

    def fit_label_model(self, style_differences: NDArray | None = None) -> LabelModel:
        """Fit the model, in which any [pairs, features] style differences affect labels but not rewards."""
        if style_differences is not None:
            covariates = self._build_covariates(style_differences)
            terms = torch.from_numpy(covariates * self._fit_regression(covariates).coefficients)
            terms /= terms.sum(1).square().mean().sqrt().clamp(min=1e-12)
            return LabelModel.fit(self._votes, terms.sum(1), terms[:, : style_differences.shape[1]].sum(1))
        log_lengths = self._split.labels.completion_lengths.double().log()
        length_differences = log_lengths[:, 0] - log_lengths[:, 1]
        # Either direction of length may predict the labels, and stacking has non-negative coefficients.
        predictions = [*self._predict_from_content(), length_differences, -length_differences]
        return LabelModel.fit(self._votes, stack_predictions(predictions))

    def fit_style_effects(self, style_differences: NDArray, targets: Tensor | None = None) -> Regression:
        """Return each style feature's Bradley–Terry coefficient, with the content held equal.

        Args:
            style_differences: [pairs, features] the chosen completion's values minus the rejected one's.
            targets: [pairs] the probability that the chosen completion wins; 1 if None.
        """
        regression = self._fit_regression(self._build_covariates(style_differences), targets)
        return Regression(*(values[: style_differences.shape[1]] for values in regression))

    def _fit_regression(self, covariates: NDArray, targets: Tensor | None = None) -> Regression:
        outcomes = np.ones(len(covariates)) if targets is None else targets.numpy()
        return fit_logistic_regression(covariates, outcomes, self._split.examples["prompt_id"])

    def _build_covariates(self, style_differences: NDArray) -> NDArray:
        """Return [pairs, features + 1] the style differences, and a prediction from the content."""
        # With only the size of a difference held equal, the content would learn a bias that follows its sign.
        controls = torch.from_numpy(np.hstack([style_differences, np.sign(style_differences)]))
        return np.column_stack([style_differences, stack_predictions(self._predict_from_content(controls))])

    def _predict_from_content(self, controls: Tensor | None = None) -> list[Tensor]:
        held_out = [predict_held_out(view, self._votes.pair_groups, controls) for view in self._views]
        return held_out + self._score_differences
