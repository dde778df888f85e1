import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import warp
from rasterio.control import GroundControlPoint

from cd_eval.detect import detect
from cd_eval.score import score
from changebridge.data.manifest import Preprocessing
from changebridge.errors import InputError
from tests.builders import UTM, write_image, write_tiff
from tests.cd_eval.oracles import (
    DominantColorDetector,
    compute_oracle_probability,
    create_noise_pair,
    write_oracle_model,
)

CONTROL_POINTS = [
    GroundControlPoint(row, column, *(UTM["transform"] * (column, row))) for row in (0, 150) for column in (0, 140)
]


@pytest.fixture
def model(tmp_path):
    return write_oracle_model(tmp_path / "model")


def write_tiff_pair(directory, pre, post, **options):
    return write_tiff(directory / "pre.tif", pre, **options), write_tiff(directory / "post.tif", post, **options)


def create_building_pair():
    """Return images with a bright 100 x 80 px building that spans several windows, and a faint 10 x 10 px one."""
    pre = np.full((150, 140, 3), 60, np.uint8)
    post = pre.copy()
    post[20:120, 30:110] = 250
    post[130:140, 5:15] = 100
    return pre, post


def read_features(path):
    """Return the geometries in the CRS of `UTM`, and the attributes, both ordered by decreasing size."""
    metadata, _, geometries, columns = pyogrio.raw.read(path)
    attributes = dict(zip(metadata["fields"], columns, strict=True))
    order = np.argsort(-attributes["pixels"])
    polygons = shapely.transform(
        shapely.from_wkb(geometries),
        lambda points: np.transpose(warp.transform(metadata["crs"], UTM["crs"], *points.T)),
    )
    return polygons[order], {name: values[order] for name, values in attributes.items()}


@pytest.mark.parametrize("shape", [(1, 1), (20, 300), (64, 64), (65, 63), (113, 112), (301, 170)])
def test_windows_cover_image_of_any_size(model, tmp_path, shape):
    pre, post, expected = create_noise_pair(*shape)
    inputs = write_image(tmp_path / "pre.png", pre), write_image(tmp_path / "post.bmp", post)
    mask_path = detect(*map(str, inputs), str(model), str(tmp_path / "mask.png"), overlay=str(tmp_path / "overlay.png"))
    assert np.array_equal(Image.open(mask_path), expected * 255)
    overlay = np.array(Image.open(tmp_path / "overlay.png"))
    assert np.array_equal(overlay[~expected], post[~expected])
    assert (overlay[expected][:, 0] >= overlay[expected][:, 1]).all()


def test_geotiff_outputs_have_georeferencing_nodata_tiles_and_overviews(model, tmp_path):
    pre, post, expected_mask = create_noise_pair(300, 270)
    pre[:80] = 0
    inputs = write_tiff_pair(tmp_path, pre * np.uint16(257), post * np.uint16(257), nodata=0, **UTM)
    paths = [tmp_path / f"{name}.tif" for name in ("mask", "probability", "overlay")]
    detect(*inputs, model, paths[0], probability=paths[1], overlay=paths[2])
    bands = []
    for path in paths:
        with rasterio.open(path) as dataset:
            assert (dataset.crs, dataset.transform) == (UTM["crs"], UTM["transform"])
            assert (dataset.block_shapes[0], dataset.overviews(1)) == ((256, 256), [2])
            bands.append(dataset.read(1, masked=True))
        assert np.array_equal(bands[-1].mask, pre[..., 0] == 0)
    mask, probability, _ = (band.data[80:] for band in bands)
    assert np.array_equal(mask, expected_mask[80:] * 255)
    assert np.array_equal(probability > 0.5, expected_mask[80:])
    np.testing.assert_allclose(probability, compute_oracle_probability(pre, post)[80:], atol=1 / 255)


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp"])
@pytest.mark.parametrize(
    "georeferencing", [UTM, {"crs": UTM["crs"], "gcps": CONTROL_POINTS}], ids=["transform", "gcps"]
)
def test_polygons_are_merged_across_windows_with_area_and_confidence(model, tmp_path, suffix, georeferencing):
    pre, post = create_building_pair()
    inputs = write_tiff_pair(tmp_path, pre, post, **georeferencing)
    polygons, attributes = read_features(detect(*inputs, model, tmp_path / f"changes{suffix}"))
    expected_bounds = (*(UTM["transform"] * (30, 120)), *(UTM["transform"] * (110, 20)))
    assert polygons[0].bounds == pytest.approx(expected_bounds, abs=0.01)
    assert shapely.get_num_coordinates(polygons).tolist() == [5, 5]
    assert attributes["pixels"].tolist() == [8000, 100]
    assert attributes["area_m2"] == pytest.approx([2000, 25], rel=2e-3)
    assert attributes["confidence"] == pytest.approx(
        compute_oracle_probability(pre, post)[[20, 130], [30, 5]], abs=1e-4
    )


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp"])
def test_pair_without_change_gives_empty_vector_file(model, tmp_path, suffix):
    pre, _ = create_building_pair()
    path = detect(*write_tiff_pair(tmp_path, pre, pre, **UTM), model, tmp_path / f"changes{suffix}")
    assert pyogrio.read_info(path, force_feature_count=True)["features"] == 0


