"""Samples from a model's full distribution. Top-p, top-k or a penalty would bias the KL and Eq. 6."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from transformers import PreTrainedTokenizerBase

from ..data.packing import TokenIds
from ..data.sampler import get_default_token_budget
from ..distributed.device import DeviceContext
from ..errors import DivergedError
from ..models.scorer import Scorer
from ..reports.progress import Progress
from .decoding import Decoder, PackedDecoder, UnpackedDecoder

MAX_ROWS = 256
_CUDA_CACHE_BYTES = 2**33
_CPU_CACHE_BYTES = 2**30
# Dropping rows copies the cache, so it waits until this fraction of them has finished.
_MIN_FINISHED_FRACTION = 0.2
# Decoding after this many prompt tokens gives a completion's leading space correctly.
_DECODING_CONTEXT = 8


class _DecodingBatch(NamedTuple):
    """Prompts of similar length, the index of their first sample in this batch, and the number of samples."""

    prompt_indices: list[int]
    first_sample: int
    sample_count: int


class Sampler:
    """Samples completions. A completion's random numbers depend only on its prompt's seed and its index.

    Args:
        stop_token_ids: Tokens that end a completion, besides the model's EOS tokens.
    """

    def __init__(
        self,
        scorer: Scorer,
        tokenizer: PreTrainedTokenizerBase,
        device_context: DeviceContext,
        stop_token_ids: Sequence[int] = (),
    ) -> None:
        self.scorer = scorer
        self.tokenizer = tokenizer
        self.device_context = device_context
        configured = getattr(getattr(scorer.language_model, "generation_config", None), "eos_token_id", None)
        configured_ids = configured if isinstance(configured, list) else [configured]
        self.stop_token_ids = {tokenizer.eos_token_id, *configured_ids, *stop_token_ids} - {None}

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[TokenIds],
        sample_count: int,
        max_new_tokens: int,
        seeds: Sequence[Sequence[int]],
        temperature: float = 1.0,
    ) -> tuple[list[list[TokenIds]], Tensor]:
        """Return each prompt's completions, and [prompts, samples] log-probabilities at this temperature.

        A completion includes its stop token if it reached one.
        """
        model, context = self.scorer.language_model, self.device_context
        results: list[list[TokenIds]] = [[] for _ in prompts]
        logps = torch.empty(len(prompts), sample_count)
        progress = Progress(
            desc="Sampling", unit="completions", total=len(prompts) * sample_count, disable=context.is_quiet
        )
        with progress, context.autocast():
            for indices, first_sample, count in self._plan_batches(prompts, sample_count, max_new_tokens):
                generators = [np.random.default_rng(seeds[index]) for index in indices]
                for generator in generators:
                    generator.bit_generator.advance(first_sample * max_new_tokens)  # type: ignore[attr-defined]
                uniforms = np.concatenate(
                    [generator.random((count, max_new_tokens)) for generator in generators]
                )
                decoder: Decoder
                if self.scorer.options.is_packed:
                    decoder = PackedDecoder(
                        model, [prompts[index] for index in indices], count, max_new_tokens
                    )
                else:
                    decoder = UnpackedDecoder(model, prompts[indices[0]])
                completions, batch_logps = self._generate(decoder, torch.from_numpy(uniforms), temperature)
                del decoder  # The next batch needs the cache's memory.
                logps[indices, first_sample : first_sample + count] = batch_logps.view(-1, count)
                for row, completion in enumerate(completions):
                    results[indices[row // count]].append(completion)
                progress.update(len(uniforms))
        return results, logps

    def decode(self, prompt_ids: TokenIds, completion_ids: TokenIds, is_conversational: bool = False) -> str:
        """Return a completion's text. It keeps its leading space unless it is a conversation's turn."""
        if int(completion_ids[-1]) in self.stop_token_ids:
            completion_ids = completion_ids[:-1]
        context_ids = prompt_ids[-_DECODING_CONTEXT:].tolist()
        context = self.tokenizer.decode(context_ids, skip_special_tokens=True)
        text = self.tokenizer.decode(context_ids + completion_ids.tolist(), skip_special_tokens=True)[
            len(context) :
        ]
        return text.strip() if is_conversational else text

    def _plan_batches(
        self, prompts: Sequence[TokenIds], sample_count: int, max_new_tokens: int
    ) -> Iterator[_DecodingBatch]:
        remaining = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        max_prefill_tokens = 8 * get_default_token_budget(self.device_context.device)
        while remaining:
            max_length = len(prompts[remaining[0]])
            max_rows = self._get_max_rows(max_length + max_new_tokens)
            prompt_count = max(min(max_rows // sample_count, max_prefill_tokens // max_length), 1)
            for first_sample in range(0, sample_count, max_rows):
                yield _DecodingBatch(
                    remaining[:prompt_count], first_sample, min(max_rows, sample_count - first_sample)
                )
            remaining = remaining[prompt_count:]

    def _get_max_rows(self, length: int) -> int:
        if not self.scorer.options.is_packed:
            return 1
        config = self.scorer.language_model.config.get_text_config()
        num_kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        kv_size = config.hidden_size * num_kv_heads // config.num_attention_heads
        row_bytes = 2 * config.num_hidden_layers * kv_size * length * self.device_context.dtype.itemsize
        cache_bytes = _CUDA_CACHE_BYTES if self.device_context.device.type == "cuda" else _CPU_CACHE_BYTES
        return min(max(cache_bytes // row_bytes, 1), MAX_ROWS)

    def _generate(
        self, decoder: Decoder, uniforms: Tensor, temperature: float
    ) -> tuple[list[TokenIds], Tensor]:
        """Return a completion for each row of [rows, new tokens] `uniforms`, and [rows] log-probabilities."""
        total_logps = [0.0] * len(uniforms)
        completions: list[list[int]] = [[] for _ in uniforms]
        rows, unfinished = list(range(len(uniforms))), set(range(len(uniforms)))
        for step in range(uniforms.shape[1]):
            token_ids, logps = _sample_tokens(decoder.logits, uniforms[rows, step], temperature)
            for row, token_id, logp in zip(rows, token_ids.tolist(), logps.tolist(), strict=True):
                if row in unfinished:
                    total_logps[row] += logp
                    completions[row].append(token_id)
                    if token_id in self.stop_token_ids:
                        unfinished.remove(row)
            if not unfinished or step + 1 == uniforms.shape[1]:
                break
            if len(unfinished) <= (1 - _MIN_FINISHED_FRACTION) * len(rows):
                kept = torch.tensor(
                    [index for index, row in enumerate(rows) if row in unfinished], device=token_ids.device
                )
                rows, token_ids = sorted(unfinished), token_ids[kept]
                decoder.select_rows(kept)
            decoder.append_tokens(token_ids)
        return [np.array(completion, np.int32) for completion in completions], torch.tensor(total_logps)


def _sample_tokens(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return [rows] tokens by inverse transform sampling, and their [rows] log-probabilities."""
    scaled_logits = logits if temperature == 1 else logits.float() / temperature
    probabilities = scaled_logits.softmax(-1, dtype=torch.float32)
    cumulative = probabilities.cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise DivergedError("the model's next-token probabilities are not finite")
    # The thresholds are above 0, so a token of probability 0 is never the first to reach one.
    thresholds = (1 - uniforms).to(cumulative)[:, None] * cumulative[:, -1:]
    token_ids = torch.searchsorted(cumulative, thresholds)
    return token_ids.flatten(), probabilities.gather(1, token_ids).log().flatten()
