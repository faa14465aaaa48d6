"""Measure the peak resident memory of storing features, feature κ and the label model.

Random features go through the reference pass's cache and temporary file instead of a model's. The
cache directory needs 16 bytes of free space for each pair and dimension: 25 GB at the default sizes.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rdpo_lightning.checkpoint.feature_kappa import FeatureKappa
from rdpo_lightning.cli.process import configure_allocator
from rdpo_lightning.data.split import COMPLETION_DTYPE, Split, build_example_dtype
from rdpo_lightning.models.feature_writer import FeatureWriter
from rdpo_lightning.models.features import PairFeatures
from rdpo_lightning.models.reference import COMPLETIONS_PER_SHARD
from rdpo_lightning.models.shard_cache import ShardCache, Tensors
from rdpo_lightning.uncertainty.label_model.evidence import LabelEvidence

# The features' mean is this many standard deviations per unit of reward, along one random direction.
SIGNAL_STRENGTH = 5.0


def build_split(pair_count: int, flip_rate: float) -> tuple[Split, Tensor]:
    """Return pairs with a prompt each, and the [distinct completions] rewards that their labels follow."""
    generator = np.random.default_rng(0)
    completions = np.zeros(2 * pair_count, COMPLETION_DTYPE)
    completions["prompt_hash"] = generator.integers(2**63, size=pair_count).repeat(2)
    completions["hash"] = completions["untruncated_hash"] = generator.integers(2**63, size=2 * pair_count)
    completions["length"] = completions["scored_length"] = generator.integers(5, 200, 2 * pair_count)
    examples = np.zeros(pair_count, build_example_dtype(2))
    examples["row"] = examples["prompt_id"] = np.arange(pair_count)
    examples["completions"] = np.arange(2 * pair_count).reshape(-1, 2)
    examples["weight"], examples["rater"], examples["votes"] = 1, -1, (1, 0)
    completions["judge_score"] = np.nan
    split = Split(examples, completions, np.zeros(200, np.int32))
    rewards = torch.empty(2 * pair_count)
    rewards[split.distinct_completions.example_indices] = torch.randn(pair_count, 2).sort(descending=True)[0]
    return split.flip_labels(np.flatnonzero(generator.random(pair_count) < flip_rate)), rewards


def store_features(split: Split, rewards: Tensor, width: int, directory: Path) -> PairFeatures:
    direction = torch.randn(width) * SIGNAL_STRENGTH / width**0.5
    shards = ShardCache(directory, ["features"], "the features", rank=0)
    writer = FeatureWriter(split.distinct_completions.example_indices, directory.parent)
    for start in range(0, len(rewards), COMPLETIONS_PER_SHARD):
        indices = range(start, min(start + COMPLETIONS_PER_SHARD, len(rewards)))

        def draw_features(indices: range = indices) -> Tensors:
            return {"features": torch.randn(len(indices), width).addr_(rewards[indices], direction)}

        writer.write(start, shards.load_or_compute(indices, draw_features)["features"])
    return writer.finish()


@contextmanager
def report_stage(name: str) -> Iterator[None]:
    """Print the stage's duration, and the process's peak so far, which includes mapped pages."""
    start_time = time.perf_counter()
    yield
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB.
    print(f"{name:<18}{time.perf_counter() - start_time:8.1f} s   peak {peak_gigabytes:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=350_000)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--encoder-width", type=int, default=384)
    parser.add_argument("--flip-rate", type=float, default=0.2)
    parser.add_argument(
        "--directory", type=Path, help="parent of the cache; the temporary directory if unset"
    )
    args = parser.parse_args()
    configure_allocator()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        with report_stage("split"):
            split, rewards = build_split(args.pairs, args.flip_rate)
        with report_stage("store"):
            features = store_features(split, rewards, args.width, Path(directory, "reference"))
            encoded = store_features(split, rewards, args.encoder_width, Path(directory, "encoded"))
        with report_stage("one read"):
            features.map_chunks(lambda chunk: chunk[:, 0, 0])
        with report_stage("feature κ, fit"):
            kappa_model = FeatureKappa.fit(features)
        with report_stage("feature κ, values"):
            kappa = features.map_chunks(kappa_model)
        with report_stage("label model"):
            evidence = LabelEvidence(split, [features, encoded])
            labels = evidence.fit_label_model()
        with report_stage("style effects"):
            evidence.fit_style_effects(np.random.default_rng(0).normal(size=(args.pairs, 6)))
    print(f"Mean κ {kappa.mean():.3f}. With {args.flip_rate:.0%} of the labels flipped: {labels}")


if __name__ == "__main__":
    main()
