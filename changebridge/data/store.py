"""Reads a store of real, synthetic or unlabeled pairs."""

import io
import logging
import tarfile
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from changebridge.data.manifest import INDEX_FILENAME, MANIFEST_FILENAME, Manifest, read_manifest
from changebridge.data.pair import Pair
from changebridge.errors import InputError, collect_errors, raise_if_errors
from changebridge.utils.executors import map_in_threads
from changebridge.utils.filesystem import hash_file, hash_json, read_json
from changebridge.utils.outputs import is_modified
from changebridge.utils.provenance import SHARD_PATTERN

logger = logging.getLogger(__name__)

HELD_OUT_SPLITS = ("val", "test")
SPLITS = ("train", *HELD_OUT_SPLITS, "pool")
REJECTED_DIRECTORY_NAME = "rejected"
# About 500 MB of decoded 256 px pairs, over all stores.
MAX_CACHED_PAIRS = 1024


class PairLocation(NamedTuple):
    """The byte range of a pair's members in a shard. `sha256` keeps a rewritten shard from hitting the cache."""

    shard_path: Path
    sha256: str
    key: str
    offset: int
    size: int


def _read_members(location: PairLocation) -> dict[str, bytes]:
    with location.shard_path.open("rb") as file:
        file.seek(location.offset)
        content = file.read(location.size)
    members = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
        for member in tar:
            suffix = member.name.removeprefix(f"{location.key}.")
            members[suffix] = content[member.offset_data : member.offset_data + member.size]
    return members


def read_pair(location: PairLocation) -> Pair:
    """Decode a pair into new, writable arrays."""
    return Pair.from_tar_members(location.key, _read_members(location))


@lru_cache(MAX_CACHED_PAIRS)
def read_pair_cached(location: PairLocation) -> Pair:
    """Decode a pair into read-only arrays, which all callers share."""
    pair = read_pair(location)
    for pixels in pair.layers.values():
        pixels.flags.writeable = False
    return pair


def _has_exchanged_directions(manifest: Manifest) -> bool:
    is_affected_store = (manifest.format, manifest.kind, manifest.dataset) == (1, "real", "S2Looking")
    return is_affected_store and "direction" in manifest.labels and not manifest.settings.get("swap_dates")


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


class Store:
    """A complete store. Each file is verified against its checksum when it is first read.

    Args:
        directory: The output directory of `ingest` or `generate`.

    Raises:
        InputError: The manifest is missing, damaged or of a newer format.
    """

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        self.manifest = read_manifest(self.directory)
        self._verified_files: set[str] = set()
        if _has_exchanged_directions(self.manifest):
            _warn_once(
                f"{self.directory}: release 0.4.0 exchanged S2Looking's built and removed labels; "
                "ingest it again with --replace-stale"
            )

    @cached_property
    def index(self) -> pd.DataFrame:
        """One row for each pair. docs/formats.md defines the columns."""
        self.verify_file(INDEX_FILENAME)
        return pd.read_parquet(self.directory / INDEX_FILENAME)

    @property
    def label_types(self) -> list[str]:
        """Which of "mask", "direction", "classes" and "captions" the labeled pairs have."""
        return self.manifest.labels

    @property
    def classes(self) -> list[str]:
        """The class names, by class index."""
        return self.manifest.classes

    @property
    def tile_size(self) -> int:
        """The height and width of every pair, in pixels."""
        return self.manifest.tile

    def hash_manifest(self) -> str:
        """Hash the manifest as stored, so that the result does not depend on the release that parses it."""
        return hash_json(read_json(self.directory / MANIFEST_FILENAME))

    def verify_file(self, name: str) -> None:
        """Raise `InputError` if the index or the shard `name` is missing or damaged."""
        if name in self._verified_files:
            return
        path = self.directory / name
        if not path.is_file():
            raise InputError(f"{path}: missing")
        if hash_file(path) != self.manifest.get_checksum(name):
            raise InputError(f"{path}: damaged (its SHA-256 differs from the manifest's)")
        self._verified_files.add(name)

    def get_split(self, split: str) -> PairSequence:
        """Return the pairs of `split`, and raise `InputError` if there are none."""
        rows = self.index[self.index["split"] == split]
        if rows.empty:
            raise InputError(f"{self.directory}: has no {split} split")
        return PairSequence(self, rows)

    def has_split(self, split: str) -> bool:
        """Return whether any pair belongs to `split`."""
        return bool((self.index["split"] == split).any())

    def validate_has_masks(self) -> None:
        """Raise `InputError` unless the labeled pairs have change masks."""
        if "mask" not in self.label_types:
            raise InputError(f"{self.directory}: has no change masks")

    def read_rejected(self, key: str) -> bytes | None:
        """Return the JPEG of the first candidate that the quality filter rejected for the pair `key`, if any."""
        if self.manifest.format == 1:
            pairs = PairSequence(self, self.index[self.index["key"] == key])
            return _read_members(pairs.get_location(0)).get("rejected.jpg")
        path = self.directory / REJECTED_DIRECTORY_NAME / f"{key}.jpg"
        return path.read_bytes() if path.is_file() else None


