"""Ranking a data set's pairs by the probability of a wrong label, and by uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torchmetrics.functional.classification import binary_auroc

from ..checkpoint.feature_kappa import FeatureKappa
from ..data.split import Split
from ..data.style_features import STYLE_NAMES, StyleFeatures
from ..datamodules.preference import PreferenceDataModule
from ..distributed.device import DeviceContext, Precision
from ..errors import require
from ..models.features import PairFeatures
from ..models.reference import Reference
from ..modules.preference import PreferenceModule
from ..uncertainty.label_model.evidence import LabelEvidence
from ..uncertainty.label_model.model import LabelModel
from ..uncertainty.reward_evidence import load_reward_scorer, score_pairs
from ..uncertainty.text_encoder import DEFAULT_ENCODER, TextEncoder
from .outputs import write_audit
from .plot import plot_audit
from .tables import build_pair_table, build_rater_table, build_style_table
from .texts import read_pair_texts


@dataclass(frozen=True)
class Audit:
    """The result of `audit_labels`.

    Attributes:
        pairs: A row for each pair, the most likely to be wrong first.
        labels: The error rate and the noise rate, with their intervals.
        role: Which source of `data` was audited.
        raters: Each rater's error rate, with its interval.
        styles: Each style feature's effect on the labels, with its interval.
    """

    pairs: pd.DataFrame
    labels: LabelModel
    data: PreferenceDataModule
    role: str
    raters: pd.DataFrame
    styles: pd.DataFrame

    @property
    def auroc(self) -> float | None:
        """How well `p_wrong` detects the flips that `corruption` made, if it made some."""
        if "flipped" not in self.pairs or self.pairs.flipped.nunique() < 2:
            return None
        is_flipped = torch.tensor(self.pairs.flipped.sort_index().tolist())
        return binary_auroc(self.labels.p_wrong, is_flipped.long()).item()

    def with_texts(self, pairs: pd.DataFrame) -> pd.DataFrame:
        """Return these rows of `pairs`, with their `prompt`, `chosen` and `rejected`."""
        return pd.concat([pairs, read_pair_texts(self.data, self.role, pairs)], axis=1)

    def plot(self) -> Figure:
        return plot_audit(self)

    def write(self, directory: str | Path) -> None:
        """Write `pairs.jsonl`, `summary.json` and `report.html`. Only an audit's files are replaced."""
        write_audit(self, directory)

    def __str__(self) -> str:
        if self.auroc is None:
            return str(self.labels)
        return f"{self.labels} The AUROC for detecting the flips of --data.corruption is {self.auroc:.3f}."


def audit_labels(
    module: PreferenceModule,
    data: PreferenceDataModule,
    encoder: str | Path | None = DEFAULT_ENCODER,
    device: str | None = None,
    precision: Precision | None = None,
    reward_model: str | Path | None = None,
    patterns: Sequence[str] = (),
) -> Audit:
    """Audit every pair of the data's training source. Nothing is trained.

    Args:
        module: Its reference gives the features, so an export that has learned these labels is not used.
        encoder: Hub name or directory of a sentence encoder, for a second set of features.
        device: A GPU if unset and there is one.
        precision: The fastest safe one if unset.
        reward_model: Hub name or directory of a reward model, whose scores are further evidence.
        patterns: Regular expressions, whose effects on the labels are measured beside the built-in styles'.
    """
    device_context, role = DeviceContext.for_single_process(device, precision), next(iter(data.sources))
    trust_remote_code = module.loader.trust_remote_code
    require(not isinstance(patterns, str), f"--patterns must be a list, got {patterns!r}")
    style_features = StyleFeatures(STYLE_NAMES, patterns, "--patterns")
    text_encoder = TextEncoder(encoder, "--encoder", trust_remote_code) if encoder else None
    scorer = load_reward_scorer(reward_model, "--reward_model", trust_remote_code) if reward_model else None
    data.connect(module.build_data_context())
    dataset = data.load_dataset(role)
    require(len(dataset.split), f"no pairs are left to audit: {dataset}")
    split = data.select_training_examples(dataset.split, role)

    feature_sets, reward_scores = [compute_reference_features(module, data, split, device_context)], None
    if text_encoder:
        feature_sets.append(text_encoder.encode(split, module.tokenizer, module.cache, device_context))
    if scorer:
        read_rows = partial(data.read_rows, set(split.examples["row"].tolist()), role)
        reward_scores = score_pairs(
            scorer, split, read_rows, dataset.formatting, module.cache, device_context
        )
    evidence = LabelEvidence(split, feature_sets, reward_scores)
    labels = evidence.fit_label_model()
    style_differences = style_features.compute_differences(split, module.tokenizer)
    styles = build_style_table(
        style_features, style_differences, evidence.fit_style_effects(style_differences)
    )
    kappa = feature_sets[0].map_chunks(FeatureKappa.fit(feature_sets[0]))
    pairs = build_pair_table(split, labels, kappa, has_planted_flips=bool(data.corruption))
    return Audit(pairs, labels, data, role, build_rater_table(pairs), styles)


def compute_reference_features(
    module: PreferenceModule, data: PreferenceDataModule, split: Split, device_context: DeviceContext
) -> PairFeatures:
    loader = module.get_untrained_loader()
    max_length = min(data.max_length, loader.max_positions) if module.packing else None
    reference, scorer = Reference.load(loader, max_length, device_context, module.cache)
    return reference.compute_features(
        split, scorer, device_context, data.get_token_budget(device_context.device)
    )
