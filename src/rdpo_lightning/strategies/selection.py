"""Extending the Trainer's strategy, and accessing the model through it."""

import math
from functools import cache, partial

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import (
    DDPStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
    StrategyRegistry,
)
from torch import Tensor, nn

from ..distributed.parameters import TrainableModel, get_trainable_parameters
from ..errors import require
from ..internals.lightning import replace_strategy_class
from ..internals.torch import scale_in_place
from ..trainer_state import get_device_context, is_sharded
from .checkpoint_io import AtomicCheckpointIO
from .fsdp import BlockFSDP2Strategy, BlockFSDPStrategy, ShardedStrategy

StrategyRegistry.register("fsdp2", BlockFSDP2Strategy, "FSDP2 over all devices", override=True)


def prepare_strategy(trainer: Trainer) -> None:
    """Call this before the strategy initializes its process group."""
    strategy = trainer.strategy
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDPStrategy | ModelParallelStrategy),
        f"--trainer.strategy must be ddp, fsdp or fsdp2, got {type(strategy).__name__}",
    )
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = AtomicCheckpointIO()
    if isinstance(strategy, FSDPStrategy | ModelParallelStrategy) and not isinstance(
        strategy, ShardedStrategy
    ):
        replace_strategy_class(strategy, _get_extended_class(type(strategy)))


@cache
def _get_extended_class(strategy_class: type[Strategy]) -> type[Strategy]:
    extension = BlockFSDPStrategy if issubclass(strategy_class, FSDPStrategy) else BlockFSDP2Strategy
    if strategy_class in (FSDPStrategy, ModelParallelStrategy):
        return extension
    return type(strategy_class.__name__, (extension, strategy_class), {})


def get_trainable_model(trainer: Trainer) -> TrainableModel:
    module, device_context = trainer.lightning_module, get_device_context(trainer)
    get_parameters = partial(get_trainable_parameters, module)
    return TrainableModel(module, get_parameters, is_sharded(trainer), device_context)


def clip_gradient_norm(trainer: Trainer, max_norm: float) -> Tensor:
    """Clip by the norm over all ranks, and return that norm as a scalar on the device."""
    model = get_trainable_model(trainer)
    gradients = model.get_local_gradients()
    norm = model.sum_over_shards(nn.utils.get_total_norm(gradients).square()).sqrt()
    if gradients and max_norm < math.inf:
        scale_in_place(gradients, torch.where(norm > max_norm, max_norm / (norm + 1e-6), 1.0))
    return norm
