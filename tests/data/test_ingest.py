import json
import logging
import re
from contextlib import nullcontext

import numpy as np
import pytest
import rasterio
import shapely

from changebridge.data.ingest import ingest
from changebridge.data.manifest import Preprocessing
from changebridge.data.scenes import write_scenes
from changebridge.data.sources.scanning import SourceScan
from changebridge.data.store import Store, verify
from changebridge.errors import InputError
from tests import builders
from tests.builders import (
    TINY_SETTINGS,
    UTM,
    capture_ingest_errors,
    create_mosaic,
    create_scene,
    create_scenes,
    read_all_pairs,
    write_binary_dataset,
    write_image,
    write_tiff,
)


def ingest_with(source, output_directory, **ingest_settings):
    return Store(ingest(source, output_directory, TINY_SETTINGS.with_overrides({"ingest": ingest_settings})))


def count_tiles(store):
    return store.index["split"].value_counts().to_dict()


def assert_contains_builder_scenes(store):
    for pair, (split, _, pre, post, mask) in zip(read_all_pairs(store.directory), create_scenes(), strict=True):
        assert pair.metadata["split"] == split
        for layer, expected in {"pre": pre, "post": post, "mask": mask}.items():
            np.testing.assert_array_equal(pair.layers[layer], expected)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def create_stripes(*values):
    """Return a 64 px uint8 mask of equally wide columns of `values`."""
    return np.tile(np.repeat(np.array(values, np.uint8), 64 // len(values)), (64, 1))


def test_ingest_accepts_string_paths(tmp_path):
    assert_contains_builder_scenes(ingest_with(str(write_binary_dataset(tmp_path / "x")), str(tmp_path / "store")))


def test_ingest_records_and_logs_preprocessing(tmp_path, caplog):
    def write_uint16(path, pixels):
        write_tiff(path, pixels[..., ::-1].astype(np.uint16) * 10)

    caplog.set_level(logging.INFO, "changebridge")
    source = write_binary_dataset(tmp_path / "x", suffix=".tif", image=write_uint16)
    (source / "notes.xyz").touch()
    store = ingest_with(source, tmp_path / "store", bands=(3, 2, 1), stretch=(0, 2550))
    assert_contains_builder_scenes(store)
    assert store.manifest.preprocessing.model_dump() == {"bands": (3, 2, 1), "value_range": (0, 2550)}
    assert caplog.messages == [
        "Found folders: 7 scene(s), 3 train, 2 val, 2 test tiles; labels: mask",
        "Bands: 3, 2, 1; value range: 0 to 2550, mapped to 8 bits",
        f"Skipped 1 file(s) in {source} (not part of a pair): notes.xyz",
    ]


@pytest.mark.parametrize(("stored_range", "is_stale"), [((0, 255), False), ((0, 65280), True)])
def test_ingest_rejects_earlier_store_only_if_its_value_range_is_wrong(tmp_path, monkeypatch, stored_range, is_stale):
    def write_uint16(path, pixels):
        write_tiff(path, pixels.astype(np.uint16))

    source = write_binary_dataset(tmp_path / "x", suffix=".tif", image=write_uint16)
    with monkeypatch.context() as patch:
        patch.setattr("changebridge.data.ingest.VALUE_RANGE_ALGORITHM_VERSION", 1)
        patch.setattr(SourceScan, "fit_preprocessing", lambda *_: Preprocessing(value_range=stored_range))
        ingest_with(source, tmp_path / "store")
    with pytest.raises(InputError, match="value range 0 to 65280, expected 0 to 255") if is_stale else nullcontext():
        ingest_with(source, tmp_path / "store")
    store = Store(ingest(source, tmp_path / "store", TINY_SETTINGS, replace_stale=True))
    assert_contains_builder_scenes(store)


def test_ingest_cdd_keeps_names_that_restart_in_each_split(tmp_path):
    for split, _, *layers in create_scenes(dict.fromkeys(("train", "val", "test"), 1)):
        for directory_name, pixels in zip(("A", "B", "OUT"), layers, strict=True):
            write_image(tmp_path / "x/Real/subset" / split / directory_name / "00000.jpg", pixels)
    assert ingest_with(tmp_path / "x", tmp_path / "store").index["changed_pixels"].tolist() == [12 * 16] * 3


def test_ingest_dsifn_mixes_mask_encodings_between_splits(tmp_path):
    def write_mask(path, mask):
        if "test" in path.parts:
            write_image(path.with_suffix(".tif"), mask)
        else:
            write_image(path, mask.astype(np.uint8))

    source = write_binary_dataset(tmp_path / "x", ("t1", "t2", "mask"), mask=write_mask)
    assert_contains_builder_scenes(ingest_with(source, tmp_path / "store"))


def test_ingest_whu_keeps_test_split_and_georeferencing(tmp_path):
    store = ingest_with(builders.write_whu_dataset(tmp_path / "x"), tmp_path / "store")
    assert (store.manifest.dataset, count_tiles(store)) == ("WHU-CD", {"train": 10, "val": 2, "test": 6})
    for pair in read_all_pairs(store.directory):
        metadata = pair.metadata
        left = metadata["left"] + (256 if metadata["split"] == "test" else 0)
        assert (metadata["changed_pixels"], metadata["crs"]) == (12 * 16, "EPSG:32759")
        assert metadata["transform"] == [0.5, 0, 600000 + left / 2, 0, -0.5, 5200000 - metadata["top"] / 2]


@pytest.mark.parametrize(
    ("swap_dates", "image1_layer", "label1_layer", "label2_layer"),
    [(False, "pre", "removed", "built"), (True, "post", "built", "removed")],
)
def test_ingest_s2looking_keeps_each_label_with_its_image(
    tmp_path, swap_dates, image1_layer, label1_layer, label2_layer
):
    store = ingest_with(builders.write_s2looking_dataset(tmp_path / "x"), tmp_path / "store", swap_dates=swap_dates)
    layers = store.get_split("train")[0].layers
    image1, _, mask = create_scene(0)
    is_label2 = np.arange(64) % 16 < 10
    np.testing.assert_array_equal(layers[image1_layer], image1)
    np.testing.assert_array_equal(layers[label1_layer], mask & ~is_label2)
    np.testing.assert_array_equal(layers[label2_layer], mask & is_label2)


def test_ingest_second_reads_colors_and_indices_alike(tmp_path):
    store = ingest_with(builders.write_second_dataset(tmp_path / "colors"), tmp_path / "a")
    ingest_with(builders.write_second_dataset(tmp_path / "indices", as_indices=True), tmp_path / "b")
    assert builders.read_shard_bytes(tmp_path / "a") == builders.read_shard_bytes(tmp_path / "b")
    assert count_tiles(store) == {"train": 6, "val": 2, "test": 2}
    layers = next(pair.layers for pair in read_all_pairs(store.directory) if pair.metadata["scene"] == "00001")
    assert [store.classes[layers[name].max()] for name in ("pre_classes", "post_classes")] == ["ground", "building"]
    assert layers["mask"].sum() == 36 * 36


def test_ingest_levir_cc_keeps_captions(tmp_path):
    store = ingest_with(builders.write_levir_cc_dataset(tmp_path / "x"), tmp_path / "store")
    assert (store.manifest.dataset, store.label_types) == ("LEVIR-CC", ["captions"])
    metadata = store.get_split("train")[1].metadata
    assert (metadata["captions"], metadata["changeflag"]) == ([builders.CAPTIONS[1]] * 5, 1)


def test_ingest_does_not_attribute_other_captions_to_levir(tmp_path):
    store = ingest_with(write_scenes(tmp_path / "x", 0, "captions", 64), tmp_path / "store")
    assert (store.manifest.dataset, store.label_types) == ("folders", ["captions"])


@pytest.mark.parametrize("has_captions", [True, False])
def test_ingest_levir_mci_as_one_or_two_classes(tmp_path, has_captions):
    source = builders.write_levir_cc_dataset(tmp_path / "LEVIR-MCI")
    for path in list(source.glob("images/*/A/*")):
        write_image(path.parents[1] / "label" / path.name, create_stripes(0, 128, 255, 0))
    if not has_captions:
        (source / "LevirCCcaptions.json").unlink()
    binary = ingest_with(source, tmp_path / "binary")
    semantic = ingest_with(source, tmp_path / "semantic", dataset="LEVIR-MCI")
    caption_types = ["captions"] if has_captions else []
    assert (binary.label_types, semantic.label_types) == (["mask", *caption_types], ["mask", "classes", *caption_types])
    assert set(binary.index["changed_pixels"]) == set(semantic.index["changed_pixels"]) == {32 * 64}
    post_classes = semantic.get_split("train")[0].layers["post_classes"]
    assert [semantic.classes[post_classes[0, column]] for column in (0, 16, 32)] == ["unchanged", "road", "building"]


def test_ingest_xbd_reads_damage_as_change(tmp_path):
    for split, index, pre, post, _ in create_scenes():
        write_image(tmp_path / "x" / split / f"images/fire_{index}_pre_disaster.png", pre)
        write_image(tmp_path / "x" / split / f"images/fire_{index}_post_disaster.png", post)
        write_image(tmp_path / "x" / split / f"targets/fire_{index}_pre_disaster_target.png", create_stripes(0, 1))
        grades = create_stripes(0, 0, 0, 0, 1, 2, 3, 4)
        write_image(tmp_path / "x" / split / f"targets/fire_{index}_post_disaster_target.png", grades)
    store = ingest_with(tmp_path / "x", tmp_path / "store")
    assert (store.manifest.dataset, store.index["changed_pixels"].tolist()) == ("xBD", [24 * 64] * 7)


def test_ingest_oscd_stacks_band_files(tmp_path):
    for split, index, pre, post, mask in create_scenes():
        directory = tmp_path / "x" / split / f"city{index}"
        write_tiff(directory / f"city{index}-cm.tif", mask.astype(np.uint8) + 1)
        for date_number, image in enumerate((pre, post), 1):
            for channel, band in enumerate(("B04", "B03", "B02")):
                write_tiff(directory / f"imgs_{date_number}/T31_{band}.tif", image[..., channel].astype(np.uint16) * 10)
    assert_contains_builder_scenes(ingest_with(tmp_path / "x", tmp_path / "store", stretch=(0, 2550)))


def write_polygons(path, *pixel_boxes):
    """Write GeoJSON rectangles, each given as (left, top, right, bottom) on the `UTM` grid."""
    features = []
    for left, top, right, bottom in pixel_boxes:
        polygon = shapely.box(*(UTM["transform"] * (left, top)), *(UTM["transform"] * (right, bottom)))
        features.append({"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(polygon)})
    crs = {"type": "name", "properties": {"name": UTM["crs"]}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return path


@pytest.fixture
def vector_source(tmp_path):
    """A mosaic of 4 x 8 tiles, with a 10 px square of change in each tile of its left half."""
    pre, post, _ = create_mosaic(0, 4, 8)
    boxes = [(left, top, left + 10, top + 10) for top in range(20, 256, 64) for left in range(20, 256, 64)]
    changes = write_polygons(tmp_path / "changes.geojson", *boxes)
    return [write_tiff(tmp_path / "pre.tif", pre, **UTM), write_tiff(tmp_path / "post.tif", post, **UTM), changes]


def test_ingest_labeled_area_makes_pool_away_from_held_out_tiles(vector_source, tmp_path):
    area = write_polygons(tmp_path / "area.geojson", (0, 0, 256, 256))
    tiles = Store(ingest(vector_source, tmp_path / "store", TINY_SETTINGS, labeled_area=area)).index
    labeled = tiles[tiles["split"] != "pool"]
    assert labeled["changed_pixels"].tolist() == [100] * 16

    held_out = labeled.loc[labeled["split"] != "train", ["top", "left"]].to_numpy()
    unlabeled = [(top, left) for top in range(0, 256, 64) for left in range(256, 512, 64)]
    expected = [offset for offset in unlabeled if np.abs(held_out - offset).max(axis=1).min() > 64]
    assert 12 <= len(expected) < 16
    assert list(tiles.loc[tiles["split"] == "pool", ["top", "left"]].itertuples(index=False)) == expected


def test_ingest_polygons_without_labeled_area_logs_unchanged_ground(vector_source, tmp_path, caplog):
    caplog.set_level(logging.INFO, "changebridge")
    assert not Store(ingest(vector_source, tmp_path / "store", TINY_SETTINGS)).has_split("pool")
    square_meters = re.search(r"taken as unchanged: ([\d,]+) m²", caplog.text)[1].replace(",", "")
    # Areas on the ground and on the UTM grid differ by the projection's scale factor.
    assert int(square_meters) == pytest.approx((256 * 512 - 16 * 100) * 0.5**2, rel=1e-3)


def test_ingest_rejects_labeled_area_outside_the_images(vector_source, tmp_path):
    area = write_polygons(tmp_path / "area.geojson", (1000, 0, 1256, 256))
    assert capture_ingest_errors(vector_source, tmp_path, labeled_area=area)[0].startswith(str(area))


def test_ingest_rejects_labeled_area_with_directory(tmp_path):
    (error,) = capture_ingest_errors(tmp_path / "x", tmp_path, labeled_area=tmp_path / "area.gpkg")
    assert "requires three files" in error


def test_ingest_reports_all_invalid_files_together(tmp_path):
    source = write_binary_dataset(tmp_path / "x")
    (source / "train/B/s0.png").unlink()
    write_image(source / "train/B/s1.png", create_scene(1, 64, 60)[1])
    truncate_file(source / "train/A/s2.png")
    write_image(source / "val/label/s3.png", create_stripes(0, 77, 150, 255))
    (source / "val/A/s4.png").write_text("not an image")
    write_image(source / "test/A/s5.jpg", create_scene(5)[0])
    errors = capture_ingest_errors(source, tmp_path)
    expected = {
        "train/A/s0.png": "unpaired",
        "train/B/s1.png": "60x64",
        "train/A/s2.png": "truncated",
        "val/label/s3.png": "0, 77, 150, 255",
        "val/A/s4.png": "not a readable",
        "test/A/s5.jpg": "same name",
    }
    assert len(errors) == len(expected)
    for relative_path, cause in expected.items():
        assert any(error.startswith(str(source / relative_path)) and cause in error for error in errors), errors


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp"])
@pytest.mark.parametrize("directory_name", ["B", "label"])
def test_ingest_rejects_truncated_file(tmp_path, suffix, directory_name):
    source = write_binary_dataset(tmp_path / "x", sizes={"train": 2}, suffix=suffix)
    path = source / "train" / directory_name / f"s1{suffix}"
    truncate_file(path)
    assert [error.split(": ")[0] for error in capture_ingest_errors(source, tmp_path)] == [str(path)]


@pytest.mark.parametrize("values", [(0, 1, 2, 2), (0, 1, 255, 255), (0, 128, 255, 255), (0, 7)])
def test_ingest_rejects_mask_with_unknown_values(tmp_path, values):
    source = write_binary_dataset(tmp_path / "x")
    write_image(source / "val/label/s3.png", create_stripes(*values))
    (error,) = capture_ingest_errors(source, tmp_path)
    assert "s3.png" in error
    assert ", ".join(map(str, sorted(set(values)))) in error


def test_ingest_rejects_color_outside_palette(tmp_path):
    source = builders.write_second_dataset(tmp_path / "x")
    write_image(source / "label2/00004.png", np.full((64, 64, 3), (9, 200, 200), np.uint8))
    (error,) = capture_ingest_errors(source, tmp_path)
    assert error.startswith(f"{source}/label2/00004.png")
    assert "9,200,200" in error.replace(" ", "")


def test_ingest_rejects_training_split_without_change(tmp_path):
    source = write_binary_dataset(tmp_path / "x")
    for path in source.glob("train/label/*"):
        write_image(path, np.zeros((64, 64), bool))
    assert capture_ingest_errors(source, tmp_path) == [f"{source}/train/label: the training split has no change at all"]


def test_ingest_rejects_oversized_image_from_its_header(tmp_path):
    path = tmp_path / "huge.tif"
    rasterio.open(path, "w", "GTiff", 50_000, 50_000, 1, dtype="uint8", tiled=True, sparse_ok=True).close()
    (error,) = capture_ingest_errors([path] * 3, tmp_path)
    assert "50000x50000 px" in error


def test_ingest_of_invalid_source_keeps_existing_store(tmp_path):
    source = write_binary_dataset(tmp_path / "x")
    store = ingest(source, tmp_path / "store", TINY_SETTINGS)
    truncate_file(source / "test/B/s6.png")
    with pytest.raises(InputError):
        ingest(source, store, TINY_SETTINGS, replace_stale=True)
    assert verify(store) == 3


def test_ingest_gives_equal_shards_without_the_tile_cache(tmp_path, monkeypatch):
    source = builders.write_binary_dataset(tmp_path / "source", size=100)
    expected = builders.read_shard_bytes(ingest(source, tmp_path / "cached", TINY_SETTINGS))
    monkeypatch.setattr("changebridge.data.sources.scanning.MAX_CACHED_PIXELS", 0)
    assert builders.read_shard_bytes(ingest(source, tmp_path / "decoded", TINY_SETTINGS)) == expected
