"""Locating the submodules of a transformers model, whatever its architecture."""

import torch
from torch import nn
lazy from peft import PeftModel
lazy from transformers import PreTrainedModel

type Model = PreTrainedModel | PeftModel


def unwrap_peft_model(model: Model) -> PreTrainedModel:
    """Return the transformers model, with any LoRA layers in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_multimodal(model: Model) -> bool:
    """Return whether the language model is one of several submodels, as beside a vision tower."""
    return model.config.get_text_config() is not model.config


def get_text_backbone(model: Model) -> PreTrainedModel:
    """Return the submodel that maps token ids to final hidden states: no head, and no other modality."""
    backbone = unwrap_peft_model(model).base_model
    return backbone.get_decoder().base_model if is_multimodal(model) else backbone


def is_reward_model(model: Model) -> bool:
    return hasattr(model, "score")


def get_output_head(model: Model) -> nn.Module:
    return model.score if is_reward_model(model) else model.get_output_embeddings()


def get_vocab_size(model: Model) -> int:
    return model.config.get_text_config().vocab_size


def is_projection(module: nn.Module) -> bool:
    """Return whether this is a linear layer, GPT-2's transposed `Conv1D` included."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def get_text_parameters(model: Model) -> set[nn.Parameter]:
    """Return the parameters of the text backbone and the head."""
    return {*get_text_backbone(model).parameters(), *get_output_head(model).parameters()}


def freeze_other_modalities[M: Model](model: M) -> M:
    """Freeze the vision and audio submodels, to which text gives no gradient."""
    if is_multimodal(model):
        for parameter in set(model.parameters()) - get_text_parameters(model):
            parameter.requires_grad_(False)
    return model


def find_transformer_blocks(model: Model) -> nn.ModuleList:
    """Return the text backbone's list of layers, which is the list with the most parameters."""
    lists = [module for module in get_text_backbone(model).modules() if isinstance(module, nn.ModuleList)]
    return max(
        lists, key=lambda modules: sum(map(torch.numel, modules.parameters())), default=nn.ModuleList()
    )
