"""The device and precision that networks run in, and conversions between images and tensors."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from changebridge.errors import InputError, InsufficientMemoryError

# These are environment variables so that ranks and local workers inherit them, and a remote worker can set its own.
DEVICE_VARIABLE = "CHANGEBRIDGE_DEVICE"
PRECISION_VARIABLE = "CHANGEBRIDGE_PRECISION"

CPU = torch.device("cpu")

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


@cache
def _configure_allocator() -> None:
    """Keep glibc from returning each large tensor to the kernel: the page faults cost a third of a small step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 512 * 2**20)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)


def resolve_device(name: str | None = None) -> torch.device:
    """Return the device that `name`, or else `CHANGEBRIDGE_DEVICE`, selects. `auto` is the first GPU, or else the CPU.

    A stage calls this once and passes the result on. A CUDA device always has an index, because PyTorch's current
    device is local to a thread.

    Raises:
        InputError: The name is invalid, or the device is not available.
    """
    _configure_allocator()
    name = name or os.environ.get(DEVICE_VARIABLE) or "auto"
    if name == "auto":
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("device is 'mps', but PyTorch finds no Apple GPU")
    if name in ("cpu", "mps"):
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise InputError(f"device is {name!r}, expected auto, cpu, cuda, cuda:N or mps")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise InputError(f"device is {name!r}, but PyTorch finds {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", index)


def get_module_device(module: nn.Module) -> torch.device:
    """Return the device of the weights of `module`, or the CPU if it has none."""
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), CPU)


def move_to_device[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """Move `module` to `device` in place, in the channels-last layout that convolutions are fastest in."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def get_precision(device: torch.device) -> str:
    """Return `float32` or `bfloat16`, as `CHANGEBRIDGE_PRECISION` says.

    The default is bfloat16 where `device` supports it natively. Emulated, it is far slower than float32.
    """
    name = os.environ.get(PRECISION_VARIABLE) or "auto"
    if name in ("float32", "bfloat16"):
        return name
    if name != "auto":
        raise InputError(f"precision is {name!r}, expected auto, float32 or bfloat16")
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


def autocast(device: torch.device) -> torch.autocast:
    """Return the context in which networks run in `get_precision(device)`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=get_precision(device) == "bfloat16")


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Use one intra-op thread. Parallel reductions round differently, so outputs would depend on the core count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Enable deterministic kernels on a CUDA `device`, whose atomic additions otherwise make every run differ."""
    if device.type != "cuda":
        yield
        return
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    # Otherwise every allocation launches a kernel that fills it with NaN.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)
        torch.utils.deterministic.fill_uninitialized_memory = was_filling_memory  # type: ignore[attr-defined]


@contextmanager
def translate_out_of_memory(operation: str, hint: str) -> Iterator[None]:
    """Turn a failed allocation into an `InputError` that names `operation` and gives the remedy `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch's CPU allocator raises a plain RuntimeError, and so does the creation of a CUDA context or handle.
        is_allocation_failure = re.search("can't allocate memory|out of memory|_ALLOC_FAILED", str(error))
        if is_allocation_failure or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise InsufficientMemoryError(f"{operation}: too little memory; {hint}") from None
        raise


def normalize_images(images: Tensor) -> Tensor:
    """Convert (B, H, W, C) uint8 images to (B, C, H, W) float32 in [-1, 1]."""
    return images.permute(0, 3, 1, 2).float() / 127.5 - 1


def denormalize_images(images: Tensor) -> np.ndarray:
    """Convert (B, C, H, W) floating-point images to a (B, H, W, C) uint8 array, clipping values outside [-1, 1]."""
    pixel_values = ((images.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return pixel_values.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def stack_to_tensor(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack B arrays of one shape and dtype into a (B, ...) tensor on `device`."""
    return torch.from_numpy(np.stack(arrays)).to(device)
