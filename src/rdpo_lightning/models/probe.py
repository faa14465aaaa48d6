"""Start-up checks on a tiny input: whether packing and padding are correct, and which modules need fp32.

Capability flags do not show whether a model can be packed. Pythia's logits share an offset in the
hundreds, while its late attention scores reach the tens of thousands: bf16 keeps three digits of each, which
changes a completion's log-probability by tens of nats.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
lazy from transformers import PreTrainedConfig, PreTrainedModel

from ..data.packing import Completion, PackedBatch, pack_completions
from .architecture import (
    Model,
    get_output_head,
    get_vocab_size,
    is_projection,
    is_reward_model,
    unwrap_peft_model,
)
from .forward_paths import (
    AttentionCall,
    compute_packed_hidden_states,
    track_embedding_gradients,
)
from .head import compute_token_values
from .padded_passes import PaddingMode, run_unpacked
from .precision import Fp32Overrides, emulate_fp32

# Relative to the spread of the log-probabilities. fp32 rounding stays well below it.
_TOLERANCE = 3e-3
MAX_LOGIT_OFFSET = 24.0
MAX_ATTENTION_SCORE = 128.0
_OUTPUT_PROJECTION_NAMES = ("o_proj", "out_proj", "c_proj", "dense")


@dataclass(frozen=True)
class PackingLimit:
    """Packing is correct for sequences of up to `length` tokens, and `reason` says why not beyond."""

    length: float
    reason: str


@dataclass(frozen=True)
class ProbeResult:
    packing_limit: PackingLimit
    fp32_overrides: Fp32Overrides
    padding_mode: PaddingMode = field(default_factory=PaddingMode)


def build_probe_batch(model: Model) -> PackedBatch:
    """Return one tiny pair of random tokens, on the model's device."""
    generator, vocab_size = np.random.default_rng(0), get_vocab_size(model)
    prompt_ids, *completions = (
        generator.integers(vocab_size // 8, vocab_size // 2, size, np.int32) for size in (4, 6, 5)
    )
    return pack_completions([[Completion.from_marked_ids(prompt_ids, ids) for ids in completions]]).to(
        model.device
    )


def probe_model(model: Model) -> ProbeResult:
    """Run a freshly loaded model in fp32, packed and unpacked."""
    model = unwrap_peft_model(model)
    head, batch = get_output_head(model), build_probe_batch(model)
    calls: list[AttentionCall] = []
    logit_offsets: list[float] = []
    with (
        emulate_fp32(model),
        head.register_forward_hook(
            lambda _, __, logits: logit_offsets.append(logits.mean(-1).abs().max().item())
        ),
    ):
        expected = _score_unpacked(model, batch, PaddingMode())
        padding_mode = _probe_padding(model, batch, expected)
        packing_limit = _probe_packing(model, batch, expected, calls)
    can_center = isinstance(head, nn.Linear) and not is_reward_model(model)
    has_softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    centers_head = can_center and not has_softcap and max(logit_offsets) > MAX_LOGIT_OFFSET
    attention_modules = {
        call.module: _split_projections(call.module)
        for call in calls
        if _get_max_score(call) > MAX_ATTENTION_SCORE
    }
    overrides = Fp32Overrides(attention_modules, head if centers_head else None)
    return ProbeResult(packing_limit, overrides, padding_mode)


@torch.no_grad()
def _score_unpacked(model: PreTrainedModel, batch: PackedBatch, mode: PaddingMode) -> torch.Tensor:
    logps, hidden_states = run_unpacked(model, batch, mode)
    return compute_token_values(model, hidden_states, batch.target_ids) if logps is None else logps


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return not (actual - expected).abs().max() > _TOLERANCE * expected.std()


def _probe_padding(model: PreTrainedModel, batch: PackedBatch, expected: torch.Tensor) -> PaddingMode:
    """Return the fastest mode that gives the `expected` values."""
    threshold = min(_list_rope_thresholds(model.config.get_text_config()), default=math.inf)
    for allows_padding, defers_head in [(True, True), (True, False), (False, True)]:
        mode = PaddingMode(allows_padding, defers_head, threshold)
        with suppress(Exception):  # After any failure the next mode is tried.
            if _is_close(_score_unpacked(model, batch, mode), expected):
                return mode
    return PaddingMode()


def _probe_packing(
    model: PreTrainedModel, batch: PackedBatch, expected: torch.Tensor, calls: list[AttentionCall]
) -> PackingLimit:
    try:
        with torch.enable_grad(), track_embedding_gradients(model) as leaves:
            hidden_states = compute_packed_hidden_states(model, batch, calls.append)
            actual = compute_token_values(model, hidden_states, batch.target_ids)
            (influence,) = torch.autograd.grad(actual[-1], leaves)
    except Exception as error:  # After any failure the unpacked path is used.
        return PackingLimit(0, f"it does not run with tree attention ({type(error).__name__})")
    if not calls:
        return PackingLimit(0, "it does not use the attention interface")
    # The last completion must not depend on its sibling. Unlike a tolerance, this detects any leak.
    _, sibling_length, last_length = batch.attention.tree_lengths[-1]
    if influence[0, -last_length - sibling_length : -last_length].any():
        return PackingLimit(0, "it mixes tokens outside attention")
    if not _is_close(actual, expected):
        return PackingLimit(0, "its packed log-probabilities differ from its unpacked ones")
    limits = _list_configured_limits(model.config.get_text_config(), {call.window for call in calls})
    return min(limits, key=lambda limit: limit.length)


def _list_configured_limits(
    config: PreTrainedConfig, observed_windows: set[int | None]
) -> Iterator[PackingLimit]:
    """Yield the limits that a tiny input cannot reveal."""
    yield PackingLimit(math.inf, "")
    if chunk_size := getattr(config, "attention_chunk_size", None):
        yield PackingLimit(chunk_size, f"it attends in chunks of {chunk_size} tokens")
    window = getattr(config, "sliding_window", None)
    has_sliding_layers = "sliding_attention" in (
        getattr(config, "layer_types", None) or ["sliding_attention"]
    )
    if window and has_sliding_layers and window not in observed_windows:
        yield PackingLimit(
            window, f"it does not pass its window of {window} tokens to the attention function"
        )
    for length in _list_rope_thresholds(config):
        yield PackingLimit(length, f"its position encoding changes in rows of over {length} tokens")


def _list_rope_thresholds(config: PreTrainedConfig) -> Iterator[int]:
    """Yield the lengths beyond which LongRoPE changes the frequencies of a whole pass."""
    rope = getattr(config, "rope_parameters", None) or {}
    # Some models have one set of parameters for each kind of layer.
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            yield parameters.get("original_max_position_embeddings", 0)


@torch.no_grad()
def _get_max_score(call: AttentionCall) -> float:
    key = call.key.repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)
    return (call.query @ key.mT).abs().max().item() * call.scale


def _split_projections(attention: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return an attention module's input and output projections."""
    input_layers: list[nn.Module] = []
    output_layers: list[nn.Module] = []
    for name, layer in attention.named_modules():
        if is_projection(layer) and "lora_" not in name:
            (output_layers if name.split(".")[0] in _OUTPUT_PROJECTION_NAMES else input_layers).append(layer)
    return input_layers, output_layers
