"""The outputs of `detect`.

Each `open_*_writer` is a context manager that yields a `StripWriter`. Its file appears only if the block succeeds.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.windows import Window

from cd_eval.inference import PredictedStrip
from cd_eval.polygons import StripPolygonizer, write_polygons
from changebridge.data.pair import Layers
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.writing import create_raster
from changebridge.utils.outputs import write_output_bytes

# Takes the next strip and its labels, in the format of `decode_logits` and zero at invalid pixels.
type StripWriter = Callable[[PredictedStrip, Layers], None]

CHANGED_VALUE = 255
# Neither 0, 1 nor 255, so that no mask encoding reads it as a label.
MASK_NODATA = 127
CLASS_MAP_NODATA = 255
PROBABILITY_NODATA = -1.0
# Quantized probabilities compress to about a quarter of the size.
PROBABILITY_LEVELS = 256
MAX_OVERLAY_SIZE = 4096
OVERLAY_COLOR = np.array([255, 0, 64], np.uint8)


def is_png_path(path: Path) -> bool:
    """Return whether `path` names a PNG file, which stores neither georeferencing nor a nodata value."""
    return path.suffix.lower() == ".png"


def get_auxiliary_path(path: Path) -> Path:
    """Return the sidecar file from which GDAL reads the georeferencing of the PNG file `path`."""
    return path.with_name(f"{path.name}.aux.xml")


def _get_window(strip: PredictedStrip) -> Window:
    height, width = strip.layers["valid"].shape
    return Window(0, strip.top, width, height)


@contextmanager
def open_label_writer(layer: str, path: Path, grid: Grid) -> Iterator[StripWriter]:
    """Write the `mask` layer as 0 and 255, or a class map as indices. Invalid pixels are nodata, or 0 in a PNG."""
    scale, nodata = (CHANGED_VALUE, MASK_NODATA) if layer == "mask" else (1, CLASS_MAP_NODATA)
    has_nodata = not is_png_path(path)
    with create_raster(path, grid, nodata=nodata if has_nodata else None) as dataset:

        def write_strip(strip: PredictedStrip, labels: Layers) -> None:
            pixels = labels[layer] * np.uint8(scale)
            if has_nodata:
                pixels[~strip.layers["valid"]] = nodata
            dataset.write(pixels, 1, window=_get_window(strip))

        yield write_strip


@contextmanager
def open_probability_writer(path: Path, grid: Grid) -> Iterator[StripWriter]:
    """Write the change probability as a float32 GeoTIFF."""
    with create_raster(
        path, grid, dtype="float32", nodata=PROBABILITY_NODATA, resampling=Resampling.average
    ) as dataset:

        def write_strip(strip: PredictedStrip, _labels: Layers) -> None:
            # Rounding up preserves `probability > threshold` for any threshold that is itself a level, such as 0.5.
            probability = np.ceil(strip.compute_probability() * PROBABILITY_LEVELS) / PROBABILITY_LEVELS
            probability[~strip.layers["valid"]] = PROBABILITY_NODATA
            dataset.write(probability, 1, window=_get_window(strip))

        yield write_strip


@contextmanager
def open_polygon_writer(path: Path, grid: Grid) -> Iterator[StripWriter]:
    """Write each connected region of change as a polygon."""
    polygonizer = StripPolygonizer()
    yield lambda strip, labels: polygonizer.add_strip(labels["mask"], strip.compute_probability())
    write_polygons(path, *polygonizer.merge_parts(), grid)


def _write_auxiliary_file(png_path: Path, grid: Grid) -> None:
    """Have GDAL serialize the georeferencing of `grid` for a one-pixel PNG, and copy it beside `png_path`."""
    georeferencing = {"transform": grid.transform} if grid.has_transform else {"gcps": list(grid.gcps)}
    with TemporaryDirectory() as directory:
        stub_path = Path(directory, "stub.png")
        rasterio.open(
            stub_path, "w", "PNG", 1, 1, 1, grid.crs or rasterio.CRS(), dtype="uint8", rpcs=grid.rpcs, **georeferencing
        ).close()
        write_output_bytes(get_auxiliary_path(png_path), get_auxiliary_path(stub_path).read_bytes())


@contextmanager
def open_overlay_writer(path: Path, grid: Grid) -> Iterator[StripWriter]:
    """Write the post image with change in red, subsampled to at most `MAX_OVERLAY_SIZE` px a side."""
    step = math.ceil(max(grid.shape) / MAX_OVERLAY_SIZE)
    image_strips, valid_strips = [], []

    def write_strip(strip: PredictedStrip, labels: Layers) -> None:
        subsample = np.s_[-strip.top % step :: step, ::step]
        post, mask = strip.layers["post"][subsample], labels["mask"][subsample]
        image_strips.append(np.where(mask[..., None], post // 2 + OVERLAY_COLOR // 2, post))
        valid_strips.append(strip.layers["valid"][subsample].copy())

    yield write_strip
    overlay_grid = grid.downsample(step)
    with create_raster(path, overlay_grid, 3, resampling=Resampling.average) as dataset:
        dataset.write(np.concatenate(image_strips).transpose(2, 0, 1))
        if not is_png_path(path):
            dataset.write_mask(np.concatenate(valid_strips))
    if is_png_path(path) and grid.is_georeferenced:
        _write_auxiliary_file(path, overlay_grid)
