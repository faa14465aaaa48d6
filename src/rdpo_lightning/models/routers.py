"""The load-balancing loss of a mixture of experts, from a packed or padded batch.

transformers records router logits with hooks that split a compiled block's graph, and it would count a
shared prompt once. So each router stores its logits, and tokens are weighted by their number of sequences.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
lazy from transformers import PreTrainedConfig

from ..data.packing import PackedBatch, append_final_tokens
from ..distributed.device import copy_to_device
from ..errors import require, require_minimum
from .architecture import Model, get_text_backbone
from .padded_passes import PaddedPass, get_current_pass

_OPTION = "--model.router_aux_loss_coef"


class _RouterOutput(NamedTuple):
    """One router's [tokens, experts] logits, for the packed row or for `padded_pass`."""

    logits: Tensor
    padded_pass: PaddedPass | None


_recorded_outputs: ContextVar[list[_RouterOutput] | None] = ContextVar("recorded_outputs", default=None)


def resolve_router_loss_coefficient(configured: float | None, config: PreTrainedConfig) -> float:
    """Return `configured`, or else the model's own coefficient, which is 0 if it has no such loss."""
    text_config = config.get_text_config()
    has_routers = hasattr(text_config, "output_router_logits") and hasattr(text_config, "num_experts_per_tok")
    if configured is None:
        return (getattr(text_config, "router_aux_loss_coef", None) or 0.0) if has_routers else 0.0
    require_minimum(_OPTION, configured, 0)
    require(
        has_routers or not configured,
        f"{_OPTION} {configured} needs a mixture of experts that returns its router logits, "
        f"got a {config.model_type} model",
    )
    return configured


def is_recording_routers() -> bool:
    return _recorded_outputs.get() is not None


class BlockRouters:
    """Replaces the forward methods of one block's routers, so that they keep their logits until `collect`."""

    def __init__(self, model: Model, block: nn.Module) -> None:
        self._routers: list[nn.Module] = []
        recorders = get_text_backbone(model).can_record_outputs.get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            # As in transformers, a bare class stands for the second output of its instances.
            router_class, index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 1)
            layer_name = (getattr(recorder, "layer_name", None) or "").strip(".")
            for name, module in block.named_modules():
                is_router = isinstance(router_class, type) and isinstance(module, router_class)
                if is_router and layer_name in name:
                    vars(module)["last_logits"] = None
                    # A bound method among the arguments would give each block a graph of its own.
                    vars(module)["unrecorded_forward"] = vars(module).get("forward") or partial(
                        type(module).forward, module
                    )
                    module.forward = partial(_run_router, module, index)
                    self._routers.append(module)

    def collect(self) -> None:
        """Release the logits, which hold the block's graph, and record them if a loss is being computed."""
        outputs = _recorded_outputs.get()
        for router in self._routers:
            logits, vars(router)["last_logits"] = router.last_logits, None
            if outputs is not None and isinstance(logits, Tensor):
                outputs.append(_RouterOutput(logits.flatten(0, -2), get_current_pass()))


def _run_router(router: Any, index: int, *args: object, **kwargs: object) -> object:
    output = router.unrecorded_forward(*args, **kwargs)
    router.last_logits = output[index] if isinstance(output, tuple) else output
    return output


def score_with_router_loss[T](
    score: Callable[[PackedBatch], T], batch: PackedBatch, config: PreTrainedConfig
) -> tuple[T, Tensor]:
    """Return `score(batch)`, and transformers' `aux_loss` for the batch's sequences of prompt and completion.

    That is experts × Σ f·p, where f is the fraction of tokens sent to an expert and p is its mean routing
    probability, both over all layers (Fedus et al., Switch Transformers, equations 4 to 6).
    """
    batch = append_final_tokens(batch)
    outputs: list[_RouterOutput] = []
    token = _recorded_outputs.set(outputs)
    try:
        result = score(batch)
    finally:
        _recorded_outputs.reset(token)
    require(outputs, f"cannot find the routers of this {config.model_type} model; set {_OPTION} 0")
    top_k = config.get_text_config().num_experts_per_tok
    sequence_counts, repeat_counts = _count_token_uses(batch)
    assignments, probability_sums = torch.zeros(2, outputs[0].logits.shape[1], device=batch.input_ids.device)
    for logits, padded_pass in outputs:
        weights = sequence_counts
        if padded_pass:
            indices, mask = padded_pass
            weights = ((sequence_counts / repeat_counts)[indices] * mask).flatten()
        probabilities = logits.softmax(-1, dtype=torch.float32)
        is_selected = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1.0)
        assignments = assignments + (is_selected * weights[:, None]).sum(0)
        probability_sums = probability_sums + (probabilities * weights[:, None]).sum(0)
    token_count = assignments.sum() / top_k
    return result, len(assignments) * (assignments * probability_sums).sum() / token_count**2


def _count_token_uses(batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Return [row] counts of the examples' sequences that have each token, and of the distinct ones."""
    device, tree_lengths = batch.input_ids.device, batch.attention.tree_lengths
    # Each segment, a prompt or a completion, belongs to a range of the distinct completions.
    ranges, start = [], 0
    for _, *lengths in tree_lengths:
        ranges += [(start, start + len(lengths)), *((start + i, start + i + 1) for i in range(len(lengths)))]
        start += len(lengths)
    token_ranges = np.repeat(np.array(ranges, np.int64), np.concatenate(tree_lengths), axis=0)
    starts, ends = copy_to_device(torch.from_numpy(token_ranges), device).unbind(1)
    completions = batch.example_completions.flatten().sort().values
    uses = torch.searchsorted(completions, torch.stack([starts, ends]))
    return (uses[1] - uses[0]).float(), (ends - starts).float()
