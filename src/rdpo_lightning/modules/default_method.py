"""What `PreferenceModule` trains with if neither an objective nor an estimator is named."""

from dataclasses import asdict

from ..checkpoint.schema import RunRecord
from ..objectives import DPO, Objective
from ..uncertainty.base import Uncertainty
from ..uncertainty.features import FeatureUncertainty
from ..uncertainty.label_noise import LabelNoise


class UnnamedObjective(DPO):
    """DPO's options without a name, as in `--model.objective.nll_weight`. They keep the default method."""


def build_default_estimator() -> Uncertainty:
    """Return soft labels with feature κ. Both use the reference's features, so nothing is downloaded."""
    # Below this rate, apparent errors may be right exceptions, such as a few refusals among many answers.
    return LabelNoise(encoder=None, source=FeatureUncertainty(), min_error_rate=0.1)


def resolve_method(
    objective: Objective | str | None, uncertainty: Uncertainty | str | None
) -> tuple[Objective | str, Uncertainty | str | None]:
    """An unnamed objective is DPO, with the default estimator unless another one is named."""
    if objective is None:
        objective = UnnamedObjective()
    if isinstance(objective, UnnamedObjective):
        return DPO(**asdict(objective)), uncertainty or build_default_estimator()
    return objective, uncertainty


def has_earlier_default_method(record: RunRecord) -> bool:
    """Return whether the run used the "rdpo" objective with κ̂, which was the default up to version 0.6.0."""
    objective, uncertainty = record.training["objective"], record.training["uncertainty"]
    return objective["name"] == "rdpo" and bool(uncertainty) and uncertainty["name"] == "gradient_variance"
