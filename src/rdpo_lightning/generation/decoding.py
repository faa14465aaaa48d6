"""Token-by-token decoding of a batch. Each prompt is computed once, and finished rows are dropped."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
lazy from transformers import PreTrainedModel

from ..data.packing import TokenIds, TreeAttentionMetadata
from ..errors import require
from ..kernels.attention import compute_masked_attention
from ..models.forward_paths import AttentionCall, run_backbone, run_packed_row
from ..models.head import compute_logits


class Decoder(Protocol):
    """Holds several rows for each prompt, and their next token's [rows, vocabulary] `logits`."""

    logits: Tensor

    def select_rows(self, row_indices: Tensor) -> None:
        """Drop all other rows."""

    def append_tokens(self, token_ids: Tensor) -> None:
        """Append [rows] tokens, and update `logits`."""


class PackedDecoder:
    """For models that can be packed. Keys and values are allocated once, with the prompts right-aligned."""

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[TokenIds], copy_count: int, max_new_tokens: int
    ) -> None:
        self._model = model
        device, lengths = model.device, list(map(len, prompts))
        self._length, self._capacity = max(lengths), max(lengths) + max_new_tokens
        self._position_ids = torch.tensor(lengths, device=device).repeat_interleave(copy_count)
        prompt_ends = torch.tensor(lengths, device=device).cumsum(0)
        # Cache entries before a prompt's start get arbitrary values, which the mask hides.
        offsets = torch.arange(-self._length, 0, device=device)
        self._prefill_indices = (prompt_ends.repeat_interleave(copy_count)[:, None] + offsets).clamp(min=0)
        # Each attention module's [rows, kv heads, capacity, head_dim] keys and values.
        self._caches: dict[nn.Module, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        input_ids, position_ids = (
            torch.from_numpy(np.concatenate(arrays, dtype=np.int64)).to(device)
            for arrays in (prompts, list(map(np.arange, lengths)))
        )
        metadata = TreeAttentionMetadata.build([[length] for length in lengths]).to(device)
        hidden_states = run_packed_row(model, input_ids, position_ids, metadata, self._fill_cache)
        self.logits = compute_logits(model, hidden_states[prompt_ends - 1]).repeat_interleave(copy_count, 0)

    def _fill_cache(self, call: AttentionCall) -> None:
        self._caches[call.module] = []
        for packed in (call.key.to(call.value.dtype), call.value):
            cache = packed.new_empty(
                len(self._prefill_indices), packed.shape[1], self._capacity, packed.shape[3]
            )
            cache[:, :, : self._length] = packed[0][:, self._prefill_indices].transpose(0, 1)
            self._caches[call.module].append(cache)

    def select_rows(self, row_indices: Tensor) -> None:
        self._position_ids = self._position_ids[row_indices]
        for caches in self._caches.values():
            for cache in caches:
                cache[: len(row_indices), :, : self._length] = cache[:, :, : self._length][row_indices]

    def append_tokens(self, token_ids: Tensor) -> None:
        self._length += 1
        self._masks = {}
        position_ids = self._position_ids[:, None]
        hidden_states = run_backbone(
            self._model, token_ids[:, None], position_ids, cached_attention, decoder=self
        )
        self._position_ids = self._position_ids + 1
        self.logits = compute_logits(self._model, hidden_states[:, 0].contiguous())

    def update_cache(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the newest token's key and value, and return all so far."""
        keys, values = (cache[: len(key), :, : self._length] for cache in self._caches[module])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def get_mask(self, window: int | None) -> Tensor:
        """Return the additive [rows, 1, 1, length] mask."""
        if window not in self._masks:
            distances = torch.arange(self._length - 1, -1, -1, device=self._position_ids.device)
            max_distances = self._position_ids.clamp(max=window - 1) if window else self._position_ids
            self._masks[window] = torch.where(distances > max_distances[:, None, None, None], -torch.inf, 0.0)
        return self._masks[window]


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    decoder: PackedDecoder,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """A transformers attention function, from [rows, heads, 1, head_dim] to [rows, 1, heads, head_dim]."""
    keys, values = decoder.update_cache(module, key, value)
    # The heads that share a kv head act as its queries, so that its keys are read once.
    grouped_query = query.reshape(*key.shape[:2], -1, query.shape[-1]).to(values.dtype)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.reshape(key.shape[1], -1, 1)
    output = compute_masked_attention(
        grouped_query, keys, values, decoder.get_mask(sliding_window), scale, softcap, sinks
    )
    return output.reshape(len(query), 1, query.shape[1], -1), None


class UnpackedDecoder:
    """For any other model: one row, through the model's forward method and cache."""

    def __init__(self, model: PreTrainedModel, prompt_ids: TokenIds) -> None:
        self._model = model
        self._cache: dict[str, Any] = {}
        self.append_tokens(torch.from_numpy(prompt_ids.astype(np.int64)).to(model.device))

    def select_rows(self, row_indices: Tensor) -> None:
        """There is only one row."""

    def append_tokens(self, token_ids: Tensor) -> None:
        output = self._model(input_ids=token_ids[None], use_cache=True, **self._cache)
        # Only custom code still needs the two deprecated names.
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in output]
        self._cache = {name: output[name] for name in names[:1]}
        require(
            self._cache, f"cannot sample from a {self._model.config.model_type} model: it returns no cache"
        )
        self.logits = output.logits[:, -1]
