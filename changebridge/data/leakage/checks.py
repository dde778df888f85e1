"""Finds training data that shares ground with held-out data, by footprint and by content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from cachetools import LRUCache, cached

from changebridge.data.leakage.footprints import Footprint, compute_footprint, find_intersections
from changebridge.data.leakage.signatures import Signature, SignatureIndex, compute_signature
from changebridge.data.pair import DATES, Pair, get_valid_mask
from changebridge.data.store import HELD_OUT_SPLITS, PairSequence, Store
from changebridge.errors import InputError
from changebridge.utils.executors import map_in_threads

# The number of base pairs that are compared to decide whether two stores come from the same scenes.
ORIGIN_SAMPLE_COUNT = 16
# This many scenes with one and the same georeferencing suggest a profile that was copied while cropping.
MIN_PLACEHOLDER_SCENE_COUNT = 3


@dataclass(frozen=True, slots=True)
class TileDescriptor:
    """What identifies a tile's ground: the signature of each date, and its footprint if it is georeferenced."""

    signatures: Sequence[Signature]
    footprint: Footprint | None


class Overlap(NamedTuple):
    """Two tiles that share ground. `dates` holds the date of each that has the same pixels, if any does."""

    query_index: int
    reference_index: int
    dates: tuple[str, str] | None

    def describe(self, query_name: str, reference_name: str) -> str:
        """Format an error message that names both tiles."""
        relation = "has the same pixels as" if self.dates else "covers the same ground as"
        return f"{query_name}: {relation} {reference_name}"


def find_overlaps(queries: Sequence[TileDescriptor], references: Sequence[TileDescriptor]) -> Iterator[Overlap]:
    """Yield the overlaps by content, and then those by footprint. A pair of tiles can occur in both."""
    if not queries or not references:
        return
    index = SignatureIndex([reference.signatures for reference in references])
    for query_index, query in enumerate(queries):
        for reference_index, (query_date, reference_date) in index.find_matches(query.signatures).items():
            yield Overlap(query_index, reference_index, (DATES[query_date], DATES[reference_date]))
    footprints = [query.footprint for query in queries], [reference.footprint for reference in references]
    for query_index, reference_index in find_intersections(*footprints).tolist():
        yield Overlap(query_index, reference_index, None)


def has_placeholder_georeferencing(tiles: pd.DataFrame) -> bool:
    """Return whether all labeled scenes have identical georeferencing, which then cannot tell their splits apart.

    Unsplit scenes of several tiles are exempt: they may be a time series, and can be split by location instead.

    Args:
        tiles: One row per tile, with the columns scene, split, top, left and georeferencing.
    """
    tiles = tiles[tiles["split"] != "pool"]
    first_tiles = tiles[(tiles["top"] == 0) & (tiles["left"] == 0)]
    if len(first_tiles) < MIN_PLACEHOLDER_SCENE_COUNT or not first_tiles["georeferencing"].iloc[0].get("crs"):
        return False
    is_identical = first_tiles["georeferencing"].map(str).nunique() == 1
    return is_identical and (tiles["split"].nunique() > 1 or len(tiles) == len(first_tiles))


def describe_scanned_tiles(tiles: pd.DataFrame, use_footprints: bool) -> pd.Series:
    """Build the `TileDescriptor` of each row of `SourceScan.tiles`."""
    descriptors = []
    for signatures, georeferencing in zip(tiles["signatures"], tiles["georeferencing"], strict=True):
        footprint = compute_footprint(signatures["pre"].outline, georeferencing) if use_footprints else None
        descriptors.append(TileDescriptor([signatures[date] for date in DATES if date in signatures], footprint))
    return pd.Series(descriptors, tiles.index)


def find_leaks(tiles: pd.DataFrame) -> list[Overlap]:
    """Find validation tiles that overlap test tiles, and training or pool tiles that overlap either.

    Args:
        tiles: One row per tile, with the columns split and descriptor.

    Returns:
        The overlaps, whose indices are labels of `tiles.index`. The query is the tile that must not be kept.
    """
    leaks = []
    for query_splits, reference_splits in ((["val"], ["test"]), (["train", "pool"], HELD_OUT_SPLITS)):
        queries = tiles.loc[tiles["split"].isin(query_splits), "descriptor"]
        references = tiles.loc[tiles["split"].isin(reference_splits), "descriptor"]
        for query_index, reference_index, dates in find_overlaps(queries.tolist(), references.tolist()):
            leaks.append(Overlap(queries.index[query_index], references.index[reference_index], dates))
    return leaks


