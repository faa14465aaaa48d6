"""Running a model's transformer blocks: compiled, with activation checkpointing, or pruned."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..internals.transformers import get_attention_name, use_attention
from .architecture import Model, find_transformer_blocks
from .compilation import run_compiled
from .last_block import BlockPruner
from .padded_passes import PaddedPass, enter_pass, get_current_pass
from .routers import BlockRouters, is_recording_routers


@dataclass(frozen=True)
class BlockSettings:
    """How one forward pass runs, and its recomputation in the backward pass.

    Attributes:
        output_indices: The tokens of a packed row that the last block must compute, or None for all.
    """

    is_compiled: bool = False
    uses_checkpointing: bool = False
    output_indices: Tensor | None = None


class BlockRunner:
    """Replaces the blocks' forward methods.

    Attributes:
        pruner: Applies `BlockSettings.output_indices` to the last block.
    """

    def __init__(self, model: Model) -> None:
        self._config = model.config
        self._settings = BlockSettings()
        self._blocks = list(find_transformer_blocks(model))
        self.pruner = BlockPruner(self._blocks[-1] if self._blocks else nn.Module())
        self._routers = {block: BlockRouters(model, block) for block in self._blocks}
        for block in self._blocks:
            block.forward = partial(self._run_block, block)

    @contextmanager
    def configure(self, settings: BlockSettings) -> Iterator[None]:
        # The last block's router must see every token.
        self._settings = replace(settings, output_indices=None) if is_recording_routers() else settings
        try:
            yield
        finally:
            self._settings = BlockSettings()

    def _run_block(self, block: nn.Module, *args: object, **kwargs: object) -> object:
        forward = partial(self._call_forward, block, self._settings, **kwargs)
        if not torch.is_grad_enabled():
            return forward(*args)
        if self._settings.is_compiled and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
            # After a frozen embedding, the first block would otherwise need a graph of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        if not self._settings.uses_checkpointing:
            return forward(*args)
        recompute_context = self._restore_pass(get_attention_name(self._config), get_current_pass())
        return checkpoint(
            forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), recompute_context)
        )

    @contextmanager
    def _restore_pass(self, attention_name: str, padded_pass: PaddedPass | None) -> Iterator[None]:
        with use_attention(self._config, attention_name), enter_pass(padded_pass):
            yield

    def _call_forward(
        self, block: nn.Module, settings: BlockSettings, *args: object, **kwargs: object
    ) -> object:
        indices = settings.output_indices if block is self._blocks[-1] else None
        try:
            with nullcontext() if indices is None else self.pruner.prune(indices):
                if settings.is_compiled:
                    return run_compiled(type(block).forward, 1, block, *args, **kwargs)
                return type(block).forward(block, *args, **kwargs)
        finally:  # A recomputation stops early, with an exception.
            self._routers[block].collect()
