import numpy as np
import pytest

from changebridge.data.ingest import ingest
from changebridge.data.store import Store
from tests.builders import (
    TINY_SETTINGS,
    UTM,
    create_mosaic,
    create_scene,
    write_binary_dataset,
    write_image,
    write_tiff,
)

DIRECTORY_NAMES = ("A", "B", "label")


def write_pair(root, name, layers):
    for directory_name, pixels in zip(DIRECTORY_NAMES, layers, strict=True):
        write_image(root / directory_name / f"{name}.png", pixels)


def ingest_index(source, output_directory):
    return Store(ingest(source, output_directory, TINY_SETTINGS)).index


def test_tiles_of_one_scene_share_a_split(tmp_path):
    for index in range(24):
        write_pair(tmp_path / "x", f"town{index // 4}_{index % 2}_{index % 4 // 2}", create_scene(index))
    tiles = ingest_index(tmp_path / "x", tmp_path / "store")
    assert tiles.groupby(tiles["scene"].str[:5])["split"].nunique().max() == 1
    assert tiles["split"].value_counts().to_dict() == {"train": 16, "val": 4, "test": 4}


def test_mosaic_is_split_into_the_same_blocks_as_directory_and_as_files(tmp_path):
    names = ("before/before.tif", "after/after.tif", "change label/change_label.tif")
    directory = tmp_path / "x" / "1. The two-period image data"
    layers = create_mosaic(0, 8, 24)
    files = [write_tiff(directory / name, pixels, **UTM) for name, pixels in zip(names, layers, strict=True)]
    tiles = ingest_index(tmp_path / "x", tmp_path / "store")
    assert tiles.groupby([tiles["top"] // 256, tiles["left"] // 256])["split"].nunique().max() == 1
    assert tiles["split"].value_counts().to_dict() == {"train": 8 * 16, "val": 2 * 16, "test": 2 * 16}
    columns = ["split", "top", "left"]
    assert ingest_index(files, tmp_path / "files-store")[columns].equals(tiles[columns])


@pytest.mark.parametrize(
    ("sizes", "block_count", "tiles_per_block"),
    [({"": 3}, 4, 4), ({"": 12}, 8, 4), ({"train": 1, "val": 1}, 4, 4), ({"train": 1, "val": 4}, 4, 16)],
)
def test_few_validation_scenes_are_divided_into_blocks(tmp_path, sizes, block_count, tiles_per_block):
    tiles = ingest_index(write_binary_dataset(tmp_path / "x", sizes=sizes, size=256), tmp_path / "store")
    validation = tiles[tiles["split"] == "val"]
    assert validation.groupby("block").size().tolist() == [tiles_per_block] * block_count
    assert validation.groupby("scene").size().min() == 16


def test_scene_and_its_mirror_image_share_a_split(tmp_path):
    for index in range(10):
        write_pair(tmp_path / "x", f"s{index}", create_scene(index))
        write_pair(tmp_path / "x", f"flipped_s{index}", [pixels[:, ::-1] for pixels in create_scene(index)])
    tiles = ingest_index(tmp_path / "x", tmp_path / "store")
    assert tiles.groupby(tiles["scene"].str[-1])["split"].nunique().max() == 1
    assert tiles["split"].value_counts().to_dict() == {"train": 12, "val": 4, "test": 4}


def test_time_series_of_one_site_is_split_by_location(tmp_path):
    for year in range(3):
        for directory_name, pixels in zip(DIRECTORY_NAMES, create_mosaic(year, 3, 4), strict=True):
            write_tiff(tmp_path / "x" / directory_name / f"{2020 + year}.tif", pixels, **UTM)
    tiles = ingest_index(tmp_path / "x", tmp_path / "store")
    assert tiles.groupby(["top", "left"])["split"].nunique().max() == 1
    assert tiles["split"].value_counts().to_dict() == {"train": 24, "val": 6, "test": 6}


def test_chain_of_overlapping_crops_loses_the_tiles_between_splits(tmp_path):
    layers = create_mosaic(0, 1, 8)
    for left in range(0, 449, 16):
        write_pair(tmp_path / "x", left, [pixels[:, left : left + 64] for pixels in layers])
    tiles = ingest_index(tmp_path / "x", tmp_path / "store")
    lefts, splits = tiles["scene"].to_numpy().astype(int), tiles["split"].to_numpy()
    assert set(splits) == {"train", "val", "test"}
    assert np.abs(lefts[:, None] - lefts)[splits[:, None] != splits].min() >= 48
