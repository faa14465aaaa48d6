"""Lightning's two FSDP strategies. Both shard with `shard_scorer`, and write sharded checkpoints."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, ParallelStrategy, Strategy
from torch import Tensor
lazy from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from ..checkpoint.files import write_sharded_checkpoint
from ..checkpoint.schema import Checkpoint
from ..checkpoint.shards import create_shared_directory, read_local_shard
from ..distributed.collectives import raise_on_all_ranks
from ..distributed.parameters import get_local_shard, get_trainable_parameters, wrap_local_shard
from ..errors import require
from ..internals import lightning as lightning_internals
from ..models.scorer import Scorer
from ..models.sharding import shard_scorer
from ..models.shared_loading import share_loaded_parameters
from ..trainer_state import get_device_context, is_fitting


class ShardedStrategy(ParallelStrategy):
    """Shards the module's `policy`. Its checkpoints hold the trainable parameters, keyed as on one device."""

    lightning_restore_optimizer = True
    reshard_after_forward = True
    load_checkpoint = Strategy.load_checkpoint
    optimizer_state = Strategy.optimizer_state

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def policy(self) -> Scorer:
        return cast(Scorer, self.module.policy)

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return share_loaded_parameters()

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if is_fitting(trainer) and trainer.num_nodes > 1:
            with create_shared_directory(Path(trainer.default_root_dir)):
                pass  # Storage that is not shared fails here, rather than at the first checkpoint.
        shard_scorer(self.policy, get_device_context(trainer), self.reshard_after_forward)
        self.module.to(self.root_device)
        if is_fitting(trainer):
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        """Return the sharded tensors. `open_full_tensors` gives access to the full ones."""
        return {name: parameter.detach() for name, parameter in get_trainable_parameters(self.module).items()}

    def save_checkpoint(
        self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None
    ) -> None:
        require("://" not in str(filepath), f"a sharded checkpoint needs a local path, got {filepath}")
        write_sharded_checkpoint(checkpoint, Path(self.broadcast(filepath)))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with raise_on_all_ranks():
            for name, parameter in get_trainable_parameters(self.module).items():
                get_local_shard(parameter).copy_(read_local_shard(checkpoint["state_dict"], name, parameter))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        stored, parameters = checkpoint["optimizer_states"][0], get_trainable_parameters(self.module)
        state = {}
        with raise_on_all_ranks():
            for index, parameter in enumerate(parameters.values()):
                if stored_state := stored["state"].get(index):
                    state[index] = {"step": stored_state["step"].clone()} | {
                        name: wrap_local_shard(read_local_shard(stored_state, name, parameter), parameter)
                        for name in stored_state.keys() - {"step"}
                    }
        self.optimizers[0].load_state_dict(stored | {"state": state})


class BlockFSDPStrategy(ShardedStrategy, FSDPStrategy):  # type: ignore[misc]
    """Takes `FSDPStrategy`'s options, and its precision plugin, which has a sharded scaler for fp16."""

    def setup_environment(self) -> None:
        name, offloads = self.sharding_strategy.name, self.cpu_offload.offload_params
        require(
            name in ("FULL_SHARD", "SHARD_GRAD_OP") and not offloads,
            "FSDP needs the sharding_strategy FULL_SHARD or SHARD_GRAD_OP and no cpu_offload, "
            f"got sharding_strategy={name} and cpu_offload={offloads}",
        )
        self.reshard_after_forward = name == "FULL_SHARD"
        super().setup_environment()
        # Lightning's precision plugin assumes CUDA.
        plugin: Any = self.precision_plugin
        plugin.forward_context = get_device_context(self.module.trainer).autocast
        if plugin.scaler and self.root_device.type == "cpu":
            plugin.scaler = ShardedGradScaler("cpu")

    def setup(self, trainer: Trainer) -> None:
        # Lightning's activation checkpointing would not use tree attention.
        if lightning_internals.requests_activation_checkpointing(self):
            self.policy.configure(uses_checkpointing=True)
        super().setup(trainer)


class BlockFSDP2Strategy(ShardedStrategy, ModelParallelStrategy):
    """Takes `ModelParallelStrategy`'s options."""

    def setup_environment(self) -> None:
        world_size = self.num_nodes * self.num_processes
        data_size, tensor_size = lightning_internals.get_parallel_sizes(self)
        require(
            tensor_size in ("auto", 1) and data_size in ("auto", world_size),
            "tensor parallelism is not supported, so leave ModelParallelStrategy's sizes unset; got "
            f"data_parallel_size={data_size} and tensor_parallel_size={tensor_size}",
        )
        # With Lightning's default sizes, the ranks of a node would be tensor-parallel.
        lightning_internals.set_parallel_sizes(self, world_size, 1)
        super().setup_environment()
