"""Writes a store as shards that are completed, and resumed, independently."""

import io
import json
import math
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from changebridge.data.huggingface import write_huggingface_config
from changebridge.data.manifest import (
    FORMAT_VERSION,
    INDEX_FILENAME,
    MANIFEST_FILENAME,
    Manifest,
    ShardInfo,
    read_manifest,
)
from changebridge.data.pair import Pair, PairStream, get_valid_mask
from changebridge.data.store import REJECTED_DIRECTORY_NAME
from changebridge.errors import InputError
from changebridge.utils.executors import Executor, map_in_threads
from changebridge.utils.filesystem import (
    NewerFormatError,
    has_checksum,
    hash_file,
    hash_json,
    write_json,
)
from changebridge.utils.output_directory import OutputDirectory, is_complete_output
from changebridge.utils.outputs import remove_output, write_output, write_output_bytes, write_output_json
from changebridge.utils.provenance import (
    SHARD_PATTERN,
    TEMPORARY_DIRECTORY_NAME,
    UNVERIFIED,
    matches_any,
    read_checksums,
)

# The index has a column for each of these keys that any pair's metadata contains. Missing values are null.
INDEX_COLUMNS = {
    **dict.fromkeys(("key", "split", "scene", "block"), pa.string()),
    **dict.fromkeys(("top", "left", "height", "width", "changed_pixels", "valid_pixels"), pa.int64()),
    **dict.fromkeys(("method", "host"), pa.string()),
    "sources": pa.list_(pa.string()),
    **dict.fromkeys(("seed", "number"), pa.int64()),
    "model_labelled": pa.bool_(),
    "gate": pa.float64(),
    "dropped": pa.int64(),
    "generated_boxes": pa.list_(pa.list_(pa.int64())),
    "shard": pa.string(),
    **dict.fromkeys(("offset", "size"), pa.int64()),
}
SHARDS_PER_ROW_GROUP = 256
REAL_PAIRS_PER_SHARD = 128

# Maps a pair to its tar members' contents, by suffix.
PairEncoder = Callable[[Pair], dict[str, bytes]]


@dataclass(frozen=True)
class Shard:
    """A shard to be written: its split, its index in that split, its pair count, and a function that yields them."""

    split: str
    index: int
    pair_count: int
    iterate_pairs: Callable[[], PairStream]

    @property
    def name(self) -> str:
        return f"{self.split}-{self.index:06d}.tar"


class CompletionMarker(ShardInfo):
    """Records a complete shard of an incomplete store. `run_id` excludes markers left by workers of another run."""

    run_id: str


def create_split_shards(split: str, pair_count: int, iterate_pairs: Callable[[slice], PairStream]) -> list[Shard]:
    """Divide a split of real pairs into shards. `iterate_pairs` yields the pairs in a range of indices."""
    shards = []
    for index, start in enumerate(range(0, pair_count, REAL_PAIRS_PER_SHARD)):
        stop = min(start + REAL_PAIRS_PER_SHARD, pair_count)
        shards.append(Shard(split, index, stop - start, partial(iterate_pairs, slice(start, stop))))
    return shards


def _add_pixel_counts(pair: Pair) -> Pair:
    valid = get_valid_mask(pair.layers)
    layers = {name: pixels for name, pixels in pair.layers.items() if name != "valid" or not valid.all()}
    changed_pixels = int((layers["mask"] & valid).sum()) if "mask" in layers else 0
    counts = {"changed_pixels": changed_pixels, "valid_pixels": int(valid.sum())}
    return replace(pair, layers=layers, metadata=pair.metadata | counts)


