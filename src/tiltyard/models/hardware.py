"""Choose the device and the floating-point type to compute in, and ask what that device can do."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil
import torch

from tiltyard.core import ranks
from tiltyard.core.errors import TiltyardError
from tiltyard.core.threads import keep_to_cpu_limit

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# How MPS, the CPU's allocator, and CUDA's driver and libraries report a lack of memory, each in a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "Invalid buffer size", "DefaultCPUAllocator", "_STATUS_ALLOC_FAILED")
# The numbers of two of `mallopt`'s parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Hardware:
    """The device that this process computes on, and the type that it computes in."""

    device: torch.device
    dtype: torch.dtype
    exact: bool = True
    """False if the user left the precision open, so that fp32 products may be done in 16-bit integers."""

    @property
    def precision(self) -> str:
        """The type's name, as `--precision` takes it."""
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)

    def autocast(self) -> AbstractContextManager[None]:
        """Return a context for mixed precision in this type. In fp32 it turns autocast off."""
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def free_memory(self) -> int:
        """Return the bytes that new tensors could take, counting those that CUDA's allocator has cached."""
        if self.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self.device)
            return free_bytes + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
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
    """Return whether the GPU or, with none, the processor has instructions for bf16 products."""
    if not cpu and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def choose_hardware(cpu: bool = False, precision: str = "auto") -> Hardware:
    """Return the best device, or the processor if `cpu`, and set up this process for it."""
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if not cpu and torch.cuda.is_available():
        return _set_up_cuda(precision)
    if precision == "fp16":
        raise TiltyardError("--precision fp16 needs a CUDA GPU. Use auto, fp32 or bf16.")
    exact = precision != "auto"
    if not exact:
        # Most processors emulate bf16, which makes it slower than fp32. On the rest it is the user's choice to round.
        precision = "fp32"
    _keep_freed_memory()
    keep_to_cpu_limit()
    uses_mps = not cpu and torch.backends.mps.is_available() and ranks.size() == 1
    return Hardware(torch.device("mps" if uses_mps else "cpu"), _DTYPES[precision], exact)


def _set_up_cuda(precision: str) -> Hardware:
    """Make this rank's GPU the current one, and return it."""
    # TF32 keeps as few digits as fp16. What runs outside autocast, such as rotary angles, is there to keep more.
    torch.set_float32_matmul_precision("highest")
    # cuDNN plans its attention anew for each shape, and every tree and every sampled token has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    torch.cuda.set_device(index)
    if precision == "auto":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return Hardware(torch.device("cuda", index), _DTYPES[precision])


def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the system when it is freed, as the next pays for new pages."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
