"""Masks and class maps in any encoding are read correctly or refused."""

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

from changebridge.data.raster.io import read_grid
from changebridge.data.raster.labels import MaskSet, read_layout
from changebridge.data.sources.discovery import find_source
from changebridge.data.sources.scanning import SourceScan
from changebridge.data.sources.scene import Scene
from changebridge.errors import InputError
from changebridge.settings import IngestSettings
from tests.builders import REAL_DATA_DIRECTORY, create_scene, needs_real_data, write_image, write_tiff
from tests.data.raster.helpers import read_masks, read_scan, scan_scenes

CHANGE = np.pad(np.ones((20, 24), bool), ((10, 34), (30, 10)))
STRIP = np.broadcast_to(np.arange(64) < 8, (64, 64))
OUTLINE = cv2.dilate(CHANGE.astype(np.uint8), np.ones((5, 5))).astype(bool) & ~CHANGE
NOTHING = np.zeros((64, 64), bool)

# The unchanged, changed and unlabeled value of each encoding, and the dtypes that hold them.
ENCODINGS = [
    (0, 1, 255, ("uint8", "int16", "float32")),
    (0, 255, 128, ("uint8", "uint16", "float64")),
    (1, 2, 0, ("uint8", "int32")),
    (0, 1, -1, ("int8", "int16", "float32")),
    (0, 1, -9999, ("int16", "float32")),
    (0, 255, 1, ("uint8",)),
    (0, 1, 2, ("uint8", "uint16")),
    (0, 100, 65535, ("uint16",)),
]


def assert_labels_equal(layers, changed, unlabeled=NOTHING):
    np.testing.assert_array_equal(layers["mask"], changed)
    np.testing.assert_array_equal(layers["valid"], ~unlabeled)


@pytest.mark.parametrize("seed", range(60))
def test_mask_encoding_is_read_correctly_or_refused_with_a_remedy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    unchanged_value, changed_value, unlabeled_value, dtypes = ENCODINGS[seed % len(ENCODINGS)]
    dtype, is_tagged = rng.choice(dtypes), rng.random() < 0.5
    # The second file has no change, and either file may have no unlabeled pixel.
    changes = (CHANGE, NOTHING)
    unlabeled_masks = [STRIP if rng.random() < 0.7 else NOTHING for _ in changes]
    paths = []
    for index, (changed, unlabeled) in enumerate(zip(changes, unlabeled_masks, strict=True)):
        values = np.select([changed, unlabeled], [changed_value, unlabeled_value], unchanged_value).astype(dtype)
        paths.append(write_tiff(tmp_path / f"{index}.tif", values, nodata=unlabeled_value if is_tagged else None))

    results = [read_masks(*paths, changed_values=[changed_value], ignore_values=[unlabeled_value])]
    is_unambiguous = unchanged_value == 0 and (is_tagged or not np.any(unlabeled_masks))
    if is_unambiguous:
        results.append(read_masks(*paths))
    else:
        with pytest.raises(InputError, match=r"ingest\.changed_values"):
            read_masks(*paths)
    for tiles in results:
        for layers, changed, unlabeled in zip(tiles, changes, unlabeled_masks, strict=True):
            assert_labels_equal(layers, changed, unlabeled)


@pytest.mark.parametrize("quality", [30, 75, 95])
@pytest.mark.parametrize("overrides", [{}, {"changed_values": [255]}])
def test_jpeg_mask_with_faint_slivers_is_thresholded(tmp_path, quality, overrides):
    values = CHANGE * np.uint8(255)
    values[50, :30], values[55:57, :30] = 90, 160
    path = write_image(tmp_path / "mask.jpg", values, quality=quality)
    assert_labels_equal(read_masks(path, **overrides)[0], np.array(Image.open(path)) >= 128)