def _write_tar(path: Path, pairs: Iterable[Pair], encode_pair: PairEncoder) -> str:
    """Write a shard, and return its SHA-256, computed before any other writer can replace the file."""
    # Members have no timestamp and no owner, so equal pairs give equal bytes. The writer of `webdataset` makes the
    # same archive, but it imports torch, which takes longer than ingesting a small dataset.
    with write_output(path) as temporary_path:
        with tarfile.open(temporary_path, "w", format=tarfile.PAX_FORMAT) as tar:
            for pair in pairs:
                if pair.rejected:
                    write_output_bytes(path.parent / REJECTED_DIRECTORY_NAME / f"{pair.key}.jpg", pair.rejected)
                for suffix, content in sorted(encode_pair(_add_pixel_counts(pair)).items()):
                    member = tarfile.TarInfo(f"{pair.key}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        return hash_file(temporary_path)


def _read_index_rows(path: Path) -> pa.Table:
    rows = []
    with tarfile.open(path, "r:") as tar:
        for key, group in groupby(tar.getmembers(), lambda member: member.name.partition(".")[0]):
            members = {member.name: member for member in group}
            metadata = json.load(tar.extractfile(members[f"{key}.json"]))  # type: ignore[arg-type]
            first, *_, last = members.values()
            end = last.offset_data + math.ceil(last.size / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            rows.append(metadata | {"key": key, "shard": path.name, "offset": first.offset, "size": end - first.offset})
    return pa.Table.from_pylist(rows, pa.schema(INDEX_COLUMNS))


def _write_index(path: Path, tables: Iterable[pa.Table]) -> None:
    row_groups = [
        pa.concat_tables(group).combine_chunks() for group in batched(tables, SHARDS_PER_ROW_GROUP, strict=False)
    ]
    index = pa.concat_tables(row_groups)
    columns = [name for name in INDEX_COLUMNS if index[name].null_count < len(index)]
    with write_output(path) as temporary_path, pq.ParquetWriter(temporary_path, index.select(columns).schema) as writer:
        for row_group in row_groups:
            writer.write_table(row_group.select(columns))


def _get_marker_path(directory: Path, shard_name: str) -> Path:
    return directory / TEMPORARY_DIRECTORY_NAME / f"{shard_name}.json"


def _read_marker(path: Path) -> CompletionMarker | None:
    with suppress(FileNotFoundError, ValidationError):
        return CompletionMarker.model_validate_json(path.read_bytes())
    return None


def _read_existing_manifest(directory: Path) -> Manifest | None:
    """Return `None` if the manifest is missing or damaged."""
    try:
        return read_manifest(directory)
    except NewerFormatError:
        raise
    except InputError:
        return None


def _complete_shard(directory: Path, run_id: str, encode_pair: PairEncoder, shard: Shard) -> tuple[str, pa.Table]:
    """Write `shard` unless it is already intact. Return its SHA-256 and its rows of the index."""
    path, marker_path = directory / shard.name, _get_marker_path(directory, shard.name)
    marker = _read_marker(marker_path)
    if not (
        marker and (marker.run_id, marker.pairs) == (run_id, shard.pair_count) and has_checksum(path, marker.sha256)
    ):
        # After a failed write, the generator's open files must be closed by the thread that opened them.
        with closing(shard.iterate_pairs()) as pairs:
            marker = CompletionMarker(
                sha256=_write_tar(path, pairs, encode_pair), pairs=shard.pair_count, run_id=run_id
            )
        write_json(marker_path, marker)
    return marker.sha256, _read_index_rows(path)


def _keep_outdated_store(output: OutputDirectory, shards: Sequence[Shard]) -> bool:
    """Keep a store of another algorithm version or format if it is intact and large enough; else discard it."""
    stored = _read_existing_manifest(output.path)
    if not (output.is_outdated or (stored and stored.format < FORMAT_VERSION)):
        return False
    requested_count = sum(shard.pair_count for shard in shards)
    # `lock_output_directory` has already verified the files of an outdated output.
    if stored is None or not (output.is_outdated or is_complete_output(output.path, output.provenance.kind)):
        output.discard("is a damaged store of another release, and cannot be repaired")
    elif stored.kind == "synthetic" and stored.pair_count < requested_count:
        output.discard(f"another release made its {stored.pair_count} pairs, so it cannot grow to {requested_count}")
    else:
        return True
    return False


def _is_up_to_date(output: OutputDirectory, stored: Manifest, manifest: Manifest, shards: Sequence[Shard]) -> bool:
    """Return whether the store that `stored` describes is intact, and has exactly `manifest` and `shards`."""
    written_fields = {"format", "shards", "index_sha256"}
    return (
        stored.model_dump(mode="json", exclude=written_fields)
        == manifest.model_dump(mode="json", exclude=written_fields)
        and {name: info.pairs for name, info in stored.shards.items()}
        == {shard.name: shard.pair_count for shard in shards}
        and not any(UNVERIFIED in checksums for checksums in read_checksums(output.path).values())
        and is_complete_output(output.path, output.provenance.kind)
    )


def write_store(
    output: OutputDirectory,
    shards: Sequence[Shard],
    manifest: Manifest,
    executor: Executor = map_in_threads,
    *,
    uniform_members: bool = True,
) -> None:
    """Complete a store, keeping every shard that is already intact.

    Args:
        output: The result of `lock_output_directory`.
        shards: All shards of the store.
        manifest: The store's description. This function sets `format`, `shards` and `index_sha256`.
        executor: Runs one task for each shard.
        uniform_members: Give every sample the same members, which Hugging Face `datasets` requires. Without it, the
            shards have the bytes and the fingerprint of format 1.
    """
    if _keep_outdated_store(output, shards):
        return
    directory = output.path
    run_id = hash_json(output.provenance.model_dump(mode="json", exclude={"files"}))
    stored = _read_existing_manifest(directory)
    splits = dict.fromkeys(shard.split for shard in shards)
    if stored and _is_up_to_date(output, stored, manifest, shards):
        # The manifest stays in place, because other processes may be reading the store.
        write_huggingface_config(directory, splits, manifest.layer_names)
        return
    for name, shard_info in stored.shards.items() if stored else ():
        write_json(_get_marker_path(directory, name), CompletionMarker(**shard_info.model_dump(), run_id=run_id))
    # A store is not complete while it is being repaired or extended.
    remove_output(directory / MANIFEST_FILENAME)
    # Synthetic images are uncompressed for faster decoding. Real stores keep their bytes, which cache keys hash.
    encode_pair = partial(
        Pair.to_tar_members,
        required_layers=manifest.layer_names if uniform_members else [],
        compress_images=manifest.kind == "real",
    )
    shard_infos = {}

    def iterate_index_tables() -> Iterator[pa.Table]:
        results = executor(
            partial(_complete_shard, directory, run_id, encode_pair), shards, f"{directory.name}: shards"
        )
        for shard, (sha256, rows) in zip(shards, results, strict=True):
            shard_infos[shard.name] = ShardInfo(sha256=sha256, pairs=shard.pair_count)
            yield rows

    _write_index(directory / INDEX_FILENAME, iterate_index_tables())
    for name in read_checksums(directory):
        if matches_any(name, (SHARD_PATTERN,)) and name not in shard_infos:
            remove_output(directory / name)
    write_huggingface_config(directory, splits, manifest.layer_names)
    update = {"format": FORMAT_VERSION, "shards": shard_infos, "index_sha256": hash_file(directory / INDEX_FILENAME)}
    write_output_json(directory / MANIFEST_FILENAME, manifest.model_copy(update=update))


def count_written_pairs(directory: Path) -> int:
    """Count the pairs in the completed shards of a complete or incomplete store."""
    manifest = _read_existing_manifest(directory)
    shard_infos: dict[str, ShardInfo] = dict(manifest.shards) if manifest else {}
    for path in (directory / TEMPORARY_DIRECTORY_NAME).glob("*.tar.json"):
        if marker := _read_marker(path):
            shard_infos[path.stem] = marker
    if not shard_infos:
        with suppress(OSError, pa.ArrowInvalid):  # The index survives a damaged manifest.
            return pq.read_metadata(directory / INDEX_FILENAME).num_rows
    return sum(shard_info.pairs for shard_info in shard_infos.values())