class PairSequence:
    """The pairs in some `rows` of a store's index. Their arrays are cached, shared and read-only."""

    def __init__(self, store: Store, rows: pd.DataFrame) -> None:
        self.store = store
        self.rows = rows.reset_index(drop=True)
        self._byte_ranges = list(self.rows[["shard", "key", "offset", "size"]].itertuples(index=False, name=None))

    def __len__(self) -> int:
        return len(self._byte_ranges)

    def __getitem__(self, index: int) -> Pair:
        return read_pair_cached(self.get_location(index))

    def __iter__(self) -> Iterator[Pair]:
        return (self[index] for index in range(len(self)))

    def get_location(self, index: int) -> PairLocation:
        """Verify the shard that contains a pair, and return the pair's location in it."""
        shard_name, key, offset, size = self._byte_ranges[index]
        self.store.verify_file(shard_name)
        sha256 = self.store.manifest.get_checksum(shard_name)
        return PairLocation(self.store.directory / shard_name, sha256, key, offset, size)

    def sample_pair(self, rng: np.random.Generator) -> Pair:
        """Sample one pair uniformly."""
        return self[int(rng.integers(len(self)))]

    def iterate_batches(self, batch_size: int) -> Iterator[list[Pair]]:
        """Yield the pairs in order. The last batch may be smaller."""
        return map(list, batched(self, batch_size, strict=False))

    def select_first(self, count: int) -> PairSequence:
        """Select the first `count` pairs."""
        return PairSequence(self.store, self.rows.head(count))

    def filter_changed(self) -> PairSequence:
        """Select the pairs that have at least one changed pixel."""
        return PairSequence(self.store, self.rows[self.rows["changed_pixels"] > 0])

    def select_evenly(self, count: int) -> PairSequence:
        """Select at most `count` evenly spaced pairs."""
        count = min(count, len(self))
        return PairSequence(self.store, self.rows.iloc[[step * len(self) // count for step in range(count)]])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of these pairs alone: other splits, and shards added later, do not change it."""
        checksums = [self.store.manifest.get_checksum(name) for name in self.rows["shard"].unique()]
        return hash_json([checksums, self.rows["key"].tolist()])


def verify(folder: Path | str) -> int:
    """Check the manifest, the index and every shard of the store in `folder` against their checksums.

    Returns:
        The number of shards.

    Raises:
        InputError: With one line for each missing, damaged or unlisted file.
    """
    store = Store(folder)
    shards = store.manifest.shards

    def list_errors(name: str) -> list[str]:
        file_errors: list[str] = []
        with collect_errors(file_errors):
            store.verify_file(name)
        return file_errors

    errors = []
    if is_modified(store.directory / MANIFEST_FILENAME):
        errors.append(f"{store.directory / MANIFEST_FILENAME}: damaged or edited")
    for file_errors in map_in_threads(list_errors, [INDEX_FILENAME, *shards], "verifying"):
        errors += file_errors
    for path in sorted(store.directory.glob(SHARD_PATTERN)):
        if path.name not in shards:
            errors.append(f"{path}: not in the manifest")
    raise_if_errors(errors)
    return len(shards)