def _describe_pair(pair: Pair, use_footprint: bool = True) -> TileDescriptor:
    valid = get_valid_mask(pair.layers)
    signatures = [compute_signature(pair.layers[date], valid) for date in DATES if date in pair.layers]
    footprint = compute_footprint(signatures[0].outline, pair.metadata) if use_footprint else None
    return TileDescriptor(signatures, footprint)


def _describe_pairs(pairs: PairSequence, use_footprints: bool) -> list[TileDescriptor]:
    def describe_pair(index: int) -> TileDescriptor:
        return _describe_pair(pairs[index], use_footprints)

    return list(map_in_threads(describe_pair, range(len(pairs)), "checking for leakage"))


def find_store_leaks(pairs: PairSequence, name: Path, store: Store) -> list[str | None]:
    """For each of `pairs`, return an error message if it overlaps a held-out tile of `store`, else `None`.

    Args:
        pairs: Training or pool pairs, of any store.
        name: The path that the messages give for `pairs`.
        store: The store whose validation and test splits must stay unseen.
    """
    errors: list[str | None] = [None] * len(pairs)
    held_out = PairSequence(store, store.index[store.index["split"].isin(HELD_OUT_SPLITS)])
    if not len(pairs) or not len(held_out):
        return errors
    use_footprints = not getattr(store.manifest, "placeholder_georeferencing", False)
    for overlap in find_overlaps(_describe_pairs(pairs, use_footprints), _describe_pairs(held_out, use_footprints)):
        query, reference = pairs.rows.iloc[overlap.query_index], held_out.rows.iloc[overlap.reference_index]
        message = overlap.describe(
            f"{name} ({query['scene']})", f"{reference['scene']} ({reference['split']}) in {store.directory}"
        )
        errors[overlap.query_index] = errors[overlap.query_index] or message
    return errors


@cached(LRUCache(32), key=lambda synthetic, real: (synthetic.hash_manifest(), real.hash_manifest()))
def check_synthetic_leakage(synthetic: Store, real: Store) -> None:
    """Raise `InputError` if a pair of `synthetic` was made from imagery that `real` holds out.

    That happens when scenes are added and ingested again, which moves the carved splits. Base pairs are compared by
    content and footprint, and the sources of pasted instances by key.
    """
    rows = synthetic.index
    has_provenance = "host" in rows
    if has_provenance:
        rows = rows.drop_duplicates("host")
        # `ingest` has already checked the splits that are unchanged since `synthetic` was generated.
        for split, input_name in {"train": "real", "pool": "pool"}.items():
            if real.has_split(split) and real.get_split(split).fingerprint == synthetic.manifest.inputs.get(input_name):
                rows = rows[~rows["host"].isin(real.get_split(split).rows["key"])]
    base_pairs = PairSequence(synthetic, rows)
    error = next(filter(None, find_store_leaks(base_pairs, synthetic.directory, real)), None)
    if error is None and has_provenance and len(base_pairs):
        error = _find_held_out_source(base_pairs, real)
    if error:
        raise InputError(f"{error}; generate the synthetic pairs again from {real.directory}")


def _find_held_out_source(base_pairs: PairSequence, real: Store) -> str | None:
    """Return an error message if a source key of the synthetic store now belongs to a held-out tile of `real`."""
    synthetic = base_pairs.store
    source_keys = pd.concat([synthetic.index["host"], synthetic.index["sources"].explode()]).dropna().drop_duplicates()
    moved_keys = source_keys[~source_keys.isin(real.index["key"])]
    held_out = real.index[real.index["split"].isin(HELD_OUT_SPLITS)]
    leaked = held_out[_remove_split_prefix(held_out["key"]).isin(_remove_split_prefix(moved_keys))]
    if leaked.empty or not _has_same_origin(base_pairs, real):
        return None
    scene, split = leaked.iloc[0][["scene", "split"]]
    return f"{synthetic.directory}: contains instances from {scene} ({split}) in {real.directory}"


def _has_same_origin(base_pairs: PairSequence, real: Store) -> bool:
    """Return whether equal keys mean equal tiles. Unrelated datasets often use the same filenames."""
    host_ids, real_ids = _remove_split_prefix(base_pairs.rows["host"]), _remove_split_prefix(real.index["key"])
    sample_ids = host_ids[host_ids.isin(real_ids)].head(ORIGIN_SAMPLE_COUNT)
    queries = PairSequence(base_pairs.store, base_pairs.rows[host_ids.isin(sample_ids)])
    references = PairSequence(real, real.index[real_ids.isin(sample_ids)])
    return any(find_overlaps(_describe_pairs(queries, False), _describe_pairs(references, False)))


def _remove_split_prefix(keys: pd.Series) -> pd.Series:
    return keys.astype(str).str.replace(r"^[a-z]+-", "", regex=True)
