import logging
import re
import shutil

import numpy as np
import pytest
from rasterio import Affine, warp

from changebridge.data.ingest import ingest
from changebridge.data.leakage.checks import check_synthetic_leakage
from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.synthesis.generate import generate
from tests.builders import (
    TINY_SETTINGS,
    UTM,
    capture_ingest_errors,
    create_scene,
    write_binary_dataset,
    write_image,
    write_scene,
    write_tiff,
)

DROP_SETTINGS = TINY_SETTINGS.with_overrides({"ingest.leaks": "drop"})
COPY_PASTE_SETTINGS = TINY_SETTINGS.with_overrides({"method": "copy-paste"})


def write_georeferenced_scene(root, seed, column_offset=0, valid=None, **profile):
    """Write a 64 px scene that lies `column_offset` px east of the origin of `UTM`."""
    profile = UTM | {"transform": UTM["transform"] * Affine.translation(column_offset, 0)} | profile
    pre, post, mask = create_scene(seed)
    for directory_name, image in {"A": pre, "B": post}.items():
        pixels = image if valid is None else image * valid[..., None]
        write_tiff(root / directory_name / f"s{seed}.tif", pixels, nodata=0, **profile)
    write_tiff(root / "label" / f"s{seed}.tif", mask, **profile)


def write_dataset_with_copy(root):
    write_binary_dataset(root)
    write_image(root / "train/B/s1.png", np.rot90(create_scene(5)[0]))
    return root


def test_ingest_names_both_files_of_a_leak(tmp_path):
    source = write_dataset_with_copy(tmp_path / "x")
    error, hint = capture_ingest_errors(source, tmp_path)
    assert error == f"{source}/train/B/s1.png (train): has the same pixels as {source}/test/A/s5.png (test)"
    assert "ingest.leaks=drop" in hint


@pytest.mark.parametrize(("directory_name", "settings"), [("x", DROP_SETTINGS), ("LEVIR-CD", TINY_SETTINGS)])
def test_ingest_drops_leak_on_request_or_in_published_dataset(tmp_path, caplog, directory_name, settings):
    caplog.set_level(logging.INFO, "changebridge")
    store = Store(ingest(write_dataset_with_copy(tmp_path / directory_name), tmp_path / "store", settings))
    assert store.index["scene"].tolist() == ["s0", "s2", "s3", "s4", "s5", "s6"]
    assert "Dropped 1 tile(s)" in caplog.text
    assert "train/B/s1.png" in caplog.text


def test_ingest_finds_leak_from_test_to_validation(tmp_path):
    source = write_binary_dataset(tmp_path / "x")
    shutil.copy(source / "test/A/s5.png", source / "val/A/s3.png")
    assert capture_ingest_errors(source, tmp_path)[0].startswith(f"{source}/val/A/s3.png (val)")


def test_ingest_finds_name_in_two_lists(tmp_path):
    source = write_binary_dataset(tmp_path / "x", sizes={".": 4})
    (source / "train.txt").write_text("s0\ns1\ns2\n")
    (source / "test.txt").write_text("s2\ns3\n")
    error = capture_ingest_errors(source, tmp_path)[0]
    assert re.fullmatch(r"(.*/s2\.png) \((train|val)\): has the same pixels as \1 \(test\)", error)


def test_ingest_rejects_source_whose_training_tiles_all_leak(tmp_path):
    for split in ("train", "val"):
        write_scene(tmp_path / "x" / split, 0)
    with pytest.raises(InputError, match="no training tile is left"):
        ingest(tmp_path / "x", tmp_path / "store", DROP_SETTINGS)


@pytest.mark.parametrize("is_other_crs", [False, True])
def test_ingest_finds_other_imagery_of_held_out_ground(tmp_path, is_other_crs):
    write_georeferenced_scene(tmp_path / "x/val", 0)
    profile = {}
    if is_other_crs:
        (longitude,), (latitude,) = warp.transform(UTM["crs"], "EPSG:4326", [600010], [5199990])
        profile = {"crs": "EPSG:4326", "transform": Affine(5e-6, 0, longitude, 0, -5e-6, latitude)}
    write_georeferenced_scene(tmp_path / "x/train", 1, column_offset=60, **profile)
    assert "train/A/s1.tif (train): covers the same ground as" in capture_ingest_errors(tmp_path / "x", tmp_path)[0]


