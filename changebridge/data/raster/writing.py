"""Writes raster files atomically, with the georeferencing of their grid."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.io import DatasetWriter, MemoryFile

from changebridge.data.raster.drivers import GDAL_OPTIONS
from changebridge.data.raster.grid import Grid
from changebridge.errors import InputError
from changebridge.utils.outputs import validate_output_file, write_output

DRIVERS_BY_SUFFIX = {".png": "PNG", ".tif": "GTiff", ".tiff": "GTiff"}
BLOCK_SIZE = 256


def validate_new_image_path(path: Path) -> None:
    """Raise `InputError` unless `path` has a supported suffix and does not exist."""
    if path.suffix.lower() not in DRIVERS_BY_SUFFIX:
        raise InputError(f"{path}: name a .png or .tif file")
    validate_output_file(path)


def validate_output_format(path: Path, grid: Grid) -> None:
    """Raise `InputError` if the format of `path` cannot store the georeferencing of `grid`."""
    if grid.is_georeferenced and path.suffix.lower() == ".png":
        raise InputError(f"{path}: a PNG would lose the georeferencing of the input; name a .tif file")


def _build_geotiff_options(grid: Grid, band_count: int) -> dict[str, Any]:
    options: dict[str, Any] = {
        "compress": "deflate",
        "tiled": True,
        "blockxsize": BLOCK_SIZE,
        "blockysize": BLOCK_SIZE,
        "bigtiff": "IF_SAFER",
        "crs": grid.crs,
        "rpcs": grid.rpcs,
    }
    if band_count >= 3:
        options |= {"photometric": "RGB", "alpha": "YES"}
    if grid.has_transform:
        options["transform"] = grid.transform
    elif grid.gcps:
        options |= {"gcps": list(grid.gcps), "crs": grid.crs or CRS()}
    return options


def _compute_overview_factors(grid: Grid) -> list[int]:
    """Return powers of two, up to the one at which the raster fits in one block."""
    level_count = ((max(grid.shape) - 1) // BLOCK_SIZE).bit_length()
    return [2**level for level in range(1, level_count + 1)]


@contextmanager
def create_raster(
    path: Path,
    grid: Grid,
    band_count: int = 1,
    *,
    dtype: str = "uint8",
    nodata: float | None = None,
    resampling: Resampling = Resampling.nearest,
) -> Iterator[DatasetWriter]:
    """Create a PNG, or a tiled GeoTIFF with overviews. The file appears only if the block succeeds.

    The compressed file is built in memory and then copied, because GDAL does not raise the errors of the writes
    that it makes while it closes a file.

    Args:
        path: Its suffix selects the format. A PNG stores no georeferencing: see `validate_output_format`.
        band_count: 1 for grayscale, 3 for RGB or 4 for RGBA.
        nodata: The value that is tagged as nodata.
        resampling: The method that computes the overviews.

    Raises:
        OSError: The file cannot be written, for example because the disk is full.
    """
    driver = DRIVERS_BY_SUFFIX[path.suffix.lower()]
    options = _build_geotiff_options(grid, band_count) if driver == "GTiff" else {}
    with rasterio.Env(**GDAL_OPTIONS), MemoryFile() as memory_file:
        with memory_file.open(
            driver, grid.width, grid.height, band_count, dtype=dtype, nodata=nodata, **options
        ) as dataset:
            yield dataset
            if driver == "GTiff":
                dataset.build_overviews(_compute_overview_factors(grid), resampling)
        memory_file.seek(0)
        with write_output(path) as temporary_path, temporary_path.open("wb") as file:
            shutil.copyfileobj(memory_file, file)
