"""Building a scorer for the policy, the reference, a reward model or generation."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
lazy from transformers import PreTrainedModel

from ..errors import require
from .adapters import Lora, add_adapter, merge_adapter
from .architecture import Model
from .loader import ModelLoader, hash_parameters
from .precision import PrecisionPolicy, find_split_projections
from .probe import probe_model
from .quantization import keeps_quantized_layers
from .scorer import Scorer

Task = Literal["causal_lm", "reward"]


@dataclass(frozen=True)
class ModelSpec:
    """A model and what is trained in it.

    Attributes:
        lora: A new adapter. Any adapter that `loader` refers to is merged first.
        is_frozen: Whether nothing is trained.
        merges_stored_adapter: Whether an adapter that `loader` refers to is merged even without `lora`.
    """

    loader: ModelLoader
    task: Task = "causal_lm"
    lora: Lora | None = None
    is_frozen: bool = False
    merges_stored_adapter: bool = False

    @property
    def trains_adapter(self) -> bool:
        return bool(self.lora or (self.loader.base and self.task == "causal_lm"))

    @property
    def is_quantized(self) -> bool:
        return keeps_quantized_layers(self.loader.config, self.loader.quantization)

    @property
    def exports_merged_adapter(self) -> bool:
        """peft can neither stack a new adapter on a stored one nor restore a reward model's head."""
        return bool(self.lora and (self.loader.base or self.task == "reward"))

    def load_initial_model(self) -> Model:
        """Load the model as it is before training, in the checkpoint's dtype."""
        return self.loader.load_reward_model() if self.task == "reward" else self.loader.load_causal_lm()

    def attach_adapters(self, model: Model) -> Model:
        if self.lora or self.merges_stored_adapter:
            base_model: PreTrainedModel = merge_adapter(model)
            model = add_adapter(base_model, self.lora) if self.lora else base_model
        return model.requires_grad_(False) if self.is_frozen else model


def build_scorer(
    spec: ModelSpec, precision: PrecisionPolicy, max_length: int | None, device: torch.device | None = None
) -> Scorer:
    """Load a model, check it, attach its adapter, install the fast layers and cast its parameters.

    Args:
        max_length: The longest sequence that will be scored. The scorer packs if the probe shows that to be
            correct up to this length. None disables packing.
        device: Where to move it. If None, it stays on torch's default device.
    """
    require(
        not (precision.is_deferred and spec.is_quantized),
        f"FSDP cannot shard the 4-bit layers of {spec.loader.name}; use --trainer.strategy ddp, "
        "or an unquantized model without --model.quantization",
    )
    with torch.inference_mode(False):  # `Trainer.test` enables it, and the probe needs gradients.
        model = spec.load_initial_model()
        parameter_hash, probe_result = hash_parameters(model), probe_model(model)
        model = spec.attach_adapters(model)
        overrides = replace(probe_result.fp32_overrides, split_projections=find_split_projections(model))
        scorer = Scorer(model, parameter_hash, replace(probe_result, fp32_overrides=overrides))
        scorer.apply_precision(precision)
        scorer.configure(is_packed=max_length is not None and max_length <= scorer.packing_limit.length)
        return scorer.to(device) if device else scorer
