"""Count the kernels and the bytes of one block and of the head, forward and backward, eager and compiled.

    python benchmarks/kernel_traffic.py

It needs no GPU. The models have their full size, as fake tensors that take the code path of CUDA in bf16.
Eager figures count the operators that are dispatched. Compiled figures are read from Inductor's schedule for
Triton kernels after fusion, and no code is generated. The bytes of matrix multiplications and of attention
are left out.
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from gpu import MODELS, build_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rdpo_lightning import Lora
from rdpo_lightning.data.packing import Completion, PackedBatch, pack_completions
from rdpo_lightning.kernels import attention, logps, mixed_linear, varlen_attention
from rdpo_lightning.models import head
from rdpo_lightning.models.adapters import add_adapter
from rdpo_lightning.models.compilation import compile_function
from rdpo_lightning.models.precision import Fp32Overrides, PrecisionPolicy
from rdpo_lightning.models.probe import PackingLimit, ProbeResult
from rdpo_lightning.models.scorer import Scorer

# The tokens in a micro-batch of each model. Half of them are scored.
TOKEN_COUNTS = {"qwen2.5-0.5b": 4700, "pythia-2.8b": 7600, "llama-3.1-8b": 7600}
MATRIX_OPERATORS = ("mm", "varlen_attn")


@dataclass
class Traffic:
    launch_count: int = 0
    byte_count: int = 0

    def add_kernel(self, name: str, byte_count: int) -> None:
        self.launch_count += 1
        if not any(operator in name for operator in MATRIX_OPERATORS):
            self.byte_count += byte_count

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(self.launch_count + other.launch_count, self.byte_count + other.byte_count)

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(self.launch_count - other.launch_count, self.byte_count - other.byte_count)


class EagerCounter(TorchDispatchMode):
    """Counts each operator that computes on a fake tensor, with the bytes of its inputs and outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.traffic = Traffic()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        outputs = [value for value in tree_leaves(result) if isinstance(value, FakeTensor)]
        inputs = [value for value in tree_leaves([args, kwargs]) if isinstance(value, torch.Tensor)]
        name = operator.name()
        if not outputs or operator.is_view or "empty" in name or "_unsafe_view" in name:
            return result
        if "copy_" in name.replace("_to_copy", "") or "zeros" in name:
            inputs = inputs[1:]  # The first argument is not read.
        elif "gather" in name or "scatter" in name:
            inputs, outputs = inputs[1:], inputs[-1:]  # Only the indexed values are accessed.
        byte_count = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs + outputs)
        self.traffic.add_kernel(name, byte_count)
        return result


class ScheduleCountedError(Exception):
    """Stops Inductor before it generates code."""


def count_eager(run: Callable[[], None]) -> Traffic:
    def run_fused_rms_norm(inputs, shape, weight, epsilon):
        return torch.ops.aten._fused_rms_norm(inputs, shape, weight, epsilon)[0]

    # On CUDA the norm is one kernel, and the source skips its branches for a CPU.
    with (
        patch.object(FakeTensor, "is_cpu", False, create=True),
        patch.object(F, "rms_norm", run_fused_rms_norm),
        EagerCounter() as counter,
    ):
        run()
    return counter.traffic


def count_compiled(run: Callable[[], None]) -> Traffic:
    """Return the summed schedules of all graphs that `run` compiles."""
    traffic = Traffic()

    def count_schedule(nodes: list) -> list:
        for node in nodes:
            if node.is_extern():
                if name := getattr(node.node, "python_kernel_name", None):  # Others only select an output.
                    traffic.add_kernel(name, node.get_read_write_buffers_sizes())
            elif "Nop" not in type(node).__name__:
                traffic.add_kernel("fused", node.get_read_write_buffers_sizes())
        raise ScheduleCountedError

    def schedule_graph(graph: torch.fx.GraphModule, inputs: list, **options: object) -> Callable:
        runnable = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        try:
            compile_fx.compile_fx_inner(graph, inputs, **options)
        except Exception as error:
            if "ScheduleCountedError" not in f"{error!r}{error}":
                raise
        return make_boxed_func(runnable)

    backend = partial(compile_fx.compile_fx, inner_compile=schedule_graph)
    settings = {"_post_fusion_custom_pass": count_schedule, "cpu_backend": "triton", "fx_graph_cache": False}
    settings["force_pointwise_cat"] = (
        True  # Inductor fuses a small concatenation on a GPU, but never on a CPU.
    )
    with (
        inductor_config.patch(settings),
        patch.object(torch, "compile", partial(torch.compile, backend=backend)),
    ):
        run()
    compile_function.cache_clear()
    torch.compiler.reset()
    return traffic


