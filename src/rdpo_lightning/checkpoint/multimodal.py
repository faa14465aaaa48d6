"""Reading the checkpoints that version 0.5.0 wrote for multimodal models.

It trained Qwen3.5 as the text-only class, and gave the optimizer the parameters of Gemma's vision tower.
"""

from ..models.architecture import Model, is_multimodal
from ..models.text_only import rename_text_only_keys
from .schema import Checkpoint

_VARIANCE_KEY = "gradient_variance"


def migrate_multimodal_checkpoint(checkpoint: Checkpoint, model: Model) -> None:
    """Give the checkpoint the names and the trainable parameters of `model`, in place."""
    if not is_multimodal(model):
        return
    checkpoint["state_dict"] = rename_text_only_keys(checkpoint["state_dict"], model)
    if history := checkpoint.get(_VARIANCE_KEY, {}).get("history"):
        checkpoint[_VARIANCE_KEY]["history"] = [rename_text_only_keys(values, model) for values in history]
    trainable_count = sum(parameter.requires_grad for parameter in model.parameters())
    for optimizer in checkpoint.get("optimizer_states", []):
        (group,) = optimizer["param_groups"]
        # Only the parameters that have had a gradient have a state.
        if len(group["params"]) > trainable_count == len(optimizer["state"]):
            group["params"] = sorted(optimizer["state"])
