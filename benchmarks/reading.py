"""python benchmarks/reading.py STORE...: shuffled reading of shards, compared with the same pairs as PNG files."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

from changebridge.data.export import export
from changebridge.data.store import Store, read_pair_cached

# The order of the number of crops that detector training samples from each source.
SAMPLE_COUNT = 2800
BATCH_SIZE = 8


@dataclass
class FunctionDataset(Dataset):
    read_arrays: Callable[[int], list[np.ndarray]]
    pair_count: int

    def __len__(self) -> int:
        return self.pair_count

    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self.read_arrays(index)


def measure_pairs_per_second(dataset: FunctionDataset, replacement: bool) -> float:
    sampler = RandomSampler(dataset, replacement, SAMPLE_COUNT if replacement else None)
    start_time = time.perf_counter()
    pair_count = sum(len(batch[0]) for batch in DataLoader(dataset, BATCH_SIZE, sampler=sampler))
    return pair_count / (time.perf_counter() - start_time)


def benchmark_store(store_directory: Path, temporary_directory: Path) -> None:
    png_directory = export(store_directory, temporary_directory / "export") / "train"
    filenames = sorted(path.name for path in (png_directory / "A").iterdir())
    pairs = Store(store_directory).get_split("train")

    def read_from_files(index: int) -> list[np.ndarray]:
        return [np.array(Image.open(png_directory / name / filenames[index])) for name in ("A", "B", "label")]

    def read_from_shards(index: int) -> list[np.ndarray]:
        return [pairs[index].layers[name].copy() for name in ("pre", "post", "mask")]

    # Without replacement the cache never hits, as in a store that is much larger than it.
    for replacement, description in ((False, "each once"), (True, f"{SAMPLE_COUNT} samples")):
        read_pair_cached.cache_clear()
        file_rate = measure_pairs_per_second(FunctionDataset(read_from_files, len(pairs)), replacement)
        shard_rate = measure_pairs_per_second(FunctionDataset(read_from_shards, len(pairs)), replacement)
        print(f"| {len(pairs)} pairs, {description} | PNG files: {file_rate:.0f}/s | shards: {shard_rate:.0f}/s |")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with TemporaryDirectory() as directory:
            benchmark_store(Path(argument), Path(directory))
