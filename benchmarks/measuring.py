"""Measures the wall time and peak memory of a child process. Run benchmarks on an otherwise idle machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

# `ru_maxrss` is in bytes on macOS, and in kilobytes on Linux.
MAX_RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10


def measure_python(*arguments: object) -> tuple[float, float]:
    """Run `python ARGUMENTS`, and return its wall time in seconds and its peak resident memory in megabytes."""
    start_time = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start_time, usage.ru_maxrss / MAX_RSS_UNITS_PER_MEGABYTE


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run `changebridge ARGUMENTS`, and return the same values as `measure_python`."""
    return measure_python("-m", "changebridge_flows", *arguments)


def write_mosaic_in_child(output_directory: Path, width: int, height: int) -> list[Path]:
    """Write pre, post and mask GeoTIFFs in a child process, so that this process's peak memory stays low."""
    measure_python(Path(__file__).with_name("mosaic.py"), output_directory, width, height)
    return [output_directory / f"{name}.tif" for name in ("pre", "post", "mask")]


def print_row(name: str, seconds: float, megabytes: float | None = None) -> None:
    """Print one row of a Markdown table."""
    memory = f"{megabytes:.0f} MB" if megabytes else ""
    print(f"| {name} | {seconds:.2f} s | {memory} |", flush=True)
