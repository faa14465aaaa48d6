"""From final hidden states to logits, token log-probabilities or rewards."""

from functools import partial

import torch
from torch import Tensor
lazy from transformers import PreTrainedModel

from ..kernels.logps import compute_logps_in_chunks, gather_target_logps
from .architecture import get_vocab_size, is_reward_model
from .compilation import run_compiled


def compute_logits(model: PreTrainedModel, hidden_states: Tensor) -> Tensor:
    """Map [tokens, hidden size] to [tokens, vocabulary], scaled and capped as the model does."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    logits = model.get_output_embeddings()(hidden_states)
    if scale != 1:
        logits = logits.float() * scale
    if softcap := getattr(config, "final_logit_softcapping", None):
        logits = softcap * torch.tanh(logits.float() / softcap)
    return logits


def compute_token_values(
    model: PreTrainedModel, hidden_states: Tensor, target_ids: Tensor, is_compiled: bool = False
) -> Tensor:
    """Map [tokens, hidden size] to [tokens] log-probabilities of the targets, or a reward model's scores."""
    if is_reward_model(model):
        with torch.autocast(hidden_states.device.type, enabled=False):  # Half precision would cause ties.
            return model.score(hidden_states.to(model.score.weight.dtype)).flatten().float()
    head = model.get_output_embeddings()
    is_frozen = not any(parameter.requires_grad for parameter in (head.weight, *head.parameters()))
    compute_logps = partial(_compute_logps, model)
    if is_compiled:
        compute_logps = partial(run_compiled, _compute_logps, 0, model)
    return compute_logps_in_chunks(compute_logps, hidden_states, target_ids, get_vocab_size(model), is_frozen)


def _compute_logps(model: PreTrainedModel, hidden_states: Tensor, target_ids: Tensor) -> Tensor:
    return gather_target_logps(compute_logits(model, hidden_states), target_ids)
