"""Forward and backward passes at parameter values other than the current ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..data.packing import PackedBatch
from ..distributed.parameters import get_local_shard
from ..internals.foreach import add_scalar_to_all, add_to_all, clone_all, copy_all
from ..internals.torch import scale_in_place
from .context import TrainingContext

# One tensor for each trainable parameter. Under FSDP they are this rank's shards.
ParameterValues = list[Tensor]
_GOLDEN_RATIO_CONJUGATE = 0.618034
# Subtracting from the bits of 0 would give NaN, so zeros become this number before they are dithered.
_NEAR_ZERO = 1e-30


class ProbePasses:
    """Access to the policy between two optimizer steps."""

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.device = context.device_context.device
        self.model = context.get_model()
        self.parameters = list(self.model.get_parameters().values())
        self.values: ParameterValues = list(map(get_local_shard, self.parameters))
        self._batches: dict[tuple[int, ...], PackedBatch] = {}

    def copy_values(self) -> ParameterValues:
        return clone_all(self.values)

    @contextmanager
    def restore_afterwards(self) -> Iterator[None]:
        """The copy takes the memory of the last step's gradients, so it does not raise the peak."""
        self.context.language_model.policy.zero_grad()
        original_values = self.copy_values()
        try:
            yield
        finally:
            self.load_values(original_values)
            self.model.forward_module.zero_grad()

    def load_values(self, values: ParameterValues) -> None:
        copy_all(self.values, values)

    def load_point_on_line(self, level: ParameterValues, trend: ParameterValues, time: Tensor) -> None:
        """Set the parameters to `level + time * trend`, where `time` is a scalar on the device."""
        self.load_values(trend)
        scale_in_place(self.values, time)
        add_to_all(self.values, level)

    def dither(self) -> None:
        """Make half precision round the parameters without bias, the same way on every call.

        Released parameters are exactly representable, so plain rounding would undo any change below half
        a unit in the last place.
        """
        ulp_ratio = round(torch.finfo(self.context.device_context.dtype).eps / torch.finfo(torch.float32).eps)
        if ulp_ratio == 1:
            return
        shapes = {value.shape for value in self.values}
        # Multiples of the golden ratio are spread evenly over the interval.
        offsets = torch.arange(max(map(torch.Size.numel, shapes)), dtype=torch.int32, device=self.device)
        offsets.mul_(int(_GOLDEN_RATIO_CONJUGATE * ulp_ratio) | 1)
        offsets.bitwise_and_(ulp_ratio - 1).sub_(ulp_ratio // 2)
        offsets_by_shape = {shape: offsets[: shape.numel()].view(shape) for shape in shapes}
        add_scalar_to_all(self.values, _NEAR_ZERO)
        add_to_all(
            [value.view(torch.int32) for value in self.values],
            [offsets_by_shape[value.shape] for value in self.values],
        )

    def collate(self, pair_indices: list[int]) -> PackedBatch:
        """No prompt is shared, so each token belongs to one pair. All passes share the result."""
        key = tuple(pair_indices)
        if key not in self._batches:
            batch = self.context.language_model.split.collate(pair_indices, shares_prompts=False)
            self._batches[key] = batch.to(self.device)
        return self._batches[key]

    def compute_margins(self, pair_indices: list[int], batch: PackedBatch) -> Tensor:
        """Return [pairs] z with its autograd graph. A padding batch has no indices and one margin."""
        context, policy = self.context, self.context.language_model.policy
        options = policy.options
        # A CUDA graph replays the training pass, so it would compute no sketches.
        policy.configure(is_compiled=options.is_compiled and options.compiles_probes, uses_cuda_graphs=False)
        try:
            with context.device_context.autocast():
                logps = self.model.forward_module(batch).values
        finally:
            policy.options = options
        indices = torch.tensor(pair_indices or [0])
        return context.labels.build_scores(indices, logps, context.reference_logps, context.beta).margins

    def compute_squared_norm(self, values: ParameterValues) -> Tensor:
        """Return a scalar on the device, over all shards."""
        return self.model.sum_over_shards(nn.utils.get_total_norm(values).square())

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Add the other ranks' `values` in place, on the device, and return the sums."""
        if self.context.device_context.world_size > 1:
            dist.all_reduce(values)
        return values
