"""Deciding whether a stage uses compiled code, and checking that code before it is used."""

from typing import Literal

import torch
from torch import Tensor

from ..data.loaders import batch_distinct_completions, collate_distinct_completions
from ..data.sampler import TokenBudget, TrainBatchSampler
from ..data.split import Split
from ..distributed.device import DeviceContext
from ..distributed.parameters import TrainableModel
from ..models.option_check import enable_if_equal
from ..models.scorer import Scorer

CompileOption = bool | Literal["cuda_graphs"] | None
# About two minutes of an H100's matrix multiplications, of which compiling should save more than it costs.
_MIN_FLOPS_TO_COMPILE = 5e16
# A pruned last block saves a percent or two of a pass, and is one more graph to compile.
_MIN_FLOPS_TO_COMPILE_PRUNED = 20 * _MIN_FLOPS_TO_COMPILE


def count_training_tokens(sampler: TrainBatchSampler, trains_adapter: bool) -> float:
    """Return the tokens of the forward passes that cost as much as this run and its reference pass."""
    epoch_tokens = sum(sampler.examples.token_counts)
    epoch_count = sampler.step_count * sampler.batch_size / len(sampler.examples)
    # A backward pass costs one forward pass for the activations, and another for full matrices.
    return epoch_tokens * (1 + epoch_count * (2 if trains_adapter else 3))


class Compilation:
    """Turns compiled code on for one stage, where it gives the results of uncompiled code on every rank.

    The checks use real batches, because the compiler chooses its kernels for the first sizes that it sees.

    Args:
        token_count: The work of the stage, as tokens in forward passes over all ranks.

    Attributes:
        options: The fields of `ExecutionOptions` to apply. It is empty if the stage is not compiled.
    """

    def __init__(
        self, option: CompileOption, policy: Scorer, token_count: float, device_context: DeviceContext
    ) -> None:
        parameter_count = sum(parameter.numel() for parameter in policy.parameters())
        flops = 2 * parameter_count * token_count / device_context.world_size
        is_worthwhile = device_context.device.type == "cuda" and flops >= _MIN_FLOPS_TO_COMPILE
        self.options: dict[str, bool] = {}
        if policy.options.is_packed and (is_worthwhile if option is None else option):
            self.options = {"is_compiled": True, "prunes_last_block": flops >= _MIN_FLOPS_TO_COMPILE_PRUNED}
        self._requests_cuda_graphs = option == "cuda_graphs"
        self._device_context = device_context

    def enable_for_scoring(self, scorer: Scorer, split: Split, budget: TokenBudget) -> None:
        """Compare the values of passes without gradients."""
        if not (self.options and scorer.options.is_packed):
            return
        indices = batch_distinct_completions(split, budget)[0]
        batch = collate_distinct_completions(split, indices).to(self._device_context.device)

        @torch.no_grad()
        def run_pass() -> list[list[Tensor]]:
            with self._device_context.autocast():
                return [[scorer(batch).get_values()]]

        enable_if_equal(scorer, self.options, run_pass, "compiled code", self._device_context)

    def enable_for_training(self, scorer: Scorer, model: TrainableModel, sampler: TrainBatchSampler) -> None:
        """Compare the values and the gradients."""
        if not self.options:
            return
        indices = sampler.find_largest_micro_batch()
        # The reversed row has the same sizes, so it shows whether a CUDA graph reads its new inputs.
        batches = [
            sampler.examples.collate(order).to(self._device_context.device)
            for order in ([indices, indices[::-1]] if self._requests_cuda_graphs else [indices])
        ]

        def run_pass() -> list[list[Tensor]]:
            values = []
            try:
                for batch in batches:
                    with self._device_context.autocast():
                        batch_values = model.forward_module(batch).values
                    batch_values.sum().backward()
                    values.append(batch_values.detach())
                return [values, model.get_local_gradients()]
            finally:
                model.forward_module.zero_grad()

        if not enable_if_equal(scorer, self.options, run_pass, "compiled code", self._device_context):
            self.options = {}
        elif self._requests_cuda_graphs:
            enable_if_equal(scorer, {"uses_cuda_graphs": True}, run_pass, "CUDA graphs", self._device_context)