def build_fake_scorer(name: str, layer_count: int) -> Scorer:
    config = build_config(name)
    config.num_hidden_layers = layer_count
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    rank = MODELS[name].workload.lora_rank
    scorer = Scorer(
        add_adapter(model, Lora(rank)) if rank else model,
        "",
        ProbeResult(PackingLimit(0, ""), Fp32Overrides()),
    )
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in scorer.modules():
        for parameter_name, parameter in list(module.named_parameters(recurse=False)):
            dtype = PrecisionPolicy(torch.bfloat16).get_dtype(module, parameter_name, is_preserved=False)
            with mode:
                values = torch.empty(parameter.shape, dtype=dtype)
            setattr(module, parameter_name, torch.nn.Parameter(values, parameter.requires_grad))
    scorer.configure(is_packed=True, prunes_last_block=False)
    return scorer


def build_batch(token_count: int) -> PackedBatch:
    """Return pairs of 150 prompt tokens and twice 75 completion tokens, which is about HH's mean."""
    generator = np.random.default_rng(0)
    sample_ids = partial(generator.integers, 3, 1000, dtype=np.int32)
    prompts = [sample_ids(size=150) for _ in range(round(token_count / 300))]
    return pack_completions(
        [[Completion.from_marked_ids(ids, sample_ids(size=76)) for _ in range(2)] for ids in prompts]
    )


def run_blocks(scorer: Scorer, batch: PackedBatch, is_compiled: bool) -> None:
    scorer.configure(is_compiled=is_compiled)
    with torch.autocast("cpu", torch.bfloat16):
        features = scorer(batch, returns_values=False, returns_features=True).get_features()
    features.sum().backward()
    scorer.zero_grad()


def run_head(scorer: Scorer, batch: PackedBatch, is_compiled: bool) -> None:
    weight = scorer.language_model.get_output_embeddings().weight
    hidden_states = weight.new_empty(len(batch.target_ids), weight.shape[1], dtype=torch.float32)
    # On an 80 GB GPU, these tokens are one chunk.
    with torch.autocast("cpu", torch.bfloat16), patch.object(head, "compute_logps_in_chunks", run_one_chunk):
        values = head.compute_token_values(
            scorer.language_model, hidden_states.requires_grad_(), batch.target_ids, is_compiled
        )
    values.backward(torch.empty_like(values))
    scorer.zero_grad()


def run_one_chunk(
    compute_logps: logps.LogpFunction, hidden_states: torch.Tensor, target_ids: torch.Tensor, *_: object
) -> torch.Tensor:
    return compute_logps(hidden_states, target_ids)


def print_row(name: str, unit: str, eager: Traffic, compiled: Traffic) -> None:
    print(
        f"| {name} | {unit} | {eager.launch_count} | {compiled.launch_count} "
        f"| {eager.launch_count / compiled.launch_count:.1f}× | {eager.byte_count / 1e9:.2f} "
        f"| {compiled.byte_count / 1e9:.2f} | {eager.byte_count / compiled.byte_count:.1f}× |",
        flush=True,
    )


def main() -> None:
    varlen_attention.is_supported = lambda _: True
    mixed_linear.is_supported = lambda weight: (
        torch.compiler.is_compiling() and weight.numel() >= mixed_linear.MIN_WEIGHT_SIZE
    )
    attention.verify_varlen_kernel = lambda *_: True
    print("| Model | Unit | Eager launches | Compiled | Ratio | Eager GB | Compiled | Ratio |")
    for name in sys.argv[1:] or TOKEN_COUNTS:
        batch, scorer = build_batch(TOKEN_COUNTS[name]), build_fake_scorer(name, 1)
        # The difference leaves out the embedding and the final norm.
        two_blocks = count_eager(partial(run_blocks, build_fake_scorer(name, 2), batch, False))
        eager_block = two_blocks - count_eager(partial(run_blocks, scorer, batch, False))
        compiled_block = count_compiled(partial(run_blocks, scorer, batch, True))
        print_row(name, "Block", eager_block, compiled_block)
        eager_head = count_eager(partial(run_head, scorer, batch, False))
        compiled_head = count_compiled(partial(run_head, scorer, batch, True))
        print_row(name, "Head", eager_head, compiled_head)
        print_row(name, "Both", eager_block + eager_head, compiled_block + compiled_head)


if __name__ == "__main__":
    main()
