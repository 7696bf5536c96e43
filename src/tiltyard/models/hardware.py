"""Choose the device and the type to compute in."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil
import torch

from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How MPS, the CPU's allocator, and CUDA's driver and libraries say so, each in a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "Invalid buffer size", "DefaultCPUAllocator", "_STATUS_ALLOC_FAILED")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @property
    def precision(self) -> str:
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)

    def autocast(self) -> AbstractContextManager[None]:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return (
                torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            )
        return int(psutil.virtual_memory().available)

    def empty_cache(self) -> None:
        """Hand back the memory that the device's allocator holds and no tensor uses."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that a device's memory ran out. Only CUDA's allocator has a class for that."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def gpu_predates_ampere() -> bool:
    """Return whether the GPU is below compute capability 8, as a T4 is, where FlashAttention and Triton do not run."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)


def bf16_is_fast(cpu: bool = False) -> bool:
    """Whether the GPU or, with none, the processor has instructions for bf16 products."""
    if not cpu and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def choose_hardware(cpu: bool = False, precision: str = "auto") -> Hardware:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not cpu and torch.cuda.is_available():
        # TF32 keeps as few digits as fp16. What runs outside autocast, such as rotary angles, is there to keep more.
        torch.set_float32_matmul_precision("highest")
        # cuDNN plans its attention anew for each shape, and every tree and every sampled token has another.
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        best = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return Hardware(torch.device("cuda", index), _DTYPES[best if precision == "auto" else precision])
    if precision == "fp16":
        raise TiltyardError("--precision fp16 needs a CUDA GPU. Use auto, fp32 or bf16.")
    _keep_freed_memory()
    # Most processors emulate bf16, which makes it slower than fp32. On the rest it is the user's choice to round.
    device = "mps" if not cpu and torch.backends.mps.is_available() and ranks.size() == 1 else "cpu"
    return Hardware(torch.device(device), _DTYPES["fp32" if precision == "auto" else precision])


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system when it is freed, and the next one pays for new pages."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
