"""Carves missing splits from whole scenes or spatial blocks. Adjacent tiles are too similar for a random split."""

import re
from itertools import product

import numpy as np
import pandas as pd

from changebridge.data.leakage.checks import find_overlaps
from changebridge.data.store import HELD_OUT_SPLITS
from changebridge.settings import IngestSettings

# A scene that is wider or taller than this many tiles is a mosaic, and is cut into blocks of at most that size.
MAX_BLOCK_TILES = 8
TARGET_TRAINING_BLOCK_COUNT = 10
# With fewer blocks, the confidence interval of a gain is too wide to exclude zero.
TARGET_HELD_OUT_BLOCK_COUNT = 4
# Repacked datasets name a scene's tiles <scene>_<row>_<column>.
_TILE_SUFFIX_PATTERN = re.compile(r"(?<=.)[_-]\d+[_-]\d+$")


def assign_splits(tiles: pd.DataFrame, settings: IngestSettings) -> pd.DataFrame:
    """Add the column block, and fill in split where the source gives none or has no validation split.

    Args:
        tiles: One row per tile, with the columns scene, split, top, left, changed_pixels, valid_pixels and
            descriptor. An unassigned tile's split is null.
        settings: Gives the tile size and the fractions to hold out.
    """
    fractions = _get_missing_fractions(tiles, settings)
    tiles = tiles.assign(block="", split=tiles["split"].fillna("train"))
    for split, rows in tiles[~tiles["split"].isin(HELD_OUT_SPLITS)].groupby("split"):
        min_count = max(1 + len(fractions), 2) if split == "train" else 2
        tiles.loc[rows.index, "block"] = assign_spatial_blocks(
            rows, settings.tile, min_count, TARGET_TRAINING_BLOCK_COUNT
        )

    training = tiles[tiles["split"] == "train"]
    if any(fractions.values()) and len(training):
        groups = _group_overlapping_blocks(training, settings.tile, min_count=1 + len(fractions))
        training = training.assign(block=groups)
        group_count = groups.nunique()
        for split, fraction in fractions.items():
            if split == "test" and group_count <= 2:
                continue  # With only two groups, validation matters more than test.
            is_held_out = select_holdout_blocks(training, fraction, group_count)
            tiles.loc[training.index[is_held_out], "split"] = split
            training = training[~is_held_out]

    for _, rows in tiles[tiles["split"].isin(HELD_OUT_SPLITS)].groupby("split"):
        tiles.loc[rows.index, "block"] = assign_spatial_blocks(
            rows, settings.tile, TARGET_HELD_OUT_BLOCK_COUNT, TARGET_HELD_OUT_BLOCK_COUNT
        )
    return tiles


def _get_missing_fractions(tiles: pd.DataFrame, settings: IngestSettings) -> dict[str, float]:
    official_splits = set(tiles["split"].dropna()) - {"pool"}
    if not official_splits:
        return {"test": settings.test_share, "val": settings.val_share}
    return {} if "val" in official_splits else {"val": settings.val_share}


