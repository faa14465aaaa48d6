"""Running a packed batch with tree attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
lazy from transformers import AttentionInterface, PreTrainedModel

from ..data.packing import PackedBatch, TreeAttentionMetadata
from ..distributed.device import get_autocast_dtype
from ..internals.transformers import use_attention
from ..kernels.attention import compute_tree_attention
from .architecture import get_text_backbone


class AttentionCall(NamedTuple):
    """One layer's [1, heads or kv heads, row, head_dim] inputs."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int | None


AttentionObserver = Callable[[AttentionCall], None]


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_metadata: TreeAttentionMetadata,
    tree_dtype: torch.dtype | None,
    tree_observer: AttentionObserver | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """A transformers attention function. The model passes the `tree_` arguments down to every layer.

    `s_aux` is transformers' name for the [heads] attention sinks.
    """
    if attention_mask is not None:
        raise NotImplementedError("tree attention needs attention_mask=None, but the model passed a mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if tree_observer:
        tree_observer(AttentionCall(module, query, key, value, scale, sliding_window))
    dtype = tree_dtype or value.dtype
    return compute_tree_attention(
        query, key, value, tree_metadata, scale, sliding_window, softcap, dtype, s_aux
    ), None


def run_backbone(
    model: PreTrainedModel,
    input_ids: Tensor,
    position_ids: Tensor,
    attention: Callable[..., tuple[Tensor, None]],
    **attention_kwargs: object,
) -> Tensor:
    """Map [rows, length] ids to [rows, length, hidden size], with a custom attention function."""
    name = f"rdpo_{attention.__name__}"
    AttentionInterface.register(name, attention)
    with use_attention(model.config, name):
        return get_text_backbone(model)(
            input_ids=input_ids, position_ids=position_ids, use_cache=False, **attention_kwargs
        )[0]


def run_packed_row(
    model: PreTrainedModel,
    input_ids: Tensor,
    position_ids: Tensor,
    metadata: TreeAttentionMetadata,
    observer: AttentionObserver | None = None,
) -> Tensor:
    """Map [row] ids to [row, hidden size] final hidden states."""
    options = {
        "tree_metadata": metadata,
        "tree_dtype": get_autocast_dtype(input_ids.device),
        "tree_observer": observer,
    }
    return run_backbone(model, input_ids[None], position_ids[None], tree_attention, **options)[0]


def compute_packed_hidden_states(
    model: PreTrainedModel, batch: PackedBatch, observer: AttentionObserver | None = None
) -> Tensor:
    """Return the [scored tokens, hidden size] final hidden states that predict `batch.target_ids`."""
    hidden_states = run_packed_row(model, batch.input_ids, batch.position_ids, batch.attention, observer)
    return hidden_states.index_select(0, batch.predictor_indices)


@contextmanager
def track_embedding_gradients(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list to which each pass appends a [1, row, hidden size] leaf added to the embeddings."""
    leaves: list[Tensor] = []

    def add_leaf(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        leaves.append(torch.zeros_like(output, requires_grad=True))
        return output + leaves[-1]

    with model.get_input_embeddings().register_forward_hook(add_leaf):
        yield leaves
