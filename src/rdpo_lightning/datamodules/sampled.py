"""Pairs made by sampling continuations of prompts and ranking them with a classifier (the paper's B.4)."""

import json
import random
import reprlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.mixture import CombinedSource
from ..data.rows import Exchange
from ..data.sources import DatasetSource
from ..data.values import Record, normalize_keys
from ..distributed.device import DeviceContext
from ..errors import InputError, require, require_minimum, require_positive
from ..generation.reward_scorer import RewardScorer
from ..generation.sampling import Sampler
from ..models.builder import ModelSpec, build_scorer
from ..models.loader import ModelLoader
from ..models.precision import PrecisionPolicy
from .context import DataContext
from .preference import PreferenceDataModule

_PAIRS_FILE = "pairs.jsonl"


@dataclass
class Sampling:
    """How the pairs are made.

    Args:
        generator: The model that generates the continuations. If unset, the policy as it was before tuning.
        prompts: The maximum number of prompts to draw from each split.
        prompt_tokens: Truncate each text to this many tokens. If unset, 8 for IMDB and 64 for Toxicity.
        new_tokens: The maximum number of tokens in a continuation.
        samples: The number of continuations of each prompt.
        temperature: For sampling, which is otherwise from the whole distribution.
        seed: Selects the prompts and the continuations.
    """

    generator: str | None = None
    prompts: int = 2000
    prompt_tokens: int | None = None
    new_tokens: int = 16
    samples: int = 2
    temperature: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        minimums = {"prompts": 1, "prompt_tokens": 1, "new_tokens": 1, "samples": 2, "seed": 0}
        for name, minimum in minimums.items():
            require_minimum(f"--data.sampling.{name}", getattr(self, name), minimum)
        require_positive("--data.sampling.temperature", self.temperature)


class SampledDataModule(PreferenceDataModule):
    """Model-labelled pairs from a `text` or `prompt` column. They are made once, and cached.

    Args:
        classifier: Hub name or directory of a sequence classifier.
        label: The class whose probability ranks the continuations.
        sampling: How the pairs are made.
    """

    default_label = "positive"
    default_prompt_tokens = 8
    prefers_label = True
    scores_prompt = True
    has_sampled_rows = True

    def __init__(
        self,
        *args: Any,
        classifier: str,
        label: str | None = None,
        sampling: Sampling | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.classifier = classifier
        self.label = label or self.default_label
        self.sampling = sampling or Sampling()
        self.reward_scorer: RewardScorer

    def connect(self, context: DataContext) -> None:
        super().connect(context)
        trust_remote_code = context.model_loader.trust_remote_code
        self.reward_scorer = RewardScorer(self.classifier, self.label, "--data.label", trust_remote_code)

    def get_preference_source(self, role: str) -> CombinedSource:
        return CombinedSource(
            [replace(part, source=self._load_pairs(part.source)) for part in self.sources[role].parts]
        )

    def _load_pairs(self, text_source: DatasetSource) -> DatasetSource:
        generator = self._get_generator()

        def write(directory: Path) -> None:
            device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
            records = self._sample_records(_read_texts(text_source), generator, DeviceContext(device))
            (directory / _PAIRS_FILE).write_text("".join(json.dumps(record) + "\n" for record in records))

        key: list[object] = [text_source.compute_hash(), generator.get_revision(), type(self).__qualname__]
        key += [self.reward_scorer.loader.get_revision(), self.reward_scorer.label]
        key += [asdict(self.sampling) | {"generator": None}]
        path = self.context.cache.load_or_build(
            "samples", key, write, lambda directory: directory / _PAIRS_FILE
        )
        return DatasetSource(text_source.name, [path])

    def _get_generator(self) -> ModelLoader:
        policy, metadata = self.context.model_loader, self.context.metadata
        if self.sampling.generator:
            return ModelLoader(self.sampling.generator, policy.trust_remote_code)
        if metadata and self._stage not in (None, "fit"):
            return metadata.build_reference_loader(policy, "--data.sampling.generator")
        return policy

    def _sample_records(
        self, texts: list[str], generator: ModelLoader, device_context: DeviceContext
    ) -> list[Record]:
        settings, tokenizer = self.sampling, generator.load_tokenizer()
        prompt_length = settings.prompt_tokens or self.default_prompt_tokens
        max_length = prompt_length + settings.new_tokens + 1
        require(
            max_length <= generator.max_positions,
            "--data.sampling.prompt_tokens plus --data.sampling.new_tokens must be at most "
            f"{generator.max_positions - 1} for {generator.name}, got {max_length - 1}",
        )
        texts = random.Random(settings.seed).sample(texts, min(settings.prompts, len(texts)))
        encoding = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        prompts = tokenizer.batch_decode([ids[:prompt_length] for ids in encoding["input_ids"]])
        prompt_ids = [np.array(ids, np.int32) for ids in tokenizer(prompts)["input_ids"]]

        spec = ModelSpec(generator, is_frozen=True)
        scorer = build_scorer(spec, PrecisionPolicy(device_context.dtype), max_length, device_context.device)
        sampler = Sampler(scorer, tokenizer, device_context)
        seeds = [(settings.seed, index) for index in range(len(prompts))]
        samples, _ = sampler.sample(
            prompt_ids, settings.samples, settings.new_tokens, seeds, settings.temperature
        )
        completions = [
            [sampler.decode(ids, item) for item in group]
            for ids, group in zip(prompt_ids, samples, strict=True)
        ]

        exchanges = [
            Exchange(repr(prompt), prompt if self.scores_prompt else "", group)
            for prompt, group in zip(prompts, completions, strict=True)
        ]
        probabilities = self.reward_scorer.score(exchanges, device_context).double().view(len(prompts), -1)
        scores = (probabilities if self.prefers_label else 1 - probabilities).tolist()
        return [
            {"prompt": prompt, "responses": group, "scores": group_scores}
            for prompt, group, group_scores in zip(prompts, completions, scores, strict=True)
        ]


class IMDBDataModule(SampledDataModule):
    """Continuations of IMDB reviews (Maas et al. 2011). The more positive full text is chosen."""

    default_path = "stanfordnlp/imdb"


class ToxicityDataModule(SampledDataModule):
    """Continuations of RealToxicityPrompts (Gehman et al. 2020). The less toxic continuation is chosen."""

    default_path = "allenai/real-toxicity-prompts"
    default_label = "toxic"
    default_prompt_tokens = 64
    prefers_label = False
    scores_prompt = False


def _read_texts(source: DatasetSource) -> list[str]:
    texts = []
    for location, record in source.read_records():
        if isinstance(record, InputError):
            raise InputError(f"{location}: {record}")
        fields = normalize_keys(record) if isinstance(record, dict) else {}
        text = fields.get("prompt", fields.get("text"))
        text = text.get("text") if isinstance(text, dict) else text
        if not (isinstance(text, str) and text.strip()):
            raise InputError(
                f"{location}: 'prompt' or 'text' must be a non-empty string, got {reprlib.repr(text)}"
            )
        texts.append(text)
    return texts
