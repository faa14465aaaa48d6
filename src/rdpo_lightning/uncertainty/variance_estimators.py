"""The trace of the variance of each pair's DPO gradient over recent checkpoints: exact, and fast."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..distributed.device import copy_to_device
from ..distributed.parameters import get_local_shard
from ..internals.foreach import add_to_all
from ..internals.torch import scale_in_place
from ..models.option_check import enable_if_equal
from ..objectives import dpo_loss
from .probe_passes import ParameterValues, ProbePasses
from .sketch import sketch_margin_gradients


@dataclass(frozen=True)
class Measurement:
    """One step's result, on the device and the same on every rank.

    Attributes:
        variances: [pairs] the gradient's variance, in the order of the requested pairs.
        parameter_variance: The variance of the parameters themselves over the same checkpoints.
    """

    variances: Tensor
    parameter_variance: Tensor


def divide_or_zero(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0.0, numerator / denominator)


def compute_variance_traces(samples: Iterable[list[Tensor]]) -> list[Tensor]:
    """Return for each tensor the summed population variance of its entries, by Welford's method."""
    means: list[Tensor] = []
    sums: list[Tensor] = []
    count = 0
    for count, sample in enumerate(samples, start=1):
        if count == 1:
            means, sums = [tensor.clone() for tensor in sample], [tensor.new_zeros(()) for tensor in sample]
            continue
        for tensor, mean, total in zip(sample, means, sums, strict=True):
            deviation = tensor - mean
            mean.add_(deviation, alpha=1 / count)
            total.add_(deviation.square_().sum(), alpha=(count - 1) / count)
    return [total / count for total in sums]


@dataclass
class VarianceEstimator(ABC):
    """Estimates the variances from a history of the parameters.

    Attributes:
        history: At most `parameter_copy_count` sets of tensors, each the size of the trainable parameters.
        probe_distance: The distance between the fast estimator's two probes at the next step, or 0 before
            the first search. It stays on the device once it has been measured.
    """

    buffer_size: int
    history: list[ParameterValues]
    probe_distance: Tensor | float = 0.0

    @property
    @abstractmethod
    def parameter_copy_count(self) -> int: ...

    def check_compiled_passes(self, passes: ProbePasses) -> None:  # noqa: B027
        """Turn `compiles_probes` off if graphs that training does not use give wrong results."""

    @abstractmethod
    def record_parameters(self, passes: ProbePasses, step: int) -> None:
        """Add the current parameters to the history. Call this at every step, before `measure`."""

    @abstractmethod
    def measure(self, passes: ProbePasses, pair_indices: list[int], step: int) -> Measurement | None:
        """Return None until the parameters have changed."""


class ExactEstimator(VarianceEstimator):
    """The definition: one pass for each pair at each checkpoint, over every trainable parameter."""

    @property
    def parameter_copy_count(self) -> int:
        return self.buffer_size

    def record_parameters(self, passes: ProbePasses, step: int) -> None:
        del self.history[: 1 - self.buffer_size]  # Deleting first avoids holding one copy too many.
        self.history.append(passes.copy_values())

    def measure(self, passes: ProbePasses, pair_indices: list[int], step: int) -> Measurement | None:
        local_indices = pair_indices
        if not passes.model.is_sharded:  # FSDP averages gradients, so there all ranks work on the same pair.
            batches = passes.context.sampler.split_global_batch(pair_indices)
            local_indices = [index for batch in batches for index in batch]
        with passes.restore_afterwards():
            parameter_variance = passes.model.sum_over_shards(_sum_variance_traces(self.history))
            if parameter_variance == 0:
                return None
            variances = parameter_variance.new_zeros(len(pair_indices))
            for index in local_indices:
                gradients = (_compute_gradient(passes, index, values) for values in self.history)
                variances[pair_indices.index(index)] = _sum_variance_traces(gradients)
        return Measurement(passes.sum_over_ranks(variances), parameter_variance)


def _sum_variance_traces(samples: Iterable[ParameterValues]) -> Tensor:
    return torch.stack(compute_variance_traces(samples)).sum()


