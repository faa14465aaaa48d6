"""A language model as a function from completions to log-probabilities, rewards or features."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
lazy from transformers import PreTrainedModel

from ..data.packing import PackedBatch
from ..errors import require
from .architecture import Model, get_text_backbone, is_reward_model, unwrap_peft_model
from .blocks import BlockRunner, BlockSettings
from .cuda_graphs import GraphedBackbone
from .fast_layers import install_forwards
from .forward_paths import compute_packed_hidden_states
from .head import compute_token_values
from .layer_taps import install_taps
from .padded_passes import run_unpacked
from .precision import PrecisionPolicy, apply_precision_policy
from .probe import ProbeResult


@dataclass(frozen=True)
class ExecutionOptions:
    """How a scorer runs. None of these changes its results beyond rounding.

    Attributes:
        compiles_probes: Whether κ̂'s passes, which have their own graphs, follow `is_compiled`.
    """

    is_packed: bool = False
    is_compiled: bool = False
    uses_checkpointing: bool = False
    prunes_last_block: bool = True
    uses_cuda_graphs: bool = False
    compiles_probes: bool = True


class ScorerOutput(NamedTuple):
    """The requested results for each completion of each example.

    Attributes:
        values: [examples, completions] fp32 log-probabilities, or rewards.
        features: [examples, completions, hidden size] the mean of the final hidden states that predict
            the scored tokens.
    """

    values: Tensor | None
    features: Tensor | None

    def get_values(self) -> Tensor:
        assert self.values is not None
        return self.values

    def get_features(self) -> Tensor:
        assert self.features is not None
        return self.features


class Scorer(nn.Module):
    """Wraps a transformers or peft model. Use `build_scorer` to make one.

    Attributes:
        parameter_hash: The hash of the parameters as they were loaded.
        tapped_layers: The backbone's trainable linear layers and norms, for `transform_outputs`.
    """

    def __init__(self, model: Model, parameter_hash: str, probe_result: ProbeResult) -> None:
        super().__init__()
        self.model = model
        self.parameter_hash = parameter_hash
        self.packing_limit = probe_result.packing_limit
        self.padding_mode = probe_result.padding_mode
        self.options = ExecutionOptions()
        self.fp32_overrides = probe_result.fp32_overrides
        self._frozen_dtype = torch.float32
        install_forwards(model, self.fp32_overrides)
        self.tapped_layers = install_taps(get_text_backbone(model))
        self._block_runner = BlockRunner(model)
        self.train()

    @property
    def language_model(self) -> PreTrainedModel:
        """The transformers model, with any LoRA layers in it."""
        return unwrap_peft_model(self.model)

    @property
    def device(self) -> torch.device:
        return self.language_model.get_input_embeddings().weight.device

    @cached_property
    def _graphed_backbone(self) -> GraphedBackbone:
        return GraphedBackbone(self.language_model)

    def get_pruned_modules(self) -> set[nn.Module]:
        """Return the modules whose inputs hold only the tokens at `PackedBatch.output_indices`."""
        if not (self.options.is_packed and self.options.prunes_last_block):
            return set()
        return {module for layer in self._block_runner.pruner.layers for module in layer.modules()}

    def configure(self, **options: bool) -> None:
        """Change fields of `options`."""
        self.options = replace(self.options, **options)

    def apply_precision(self, policy: PrecisionPolicy) -> None:
        """Cast the parameters. Frozen ones that have been rounded cannot be cast to another dtype."""
        has_frozen_parameters = not all(parameter.requires_grad for parameter in self.parameters())
        dtype = policy.compute_dtype if has_frozen_parameters and not policy.is_deferred else torch.float32
        if dtype == self._frozen_dtype != torch.float32:
            return
        require(
            self._frozen_dtype == torch.float32,
            f"this module's frozen parameters have been rounded to {self._frozen_dtype}, but this run "
            f"needs {dtype}; load its export instead",
        )
        if not policy.is_deferred:
            apply_precision_policy(self.language_model, policy, self.fp32_overrides)
            self._frozen_dtype = dtype

    def train(self, mode: bool = True) -> Self:
        # Evaluation mode is the one switch that turns dropout off in every architecture.
        return super().train(False)

    def set_lora_dropout(self, is_enabled: bool) -> None:
        for name, module in self.named_modules():
            if "lora_dropout" in name:
                module.train(is_enabled)

    def forward(
        self, batch: PackedBatch, returns_values: bool = True, returns_features: bool = False
    ) -> ScorerOutput:
        model, options = self.language_model, self.options
        is_compiled = options.is_compiled and options.is_packed
        token_values = None
        is_graphed = is_compiled and options.uses_cuda_graphs and torch.is_grad_enabled()
        is_pruned = options.is_packed and options.prunes_last_block and not is_graphed
        settings = BlockSettings(
            is_compiled, options.uses_checkpointing, batch.output_indices if is_pruned else None
        )
        with self._block_runner.configure(settings):
            if is_graphed:
                hidden_states = self._graphed_backbone.compute_hidden_states(batch)
            elif options.is_packed:
                hidden_states = compute_packed_hidden_states(model, batch)
            else:
                token_values, hidden_states = run_unpacked(model, batch, self.padding_mode)
        features = batch.average_by_completion(hidden_states) if returns_features else None
        if not returns_values:
            return ScorerOutput(None, features)
        if token_values is None:
            token_values = compute_token_values(model, hidden_states, batch.target_ids, is_compiled)
        reduce = batch.select_last_by_completion if is_reward_model(model) else batch.sum_by_completion
        return ScorerOutput(reduce(token_values), features)
