"""Token log-probabilities, in memory that does not grow with tokens × vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = 2**25
_LOGITS_IN_CPU_CACHE = 2**19
# A chunk then takes about a twentieth of a GPU's memory, and on a large GPU nothing is recomputed.
_CUDA_BYTES_PER_LOGIT = 128
# Maps [tokens, hidden size] hidden states and [tokens] target ids to [tokens] log-probabilities.
LogpFunction = Callable[[Tensor, Tensor], Tensor]


class _TargetLogps(torch.autograd.Function):
    """Cross-entropy that saves one tensor in the logits' dtype, where torch's makes several in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target_ids: Tensor) -> Tensor:
        chunk_size = max((_LOGITS_IN_CPU_CACHE if logits.is_cpu else LOGITS_PER_CHUNK) // logits.shape[1], 1)
        result = logits.new_empty(len(target_ids), 1, dtype=torch.float32)
        negated_gradient = torch.empty_like(logits) if ctx.needs_input_grad[0] else None
        for start in range(0, len(target_ids), chunk_size):
            rows = slice(start, start + chunk_size)
            logps = logits[rows].log_softmax(-1, dtype=torch.float32)
            result[rows] = logps.gather(1, target_ids[rows, None])
            if negated_gradient is not None:
                negated_gradient[rows] = logps.exp_()
        if negated_gradient is not None:
            negated_gradient.scatter_(1, target_ids[:, None], result.expm1().to(logits.dtype))
            ctx.save_for_backward(negated_gradient)
        return result.flatten()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        (negated_gradient,) = ctx.saved_tensors
        return negated_gradient * -output_gradient[:, None].to(negated_gradient.dtype), None


def gather_target_logps(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Map [tokens, vocabulary] logits of any precision and [tokens] ids to [tokens] in fp32."""
    if torch.compiler.is_compiling():
        # A comparison fuses into each pass over the logits, whereas `gather`'s gradient would be stored.
        is_target = torch.arange(logits.shape[1], device=logits.device) == target_ids[:, None]
        return torch.where(is_target, logits.float(), 0).sum(-1) - logits.float().logsumexp(-1)
    return _TargetLogps.apply(logits, target_ids)


def compute_logps_in_chunks(
    compute_logps: LogpFunction,
    hidden_states: Tensor,
    target_ids: Tensor,
    vocab_size: int,
    is_head_frozen: bool,
) -> Tensor:
    """Return [tokens] log-probabilities, keeping the logits of only one chunk for the backward pass."""
    max_logits = LOGITS_PER_CHUNK
    if hidden_states.is_cuda:
        max_logits = (
            torch.cuda.get_device_properties(hidden_states.device).total_memory // _CUDA_BYTES_PER_LOGIT
        )
    chunk_size = max(max_logits // vocab_size, 1)
    # The backward pass needs the last chunk first, so that is the one to keep, and it is a full one.
    full_count, remainder = divmod(len(target_ids), chunk_size)
    sizes = [size for size in (remainder, *[chunk_size] * full_count) if size]
    *early_chunks, last_chunk = zip(hidden_states.split(sizes), target_ids.split(sizes), strict=True)
    if is_head_frozen and hidden_states.requires_grad:
        results = [_compute_with_eager_gradient(compute_logps, *chunk) for chunk in early_chunks]
    else:
        results = [checkpoint(compute_logps, *chunk, use_reentrant=False) for chunk in early_chunks]
    return torch.cat([*results, compute_logps(*last_chunk)])


def _compute_with_eager_gradient(
    compute_logps: LogpFunction, hidden_states: Tensor, target_ids: Tensor
) -> Tensor:
    """Each value depends on one hidden state, so its gradient can be taken now, and nothing is recomputed."""
    leaf = hidden_states.detach().requires_grad_()
    logps = compute_logps(leaf, target_ids)
    (gradient,) = torch.autograd.grad(logps.sum(), leaf)
    return logps.detach() + ((hidden_states - hidden_states.detach()).float() * gradient).sum(-1)
