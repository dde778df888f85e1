"""Reads polygons from GeoJSON, GeoPackage and Shapefile, and rasterizes them in windows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import shapely
from rasterio import Affine, features
from rasterio.crs import CRS
from rasterio.windows import Window

from changebridge.data.raster.drivers import validate_input_file
from changebridge.data.raster.grid import Grid
from changebridge.errors import InputError, raise_if_errors

# The first bytes of each binary format. GDAL selects a driver by content, and some drivers read from the network.
SIGNATURES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
VECTOR_SUFFIXES = (".geojson", ".json", *SIGNATURES)
POLYGON_TYPES = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)
MAX_REPORTED_FEATURES = 10


def is_vector_file(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a supported vector format."""
    return path.suffix.lower() in VECTOR_SUFFIXES


@dataclass(frozen=True)
class PolygonLayer:
    """The polygons of a vector file.

    Attributes:
        geometries: Valid shapely polygons and multipolygons in `crs`, shape (N,).
        attributes: Each attribute's values by name, shape (N,).
    """

    path: Path
    crs: CRS
    geometries: np.ndarray
    attributes: dict[str, np.ndarray]

    def get_attribute(self, name: str) -> list[str]:
        """Return an attribute's values as text.

        Raises:
            InputError: The attribute does not exist, or a polygon has no value for it.
        """
        if len(self.geometries) == 0:
            return []
        if name not in self.attributes:
            found_names = ", ".join(self.attributes) or "none"
            raise InputError(
                f"{self.path}: has no attribute {name!r} (found: {found_names}); set ingest.class_attribute"
            )
        texts: list[str] = []
        for value in self.attributes[name].tolist():
            if value in (None, "") or (isinstance(value, float) and np.isnan(value)):
                raise InputError(f"{self.path}: polygon {len(texts)} has no value for the attribute {name!r}")
            texts.append(str(int(value) if isinstance(value, float) and value.is_integer() else value))
        return texts


def _validate_format(path: Path) -> None:
    """Refuse a file whose content is not that of its suffix, or whose CRS GDAL would download."""
    validate_input_file(path)
    if not is_vector_file(path):
        raise InputError(f"{path}: expected polygons in a {', '.join(VECTOR_SUFFIXES)} file")
    if signature := SIGNATURES.get(path.suffix.lower()):
        with path.open("rb") as file:
            if file.read(len(signature)) != signature:
                raise InputError(f"{path}: not a readable {path.suffix} file")
        return

    def reduce_object(members: list[tuple[str, Any]]) -> str:
        """Keep only the type of each JSON object, which bounds memory use."""
        for name, value in members:
            if name.lower() == "crs" and isinstance(value, str) and value.lower().startswith(("link", "url")):
                raise InputError(f"{path}: its CRS is a link; only local files are read, so give an EPSG code")
        return next((str(value) for name, value in members if name.lower() == "type"), "")

    try:
        root_type = json.loads(path.read_bytes(), object_pairs_hook=reduce_object)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error
    if root_type not in ("FeatureCollection", "Feature", "Polygon", "MultiPolygon"):
        raise InputError(f"{path}: not a GeoJSON file of polygons")


def _validate_geometries(path: Path, geometries: np.ndarray, feature_ids: np.ndarray) -> None:
    is_polygon = np.isin(shapely.get_type_id(geometries), POLYGON_TYPES)
    invalid_indices = np.flatnonzero(~is_polygon | ~shapely.is_valid(geometries))
    errors = []
    for index in invalid_indices[:MAX_REPORTED_FEATURES]:
        geometry = geometries[index]
        if is_polygon[index] or geometry is None:
            cause = f"has an invalid geometry ({shapely.is_valid_reason(geometry) or 'open ring'}); repair it"
        else:
            cause = f"is a {geometry.geom_type}, expected a polygon"
        errors.append(f"{path}: feature {feature_ids[index]} {cause}")
    if len(invalid_indices) > MAX_REPORTED_FEATURES:
        errors.append(f"{path}: {len(invalid_indices) - MAX_REPORTED_FEATURES} more features are not valid polygons")
    raise_if_errors(errors)


@contextmanager
def _link_under_plain_name(path: Path) -> Iterator[Path]:
    """Link a file and its sidecars into a temporary directory, because pyogrio parses "!" and ";" as URL syntax."""
    with TemporaryDirectory() as directory:
        for sibling in path.absolute().parent.iterdir():
            if sibling.stem == path.stem:
                Path(directory, f"layer{sibling.suffix}").symlink_to(sibling)
        yield Path(directory, f"layer{path.suffix}")


