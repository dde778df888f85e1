"""Bands, orientation and validity of a single file."""

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image, ImageOps
from rasterio.windows import Window

from changebridge.data.raster.io import open_raster
from changebridge.errors import InputError
from tests.builders import create_scene, write_image, write_tiff
from tests.data.raster.helpers import append_band

COLUMNS = np.broadcast_to(np.arange(64), (64, 64))


def read_valid_mask(path, window=None):
    with open_raster(path) as raster:
        return raster.read_rgb_and_valid_mask(window)[1]


@pytest.mark.parametrize(
    ("descriptions", "expected"),
    [
        (("blue", "green", "red", "nir"), (3, 2, 1)),
        (("Coastal Blue", "Blue", "Green", "Red Edge", "Band 5: Red (665 nm)"), (5, 3, 2)),
        (("B", "G", "R"), (3, 2, 1)),
        (("B02", "B03", "B04", "B08"), (3, 2, 1)),
        (("SR_B2", "SR_B3", "SR_B4"), (3, 2, 1)),
        (("B1", "B2", "B3", "B4", "B8A"), (4, 3, 2)),
        (("b1", "b2", "b3", "b4"), (1, 2, 3)),
    ],
)
def test_select_bands_uses_descriptions(tmp_path, descriptions, expected):
    path = write_tiff(tmp_path / "a.tif", np.ones((8, 8, len(descriptions)), np.uint8))
    with rasterio.open(path, "r+") as dataset:
        dataset.descriptions = descriptions
    with open_raster(path) as raster:
        assert raster.select_bands() == expected


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_rgb_applies_exif_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = write_image(tmp_path / f"a{suffix}", create_scene(0, 40, 64)[0], exif=exif, subsampling=0, lossless=True)
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image))
    with open_raster(path) as raster:
        assert raster.grid.shape == expected.shape[:2]
        actual = raster.read_rgb(Window(3, 5, 20, 30))
    np.testing.assert_allclose(actual, expected[5:35, 3:23], atol=2)


def test_valid_mask_combines_nodata_alpha_and_mask_band(tmp_path):
    image = append_band(create_scene(0)[0] * (COLUMNS != 1)[..., None], (COLUMNS != 2) * 255)
    path = write_tiff(tmp_path / "a.tif", image, nodata=0)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_mask(COLUMNS != 3)
    np.testing.assert_array_equal(read_valid_mask(path), ~np.isin(COLUMNS, (1, 2, 3)))


def test_valid_mask_keeps_pixels_with_one_band_at_zero(tmp_path):
    image = create_scene(0)[0] * np.array([1, 0, 1], np.uint16)
    assert read_valid_mask(write_tiff(tmp_path / "a.tif", image, nodata=0)).all()


@pytest.mark.parametrize("window", [None, Window(0, 0, 16, 16)])
def test_valid_mask_ignores_near_infrared_tagged_as_alpha(tmp_path, window):
    image = create_scene(0)[0]
    near_infrared = np.where(COLUMNS < 40, 0, image[..., 0])
    assert read_valid_mask(write_tiff(tmp_path / "a.tif", append_band(image, near_infrared)), window).all()


@pytest.mark.parametrize("dtype", ["complex_int16", "complex64"])
def test_open_raster_refuses_complex_pixels(tmp_path, dtype):
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 8, 8, 1, dtype=dtype).close()
    with pytest.raises(InputError, match=rf"a\.tif: has complex pixels \({dtype}\)"):
        read_valid_mask(tmp_path / "a.tif")