def test_ingest_accepts_adjacent_footprints_and_disjoint_valid_areas(tmp_path):
    is_upper_triangle = np.triu(np.ones((64, 64), bool))
    write_georeferenced_scene(tmp_path / "x/val", 0, valid=is_upper_triangle)
    write_georeferenced_scene(tmp_path / "x/train", 1, valid=~is_upper_triangle)
    write_georeferenced_scene(tmp_path / "x/train", 2, column_offset=64)
    assert len(Store(ingest(tmp_path / "x", tmp_path / "store", TINY_SETTINGS)).index) == 3


def test_ingest_warns_of_placeholder_georeferencing(tmp_path, caplog):
    for seed, split in enumerate(("train", "val", "test")):
        write_georeferenced_scene(tmp_path / "x" / split, seed)
    assert len(Store(ingest(tmp_path / "x", tmp_path / "store", TINY_SETTINGS)).index) == 3
    assert "identical georeferencing" in caplog.text


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return write_binary_dataset(tmp_path_factory.mktemp("source"), sizes={"train": 4, "val": 1}, size=128)


@pytest.fixture(scope="module")
def original_store(source_directory, tmp_path_factory):
    return Store(ingest(source_directory, tmp_path_factory.mktemp("original"), TINY_SETTINGS))


def generate_store(real, output_directory, count, **options):
    return Store(generate(real.directory, output_directory, COPY_PASTE_SETTINGS, count=count, **options))


def ingest_with_scene_held_out(source_directory, tmp_path, scene, new_name):
    source = shutil.copytree(source_directory, tmp_path / "moved")
    for path in list(source.glob(f"train/*/{scene}.png")):
        path.rename(source / "val" / path.parent.name / f"{new_name}.png")
    return Store(ingest(source, tmp_path / "moved-store", TINY_SETTINGS))


@pytest.mark.parametrize("new_name", ["s0", "renamed"])
def test_check_synthetic_leakage_rejects_held_out_base_pair(source_directory, original_store, tmp_path, new_name):
    synthetic = generate_store(original_store, tmp_path / "synthetic", count=16)
    check_synthetic_leakage(synthetic, original_store)
    with pytest.raises(InputError, match=rf"same pixels as {new_name} \(val\).*generate the synthetic pairs again"):
        check_synthetic_leakage(synthetic, ingest_with_scene_held_out(source_directory, tmp_path, "s0", new_name))


def test_check_synthetic_leakage_rejects_held_out_instance_source(source_directory, original_store, tmp_path):
    synthetic = generate_store(original_store, tmp_path / "synthetic", count=3)
    scene_by_key = original_store.index.set_index("key")["scene"]
    source_scenes = set(scene_by_key[synthetic.index["sources"].explode().dropna()])
    scene = min(source_scenes - set(synthetic.index["scene"]))
    with pytest.raises(InputError, match=rf"instances from {scene} \(val\)"):
        check_synthetic_leakage(synthetic, ingest_with_scene_held_out(source_directory, tmp_path, scene, scene))


def test_check_synthetic_leakage_accepts_unrelated_dataset_with_equal_names(original_store, tmp_path):
    for index, split in enumerate(("val", "train")):
        for directory_name, pixels in zip(("A", "B", "label"), create_scene(100 + index, 128, 128), strict=True):
            write_image(tmp_path / "x" / split / directory_name / f"s{index}.png", pixels)
    unrelated = Store(ingest(tmp_path / "x", tmp_path / "store", TINY_SETTINGS))
    synthetic = generate_store(original_store, tmp_path / "synthetic", count=16)
    assert "s0" in set(synthetic.index["scene"]) & set(unrelated.get_split("val").rows["scene"])
    check_synthetic_leakage(synthetic, unrelated)
