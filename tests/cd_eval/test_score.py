import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import transform_geom

from cd_eval.score import score
from changebridge.errors import InputError
from changebridge.settings import Settings
from tests.builders import UTM, create_scene, write_image, write_tiff


def write_box(path, left, top, right, bottom):
    """Write a rectangle, given in pixels of the `UTM` grid, as GeoJSON."""
    box = shapely.box(*(UTM["transform"] * (left, bottom)), *(UTM["transform"] * (right, top)))
    path.write_text(json.dumps(transform_geom(UTM["crs"], "EPSG:4326", box)))
    return path


def create_square_mask():
    mask = np.zeros((40, 40), np.uint8)
    mask[10:20, 10:20] = 1
    return mask


def test_score_pools_pixels_of_all_files_in_any_encoding(tmp_path):
    ground_truth, prediction = np.zeros((2, 2, 10, 10), bool)
    ground_truth[0, :3] = prediction[0, 1:5] = prediction[1, 0, :5] = True
    for index in range(2):
        write_image(tmp_path / "predictions" / f"{index}.png", prediction[index].astype(np.uint8))
        write_image(tmp_path / "labels" / f"{index}.BMP", ground_truth[index])
    fractions = {"precision": 20 / 45, "recall": 20 / 30, "f1": 40 / 75, "iou": 20 / 55, "oa": 165 / 200}
    expected = {name: 100 * fraction for name, fraction in fractions.items()}
    assert score(tmp_path / "predictions", tmp_path / "labels") == pytest.approx(expected)


def test_score_reports_all_unpaired_and_invalid_files(tmp_path):
    image, _, mask = create_scene(0)
    for name in ("predictions/a.png", "predictions/b.png", "labels/a.png", "labels/c.png"):
        write_image(tmp_path / name, mask)
    with pytest.raises(InputError, match=r"b.png: unpaired.*\n.*c.png: unpaired"):
        score(tmp_path / "predictions", tmp_path / "labels")
    write_image(tmp_path / "labels/b.png", mask[:50])
    write_image(tmp_path / "predictions/c.png", image)
    with pytest.raises(InputError, match=r"b.png: size is.*\n.*predictions/c.png: "):
        score(tmp_path / "predictions", tmp_path / "labels")


def test_label_nodata_is_not_counted_even_in_unchanged_scene(tmp_path):
    for index in range(2):
        mask = create_square_mask() * np.uint8(index)
        write_tiff(tmp_path / "predictions" / f"{index}.tif", mask * np.uint8(255))
        mask[:, 30:] = 255
        write_tiff(tmp_path / "labels" / f"{index}.tif", mask, nodata=255)
    assert score(tmp_path / "predictions", tmp_path / "labels")["f1"] == 100


def test_label_values_follow_ingest_settings(tmp_path):
    prediction = write_image(tmp_path / "prediction.png", create_square_mask())
    label = create_square_mask() + 1
    label[30:] = 9
    settings = Settings().with_overrides({"ingest": {"changed_values": [2], "ignore_values": [9]}})
    assert score(prediction, write_image(tmp_path / "label.png", label), settings)["f1"] == 100


def test_prediction_nodata_counts_as_unchanged(tmp_path, caplog):
    label = write_tiff(tmp_path / "label.tif", create_square_mask())
    prediction = create_square_mask() * np.uint8(255)
    prediction[:15] = 127
    metrics = score(write_tiff(tmp_path / "prediction.tif", prediction, nodata=127), label)
    assert (metrics["precision"], metrics["recall"]) == (100, 50)
    assert "no data at 600 of 1,600 labeled pixels" in caplog.text


def test_prediction_at_other_resolution_is_aligned_to_labels(tmp_path):
    label = write_tiff(tmp_path / "label.tif", create_square_mask(), **UTM)
    transform = UTM["transform"] * rasterio.Affine.scale(2)
    prediction = write_tiff(
        tmp_path / "prediction.tif", create_square_mask()[::2, ::2], **UTM | {"transform": transform}
    )
    assert score(prediction, label)["f1"] == 100


def test_polygons_are_scored_on_grid_within_labeled_area(tmp_path):
    label_raster = write_tiff(tmp_path / "label.tif", create_square_mask(), **UTM)
    label_polygons = write_box(tmp_path / "label.geojson", 10, 10, 20, 20)
    prediction = write_box(tmp_path / "prediction.geojson", 10, 10, 30, 20)
    assert score(prediction, label_raster)["precision"] == 50
    with pytest.raises(InputError, match="pass one of the images as --grid"):
        score(prediction, label_polygons)
    area = write_box(tmp_path / "area.geojson", 0, 0, 25, 40)
    metrics = score(prediction, label_polygons, grid=label_raster, labeled_area=area)
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((100 * 10 / 15, 100))
