"""An `Audit` with known values, built without a forward pass."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from rdpo_lightning import PreferenceDataModule, PreferenceModule
from rdpo_lightning.audit.audit import Audit

STYLES = pd.DataFrame(
    [
        ("length", "twice the characters", 1200, 0.85, 0.6, 1.1, 0.7),
        ("<b>bold</b>", "present", 14, -0.001, -0.9, 0.9, 0.5),
        ("emoji", "present", 0, np.nan, np.nan, np.nan, np.nan),
    ],
    columns=["feature", "unit", "pair_count", "effect", "lower", "upper", "win_rate"],
)
RATERS = pd.DataFrame(
    [("<i>bo</i>", 22, 0.31, 0.2, 0.45), ("ann", 23, 0.05, 0.01, 0.12)],
    columns=["rater", "label_count", "error_rate", "lower", "upper"],
)


class Labels(SimpleNamespace):
    def __str__(self):
        return "About 16% of the labels are wrong." if self.informative else "The labels cannot be predicted."


def make_audit(policy, path=None, informative=True, **data_options):
    """Return an audit whose three orders differ.

    The last pair has the highest `p_wrong`, the middle one the highest `review_value`, and the one a
    quarter of the way through the highest `uncertainty`.
    """
    data = PreferenceDataModule(path, **data_options)
    data.connect(PreferenceModule(policy).build_data_context())
    split = data.load_dataset("train").split
    indices, count = np.arange(len(split)), len(split)
    pairs = pd.DataFrame(
        {
            **split.sources.build_row_columns(split.examples["row"]),
            "responses": split.get_completion_field("index_in_row").tolist(),
            "p_wrong": indices / count if informative else np.nan,
            "review_value": 1 / (1 + abs(indices - count // 2)) if informative else np.nan,
            "prediction": 1 - 2 * indices / count,
            "uncertainty": 1 / (1 + abs(indices - count // 4)),
            "truncated": split.examples["truncated"],
            "reviewed": split.examples["reviewed"],
        }
    )
    if split.rater_names:
        pairs["rater"] = [
            split.rater_names[index] if index >= 0 else None for index in split.examples["rater"]
        ]
    labels = Labels(
        informative=informative,
        agreement=0.8,
        error_rate=0.16,
        error_interval=(0.12, 0.2),
        noise_rate=0.04,
        noise_interval=(0.01, 0.07),
    )
    return Audit(
        pairs=pairs.sort_values("prediction"),
        labels=labels,
        raters=RATERS if informative and split.rater_names else RATERS[:0],
        styles=STYLES,
        data=data,
        role="train",
    )
