"""The code version and the hardware that a record states."""

import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from cd_eval.experiments.records import CodeVersion, HardwareInfo
from changebridge.utils.devices import resolve_device

REPOSITORY_ROOT = Path(__file__).parents[3]
SOURCE_DIRECTORIES = ("changebridge", "cd_eval", "flows")


def _run_git(*arguments: str) -> str:
    return subprocess.run(["git", "-C", REPOSITORY_ROOT, *arguments], capture_output=True, text=True).stdout.strip()


@cache
def get_code_version() -> CodeVersion:
    """Return the package version and, in a git checkout, the commit."""
    is_checkout = (REPOSITORY_ROOT / ".git").exists() and shutil.which("git") is not None
    return CodeVersion(
        version=version("changebridge"),
        commit=_run_git("rev-parse", "HEAD") if is_checkout else None,
        uncommitted_changes=is_checkout and bool(_run_git("status", "--porcelain", *SOURCE_DIRECTORIES)),
        torch=str(torch.__version__),
    )


def get_hardware_info() -> HardwareInfo:
    """Describe the CPU, the thread count and any CUDA device that this process uses."""
    device = resolve_device()
    return HardwareInfo(
        cpu=f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        threads=torch.get_num_threads(),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )
