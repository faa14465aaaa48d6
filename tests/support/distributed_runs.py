"""Small runs under each strategy. `strategies/test_distributed.py` runs them on two CPU ranks."""

import os
import signal
from contextlib import ExitStack
from itertools import cycle
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy

from rdpo_lightning import (
    FeatureUncertainty,
    GradientVariance,
    LabelNoise,
    Lora,
    PreferenceDataModule,
    PreferenceModule,
    RewardModule,
)
from rdpo_lightning.checkpoint import export_dtype
from rdpo_lightning.distributed.collectives import (
    ITEMS_PER_MESSAGE,
    all_gather_concatenated,
    all_gather_list,
    raise_on_all_ranks,
)
from rdpo_lightning.errors import InputError, require
from rdpo_lightning.models import feature_writer, file_backed, reference

from .training import make_trainer

# For each method, a function from the policy's directory to new model options.
METHODS = {
    "rdpo-lora": lambda _: {"objective": "rdpo", "lora": Lora()},
    "rdpo-full": lambda _: {"objective": "rdpo"},
    "exact": lambda _: {"lora": Lora(), "uncertainty": GradientVariance(estimator="exact", buffer_size=2)},
    "features": lambda policy: {
        "objective": "dr_dpo",
        "uncertainty": UngatedLabelNoise(encoder=policy, source=FeatureUncertainty()),
    },
    "reward": lambda _: {"lora": Lora()},
    "separate-reference": lambda policy: {"objective": "dpo", "reference": f"{policy}/reference"},
}
# Both FSDP strategies run the same sharding code, so each method runs under one of them.
SHARDED_STRATEGIES = dict(zip(METHODS, cycle(["fsdp", "fsdp2"])))
DDP_METHODS = ["rdpo-lora", "rdpo-full", "features", "reward"]
CASES = [("ddp", method) for method in DDP_METHODS] + [(SHARDED_STRATEGIES[name], name) for name in METHODS]
HALF_PRECISION_CASES = [("fsdp", "16-mixed"), ("fsdp2", "bf16-mixed")]
# For each strategy, the signal and the ranks that receive it.
SIGNALS = {"ddp": (signal.SIGINT, [0, 1]), "fsdp": (signal.SIGTERM, [1])}
CHECKPOINT_STEP = 3
CHECKPOINT_NAME = f"step={CHECKPOINT_STEP}.ckpt"
DDP_CHECKPOINT = f"ddp-rdpo-full/{CHECKPOINT_NAME}"


class UngatedLabelNoise(LabelNoise):
    """Uses soft labels even though 16 pairs are too few for the label model to count as informative."""

    def get_flip_probabilities(self, pair_indices):
        return self.labels.p_wrong[pair_indices]


class PickledCollectiveCounter(Callback):
    """Counts those of the seventh step, which is followed by no validation and no checkpoint."""

    def __init__(self):
        self.spies = []
        self._patches = ExitStack()

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6 and not self.spies:
            for name in ("all_gather_object", "gather_object", "broadcast_object_list"):
                spy = patch.object(torch.distributed, name, wraps=getattr(torch.distributed, name))
                self.spies.append(self._patches.enter_context(spy))
        elif trainer.global_step == 7:
            self._patches.close()


class CPUFSDPStrategy(FSDPStrategy):
    """Lightning rejects `FSDPStrategy` itself on a CPU, but not a subclass."""


def make_strategy_options(strategy):
    strategy_classes = {"fsdp": CPUFSDPStrategy, "fsdp2": ModelParallelStrategy}
    return {
        "strategy": strategy_classes[strategy]() if strategy in strategy_classes else strategy,
        "devices": 2,
    }


def make_datamodule(data_path):
    return PreferenceDataModule(data_path, val_fraction=0.22, batch_size=5, token_budget=60, max_pairs=16)


def export_in_fp32():
    """Rounding an export to the policy's bf16 would hide small differences."""
    return patch.object(export_dtype, "MAX_ROUNDING_RATIO", 0)


@export_in_fp32()
def fit_and_test(
    method, policy, data_path, directory, ckpt_path=None, callbacks=(), model_overrides=(), **trainer_options
):
    """Train for 8 steps, with mid-epoch validation and pairs that do not divide evenly. Then test."""
    seed_everything(0, verbose=False)
    module_class = RewardModule if method == "reward" else PreferenceModule
    model_options = METHODS[method](policy) | dict(model_overrides)
    module = module_class(policy, learning_rate=1e-3, cache_dir=directory / "cache", **model_options)
    checkpointing = ModelCheckpoint(directory, "{step}", save_top_k=-1, every_n_train_steps=CHECKPOINT_STEP)
    trainer = make_trainer(
        directory,
        max_epochs=2,
        val_check_interval=6,
        callbacks=[checkpointing, *callbacks],
        enable_checkpointing=True,
        **trainer_options,
    )
    trainer.fit(module, make_datamodule(data_path), ckpt_path=ckpt_path)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items() if "second" not in name}
    kappa = getattr(getattr(module.uncertainty, "source", module.uncertainty), "kappa", {})
    result = {
        "kappa": kappa if isinstance(kappa, dict) else kappa.flatten().tolist(),
        "rows": module.report.rows,
    }
    (test_metrics,) = trainer.test(module, make_datamodule(data_path), verbose=False)
    return result | {"metrics": metrics | test_metrics, "export_directory": str(module.export_dir)}


