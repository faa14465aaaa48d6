"""Simulate one rank's peak memory and communication under FSDP, for the table in docs/results.md.

    python benchmarks/memory.py [--shapes 8B:8 70B:64] [--tokens 8192]

The real sharding code, scorer and optimizer run on fake tensors in a fake process group, so this needs no GPU
and no weights. The peak counts live tensors, and not the CUDA context, NCCL's buffers or fragmentation.
"""

import argparse
import gc
import math
from collections.abc import Callable
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import _sharding_prop
from torch.testing._internal.distributed.fake_pg import FakeStore

from rdpo_lightning.data.packing import Completion, PackedBatch, pack_completions
from rdpo_lightning.distributed.device import DeviceContext
from rdpo_lightning.distributed.parameters import get_local_shard, get_trainable_parameters
from rdpo_lightning.kernels import attention, logps, varlen_attention
from rdpo_lightning.models.adapters import Lora, add_adapter
from rdpo_lightning.models.precision import Fp32Overrides
from rdpo_lightning.models.probe import PackingLimit, ProbeResult
from rdpo_lightning.models.scorer import Scorer
from rdpo_lightning.models.sharding import shard_scorer
from rdpo_lightning.uncertainty.variance_estimators import FastEstimator

# Llama 3.1.
SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
}
VOCAB_SIZE = 128256
HEAD_DIM = 128
PROMPT_LENGTH, COMPLETION_LENGTH = 256, 384
# The chunk that `kernels.logps` chooses on a GPU of 80 GiB.
LOGITS_PER_CHUNK = 80 * 2**30 // 128
DEVICE_CONTEXT = DeviceContext(torch.device("cpu"), torch.bfloat16)


class StepTracker(MemTracker):
    """Tracks the live tensors, and the bytes that this rank receives in each kind of collective."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker = MagicMock(is_bw=False)  # Its statistics by module allow only one pass.
        self.gathered_bytes = self.reduced_bytes = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        remote_fraction = 1 - 1 / dist.get_world_size()
        if func is torch.ops.c10d._allgather_base_.default:
            self.gathered_bytes += remote_fraction * args[0].nbytes
        elif func is torch.ops.c10d._reduce_scatter_base_.default:
            self.reduced_bytes += remote_fraction * args[1].nbytes
        return super().__torch_dispatch__(func, types, args, kwargs)

    def get_total_bytes(self, kind: str) -> int:
        return self.get_tracker_snapshot(kind)[DEVICE_CONTEXT.device]["Total"]


def build_batch(token_count: int) -> PackedBatch:
    generator = np.random.default_rng(0)

    def sample_ids(length: int) -> np.ndarray:
        return generator.integers(VOCAB_SIZE, size=length, dtype=np.int32)

    pair_count = max(token_count // (PROMPT_LENGTH + 2 * COMPLETION_LENGTH), 1)
    prompts = [sample_ids(PROMPT_LENGTH) for _ in range(pair_count)]
    return pack_completions(
        [
            [Completion.from_marked_ids(ids, sample_ids(COMPLETION_LENGTH)) for _ in range(2)]
            for ids in prompts
        ]
    )


def replace_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(convert(parameter), parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))


def build_sharded_scorer(shape: dict[str, int], lora: Lora | None, fake_mode: FakeTensorMode) -> Scorer:
    """Return a scorer whose parameters were stored in bf16, as those of released models are."""
    head_count = shape["hidden_size"] // HEAD_DIM
    config = transformers.LlamaConfig(
        **shape, vocab_size=VOCAB_SIZE, num_attention_heads=head_count, num_key_value_heads=8
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # peft can move neither meta nor fake tensors, so it gets real ones that store a single value.
    replace_tensors(model, lambda tensor: torch.empty((), dtype=tensor.dtype).expand(tensor.shape))
    probe_result = ProbeResult(PackingLimit(math.inf, ""), Fp32Overrides())
    scorer = Scorer(add_adapter(model, lora) if lora else model, "", probe_result)
    scorer.configure(is_packed=True, uses_checkpointing=True)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")  # A mesh cannot be built from fake tensors.
    with fake_mode, patch.object(DeviceMesh, "from_group", return_value=mesh):
        replace_tensors(scorer, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        shard_scorer(scorer, DEVICE_CONTEXT)
    return scorer


def simulate_step(shape: dict[str, int], lora: Lora | None, token_count: int) -> list[float]:
    """Return the table's byte counts, for a step of two micro-batches that follows an optimizer step."""
    batch, fake_mode = build_batch(token_count), FakeTensorMode(allow_non_fake_inputs=True)
    scorer = build_sharded_scorer(shape, lora, fake_mode)
    parameters = list(get_trainable_parameters(scorer).values())
    optimizer, tracker = torch.optim.AdamW(parameters, fused=True), StepTracker()
    tracker.track_external(scorer)
    micro_batch_count = 2  # The second one runs while the first one's gradients are held.
    with fake_mode, tracker:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        resident_bytes = tracker.get_total_bytes("current")
        optimizer.zero_grad()
        for _ in range(micro_batch_count):
            with DEVICE_CONTEXT.autocast():
                loss = scorer(batch).values.sum()
            loss.backward()
        optimizer.step()
    shard_bytes = sum(get_local_shard(parameter).nbytes for parameter in parameters)
    return [
        resident_bytes,
        tracker.get_total_bytes("peak"),
        FastEstimator(10, []).parameter_copy_count * shard_bytes,
        tracker.gathered_bytes / micro_batch_count,
        tracker.reduced_bytes / micro_batch_count,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", default=["8B:8", "70B:64"], metavar="SHAPE:RANKS")
    parser.add_argument("--tokens", type=int, default=8192, help="Tokens in a micro-batch.")
    args = parser.parse_args()
    # Fake tensors are on the CPU, so these select the kernels that a GPU runs.
    varlen_attention.is_supported = attention.verify_varlen_kernel = lambda *_: True
    logps._LOGITS_IN_CPU_CACHE, logps.LOGITS_PER_CHUNK = logps.LOGITS_PER_CHUNK, LOGITS_PER_CHUNK
    # DTensor infers shapes on full-size fake tensors, which the tracker ignores only in another fake mode.
    _sharding_prop.detect_fake_mode = lambda: None
    print("| GB | Shards | Peak | κ̂'s buffer | All-gather | Reduce-scatter |\n|---|---|---|---|---|---|")
    for name, world_size in (shape.split(":") for shape in args.shapes):
        dist.init_process_group("fake", rank=0, world_size=int(world_size), store=FakeStore())
        for method, lora in {"full fine-tuning": None, "LoRA": Lora()}.items():
            cells = [f"{count / 1e9:.1f}" for count in simulate_step(SHAPES[name], lora, args.tokens)]
            print(f"| {name} on {world_size} ranks, {method} | {' | '.join(cells)} |", flush=True)
            gc.collect()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
