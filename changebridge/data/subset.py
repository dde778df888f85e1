"""Derives a store in which only some training scenes keep their labels. The others become its pool."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from natsort import natsorted

from changebridge.data.pair import DATES, Pair, PairStream
from changebridge.data.shards import create_split_shards, write_store
from changebridge.data.store import SPLITS, PairSequence, Store
from changebridge.errors import InputError
from changebridge.utils.output_directory import lock_output_directory, validate_output_directory

CAPTION_FIELDS = ("captions", "changeflag")


def create_labeled_subset(
    store: str | Path, out: str | Path, labeled: int | Sequence[str], seed: int = 0, *, replace_stale: bool = False
) -> Path:
    """Write a copy of `store` whose training split has only the `labeled` blocks.

    Args:
        store: A real store.
        out: The new store's directory.
        labeled: The number of scenes, or of a mosaic's blocks, to sample; or their names.
        seed: Determines the sample. For one seed, each larger sample contains the smaller ones.
        replace_stale: Replace a store in `out` that was made from other inputs.

    Returns:
        `out`.
    """
    output_directory = Path(out)
    validate_output_directory(output_directory, "real store", [store])
    source = Store(store)
    labeled_blocks = _select_blocks(source.get_split("train"), labeled, seed)
    index = source.index
    is_unlabeled = (index["split"] == "train") & ~index["block"].isin(labeled_blocks)
    new_splits = index["split"].mask(is_unlabeled, "pool")
    shards = []
    for split in SPLITS:
        pairs = PairSequence(source, index[new_splits == split])
        shards += create_split_shards(split, len(pairs), partial(_iterate_pairs, pairs, split))

    inputs = {"store": source.hash_manifest(), "labelled": labeled_blocks}
    with lock_output_directory(output_directory, "real store", {"inputs": inputs}, replace_stale) as output:
        write_store(output, shards, source.manifest.model_copy(update={"inputs": inputs}))
    return output_directory


def _select_blocks(training: PairSequence, labeled: int | Sequence[str], seed: int) -> list[str]:
    blocks = natsorted(training.rows["block"].unique())
    if not isinstance(labeled, int):
        if unknown_names := [name for name in labeled if name not in blocks]:
            raise InputError(f"{training.store.directory}: has no training scene {unknown_names[0]!r}")
        return sorted(labeled)
    if labeled > len(blocks):
        raise InputError(f"{training.store.directory}: has {len(blocks)} training scenes, not {labeled}")
    changed_blocks = set(training.filter_changed().rows["block"])
    shuffled_blocks = np.random.default_rng(seed).permutation(blocks).tolist()
    # Blocks with change come first, as they would for a person who labels.
    shuffled_blocks.sort(key=lambda block: block not in changed_blocks)
    return sorted(shuffled_blocks[:labeled])


def _iterate_pairs(pairs: PairSequence, split: str, span: slice) -> PairStream:
    """Yield the pairs in `span`, without the labels of those that move from train to `split`."""
    for pair in PairSequence(pairs.store, pairs.rows.iloc[span]):
        if pair.metadata["split"] == split:
            yield pair
            continue
        layers = {name: pixels for name, pixels in pair.layers.items() if name in (*DATES, "valid")}
        metadata = {name: value for name, value in pair.metadata.items() if name not in CAPTION_FIELDS}
        yield Pair(pair.key.replace("train", split, 1), layers, metadata | {"split": split})
