"""Reads small sources through the scan, without writing a store."""

from pathlib import Path

import numpy as np
import pyogrio.raw
import shapely
from rasterio import Affine, warp

from changebridge.data.pair import Layers
from changebridge.data.sources.scanning import SourceScan
from changebridge.data.sources.scene import Scene, Source
from changebridge.data.sources.specs import DatasetSpec
from changebridge.errors import raise_if_errors
from changebridge.settings import IngestSettings
from tests.builders import UTM, create_scene, write_image

TILE_SIZE = 64


def scan_scenes(scenes: list[Scene], **overrides) -> SourceScan:
    """Scan `scenes` with these ingest settings, and raise its errors."""
    scan = SourceScan(Source(DatasetSpec("test", {}), scenes), IngestSettings(tile=TILE_SIZE, **overrides))
    raise_if_errors(scan.errors)
    return scan


def read_scan(scan: SourceScan) -> list[Layers]:
    """Return the layers of every tile, as a store would hold them."""
    return list(scan.read_tiles(scan.tiles, scan.fit_preprocessing(scan.tiles)))


def read_scenes(*scene_files: dict[str, Path], **overrides) -> list[Layers]:
    """Return the tiles of training scenes, each given as its file for each layer."""
    scenes = [Scene(f"s{index}", "train", files) for index, files in enumerate(scene_files)]
    return read_scan(scan_scenes(scenes, **overrides))


def read_masks(*paths: Path, **overrides) -> list[Layers]:
    """Return the tiles of 64 px scenes that have these label files."""
    image = write_image(paths[0].parent / "image.png", create_scene(0)[0])
    return read_scenes(*({"pre": image, "post": image, "mask": path} for path in paths), **overrides)


def append_band(image: np.ndarray, band) -> np.ndarray:
    return np.dstack([image, np.broadcast_to(band, image.shape[:2]).astype(image.dtype)])


def shift_georeferencing(columns: float, rows: float, scale: float = 1) -> dict:
    """Return `UTM` with its origin moved by a number of pixels, and its pixel size multiplied by `scale`."""
    return UTM | {"transform": UTM["transform"] * Affine.translation(columns, rows) * Affine.scale(scale)}


def write_polygons(path: Path, geometries: list, crs: str | None = UTM["crs"], layer=None, **attributes) -> Path:
    """Write geometries, given in (column, row) on the `UTM` grid, in `crs`."""

    def convert_to_map(points: np.ndarray) -> np.ndarray:
        x, y = UTM["transform"] * tuple(points.T)
        return np.column_stack(warp.transform(UTM["crs"], crs or UTM["crs"], x, y))

    path.parent.mkdir(parents=True, exist_ok=True)
    encoded_geometries = shapely.to_wkb(shapely.transform(np.array(geometries, object), convert_to_map))
    columns = [np.array(values) for values in attributes.values()]
    pyogrio.raw.write(
        path, encoded_geometries, columns, list(attributes), layer=layer, crs=crs, geometry_type="Unknown"
    )
    return path
