"""The per-user cache of derived data that is slow to compute. It is always safe to delete."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock
from numpy.typing import DTypeLike

from changebridge.utils.filesystem import hash_json, write_atomically

WRITE_CHUNK_SIZE = 2**24


def get_cache_directory(namespace: str) -> Path:
    """Create and return a subdirectory of `$CHANGEBRIDGE_CACHE`, or of the platform's per-user cache directory."""
    directory = Path(os.environ.get("CHANGEBRIDGE_CACHE") or platformdirs.user_cache_dir("changebridge")) / namespace
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def create_memory_map(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> np.memmap:
    """Create a zero-filled `.npy` file, and return it as a writable memory map.

    The zeros are written, not sparse: a full disk then raises `OSError` here, instead of SIGBUS on a later store.
    """
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    with path.open("r+b") as file:
        file.seek(array.offset)
        for start in range(0, array.nbytes, WRITE_CHUNK_SIZE):
            file.write(bytes(min(WRITE_CHUNK_SIZE, array.nbytes - start)))
    return array


def load_or_compute_array(namespace: str, cache_key: Any, write_array: Callable[[Path], None]) -> np.ndarray:
    """Load a cached array, computing it on first use.

    Args:
        namespace: The subdirectory of the cache.
        cache_key: A JSON value that holds everything the array depends on.
        write_array: Writes the array in `.npy` format to the given path.

    Returns:
        A read-only memory map, with the shape and dtype that `write_array` wrote.
    """
    path = get_cache_directory(namespace) / f"{hash_json(cache_key)}.npy"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with write_atomically(path) as temporary_path:
                write_array(temporary_path)
    return np.load(path, mmap_mode="r")
