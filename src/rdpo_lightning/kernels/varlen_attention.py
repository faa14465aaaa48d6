"""A whole row's attention in one call to torch's variable-length flash kernel, which needs no compiling."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ..data.packing import TreeAttentionMetadata


def is_supported(value: Tensor) -> bool:
    return value.is_cuda and value.dtype != torch.float32


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: TreeAttentionMetadata,
    scale: float,
    window: int | None,
) -> Tensor:
    """Map [1, heads or kv heads, row, head_dim] inputs to [1, row, heads, head_dim].

    Each completion gets a copy of its prompt's keys. The kernel aligns a sequence's last query and last key.
    """
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    output = varlen_attn(
        query.contiguous(),
        key.index_select(0, metadata.key_indices),
        value.index_select(0, metadata.key_indices),
        metadata.cu_seqlens_q,
        metadata.cu_seqlens_k,
        metadata.max_seqlen_q,
        metadata.max_seqlen_k,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, Tensor)
    return output[None]