def _compute_gradient(passes: ProbePasses, pair_index: int, values: ParameterValues) -> ParameterValues:
    passes.load_values(values)
    passes.context.language_model.policy.zero_grad()
    dpo_loss(passes.compute_margins([pair_index], passes.collate([pair_index]))).sum().backward()
    return [
        get_local_shard(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        for parameter in passes.parameters
    ]


class FastEstimator(VarianceEstimator):
    """Two passes, on a straight line fitted to the recent checkpoints. `history` is its level and its trend.

    The checkpoints lie nearly on that line, so the gradient's change along it gives the variance. When that
    change is smaller than the rounding error, the probes are moved apart and the result is scaled back.
    """

    _MAX_ATTEMPTS = 4
    _MAX_GROWTH = 16.0
    # The first search for `probe_distance` takes several attempts, so it uses only a few pairs.
    _PILOT_PAIR_COUNT = 3

    @property
    def parameter_copy_count(self) -> int:
        return 2

    def check_compiled_passes(self, passes: ProbePasses) -> None:
        context, policy = passes.context, passes.context.language_model.policy
        indices = context.sampler.split_without_sharing(context.sampler.find_largest_micro_batch())[0]

        def run_pass() -> list[list[Tensor]]:
            return [[sketch_margin_gradients(passes, indices)[1]]]

        options = {"compiles_probes": True}
        enable_if_equal(policy, options, run_pass, "compiled code for κ̂", context.device_context)

    def record_parameters(self, passes: ProbePasses, step: int) -> None:
        if not self.history:
            self.history = [passes.copy_values(), [torch.zeros_like(value) for value in passes.values]]
            return
        # Recursive least squares through n points. With n fixed, old points decay rather than drop out.
        # At 0.8 of the buffer, the trend is closest to a least-squares fit to the buffer itself.
        n = max(min(step + 1, 1 + 0.8 * (self.buffer_size - 1)), 2)
        level, trend = self.history
        add_to_all(level, trend)
        add_to_all(level, passes.values, -1)  # `level` holds the prediction's error, to avoid another copy.
        add_to_all(trend, level, -6 / (n * (n + 1)))
        scale_in_place(level, 1 - (4 * n - 2) / (n * (n + 1)))
        add_to_all(level, passes.values)

    def measure(self, passes: ProbePasses, pair_indices: list[int], step: int) -> Measurement | None:
        """Only the first search for `probe_distance` reads values from the device."""
        # In steps: two points, one deviation either side of the buffer's center, have its mean and variance.
        point_count = min(step + 1, self.buffer_size)
        center, deviation = -(point_count - 1) / 2, ((point_count**2 - 1) / 12) ** 0.5
        parameter_variance = deviation**2 * passes.compute_squared_norm(self.history[1])
        is_searching = not isinstance(self.probe_distance, Tensor) and self.probe_distance == 0
        if step == 0 or (is_searching and parameter_variance == 0):
            return None
        unstretched_distance = 2 * parameter_variance.sqrt()
        # About the usual step for a central difference, which balances rounding against curvature.
        # An adapter's gradient stays linear for longer.
        factor = 2.0 if passes.context.language_model.trains_adapter else 1.2
        target_change = factor * torch.finfo(passes.context.device_context.dtype).eps ** (1 / 3)

        def measure_squared_changes(indices: list[int]) -> Tensor:
            for _ in range(self._MAX_ATTEMPTS):
                distance = torch.as_tensor(self.probe_distance, dtype=torch.float32, device=passes.device)
                stretch = divide_or_zero(distance, unstretched_distance).clamp(min=1)
                times = (center - stretch * deviation, center + stretch * deviation)
                squared_changes, relative_changes = self._compare_probes(passes, indices, times, stretch)
                median_change = _compute_median(relative_changes)
                growth = target_change / median_change.clamp(min=target_change / self._MAX_GROWTH)
                next_distance = stretch * unstretched_distance * growth
                self.probe_distance = torch.where(next_distance > 0, next_distance, distance)
                if not (is_searching and median_change < 0.6 * target_change):
                    break
            return squared_changes

        with passes.restore_afterwards():
            if is_searching and len(pair_indices) > 2 * self._PILOT_PAIR_COUNT:
                measure_squared_changes(pair_indices[: self._PILOT_PAIR_COUNT])
            return Measurement(measure_squared_changes(pair_indices) / 4, parameter_variance)

    def _compare_probes(
        self, passes: ProbePasses, pair_indices: list[int], times: tuple[Tensor, Tensor], stretch: Tensor
    ) -> Tensor:
        """Return [2, pairs] the gradient's squared change, unstretched, and the relative change of ∇z."""
        level, trend = self.history
        batches = passes.context.sampler.split_without_sharing(pair_indices)
        passes.load_point_on_line(level, trend, times[0])
        passes.dither()
        earlier_results = [sketch_margin_gradients(passes, indices) for indices in batches]
        passes.load_point_on_line(level, trend, times[1])
        passes.dither()
        changes = stretch.new_zeros(2, len(pair_indices))
        for indices, (earlier_margins, earlier_sketch) in zip(batches, earlier_results, strict=True):
            later_margins, later_sketch = sketch_margin_gradients(passes, indices)
            if not indices:
                continue
            # z and ∇z are scaled back separately, which keeps the loss's curvature exact.
            earlier_gradient, later_gradient = (
                torch.sigmoid(-earlier_margins.lerp(later_margins, fraction))[:, None]
                * earlier_sketch.lerp(later_sketch, fraction)
                for fraction in ((1 - 1 / stretch) / 2, (1 + 1 / stretch) / 2)
            )
            squared_changes = (later_gradient - earlier_gradient).square().sum(1)
            mean_norms = (later_sketch + earlier_sketch).norm(dim=1).clamp(min=1e-30) / 2
            relative_changes = (later_sketch - earlier_sketch).norm(dim=1) / mean_norms
            positions = copy_to_device(torch.tensor(list(map(pair_indices.index, indices))), passes.device)
            changes.index_copy_(1, positions, torch.stack([squared_changes, relative_changes]))
        return passes.sum_over_ranks(changes)


def _compute_median(values: Tensor) -> Tensor:
    """`Tensor.median` returns the lower of two middle values, not their mean."""
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()
