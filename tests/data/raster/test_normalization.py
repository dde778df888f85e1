"""Imagery of any dtype, range and fill is normalized or refused, in `ingest` and for a model's input."""

import numpy as np
import pytest

from changebridge.data.manifest import Preprocessing
from changebridge.data.raster.imagery import open_imagery
from changebridge.errors import InputError
from changebridge.settings import IngestSettings
from tests.builders import write_tiff
from tests.data.raster.helpers import read_scenes

FILL_VALUES = {
    "uint16": (0, 65535),
    "int16": (0, -9999, -32768, -1),
    "int32": (0, -9999, -999),
    "float32": (0, -9999, -1, np.nan, np.finfo(np.float32).min, 9.97e36),
    "float64": (0, -9999, np.nan, -np.inf),
}


def create_reflectance(seed):
    """Return textured ground, shape (64, 64, 3), in [0.1, 1]."""
    rng = np.random.default_rng(seed)
    return 0.1 + 0.7 * rng.random((8, 8, 1)).repeat(8, 0).repeat(8, 1) + 0.2 * rng.random((64, 64, 3))


def write_pair(directory, pre, post, **profile):
    images = {"pre": pre, "post": post}
    return {date: write_tiff(directory / f"{date}.tif", pixels, **profile) for date, pixels in images.items()}


def write_scaled_pair(directory, pre_scale, post_scale):
    pre, post = create_reflectance(0) * pre_scale, create_reflectance(1) * post_scale
    return write_pair(directory, pre.astype(np.float32), post.astype(np.float32))


def read_input(paths, preprocessing, **overrides):
    with open_imagery(paths, preprocessing, IngestSettings(**overrides)) as imagery:
        return imagery.read()


@pytest.mark.parametrize("seed", range(60))
def test_normalization_is_invariant_to_dtype_range_and_fill(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(list(FILL_VALUES)))
    scale = 10 ** (rng.uniform(-3, 4) if dtype.kind == "f" else rng.uniform(3, 4))
    offset = scale * rng.choice([0, 2])
    fill_value, is_tagged, border = rng.choice(FILL_VALUES[dtype.name]), rng.random() < 0.5, rng.integers(1, 40)
    reflectance = np.stack([create_reflectance(seed), create_reflectance(seed + 100)])
    images = (reflectance * scale + offset).astype(dtype)
    images[:, :, :border] = fill_value
    paths = write_pair(tmp_path, *images, nodata=fill_value if is_tagged else None)

    ground = reflectance[:, :, border:]
    low, high = np.percentile(ground, (0.5, 99.5))
    expected = ((ground - low) / (high - low) * 255).clip(0, 255)
    for layers in (read_scenes(paths)[0], read_input(paths, Preprocessing())):
        actual = np.stack([layers["pre"], layers["post"]])[:, :, border:]
        np.testing.assert_allclose(actual, expected, atol=2)
        assert layers["valid"][:, border:].all()
        assert not (is_tagged and layers["valid"][:, :border].any())


@pytest.mark.parametrize(("pre_scale", "post_scale"), [(2047, 65535), (10000, 1), (1023, 4095), (1, 255)])
def test_dates_in_other_units_are_refused(tmp_path, pre_scale, post_scale):
    paths = write_scaled_pair(tmp_path, pre_scale, post_scale)
    with pytest.raises(InputError, match=r"other units.*ingest\.stretch"):
        read_scenes(paths)
    with pytest.raises(InputError, match="other units"):
        read_input(paths, Preprocessing())


def test_scene_in_other_units_is_named(tmp_path):
    scenes = [write_scaled_pair(tmp_path / str(scale), scale, scale) for scale in (3000, 4000, 1)]
    with pytest.raises(InputError, match=r"^[^\n]*/1/pre\.tif: its values[^\n]*$"):
        read_scenes(*scenes)


@pytest.mark.parametrize("level", [250, 9000], ids=["water", "snow"])
def test_uniform_scene_is_not_in_other_units(tmp_path, level):
    surface = (level * (1 + 0.1 * create_reflectance(2))).astype(np.uint16)
    layers = read_input(write_pair(tmp_path, surface, surface), Preprocessing(value_range=(300, 2500)))
    assert layers["valid"].all()


def test_stretch_setting_accepts_dates_of_different_brightness(tmp_path):
    (layers,) = read_scenes(write_scaled_pair(tmp_path, 1023, 4095), stretch=(0, 4095))
    np.testing.assert_allclose(layers["post"], create_reflectance(1) * 255, atol=0.51)


@pytest.mark.parametrize("scale", [1, 255, 16000, 65535])
def test_input_outside_the_recorded_range_is_refused_until_overridden(tmp_path, scale):
    paths, preprocessing = write_scaled_pair(tmp_path, scale, scale), Preprocessing(value_range=(400, 3300))
    with pytest.raises(InputError, match=r"pre\.tif: .*other units.*400 to 3300"):
        read_input(paths, preprocessing)
    layers = read_input(paths, preprocessing, stretch=(0, scale))
    np.testing.assert_allclose(layers["pre"], create_reflectance(0) * 255, atol=0.51)


def test_input_is_read_with_the_recorded_bands_and_range(tmp_path):
    layers = read_input(write_scaled_pair(tmp_path, 3000, 3000), Preprocessing(bands=(3, 2, 1), value_range=(0, 4000)))
    np.testing.assert_allclose(layers["pre"], create_reflectance(0)[..., ::-1] * 0.75 * 255, atol=0.51)


def test_input_without_data_is_refused(tmp_path):
    blank = np.zeros((64, 64, 3), np.uint8)
    with pytest.raises(InputError, match="no data"):
        read_input(write_pair(tmp_path, blank, blank, nodata=0), Preprocessing())