def test_area_is_in_square_meters_for_geographic_crs(model, tmp_path):
    transform = rasterio.Affine(1e-5, 0, 10, 0, -1e-5, 60)
    inputs = write_tiff_pair(tmp_path, *create_building_pair(), crs="EPSG:4326", transform=transform)
    _, _, _, (areas, *_) = pyogrio.raw.read(detect(*inputs, model, tmp_path / "changes.gpkg"))
    # At latitude 60, a degree spans 111,412 m to the north and 55,800 m to the east.
    assert areas.max() == pytest.approx(8000 * 1.11412 * 0.558, rel=1e-3)


def test_threshold_removes_low_confidence_change(model, tmp_path):
    inputs = write_tiff_pair(tmp_path, *create_building_pair(), **UTM)
    _, attributes = read_features(detect(*inputs, model, tmp_path / "changes.gpkg", threshold=0.7))
    assert attributes["pixels"].tolist() == [8000]


def test_detect_applies_preprocessing_of_model_and_refuses_other_units(tmp_path):
    preprocessing = Preprocessing(bands=(3, 2, 1), value_range=(0, 2550))
    model = write_oracle_model(tmp_path / "model", preprocessing=preprocessing)
    image = create_noise_pair(70, 70)[0]
    counts = write_tiff(tmp_path / "counts.tif", image * np.uint16(10))
    detect(counts, counts, model, tmp_path / "mask.png", overlay=tmp_path / "overlay.png")
    assert np.array_equal(Image.open(tmp_path / "overlay.png"), image[..., ::-1])
    reflectance = write_tiff(tmp_path / "reflectance.tif", image / np.float32(1000))
    with pytest.raises(InputError, match=r"reflectance\.tif"):
        detect(reflectance, reflectance, model, tmp_path / "other.tif")
    assert not (tmp_path / "other.tif").exists()


