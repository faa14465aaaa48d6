"""The frozen reference. It is loaded only when the cache lacks its scores."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
lazy from transformers import __version__ as transformers_version

from ..data.loaders import EvaluationLoader, batch_distinct_completions, collate_distinct_completions
from ..data.sampler import TokenBudget
from ..data.split import Split
from ..distributed.collectives import all_reduce_on_host
from ..distributed.device import DeviceContext
from ..errors import require
from ..internals.transformers import serialize_config_without_path
from ..metrics import check_finite
from ..reports.progress import Progress
from ..storage.cache import Cache
from .builder import ModelSpec, build_scorer
from .feature_writer import FeatureWriter
from .features import PairFeatures
from .loader import ModelLoader
from .precision import PrecisionPolicy
from .scorer import Scorer, ScorerOutput
from .shard_cache import ShardCache, Tensors
from .sharding import shard_scorer
from .shared_loading import share_loaded_parameters

# A pass that is interrupted loses at most this many batches.
BATCHES_PER_SHARD = 256
# Bounds the memory of a shard's features.
COMPLETIONS_PER_SHARD = 16384
# A `Scorer`, or a sharded module that forwards to one.
ScoreFunction = Callable[..., ScorerOutput]
ScorerProvider = Callable[[], AbstractContextManager[ScoreFunction]]


@dataclass(frozen=True)
class ReferenceScores:
    """The reference's results for a split.

    Attributes:
        logps: [examples, completions].
        features: None unless they were requested.
    """

    logps: Tensor
    features: PairFeatures | None = None


@dataclass(frozen=True)
class Reference:
    """A handle on the reference model. It is not an `nn.Module`, so checkpoints never include it.

    Attributes:
        compiled_options: The fields of `ExecutionOptions` with which the caller runs the scorer.
    """

    spec: ModelSpec
    parameter_hash: str
    is_packed: bool
    cache: Cache
    compiled_options: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def load(
        cls, loader: ModelLoader, max_length: int | None, device_context: DeviceContext, cache: Cache
    ) -> tuple[Self, Scorer]:
        """Return a handle and its scorer, for use without a Trainer."""
        spec = ModelSpec(loader, is_frozen=True, merges_stored_adapter=True)
        scorer = build_scorer(spec, PrecisionPolicy(device_context.dtype), max_length, device_context.device)
        return cls(spec, scorer.parameter_hash, scorer.options.is_packed, cache), scorer

    def build_scorer(self, device_context: DeviceContext) -> Scorer:
        """Load the reference. Under FSDP it is sharded too, so every rank must call this."""
        if device_context.is_sharded:
            with share_loaded_parameters():
                scorer = build_scorer(self.spec, PrecisionPolicy(is_deferred=True), None)
            with torch.inference_mode(False):  # `Trainer.test` enables it, and FSDP needs version counters.
                shard_scorer(scorer, device_context)
        else:
            scorer = build_scorer(
                self.spec, PrecisionPolicy(device_context.dtype), None, device_context.device
            )
        require(
            scorer.parameter_hash == self.parameter_hash,
            f"the reference's parameters have changed: {self.spec.loader.name}",
        )
        scorer.configure(is_packed=self.is_packed)
        return scorer

    def score_splits(
        self,
        splits: dict[str, Split],
        device_context: DeviceContext,
        budget: TokenBudget,
        provide_scorer: ScorerProvider,
        feature_split_name: str | None = None,
    ) -> dict[str, ReferenceScores]:
        """Score each distinct completion of each split once. `provide_scorer` is called on the first miss."""
        results = {}
        with ExitStack() as stack:
            get_scorer = cache(lambda: stack.enter_context(provide_scorer()))
            for name, split in splits.items():
                entry = self.cache.get_entry("reference", self._build_key(split, device_context, budget))
                scoring = _ScoringPass(
                    split, entry.path, name == feature_split_name, device_context, get_scorer
                )
                results[name] = scoring.run(budget)
        if get_scorer.cache_info().currsize and device_context.device.type != "cpu":
            get_scorer.cache_clear()
            gc.collect()  # A scorer has reference cycles, and training needs its device memory.
        return results

    def compute_features(
        self, split: Split, scorer: Scorer, device_context: DeviceContext, budget: TokenBudget
    ) -> PairFeatures:
        """Return the pairs' features, from the cache if possible."""
        scores = self.score_splits({"": split}, device_context, budget, lambda: nullcontext(scorer), "")[""]
        assert scores.features is not None
        return scores.features

    def _build_key(self, split: Split, device_context: DeviceContext, budget: TokenBudget) -> list[object]:
        loader = self.spec.loader
        return [
            self.parameter_hash,
            serialize_config_without_path(loader.config),
            loader.adapter_config | {"base_model_name_or_path": None},
            split.distinct_completions.content_hash,
            # These change the rounding, and a hit must equal a miss.
            [self.is_packed, bool(loader.base and self.spec.merges_stored_adapter), budget],
            sorted(self.compiled_options.items()),
            [device_context.dtype, device_context.device.type],
            [backend.matmul.fp32_precision for backend in (torch.backends.cuda, torch.backends.mkldnn)],
            [torch.__version__, transformers_version],
        ]