def assign_spatial_blocks(tiles: pd.DataFrame, tile_size: int, min_count: int, target_count: int) -> pd.Series:
    """Name the unit by which each tile is split or resampled: its scene, or a block of its mosaic.

    With fewer than `min_count` scenes, all scenes are cut into the largest blocks of which there are `target_count`.
    """
    parent_scenes = tiles["scene"].str.replace(_TILE_SUFFIX_PATTERN, "", regex=True)
    scenes = parent_scenes if parent_scenes.nunique() >= min_count else tiles["scene"]
    extents = tiles.groupby("scene")[["top", "left"]].transform("max").max(axis=1)
    has_too_few_scenes = scenes.nunique() < min_count
    block_size = MAX_BLOCK_TILES * tile_size
    is_mosaic = (extents >= block_size) | (has_too_few_scenes & (extents > 0))
    while True:
        rows, columns = (tiles["top"] // block_size).astype(str), (tiles["left"] // block_size).astype(str)
        blocks = scenes.where(~is_mosaic, tiles["scene"] + " r" + rows + " c" + columns)
        if not has_too_few_scenes or block_size == tile_size or blocks.nunique() >= target_count:
            return blocks
        block_size //= 2


def _group_overlapping_blocks(tiles: pd.DataFrame, tile_size: int, min_count: int) -> pd.Series:
    """Label each tile with a group of blocks that shares no ground with any other group.

    If that leaves fewer than `min_count` groups, as in a time series of one site, smaller blocks are tried. If
    those are connected too, as overlapping crops are, the blocks are returned as they are, and `ingest` drops the
    training tiles that overlap held-out ones.
    """
    descriptors = tiles["descriptor"].tolist()
    edges = np.array([overlap[:2] for overlap in find_overlaps(descriptors, descriptors)], int).reshape(-1, 2)
    edges = edges[edges[:, 0] != edges[:, 1]]
    if not len(edges):
        return tiles["block"]
    groups = _merge_blocks(tiles["block"], edges)
    if groups.nunique() < min_count:
        scene_count = tiles["scene"].nunique()
        small_blocks = assign_spatial_blocks(
            tiles, tile_size, scene_count + 1, scene_count * TARGET_TRAINING_BLOCK_COUNT
        )
        groups = _merge_blocks(small_blocks, edges)
    return groups if groups.nunique() >= min_count else tiles["block"]


def _merge_blocks(blocks: pd.Series, edges: np.ndarray) -> pd.Series:
    """Label the connected components of `blocks`, given pairs of overlapping row positions, shape (N, 2)."""
    # SciPy takes long to import, and only sources with overlaps need it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    block_indices, block_names = pd.factorize(blocks)
    graph = coo_array((np.ones(len(edges)), tuple(block_indices[edges].T)), shape=(len(block_names),) * 2)
    _, component_labels = connected_components(graph, directed=False)
    return pd.Series(component_labels[block_indices], blocks.index)


def select_holdout_blocks(tiles: pd.DataFrame, fraction: float, block_count: int) -> pd.Series:
    """Select `fraction` of `block_count` blocks as one consecutive run, and return a bool for each tile.

    Of all such runs, the most representative is the one whose fraction of the change is closest to its fraction of
    the area.
    """
    blocks = tiles.groupby("block", sort=False)[["changed_pixels", "valid_pixels"]].sum()
    run_length = min(max(round(fraction * block_count), 1), len(blocks) - 1)
    if run_length < 1 or fraction == 0:
        return pd.Series(False, tiles.index)
    run_fractions = blocks.rolling(run_length).sum().dropna() / blocks.sum().clip(lower=1)
    change_fractions, area_fractions = run_fractions.to_numpy().T
    imbalance = np.zeros(len(run_fractions))
    if change_fractions.any():
        # Both sides need some change: one to train on, and one to score on.
        imbalance = np.abs(change_fractions - area_fractions) + (change_fractions == 0) + 2 * (change_fractions == 1)
    start = len(imbalance) - 1 - int(np.argmin(imbalance[::-1]))  # The last run wins a tie.
    return tiles["block"].isin(blocks.index[start : start + run_length])


def find_buffer_tiles(tiles: pd.DataFrame, tile_size: int) -> pd.Index:
    """Find the pool tiles that touch a held-out tile of their own scene, and so may show parts of its objects."""
    columns = ["scene_index", "top", "left"]
    held_out = tiles.loc[tiles["split"].isin(HELD_OUT_SPLITS), columns]
    pool = tiles.loc[tiles["split"] == "pool", columns]
    offsets = product((-tile_size, 0, tile_size), repeat=2)
    neighbors = pd.concat([held_out.add([0, row_offset, column_offset]) for row_offset, column_offset in offsets])
    return pool.index[pd.MultiIndex.from_frame(pool).isin(pd.MultiIndex.from_frame(neighbors))]
