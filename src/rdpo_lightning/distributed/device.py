"""The device, precision and rank with which a model runs."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from ..internals.torch import has_cpu_bf16

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
PRECISION_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class DeviceContext:
    """A device, its autocast dtype and this process's rank.

    Attributes:
        is_quiet: Whether this process hides progress bars.
        is_sharded: Whether models are sharded over the ranks, as under FSDP.
    """

    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    world_size: int = 1
    is_quiet: bool = False
    is_sharded: bool = False

    @classmethod
    def for_single_process(cls, device: str | None = None, precision: Precision | None = None) -> Self:
        """Default to a GPU if there is one, and to the fastest safe precision."""
        resolved = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return cls(resolved, PRECISION_DTYPES[precision or select_precision(resolved.type)])

    def autocast(self) -> torch.autocast:
        is_half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_half else None, enabled=is_half)


def select_precision(accelerator: object) -> Precision:
    """Return bf16 where the hardware has it. Emulated bf16 is slower than fp32, and fp16 overflows."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available()):
        has_bf16 = has_cpu_bf16()
    else:
        has_bf16 = False
    return "bf16-mixed" if has_bf16 else "32-true"


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of the active autocast context, or None outside one."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for a CUDA device. On MPS a non-blocking copy of a temporary is unsafe."""
    if device.type == "cuda" and tensor.is_cpu:
        # A copy from pageable memory may wait for all queued work.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