def test_stray_values_are_thresholded(tmp_path):
    values = CHANGE * np.uint8(255)
    values[12:15, 32:35], values[20:30, 40:50], values[60, ::16] = 156, 254, (1, 3, 40, 100)
    assert_labels_equal(read_masks(write_image(tmp_path / "mask.png", values))[0], CHANGE)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("outline.png", CHANGE + OUTLINE * np.uint8(255), r"\(0, 1, 255\)"),
        ("gray_outline.png", CHANGE * np.uint8(255) + OUTLINE * np.uint8(128), r"\(0, 128, 255\)"),
        ("one_two.png", CHANGE + np.uint8(1), r"\(1, 2\)"),
        ("classes.jpg", CHANGE * np.uint8(255) + STRIP * np.uint8(128), "no known mask encoding"),
        ("photo.jpg", create_scene(0)[1], "no known mask encoding"),
        ("colors.png", np.dstack([CHANGE, STRIP, NOTHING]) * np.uint8(255), r"2 colors.*ingest\.class_colors"),
        ("white.png", ~NOTHING, "no unchanged pixel"),
    ],
)
def test_ambiguous_mask_is_refused(tmp_path, name, values, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_masks(write_image(tmp_path / name, values))


def test_fully_changed_tile_is_accepted_beside_ordinary_ones(tmp_path):
    tiles = read_masks(write_image(tmp_path / "0.png", CHANGE), write_image(tmp_path / "1.png", ~NOTHING))
    assert_labels_equal(tiles[1], ~NOTHING)


def test_ignored_pixels_keep_their_imagery(tmp_path):
    path = write_image(tmp_path / "mask.png", CHANGE + OUTLINE * np.uint8(255))
    (layers,) = read_masks(path, ignore_values=[255])
    assert_labels_equal(layers, CHANGE, OUTLINE)
    np.testing.assert_array_equal(layers["pre"], create_scene(0)[0])


def test_changed_values_select_damage_grades(tmp_path):
    grades = (CHANGE * (np.arange(64) % 4 + 1)).astype(np.uint8)
    (layers,) = read_masks(write_image(tmp_path / "mask.png", grades), changed_values=[2, 3, 4])
    assert_labels_equal(layers, grades >= 2)


def test_listed_values_refer_to_palette_indices(tmp_path):
    image = Image.fromarray(CHANGE + OUTLINE * np.uint8(255), "P")
    image.putpalette([0, 0, 0, *[128, 0, 0] * 254, 224, 224, 192])
    assert_labels_equal(read_masks(write_image(tmp_path / "mask.png", image), ignore_values=[255])[0], CHANGE, OUTLINE)


@pytest.mark.parametrize("nodata", [-9999, np.nan, 255])
def test_nodata_background_needs_changed_values(tmp_path, nodata):
    path = write_tiff(tmp_path / "mask.tif", np.where(CHANGE, 1, nodata).astype(np.float32), nodata=nodata)
    with pytest.raises(InputError, match=r"no unchanged pixel.*ingest\.changed_values"):
        read_masks(path)
    assert_labels_equal(read_masks(path, changed_values=[1])[0], CHANGE)


def test_nodata_tag_on_the_only_value_needs_changed_values(tmp_path):
    path = write_tiff(tmp_path / "mask.tif", CHANGE * np.uint8(255), nodata=255)
    with pytest.raises(InputError, match=r"tagged as nodata; set ingest\.changed_values=\[255\]"):
        read_masks(path)
    assert_labels_equal(read_masks(path, changed_values=[255])[0], CHANGE)


def test_transparency_is_unlabeled_if_black_is_opaque(tmp_path):
    values = np.dstack([CHANGE, CHANGE, CHANGE, ~STRIP]) * np.uint8(255)
    assert_labels_equal(read_masks(write_image(tmp_path / "mask.png", values))[0], CHANGE, STRIP)


def test_mask_band_marks_unlabeled_pixels(tmp_path):
    path = write_tiff(tmp_path / "mask.tif", CHANGE | STRIP)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_mask(~STRIP)
    assert_labels_equal(read_masks(path)[0], CHANGE, STRIP)


def test_split_of_several_files_may_use_another_encoding(tmp_path):
    image = write_image(tmp_path / "image.png", create_scene(0)[0])
    scenes = []
    for index, (split, value) in enumerate([("train", 1), ("test", 255), ("test", 255)]):
        mask = write_image(tmp_path / f"{index}.png", CHANGE * np.uint8(value))
        scenes.append(Scene(str(index), split, {"pre": image, "post": image, "mask": mask}))
    np.testing.assert_array_equal([layers["mask"] for layers in read_scan(scan_scenes(scenes))], [CHANGE] * 3)
    with pytest.raises(InputError, match=r"1\.png: its values \(0, 255\) conflict"):
        scan_scenes(scenes[:2])


def test_class_map_needs_unchanged_pixels(tmp_path):
    path = write_tiff(tmp_path / "mask.tif", np.where(CHANGE, 1, 255).astype(np.uint8), nodata=255)
    with pytest.raises(InputError, match="no unchanged pixel"):
        read_masks(path, class_names=["unchanged", "road"])
    (layers,) = read_masks(path, class_names=["unchanged", "road"], class_colors=[255, 1])
    assert_labels_equal(layers, CHANGE)


@pytest.mark.parametrize(
    "colors", [None, [0, 128, 255], [(255, 255, 255), (250, 200, 0), (0, 0, 255)]], ids=["indices", "gray", "rgb"]
)
def test_class_names_turn_a_mask_into_class_maps(tmp_path, colors):
    classes = STRIP + CHANGE * np.uint8(2)
    path = write_image(tmp_path / "mask.png", np.array(colors or range(3), np.uint8)[classes])
    (layers,) = read_masks(path, class_names=["unchanged", "road", "building"], class_colors=colors)
    assert_labels_equal(layers, STRIP | CHANGE)
    np.testing.assert_array_equal(layers["pre_classes"], classes)
    np.testing.assert_array_equal(layers["post_classes"], classes)


def test_class_map_honors_nodata_and_names_unknown_values(tmp_path):
    values = (CHANGE + STRIP * -1).astype(np.int16)
    (layers,) = read_masks(write_tiff(tmp_path / "tagged.tif", values, nodata=-1), class_names=["unchanged", "road"])
    assert_labels_equal(layers, CHANGE, STRIP)
    with pytest.raises(InputError, match=r"mask\.tif: the color -1 is outside the palette of 2 classes"):
        read_masks(write_tiff(tmp_path / "mask.tif", values), class_names=["unchanged", "road"])


def test_jpeg_class_map_takes_the_nearest_color(tmp_path):
    colors = np.array([(255, 255, 255), (0, 128, 0), (0, 0, 255)], np.uint8)
    classes = STRIP + CHANGE * np.uint8(2)
    path = write_image(tmp_path / "mask.jpg", colors[classes], quality=90)
    (layers,) = read_masks(path, class_names=["unchanged", "tree", "water"], class_colors=colors.tolist())
    assert layers["valid"].mean() > 0.9
    np.testing.assert_array_equal(layers["post_classes"], classes * layers["valid"])


def test_mask_set_accepts_a_fully_changed_prediction(tmp_path):
    path = write_image(tmp_path / "mask.png", ~NOTHING)
    grid = read_grid(path)
    with MaskSet([path], is_ground_truth=False).open(path, grid) as read_window:
        assert np.all(read_window(grid.full_window))


def test_read_layout_takes_red_as_removal(tmp_path):
    path = write_image(tmp_path / "layout.png", np.dstack([STRIP, NOTHING, CHANGE]) * np.uint8(255))
    np.testing.assert_array_equal(read_layout(path, read_grid(path)), (CHANGE, STRIP))


@pytest.mark.parametrize(
    "overrides",
    [
        {"changed_values": [1], "ignore_values": [1]},
        {"class_names": ["a", "b"], "class_colors": [0]},
        {"class_names": ["a", "b"], "class_colors": [9, (9, 9, 9)]},
        {"class_names": ["a", "b"], "changed_values": [1]},
    ],
)
def test_contradictory_label_settings_are_refused(overrides):
    with pytest.raises(ValueError, match=list(overrides)[-1]):
        IngestSettings(**overrides)


@needs_real_data
@pytest.mark.parametrize(
    ("name", "threshold"), [("CDD", 1), ("CDD-official", 128), ("OSCD", 2), ("DSIFN-CD", 128), ("LEVIR-MCI", 128)]
)
def test_real_masks_match_a_plain_threshold(name, threshold):
    source = find_source(REAL_DATA_DIRECTORY / name)
    source.scenes = source.scenes[:20]
    scan = SourceScan(source, IngestSettings())
    masks = (np.array(Image.open(scene.files["mask"]).convert("L")) for scene in source.scenes)
    assert scan.errors == []
    assert scan.tiles["changed_pixels"].sum() == sum((mask >= threshold).sum() for mask in masks)
