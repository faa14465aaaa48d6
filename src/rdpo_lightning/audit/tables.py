"""An audit's tables of pairs, raters and style features."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import betainc, expit
from torch import Tensor

from ..data.split import Split
from ..data.style_features import StyleFeatures
from ..reports.intervals import compute_binomial_interval
from ..reports.regression import Regression
from ..uncertainty.label_model.model import LabelModel

_MAX_RATERS_LISTED = 5
_SIGNIFICANCE_LEVEL = 0.05


def build_pair_table(
    split: Split, labels: LabelModel, kappa: Tensor, has_planted_flips: bool
) -> pd.DataFrame:
    """Return a row for each pair, the most likely to be wrong first. `kappa` is [pairs, 2]."""
    examples = split.examples
    scores = {
        "p_wrong": labels.p_wrong,
        "review_value": labels.review_values,
        "prediction": labels.predictions,
        "uncertainty": kappa.amax(1),
        "kappa_chosen": kappa[:, 0],
        "kappa_rejected": kappa[:, 1],
    }
    pairs = pd.DataFrame(
        {
            **split.sources.build_row_columns(examples["row"]),
            "responses": split.get_completion_field("index_in_row").tolist(),
            **{name: values.double().numpy() for name, values in scores.items()},
            "truncated": examples["truncated"],
            "reviewed": examples["reviewed"],
        }
    )
    if (examples["rater"] >= 0).any():  # An unknown rater's index is −1.
        names = np.array([*split.rater_names, None], dtype=object)
        pairs["rater"] = pd.Series(names[examples["rater"]], dtype=object)
    if has_planted_flips:
        pairs["flipped"] = examples["flipped"]
    if not labels.informative:
        pairs[["p_wrong", "review_value"]] = np.nan
    return pairs.sort_values(["p_wrong", "prediction"], ascending=[False, True], kind="stable")


def build_rater_table(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return each rater's mean `p_wrong` and its 95% interval, the highest lower bound first."""
    if "rater" not in pairs:
        pairs = pairs.assign(rater=None)
    # A reviewed label may have been corrected, so it is no longer the rater's.
    rated = pairs[pairs.rater.notna() & pairs.p_wrong.notna() & ~pairs.reviewed]
    names, indices, counts = np.unique(rated.rater.to_numpy(), return_inverse=True, return_counts=True)
    rates = np.bincount(indices, rated.p_wrong) / counts
    intervals = np.reshape(list(map(compute_binomial_interval, rates, counts, strict=True)), (-1, 2))
    table = {"rater": pd.Series(names, dtype=object), "label_count": counts, "error_rate": rates}
    table |= {"lower": intervals[:, 0], "upper": intervals[:, 1]}
    return pd.DataFrame(table).sort_values("lower", ascending=False, ignore_index=True)


def build_style_table(features: StyleFeatures, differences: NDArray, effects: Regression) -> pd.DataFrame:
    """Return a row for each feature. One in which no pair differs, by [pairs, features], has no effect."""
    pair_counts = np.count_nonzero(differences, axis=0)
    coefficients, lower, upper = (np.where(pair_counts, values, np.nan) for values in effects)
    columns = {"feature": features.labels, "unit": features.units, "pair_count": pair_counts}
    return pd.DataFrame(
        columns | {"effect": coefficients, "lower": lower, "upper": upper, "win_rate": expit(coefficients)}
    )


def list_findings(raters: pd.DataFrame, styles: pd.DataFrame, error_rate: float) -> list[str]:
    """Return a sentence for each style effect beyond chance, and for raters who err more than the mean."""
    findings = [
        f"With the content held equal, {style.unit} wins {style.win_rate:.0%} of comparisons "
        f"(95% interval: {expit(style.lower):.0%} to {expit(style.upper):.0%})."
        for style in styles[(styles.lower > 0) | (styles.upper < 0)].itertuples()
    ]
    error_counts = raters.error_rate * raters.label_count
    # The binomial tail. Among thousands of raters, some intervals are above the mean by chance.
    p_values = betainc(error_counts, raters.label_count - error_counts + 1, error_rate)
    unreliable = raters[(raters.lower > error_rate) & (p_values * len(raters) < _SIGNIFICANCE_LEVEL)]
    if len(unreliable):
        examples = ", ".join(
            f"{rater.rater} ({rater.error_rate:.0%} of {rater.label_count} labels)"
            for rater in unreliable.head(_MAX_RATERS_LISTED).itertuples()
        )
        findings.append(
            f"{len(unreliable)} of {len(raters)} raters have an error rate above the mean, led by {examples}."
        )
    return findings
