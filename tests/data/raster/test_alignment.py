"""Files on different grids are read on one."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from changebridge.data.manifest import Preprocessing
from changebridge.data.raster.imagery import open_imagery
from changebridge.errors import InputError
from tests.builders import UTM, create_scene, write_tiff
from tests.data.raster.helpers import read_scenes, shift_georeferencing


def write_scene(directory, arrays, profiles):
    layers = zip(("pre", "post", "mask"), arrays, profiles, strict=True)
    return {name: write_tiff(directory / f"{name}.tif", pixels, **profile) for name, pixels, profile in layers}


def test_equivalent_crs_is_read_without_resampling(tmp_path):
    crs = "+proj=utm +zone=59 +south +ellps=WGS84 +towgs84=0,0,0,0,0,0,0 +units=m"
    (layers,) = read_scenes(write_scene(tmp_path, create_scene(0), (UTM, UTM | {"crs": crs}, UTM)))
    np.testing.assert_array_equal(layers["post"], create_scene(0)[1])


def test_other_extents_are_cropped_and_padded(tmp_path):
    pre, post, mask = create_scene(0)
    arrays = (pre, post[2:-6, 7:-2], np.pad(mask, 5))
    (layers,) = read_scenes(
        write_scene(tmp_path, arrays, (UTM, shift_georeferencing(7, 2), shift_georeferencing(-5, -5)))
    )
    expected_valid = np.pad(np.ones((56, 55), bool), ((2, 6), (7, 2)))
    np.testing.assert_array_equal(layers["valid"], expected_valid)
    np.testing.assert_array_equal(layers["post"], post * expected_valid[..., None])
    np.testing.assert_array_equal(layers["mask"], mask & expected_valid)


def test_finer_mask_is_resampled_exactly(tmp_path):
    pre, post, mask = create_scene(0)
    arrays = (pre, post, mask.repeat(3, 0).repeat(3, 1))
    (layers,) = read_scenes(write_scene(tmp_path, arrays, (UTM, UTM, shift_georeferencing(0, 0, 1 / 3))))
    np.testing.assert_array_equal(layers["mask"], mask)
    assert layers["valid"].all()


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:32760"])
def test_other_crs_is_warped_to_the_reference(tmp_path, crs):
    rows, columns = np.mgrid[:300, :300]
    image = np.dstack([128 + 100 * np.sin(rows / 9), 128 + 100 * np.sin(columns / 9), 50 + rows / 2]).astype(np.uint8)
    paths = {"pre": write_tiff(tmp_path / "pre.tif", image, nodata=0, **UTM), "post": tmp_path / "post.tif"}
    with rasterio.open(paths["pre"]) as source, WarpedVRT(source, crs=crs, resampling=Resampling.cubic) as vrt:
        rasterio.shutil.copy(vrt, paths["post"], "GTiff")
    with open_imagery(paths, Preprocessing()) as imagery:
        layers, window_layers = imagery.read(), imagery.read(Window(200, 130, 90, 150))
    assert layers["valid"][2:-2, 2:-2].all()
    # A shift of one pixel would give errors of up to 11.
    assert np.abs(layers["post"].astype(int) - image)[4:-4, 4:-4].max() <= 4
    np.testing.assert_array_equal(window_layers["post"], layers["post"][130:280, 200:290])


def create_control_points(x_offset):
    corners = [(row, column) for row in (0, 64) for column in (0, 64)]
    return {"crs": UTM["crs"], "gcps": [GroundControlPoint(r, c, x_offset + c, 5000 - r) for r, c in corners]}


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ((UTM, shift_georeferencing(64, 0), UTM), r"post\.tif: does not overlap"),
        ((UTM, UTM | {"crs": "EPSG:32760"}, UTM), r"post\.tif: does not overlap"),
        ((UTM, UTM | {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, UTM), r"post\.tif: its CRS .* cannot be aligned"),
        ((UTM, shift_georeferencing(3, 0), {}), r"mask\.tif: has no georeferencing"),
        ((create_control_points(0), create_control_points(9), {}), r"post\.tif: its control points disagree"),
    ],
)
def test_unrelated_grids_are_refused(tmp_path, profiles, message):
    with pytest.raises(InputError, match=message):
        read_scenes(write_scene(tmp_path, create_scene(0), profiles))


def test_mask_without_georeferencing_selects_the_date_of_its_size(tmp_path):
    pre, post, mask = create_scene(0)
    arrays = (np.pad(pre, ((4, 4), (4, 4), (0, 0))), post, mask)
    (layers,) = read_scenes(write_scene(tmp_path, arrays, (shift_georeferencing(-4, -4), UTM, {})))
    np.testing.assert_array_equal(layers["pre"], pre)