def test_dates_with_different_extents_are_aligned(model, tmp_path):
    pre, post, expected = create_noise_pair(90, 100)
    shifted_transform = UTM["transform"] * rasterio.Affine.translation(10, 20)
    pre_path = write_tiff(tmp_path / "pre.tif", pre, **UTM)
    post_path = write_tiff(tmp_path / "post.tif", post[20:, 10:], crs=UTM["crs"], transform=shifted_transform)
    with rasterio.open(detect(pre_path, post_path, model, tmp_path / "mask.tif")) as dataset:
        actual = dataset.read(1, masked=True)
    assert actual.count() == 70 * 90
    assert np.array_equal(actual[20:, 10:], expected[20:, 10:] * 255)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_large_overlay_is_subsampled_and_georeferenced(model, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("cd_eval.detection_writers.MAX_OVERLAY_SIZE", 50)
    image = create_noise_pair(230, 100)[0]
    overlay_path = tmp_path / f"overlay{suffix}"
    detect(*write_tiff_pair(tmp_path, image, image, **UTM), model, tmp_path / "mask.tif", overlay=overlay_path)
    with rasterio.open(overlay_path) as dataset:
        assert (dataset.crs, dataset.transform) == (UTM["crs"], UTM["transform"] * rasterio.Affine.scale(5))
        assert np.array_equal(dataset.read().transpose(1, 2, 0), image[::5, ::5])


def test_mask_and_overlay_keep_control_points(model, tmp_path):
    inputs = write_tiff_pair(tmp_path, *create_building_pair(), crs=UTM["crs"], gcps=CONTROL_POINTS)
    detect(*inputs, model, tmp_path / "mask.tif", overlay=tmp_path / "overlay.png")
    for name in ("mask.tif", "overlay.png"):
        with rasterio.open(tmp_path / name) as dataset:
            points, crs = dataset.gcps
        assert crs == UTM["crs"]
        assert [(point.row, point.x) for point in points] == [(point.row, point.x) for point in CONTROL_POINTS]


@pytest.mark.parametrize(
    ("georeferencing", "outputs", "message"),
    [
        (UTM, {"out": "mask.png"}, "would lose the georeferencing"),
        (UTM, {"out": "mask.jpg"}, r"ends in \.tif, .*\.gpkg"),
        (UTM, {"out": "pre.tif"}, "both an input and the output"),
        (UTM, {"out": "notes.shp"}, r"notes\.dbf: exists, and changebridge did not write it"),
        (UTM, {"out": "mask.tif", "probability": "probability.png"}, r"ends in \.tif"),
        (UTM, {"out": "mask.tif", "overlay": "mask.tif"}, "path of two outputs"),
        ({}, {"out": "changes.gpkg"}, "polygons need imagery with a CRS"),
    ],
)
def test_invalid_output_is_refused_before_any_write(model, tmp_path, georeferencing, outputs, message):
    inputs = write_tiff_pair(tmp_path, *create_building_pair(), **georeferencing)
    (tmp_path / "notes.dbf").write_text("the user's file")
    expected_files = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        detect(*inputs, model, **{name: tmp_path / file for name, file in outputs.items()}, replace_stale=True)
    assert set(tmp_path.iterdir()) == expected_files


def test_replace_stale_replaces_only_unedited_output(model, tmp_path):
    inputs = write_tiff_pair(tmp_path, *create_building_pair(), **UTM)
    path = detect(*inputs, model, tmp_path / "changes.geojson")
    with pytest.raises(InputError, match="already exists"):
        detect(*inputs, model, path)
    detect(*inputs, model, path, threshold=0.7, replace_stale=True)
    assert len(read_features(path)[0]) == 1
    path.write_text("edited")
    with pytest.raises(InputError, match="was edited"):
        detect(*inputs, model, path, replace_stale=True)
    assert path.read_text() == "edited"


def test_semantic_detector_also_writes_class_maps(tmp_path):
    model = write_oracle_model(tmp_path / "model", DominantColorDetector, classes=["unchanged", "red", "green"])
    pre, post, mask = create_noise_pair(100, 90)
    for name, pixels in {"A": pre, "B": post, "label": mask}.items():
        write_image(tmp_path / name / "scene.png", pixels)
    detect(tmp_path / "A/scene.png", tmp_path / "B/scene.png", model, tmp_path / "mask.png")
    masks = detect(tmp_path / "A", tmp_path / "B", model, tmp_path / "masks")
    assert score(masks, tmp_path / "label")["f1"] == 100
    for date, image in {"pre": pre, "post": post}.items():
        expected = (image[..., :2].argmax(2) + 1) * mask
        assert np.array_equal(Image.open(tmp_path / f"mask-{date}_classes.png"), expected)
        assert np.array_equal(Image.open(masks / f"{date}_classes/scene.png"), expected)


@pytest.fixture
def input_directories(tmp_path):
    for name, shape in {"x.1": (70, 30), "nested/y": (40, 40)}.items():
        pre, post, mask = create_noise_pair(*shape)
        write_image(tmp_path / "A" / f"{name}.png", pre)
        write_image(tmp_path / "B" / f"{name}.tif", post)
        write_image(tmp_path / "label" / f"{name}.png", mask)
    return tmp_path / "A", tmp_path / "B"


def test_directories_are_paired_by_name_and_resume(model, input_directories, tmp_path):
    masks = detect(*input_directories, model, tmp_path / "masks")
    (masks / "x.1.png").unlink()
    expected_time = (masks / "nested/y.png").stat().st_mtime_ns
    detect(*input_directories, model, masks, overlay=tmp_path / "overlays", probability=tmp_path / "probability")
    assert score(masks, tmp_path / "label")["f1"] == 100
    assert (masks / "nested/y.png").stat().st_mtime_ns == expected_time
    assert (tmp_path / "overlays/nested/y.png").exists()
    assert (tmp_path / "probability/x.1.tif").exists()


def test_stale_directory_is_refused_or_replaced_without_losing_user_files(model, input_directories, tmp_path):
    masks = detect(*input_directories, model, tmp_path / "masks")
    (masks / "review.qgz").write_text("the user's file")
    with pytest.raises(InputError, match=r"other settings or inputs \(threshold\)"):
        detect(*input_directories, model, masks, threshold=0.9)
    detect(*input_directories, model, masks, threshold=0.9, replace_stale=True)
    assert score(masks, tmp_path / "label")["recall"] == 0
    assert (masks / "review.qgz").exists()
    with pytest.raises(InputError, match="did not write"):
        detect(*input_directories, model, tmp_path / "label", replace_stale=True)
    with pytest.raises(InputError, match="is inside the input"):
        detect(*input_directories, model, input_directories[0] / "masks")


def test_all_invalid_files_of_directory_are_reported_before_any_write(model, input_directories, tmp_path):
    write_image(tmp_path / "A/x.1.png", create_noise_pair(9, 9)[0])
    (tmp_path / "A/nested/y.png").write_text("no image")
    with pytest.raises(InputError, match=r"y.png: not a readable.*\n.*x.1.tif: size is"):
        detect(*input_directories, model, tmp_path / "masks")
    assert not (tmp_path / "masks").exists()