def _group_into_shards(batches: list[list[int]]) -> list[list[list[int]]]:
    shards: list[list[list[int]]] = []
    for batch in batches:
        is_full = shards and (
            len(shards[-1]) == BATCHES_PER_SHARD or batch[-1] - shards[-1][0][0] >= COMPLETIONS_PER_SHARD
        )
        if not shards or is_full:
            shards.append([])
        shards[-1].append(batch)
    return shards


@dataclass(frozen=True)
class _ScoringPass:
    """Scores one split in shards, which the ranks share and which a later run can reuse."""

    split: Split
    directory: Path
    needs_features: bool
    device_context: DeviceContext
    get_scorer: Callable[[], ScoreFunction]

    @property
    def _names(self) -> list[str]:
        return ["logps", "features"] if self.needs_features else ["logps"]

    def run(self, budget: TokenBudget) -> ReferenceScores:
        context, distinct = self.device_context, self.split.distinct_completions
        shards = ShardCache(self.directory, self._names, "the reference's log-probabilities", context.rank)
        writer = FeatureWriter(distinct.example_indices[:, :2], self.directory.parent, context.rank)
        logps = torch.empty(len(distinct.table_indices), dtype=torch.float32)
        batches = batch_distinct_completions(self.split, budget)
        with Progress(
            desc="Reference", unit="batches", total=len(batches), disable=context.is_quiet
        ) as progress:
            for shard in _group_into_shards(batches):
                indices, completed_count = range(shard[0][0], shard[-1][-1] + 1), progress.n + len(shard)
                tensors = shards.load_or_compute(indices, partial(self._score, shard, progress))
                logps[indices.start : indices.stop] = tensors["logps"]
                if self.needs_features:
                    writer.write(indices.start, tensors["features"])
                progress.update(completed_count - progress.n)
        features = writer.finish() if self.needs_features else None
        return ReferenceScores(logps[distinct.example_indices], features)

    @torch.no_grad()
    def _score(self, batches: list[list[int]], progress: Progress) -> Tensors:
        context, scorer = self.device_context, self.get_scorer()
        outputs = []
        with context.autocast():  # One context for the pass, so that each parameter is rounded once.
            for batch in EvaluationLoader(
                batches, partial(collate_distinct_completions, self.split), context
            ):
                output = scorer(batch.to(context.device).inputs, returns_features=self.needs_features)
                outputs.append((batch.indices, [tensor[:, 0] for tensor in output if tensor is not None]))
                progress.update(min(context.world_size, progress.total - progress.n))
        # Each rank fills in its completions, and the sum over the ranks has all of them.
        first_index, completion_count = batches[0][0], sum(map(len, batches))
        results = [
            torch.zeros(completion_count, *tensor.shape[1:], dtype=tensor.dtype) for tensor in outputs[0][1]
        ]
        for indices, tensors in outputs:
            for result, tensor in zip(results, tensors, strict=True):
                result[indices - first_index] = tensor[: len(indices)].cpu()
        scores = dict(zip(self._names, map(all_reduce_on_host, results), strict=True))
        self._check_finite(scores["logps"], first_index)
        return scores

    def _check_finite(self, logps: Tensor, first_index: int) -> None:
        indices = self.split.distinct_completions.example_indices - first_index
        is_in_shard = (indices >= 0) & (indices < len(logps))
        values = torch.where(is_in_shard, logps[indices.clamp(0, len(logps) - 1)], 0)
        check_finite(values, self.split.labels.row_indices, "reference's log-probabilities are")