def _read_layer(path: Path) -> tuple[dict[str, Any], np.ndarray, np.ndarray, list[np.ndarray]]:
    """Return the metadata, feature ids, WKB geometries and attribute columns of the only layer."""
    # pyogrio loads a second copy of GDAL, which raster labels do not need.
    import pyogrio

    try:
        with _link_under_plain_name(path) as link:
            layer_names = [name for name, geometry_type in pyogrio.list_layers(link) if geometry_type]
            if len(layer_names) != 1:
                raise InputError(f"{path}: has {len(layer_names)} vector layers ({', '.join(layer_names)}), expected 1")
            return pyogrio.raw.read(
                link, layer=layer_names[0], force_2d=True, return_fids=True, datetime_as_string=True
            )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        hint = "; a Shapefile needs its .shx and .dbf files" if path.suffix.lower() == ".shp" else ""
        raise InputError(f"{path}: not a readable vector file{hint}") from error


def read_polygons(path: Path) -> PolygonLayer:
    """Read the only layer of a vector file. Features without a geometry are skipped.

    Raises:
        InputError: The file is unreadable, or has no CRS, several layers, or a feature that is no valid polygon.
    """
    _validate_format(path)
    metadata, feature_ids, encoded_geometries, columns = _read_layer(path)
    crs = CRS.from_user_input(metadata["crs"]) if metadata["crs"] else None
    if crs is None or not (crs.is_geographic or crs.is_projected) or "Undefined" in crs.to_wkt()[:30]:
        raise InputError(f"{path}: has no CRS; assign one (a Shapefile keeps it in its .prj file)")
    geometries = shapely.from_wkb(encoded_geometries, on_invalid="ignore")
    is_present = encoded_geometries.astype(bool) & ~shapely.is_empty(geometries)
    geometries = geometries[is_present]
    _validate_geometries(path, geometries, feature_ids[is_present])
    if crs.is_geographic and (np.abs(shapely.bounds(geometries)) > 360).any():
        raise InputError(f"{path}: its coordinates are not degrees, so its CRS is missing or wrong (read as {crs})")
    attributes = {name: column[is_present] for name, column in zip(metadata["fields"], columns, strict=True)}
    return PolygonLayer(path, crs, geometries, attributes)


class PolygonRasterizer:
    """Burns polygons into windows of a grid. A pixel belongs to a polygon if its center does.

    Args:
        values: The value in [0, 255] of each polygon; by default, 1. Of overlapping polygons, the later one wins.
        require_overlap: Whether it is an error that there are polygons, but none on the grid.

    Raises:
        InputError: The grid has no CRS and transform, or the polygons cannot be transformed to that CRS.
    """

    def __init__(
        self, layer: PolygonLayer, grid: Grid, values: Sequence[int] | None = None, *, require_overlap: bool = True
    ) -> None:
        if not (grid.has_transform and grid.crs):
            raise InputError(
                f"{layer.path}: polygons need imagery with a CRS and a transform, and this imagery has none"
            )
        try:
            self._geometries = shapely.transform(
                layer.geometries, lambda points: grid.convert_to_pixels(points, layer.crs)
            )
        except InputError as error:
            raise InputError(f"{layer.path}: {error}") from error
        self._values = np.ones(len(layer.geometries), int) if values is None else np.array(values, int)
        self._index = shapely.STRtree(self._geometries)
        if require_overlap and len(self._geometries) and not len(self._find_polygons(grid.full_window)):
            raise InputError(f"{layer.path}: none of its polygons overlaps the imagery; check its CRS ({layer.crs})")

    def _find_polygons(self, window: Window) -> np.ndarray:
        left, top, width, height = window.flatten()
        return np.sort(self._index.query(shapely.box(left, top, left + width, top + height)))

    def rasterize(self, window: Window) -> np.ndarray:
        """Return shape (H, W), uint8, with 0 outside the polygons."""
        output = np.zeros((window.height, window.width), np.uint8)
        indices = self._find_polygons(window)
        if len(indices):
            shapes = zip(self._geometries[indices], self._values[indices].tolist(), strict=True)
            features.rasterize(shapes, out=output, transform=Affine.translation(window.col_off, window.row_off))
        return output