def interrupt_and_resume(strategy, policy, data_path, directory):
    """Signal a run with dropout during its sixth step, resume it, and repeat it without a signal."""
    signal_number, signalled_ranks = SIGNALS[strategy]
    was_signalled = False

    def raise_signal_once(trainer, *_):
        nonlocal was_signalled
        if trainer.global_step == 5 and trainer.global_rank in signalled_ranks and not was_signalled:
            was_signalled = True
            signal.raise_signal(signal_number)

    def fit_with_dropout(name, **options):
        options |= make_strategy_options(strategy) | {"model_overrides": {"lora": Lora(dropout=0.3)}}
        return fit_and_test(
            "rdpo-lora" if strategy == "fsdp" else "features", policy, data_path, directory / name, **options
        )

    exit_code = 0
    try:
        fit_with_dropout("stopped", callbacks=[LambdaCallback(on_before_backward=raise_signal_once)])
    except SystemExit as error:
        exit_code = error.code
    return {
        "exit_code": exit_code,
        "resumed": fit_with_dropout("resumed", ckpt_path=directory / "stopped/checkpoints/latest.ckpt"),
        "uninterrupted": fit_with_dropout("uninterrupted"),
    }


def load_ddp_checkpoint(strategy, policy, data_path, root_directory):
    """Predict and resume with new sharded modules, from the checkpoint that DDP wrote."""
    ckpt_path = root_directory / DDP_CHECKPOINT
    trainer = make_trainer(root_directory, inference_mode=False, **make_strategy_options(strategy))
    batches = trainer.predict(PreferenceModule(policy), make_datamodule(data_path), ckpt_path=ckpt_path)
    directory = root_directory / f"from-ddp-{strategy}"
    resumed = fit_and_test(
        "rdpo-full", policy, data_path, directory, ckpt_path, **make_strategy_options(strategy)
    )
    return {"predictions": [record for batch in batches for record in batch], "resumed": resumed}


def fit_in_half_precision(strategy, precision, policy, data_path, directory):
    options = {"plugins": FSDPPrecision(precision)} if strategy == "fsdp" else {"precision": precision}
    return fit_and_test(
        "rdpo-full", policy, data_path, directory, **options, **make_strategy_options(strategy)
    )


def run_collectives():
    rank = torch.distributed.get_rank()
    results = {
        "list": all_gather_list([rank] * (rank * ITEMS_PER_MESSAGE + 1)),
        "tensor": all_gather_concatenated(torch.ones(2, 3).bfloat16() if rank else torch.empty(0)),
    }
    try:
        with raise_on_all_ranks():
            require(rank == 0, f"invalid on rank {rank}")
    except InputError as error:
        results["error"] = str(error)
    return results


def write_features(hostname, root_directory):
    """Return what this rank reads back, and the inode of its file. Each rank has another cache."""
    rank, directory = torch.distributed.get_rank(), root_directory / "features"
    (directory / str(rank)).mkdir(parents=True, exist_ok=True)
    writer = feature_writer.FeatureWriter(torch.tensor([[2, 0], [1, 2]]), directory / str(rank), rank)
    with patch.object(feature_writer, "gethostname", lambda: hostname):
        writer.write(0, torch.arange(3.0)[:, None])
    return writer.finish().to_tensor().flatten().tolist(), os.fstat(writer._file.fileno()).st_ino


def run_all_cases(policy, data_path, root_directory):
    reference.BATCHES_PER_SHARD = 3
    feature_writer.MAX_MEMORY_BYTES = 0
    file_backed.MIN_FILE_BYTES = 2**15  # The size of the separate reference's experts.
    results = {}
    for strategy, method in CASES:
        directory, counter = root_directory / f"{strategy}-{method}", PickledCollectiveCounter()
        result = fit_and_test(
            method, policy, data_path, directory, callbacks=[counter], **make_strategy_options(strategy)
        )
        results[strategy, method] = result | {"pickled_counts": [spy.call_count for spy in counter.spies]}
    for strategy in SIGNALS:
        directory = root_directory / f"signal-{strategy}"
        results[strategy, "interrupted"] = interrupt_and_resume(strategy, policy, data_path, directory)
    results["from-ddp"] = load_ddp_checkpoint("fsdp2", policy, data_path, root_directory)
    results["collectives"] = run_collectives()
    results["one-machine"] = write_features("node", root_directory)
    results["two-machines"] = write_features(f"node-{torch.distributed.get_rank()}", root_directory)
    for strategy, precision in HALF_PRECISION_CASES:
        directory = root_directory / precision
        results[strategy, precision] = fit_in_half_precision(
            strategy, precision, policy, data_path, directory
        )
    torch.save(results, root_directory / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
