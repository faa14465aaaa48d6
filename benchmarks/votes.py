"""Score the audit, and methods of training, against crowdworkers' repeated votes on UKPConvArg1's pairs.

One of each pair's votes is drawn as its label. The label is decided if at least three other votes agree on a
winner, and wrong if that is the other text. `audit` compares the label model with cleanlab, which needs
`pip install cleanlab`. `train` trains on drawn labels, and tests on the consensus in other debates.
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer, seed_everything
from scipy.special import stdtrit
from torchmetrics.functional.classification import binary_auroc

from rdpo_lightning import (
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    TrainingContext,
    Uncertainty,
    audit_labels,
)
from rdpo_lightning.audit.audit import compute_reference_features
from rdpo_lightning.cli.process import configure_process
from rdpo_lightning.data.sources import read_records
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.objectives import UDPO
from rdpo_lightning.uncertainty.label_model.held_out import compute_view
from rdpo_lightning.uncertainty.text_encoder import DEFAULT_ENCODER, TextEncoder

MIN_AGREEING_VOTES = 3
METHODS = ("DPO", "UDPO", "dropping suspects", "default")
TEST_METRICS = ("rewards/accuracies", "equal_style/accuracies", "rewards/longer_wins", "rewards/margins")
TEST_DEBATE_COUNT = 4
# Each training debate gives exactly one step, so that each text is computed once in an epoch.
PAIRS_PER_STEP = 256
# Each pair's votes, by debate.
type Debates = dict[str, list[list[dict]]]


def read_debates(path: Path) -> Debates:
    votes_by_pair = defaultdict(list)
    for _, vote in read_records(path):
        if vote["response_a"] != vote["response_b"]:
            votes_by_pair[vote["prompt"], vote["response_a"], vote["response_b"]].append(vote)
    debates = defaultdict(list)
    for (prompt, *_), votes in sorted(votes_by_pair.items()):
        debates[prompt].append(votes)
    return debates


def find_consensus(votes: list[dict]) -> str | None:
    counts = Counter(vote["winner"] for vote in votes)
    return next((winner for winner in "ab" if counts[winner] >= MIN_AGREEING_VOTES), None)


def draw_labels(pairs: list[list[dict]], generator: random.Random) -> tuple[list[dict], np.ndarray]:
    """Return one vote for each pair, without ties, and [labels] 1 if wrong, 0 if right, NaN if undecided."""
    labels, errors = [], []
    for votes in pairs:
        label, *other_votes = generator.sample(votes, len(votes))
        if label["winner"] != "tie":
            consensus = find_consensus(other_votes)
            labels.append(label)
            errors.append(consensus != label["winner"] if consensus else np.nan)
    return labels, np.array(errors, float)


def score_probabilities(probabilities: np.ndarray, is_flagged: np.ndarray, errors: np.ndarray) -> dict:
    is_decided = ~np.isnan(errors)
    probabilities, is_flagged, errors = probabilities[is_decided], is_flagged[is_decided], errors[is_decided]
    return {
        "AUROC": binary_auroc(torch.tensor(probabilities), torch.tensor(errors).long()).item(),
        "precision": errors[is_flagged].mean(),
        "recall": is_flagged[errors == 1].mean(),
        "mean probability": probabilities.mean(),
        "actual share": errors.mean(),
    }


def run_cleanlab(module: PreferenceModule, data: PreferenceDataModule) -> tuple[np.ndarray, np.ndarray]:
    """Return [pairs] out-of-fold probabilities of the other label, and cleanlab's flags.

    The folds are random, so the classifier has seen each text in other pairs. Its ridge is the best of four.
    """
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.model_selection import cross_val_predict

    split, device_context = data.datasets["train"].split, DeviceContext.for_single_process(None, None)
    feature_sets = [
        compute_reference_features(module, data, split, device_context),
        TextEncoder(DEFAULT_ENCODER, "encoder").encode(split, module.tokenizer, module.cache, device_context),
    ]
    length_differences = -split.labels.completion_lengths.float().log().diff()
    differences = torch.cat([*map(compute_view, feature_sets), length_differences], 1).numpy()
    positions = split.examples["position"]
    features, labels = differences * positions[:, None], (positions > 0).astype(int)
    folds = np.random.default_rng(0).integers(5, size=len(labels))
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(5)]
    candidates = [
        cross_val_predict(
            LogisticRegression(C=inverse_ridge, max_iter=500),
            features,
            labels,
            cv=splits,
            method="predict_proba",
        )
        for inverse_ridge in (0.1, 0.3, 1, 3)
    ]
    probabilities = min(candidates, key=lambda candidate: log_loss(labels, candidate))
    return probabilities[np.arange(len(labels)), 1 - labels], find_label_issues(
        labels, probabilities, n_jobs=1
    )


def compare_audits(debates: Debates, policy: str, seeds: list[int]) -> None:
    module, results = PreferenceModule(policy), []
    for seed in seeds:
        labels, errors = draw_labels(
            [votes for pairs in debates.values() for votes in pairs], random.Random(seed)
        )
        data = PreferenceDataModule(labels)
        audit = audit_labels(module, data)
        print(audit, audit.styles.dropna().round(2).to_string(), sep="\n", flush=True)
        pairs = audit.pairs.sort_index()
        p_wrong, errors = pairs.p_wrong.to_numpy(), errors[pairs.row]
        cleanlab_probabilities, cleanlab_flags = run_cleanlab(module, data)
        detections = {
            "rdpo audit": (p_wrong, p_wrong > 0.5),
            "cleanlab's flags": (cleanlab_probabilities, cleanlab_flags),
            "its classifier above 0.5": (cleanlab_probabilities, cleanlab_probabilities > 0.5),
        }
        for method, detection in detections.items():
            results.append({"method": method, "seed": seed} | score_probabilities(*detection, errors))
    print(pd.DataFrame(results).set_index(["method", "seed"]).sort_index().round(3).to_string())


class DroppedPairs(Uncertainty):
    """Gives some pairs no weight, which drops them while every method keeps the same steps."""

    def __init__(self, is_dropped: torch.Tensor) -> None:
        self._weights = (~is_dropped).float() / (~is_dropped).float().mean()

    def initialize(self, context: TrainingContext) -> None:
        assert context.pair_count == len(self._weights)

    def get_loss_weights(self, pair_indices: torch.Tensor) -> torch.Tensor:
        return self._weights[pair_indices]


def train_methods(debates: Debates, seed: int, args: argparse.Namespace) -> pd.DataFrame:
    """Return a row of metrics for each method, on this seed's test debates."""
    generator, prompts, policy = random.Random(seed), sorted(debates), args.policy
    test_prompts = prompts[seed % TEST_DEBATE_COUNT :: len(prompts) // TEST_DEBATE_COUNT]
    train_rows = [
        label
        for prompt in prompts
        if prompt not in test_prompts
        for label in generator.sample(draw_labels(debates[prompt], generator)[0], PAIRS_PER_STEP)
    ]
    test_rows = [
        votes[0] | {"winner": winner}
        for prompt in test_prompts
        for votes in debates[prompt]
        if (winner := find_consensus(votes))
    ]
    data_options = {"batch_size": PAIRS_PER_STEP, "token_budget": 8192, "val_fraction": 0}
    audit = audit_labels(PreferenceModule(policy), PreferenceDataModule(train_rows, **data_options), None)
    methods = {
        "DPO": {"objective": "dpo"},
        "UDPO": {"objective": UDPO(epsilon=4 / 9)},
        "dropping suspects": {"objective": "dpo", "uncertainty": DroppedPairs(audit.labels.p_wrong > 0.5)},
        "default": {},
    }
    results = {}
    for name in args.methods:
        seed_everything(seed, verbose=False)
        module = PreferenceModule(policy, lora=Lora(r=8), learning_rate=args.learning_rate, **methods[name])
        data = PreferenceDataModule(train_rows, test_path=test_rows, **data_options)
        with tempfile.TemporaryDirectory() as directory:
            trainer = Trainer(
                max_epochs=args.epochs,
                default_root_dir=directory,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            trainer.fit(module, data)
            (metrics,) = trainer.test(module, data, verbose=False)
        results[name] = {metric: round(metrics[f"test/{metric}"], 4) for metric in TEST_METRICS}
        print(f"seed {seed}, {name}: {results[name]}", flush=True)
    return pd.DataFrame(results).T


def compare_training(debates: Debates, args: argparse.Namespace) -> None:
    """Print means over seeds, and gains over DPO with Student's 95% intervals."""
    results = [train_methods(debates, seed, args) for seed in args.seeds]
    gains = pd.concat(table - table.loc["DPO"] for table in results).groupby(level=0)
    tables = {
        "Mean": pd.concat(results).groupby(level=0).mean(),
        "Gain over DPO": gains.mean(),
        "Half-width of its interval": gains.sem() * stdtrit(len(results) - 1, 0.975),
    }
    for title, table in tables.items():
        print(title, table.round(3).to_string(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["audit", "train"])
    parser.add_argument("path", type=Path, help="ukp-convincing-votes.jsonl.gz")
    parser.add_argument("--policy", default="distilbert/distilgpt2")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="must include DPO")
    args = parser.parse_args()
    configure_process()
    debates = read_debates(args.path)
    if args.job == "audit":
        compare_audits(debates, args.policy, args.seeds)
    else:
        compare_training(debates, args)


if __name__ == "__main__":
    main()
