"""The number of tokens that a training pass can hold in a device's memory."""

from typing import NamedTuple, cast

from torch import Tensor, nn

from .architecture import Model, find_transformer_blocks, get_output_head, is_projection

# The rest is for the CUDA context, fragmentation and communication buffers.
_USABLE_MEMORY_FRACTION = 0.92
# A larger pass is no faster.
_MAX_TOKEN_BUDGET = 32768
# Below this, small matrix multiplications and gradient accumulation cost more than recomputation does.
_MIN_EFFICIENT_TOKENS = 2048
_BUDGET_MULTIPLE = 256


class MemoryPlan(NamedTuple):
    token_budget: int
    uses_checkpointing: bool


def plan_memory(
    model: Model,
    available_bytes: float,
    compute_itemsize: int,
    pair_length: int,
    uses_checkpointing: bool | None,
) -> MemoryPlan:
    """Return the largest token budget whose activations fit in `available_bytes`.

    Args:
        compute_itemsize: The size of a value in the precision of the forward pass.
        pair_length: The most tokens that one pair can have.
        uses_checkpointing: If None, it is used only where the budget would otherwise be too small.
    """

    def count_tokens(uses_checkpointing: bool) -> int:
        token_bytes = estimate_token_bytes(model, compute_itemsize, uses_checkpointing)
        token_count = min(int(available_bytes / token_bytes), _MAX_TOKEN_BUDGET)
        return max(token_count // _BUDGET_MULTIPLE, 1) * _BUDGET_MULTIPLE

    if uses_checkpointing is None:
        uses_checkpointing = count_tokens(False) < min(
            max(pair_length, _MIN_EFFICIENT_TOKENS), _MAX_TOKEN_BUDGET
        )
    return MemoryPlan(count_tokens(uses_checkpointing), uses_checkpointing)


def estimate_available_bytes(
    model: Model,
    device_bytes: int,
    compute_itemsize: int,
    state_bytes: float,
    shard_count: int,
    is_low_memory: bool = False,
) -> float:
    """Return the memory that is left for activations.

    Args:
        state_bytes: What is held for each trainable parameter, besides its value and its gradient.
        shard_count: The number of ranks over which all of those are sharded.
        is_low_memory: Whether trainable parameters stay in their present dtype, rather than in fp32.
    """

    def count_bytes(parameter: nn.Parameter) -> float:
        if not parameter.requires_grad:
            return parameter.nbytes
        itemsize = parameter.element_size() if is_low_memory else 4
        # Autocast keeps a rounded copy of each trainable matrix for the backward pass.
        rounded_itemsize = compute_itemsize if compute_itemsize < itemsize else 0
        return parameter.numel() * (2 * itemsize + rounded_itemsize + state_bytes)

    held_bytes = sum(map(count_bytes, model.parameters()))
    gathered_bytes = 0
    if shard_count > 1:  # Two blocks and the head are whole at once, with their fp32 gradients.
        units = [*find_transformer_blocks(model)[:2], get_output_head(model)]
        gathered_bytes = sum(
            parameter.numel() * (compute_itemsize + 8 * parameter.requires_grad)
            for unit in units
            for parameter in unit.parameters()
        )
    return _USABLE_MEMORY_FRACTION * device_bytes - held_bytes / shard_count - gathered_bytes


def estimate_token_bytes(model: Model, compute_itemsize: int, uses_checkpointing: bool) -> int:
    """Return an upper bound on the activations that one token adds to an uncompiled training pass."""
    config = model.config.get_text_config()
    expert_count = getattr(config, "num_experts_per_tok", None) or 1
    residual_bytes = 4 * config.hidden_size
    block_bytes = [
        # A norm saves its fp32 input and result.
        compute_itemsize * _count_matrix_values(block, expert_count)
        + 2 * residual_bytes * _count_norms(block)
        for block in find_transformer_blocks(model)
    ]
    # The logits, their saved probabilities, and their gradient.
    head_bytes = 3 * compute_itemsize * len(cast(Tensor, get_output_head(model).weight))
    backward_bytes = max(block_bytes, default=0)
    if uses_checkpointing:
        return residual_bytes * len(block_bytes) + 2 * backward_bytes + head_bytes
    return sum(block_bytes) + backward_bytes + head_bytes


def _count_norms(block: nn.Module) -> int:
    return sum(type(module).__name__.endswith("Norm") for module in block.modules())


def _count_matrix_values(block: nn.Module, expert_count: int) -> int:
    """Return the summed input and output sizes of the matrices that one token passes through."""
    value_count = 0
    for name, module in block.named_modules():
        if is_projection(module) and "lora_B" not in name:  # An adapter adds to its base layer's output.
            value_count += sum(cast(Tensor, module.weight).shape)
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 3:  # [experts, rows, columns]. The tokens are copied for each expert.
                value_count += 2 * expert_count * sum(parameter.shape[1:])
    return value_count
