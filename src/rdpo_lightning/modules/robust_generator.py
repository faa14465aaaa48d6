"""Eq. 6: pessimism for a model that is already trained, by resampling its completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoint.feature_kappa import FILE_NAME as KAPPA_FILE_NAME
from ..checkpoint.feature_kappa import FeatureKappa
from ..checkpoint.metadata import DEFAULT_BETA, TrainingMetadata
from ..data.encoder import RowEncoder
from ..data.formatting import Formatting, FormattingOptions, Template, choose_formatting
from ..data.messages import Content
from ..data.packing import TokenIds
from ..data.prompt_files import parse_prompt
from ..data.rows import Exchange
from ..data.truncation import Limits
from ..datamodules.context import DataContext
from ..datamodules.preference import PreferenceDataModule
from ..distributed.device import DeviceContext, Precision
from ..errors import InputError, require, require_minimum, require_positive
from ..generation.sampling import Sampler
from ..generation.scoring import score_completions
from ..models.builder import ModelSpec, build_scorer
from ..models.loader import ModelLoader
from ..models.precision import PrecisionPolicy
from ..models.reference import Reference
from ..models.scorer import Scorer
from ..storage.cache import Cache

MAX_CANDIDATES = 4096
Prompts = Content | Sequence[Content | Exchange]


@dataclass(frozen=True)
class Candidates:
    """One prompt's completions. `pick` chooses among them at any strength, without sampling again.

    Attributes:
        texts: The completions.
        kappa: [completions]; None if they were sampled without it.
        beta: The β that the policy was trained with.
        uniform: A uniform random number, which determines the choice.
    """

    texts: list[str]
    kappa: Tensor | None
    beta: float
    uniform: float

    def weights(self, strength: float = 1.0) -> Tensor:
        """Return [completions] probabilities in proportion to exp(−strength · κ / β)."""
        require_minimum("strength", strength, 0)
        require(
            self.kappa is not None or not strength,
            f"strength must be 0 for candidates that were sampled without κ, got {strength}",
        )
        kappa = torch.zeros(len(self.texts)) if self.kappa is None else self.kappa
        return ((kappa.double() - kappa.min()) * -strength / self.beta).softmax(0)

    def choose_index(self, strength: float = 1.0) -> int:
        cumulative = self.weights(strength).cumsum(0)
        return int(torch.searchsorted(cumulative, (1 - self.uniform) * cumulative[-1]))

    def pick(self, strength: float = 1.0) -> str:
        return self.texts[self.choose_index(strength)]


class RobustGenerator:
    """Samples candidates from any DPO-trained model, and resamples them by exp(−κ/β).

    Args:
        policy: Load this causal language model, or an adapter on one, from a hub name or a directory.
        reference: Compute κ from this model's hidden states. The default is an export's recorded reference,
            or else an adapter's base model, or else the policy.
        beta: Give the β that the policy was trained with. The default is an export's recorded value, or else
            0.1.
        template: Format the prompts in this way. By default they are formatted as in an export's training, or
            else like the pairs that κ is fitted to, or else by the chat template if there is one.
        device: Run on this device, such as "cpu" or "cuda:1". The default is a GPU if there is one.
        precision: Compute in this precision. The default is the fastest safe one.
        cache_dir: Cache tokens and features in this directory. The default is
            `$XDG_CACHE_HOME/rdpo_lightning`.
        trust_remote_code: Run code that comes with the policy or the reference.

    Attributes:
        kappa_model: The export's saved κ, or the result of `fit_kappa`, or None.
    """

    def __init__(
        self,
        policy: str | Path,
        reference: str | Path | None = None,
        beta: float | None = None,
        template: Template | None = None,
        device: str | None = None,
        precision: Precision | None = None,
        cache_dir: str | Path | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        require_positive("--model.beta", beta)
        self.device_context = DeviceContext.for_single_process(device, precision)
        self.loader = ModelLoader(policy, trust_remote_code)
        self.tokenizer = self.loader.load_tokenizer()
        self.metadata = TrainingMetadata.find(self.loader)
        kappa_path = self.loader.find_file(KAPPA_FILE_NAME) if self.metadata else None
        self.kappa_model = self._saved_kappa = FeatureKappa.read(kappa_path.parent) if kappa_path else None
        self.beta = beta or (self.metadata.beta if self.metadata else DEFAULT_BETA)
        self.cache = Cache.open(cache_dir)
        self._configured_reference = ModelLoader(reference, trust_remote_code) if reference else None
        self._formatting_options = FormattingOptions(template or "auto")
        self._encoder = self._build_encoder(self.metadata.formatting if self.metadata else None)

    def fit_kappa(self, data: PreferenceDataModule, **options: float) -> None:
        """Fit κ to the training pairs of `data`, with the options of `FeatureKappa.fit`."""
        self.kappa_model = None
        data.connect(DataContext(self.tokenizer, self.loader, self.cache, self.metadata))
        dataset = data.load_dataset("train")
        require(len(dataset.split), f"no pairs are left to fit κ to: {dataset}")
        split = data.select_training_examples(dataset.split, "train")
        reference, scorer = self._reference
        budget = data.get_token_budget(self.device_context.device)
        self.kappa_model = FeatureKappa.fit(
            reference.compute_features(split, scorer, self.device_context, budget), **options
        )
        if not self.metadata:
            self._encoder = self._build_encoder(dataset.formatting)

    def kappa(self, prompt: Content, responses: list[str]) -> Tensor:
        """Return [responses] κ of these completions of one prompt, which is text or messages."""
        (row,) = self._encoder.encode([parse_prompt("the prompt", prompt).with_completions(responses)])
        return self._compute_kappa([np.array(row.prompt)], [list(map(np.array, row.completions))])

    def generate(
        self, prompts: Prompts, candidates: int = 8, strength: float = 1.0, **options: Any
    ) -> list[str]:
        """Return a completion of each prompt. Strength 0 samples the policy. See `draw` for `options`."""
        require_minimum("strength", strength, 0)
        results = self.draw(prompts, candidates if strength else 1, with_kappa=bool(strength), **options)
        return [result.pick(strength) for result in results]

    def draw(
        self,
        prompts: Prompts,
        candidates: int = 8,
        new_tokens: int = 128,
        temperature: float = 1.0,
        seed: int = 0,
        with_kappa: bool = True,
    ) -> list[Candidates]:
        """Return the candidates for one prompt, or for each of a list of texts or conversations."""
        require(
            1 <= candidates <= MAX_CANDIDATES,
            f"candidates must be between 1 and {MAX_CANDIDATES}, got {candidates}",
        )
        require_minimum("new_tokens", new_tokens, 1)
        require_minimum("seed", seed, 0)
        require_positive("temperature", temperature)
        if with_kappa:
            self._get_kappa_model()
        is_single = isinstance(prompts, str) or (len(prompts) and isinstance(next(iter(prompts)), dict))
        exchanges = [
            prompt if isinstance(prompt, Exchange) else parse_prompt(f"prompt {index}", prompt)
            for index, prompt in enumerate([prompts] if is_single else prompts)
        ]
        encoder = self._encoder
        prompt_ids = list(map(np.array, encoder.encode_prompts(exchanges)))
        for exchange, ids in zip(exchanges, prompt_ids, strict=True):
            require(
                len(ids) + new_tokens <= self.loader.max_positions,
                f"{exchange.location}: {len(ids)} prompt tokens and new_tokens={new_tokens} exceed the "
                f"model's context length of {self.loader.max_positions}",
            )
        sampler = Sampler(self._policy, self.tokenizer, self.device_context, encoder.stop_token_ids)
        seeds = [(seed, index) for index in range(len(exchanges))]
        samples, _ = sampler.sample(prompt_ids, candidates, new_tokens, seeds, temperature)
        kappa = (
            self._compute_kappa(prompt_ids, samples).split(candidates) if with_kappa and exchanges else None
        )
        uniforms = np.random.default_rng((seed, 0, 1)).random(len(exchanges)).tolist()
        results = []
        for index, exchange in enumerate(exchanges):
            is_conversational = encoder.is_conversational(exchange)
            texts = [sampler.decode(prompt_ids[index], ids, is_conversational) for ids in samples[index]]
            results.append(Candidates(texts, kappa[index] if kappa else None, self.beta, uniforms[index]))
        return results

    def _get_kappa_model(self) -> FeatureKappa:
        if self.kappa_model is None:
            raise InputError(
                f"{self.loader.name} has no saved κ; pass the pairs that it was trained on as --data.path "
                "(`fit_kappa` in Python), or sample without κ at a strength of 0"
            )
        return self.kappa_model

    def _compute_kappa(
        self, prompts: Sequence[TokenIds], completion_ids: Sequence[Sequence[TokenIds]]
    ) -> Tensor:
        kappa_model, (reference, scorer) = self._get_kappa_model(), self._reference
        if kappa_model is self._saved_kappa and self.metadata:
            require(
                reference.parameter_hash == self.metadata.reference_hash,
                f"the saved κ was fitted to another reference than {reference.spec.loader.name}",
            )
        return kappa_model(
            score_completions(scorer, self.device_context, prompts, completion_ids, returns_features=True)
        )

    def _build_encoder(self, recorded: Formatting | None) -> RowEncoder:
        row_kind = (recorded and recorded.row_kind) or "question and answer"
        formatting = choose_formatting(
            self._formatting_options, row_kind, self.tokenizer, recorded, starts_new_run=False
        )
        return RowEncoder(self.tokenizer, Limits(self.loader.max_positions), formatting)

    @cached_property
    def _policy(self) -> Scorer:
        spec, context = ModelSpec(self.loader, is_frozen=True), self.device_context
        return build_scorer(spec, PrecisionPolicy(context.dtype), self.loader.max_positions, context.device)

    @cached_property
    def _reference(self) -> tuple[Reference, Scorer]:
        if self._configured_reference:
            loader = self._configured_reference
        elif self.metadata:
            loader = self.metadata.build_reference_loader(self.loader)
        else:
            loader = self.loader.base or self.loader
        has_same_vocabulary = loader.load_tokenizer().get_vocab() == self.tokenizer.get_vocab()
        require(
            has_same_vocabulary,
            f"{loader.name} has another vocabulary than the policy; pass --model.reference",
        )
        return Reference.load(loader, self.loader.max_positions, self.device_context, self.cache)
