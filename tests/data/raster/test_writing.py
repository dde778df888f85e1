"""Output rasters keep their georeferencing, and are complete or absent."""

import resource

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from changebridge.data.raster.grid import Grid
from changebridge.data.raster.io import read_grid
from changebridge.data.raster.writing import create_raster, validate_output_format
from changebridge.errors import InputError
from tests.builders import UTM

PIXELS = np.random.default_rng(0).integers(0, 256, (600, 700), np.uint8)
CONTROL_POINTS = tuple(
    GroundControlPoint(row, col, 600000 + col, 5200000 - row) for row in (0, 600) for col in (0, 700)
)
# A linear camera model: the column follows the longitude, and the row the latitude.
RPCS = RPC(
    **{"lat_off": 45, "lat_scale": 0.1, "long_off": 10, "long_scale": 0.1, "height_off": 0, "height_scale": 1},
    **{"line_off": 300, "line_scale": 300, "samp_off": 350, "samp_scale": 350},
    line_num_coeff=[0, 0, -1, *[0] * 17],
    samp_num_coeff=[0, 1, *[0] * 18],
    line_den_coeff=[1, *[0] * 19],
    samp_den_coeff=[1, *[0] * 19],
)


def write_pixels(path, grid, **options):
    with create_raster(path, grid, **options) as dataset:
        dataset.write(PIXELS, 1)
    return path


def test_create_raster_writes_tiles_overviews_and_nodata(tmp_path):
    with rasterio.open(write_pixels(tmp_path / "a.tif", Grid(600, 700, **UTM), nodata=127)) as dataset:
        assert (dataset.crs, dataset.transform) == (UTM["crs"], UTM["transform"])
        assert (dataset.block_shapes, dataset.overviews(1), dataset.nodata) == ([(256, 256)], [2, 4], 127)
        np.testing.assert_array_equal(dataset.read(1), PIXELS)


def test_create_raster_keeps_control_points(tmp_path):
    grid = read_grid(write_pixels(tmp_path / "a.tif", Grid(600, 700, UTM["crs"], gcps=CONTROL_POINTS, rpcs=RPCS)))
    assert [(p.row, p.col, p.x, p.y) for p in grid.gcps] == [(p.row, p.col, p.x, p.y) for p in CONTROL_POINTS]
    assert (grid.crs, grid.rpcs.samp_num_coeff) == (UTM["crs"], RPCS.samp_num_coeff)
    with pytest.raises(InputError, match="a PNG would lose"):
        validate_output_format(tmp_path / "a.png", grid)


def test_downsample_keeps_ground_locations():
    grid = Grid(600, 700, gcps=CONTROL_POINTS, rpcs=RPCS, **UTM).downsample(8)
    assert grid.shape == PIXELS[::8, ::8].shape
    assert grid.transform * (10, 20) == UTM["transform"] * (80, 160)
    assert (grid.gcps[-1].row, grid.gcps[-1].col) == (75, 87.5)
    with RPCTransformer(RPCS) as original, RPCTransformer(grid.rpcs) as downsampled:
        expected = np.divide(original.rowcol(10.03, 45.02, op=float), 8)
        assert downsampled.rowcol(10.03, 45.02, op=float) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_create_raster_leaves_no_file_if_a_write_fails(tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=name):
            write_pixels(tmp_path / name, Grid(600, 700))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []
