"""The ground footprints of georeferenced tiles."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from rasterio import Affine, warp
from rasterio.crs import CRS


class Footprint(NamedTuple):
    """A convex polygon through the centers of a tile's outermost valid pixels, so adjacent tiles do not intersect.

    Attributes:
        crs: The coordinate reference system of `vertices`.
        vertices: Shape (N, 2), float64, as (x, y).
    """

    crs: str
    vertices: np.ndarray


def compute_footprint(outline: np.ndarray, georeferencing: Mapping[str, Any]) -> Footprint | None:
    """Map `outline`, (column, row) pixel indices of shape (N, 2), to the ground. Return `None` without a CRS."""
    if not georeferencing.get("crs") or len(outline) < 3:
        return None
    transform = Affine(*georeferencing["transform"])
    return Footprint(georeferencing["crs"], np.column_stack(transform * tuple(outline.T + 0.5)))


def find_intersections(queries: Sequence[Footprint | None], references: Sequence[Footprint | None]) -> np.ndarray:
    """Return the (query index, reference index) of each pair of intersecting footprints, shape (N, 2)."""
    polygons = _build_polygons([*queries, *references])
    tree = shapely.STRtree(polygons[len(queries) :])
    return tree.query(polygons[: len(queries)], predicate="intersects").T


def _build_polygons(footprints: Sequence[Footprint | None]) -> np.ndarray:
    """Build an object array of polygons in one CRS, with `None` for each missing footprint."""
    polygons = np.full(len(footprints), None)
    indices_by_crs = defaultdict(list)
    for index, footprint in enumerate(footprints):
        if footprint is not None:
            polygons[index] = shapely.Polygon(footprint.vertices)
            indices_by_crs[footprint.crs].append(index)
    if len(indices_by_crs) > 1:
        for crs, indices in indices_by_crs.items():
            polygons[indices] = _convert_to_wgs84(polygons[indices], CRS.from_user_input(crs))
    return polygons


def _convert_to_wgs84(polygons: np.ndarray, crs: CRS) -> np.ndarray | None:
    if not (crs.is_projected or crs.is_geographic):
        return None  # A local CRS has no position on Earth.

    def transform_vertices(vertices: np.ndarray) -> np.ndarray:
        longitudes, latitudes = warp.transform(crs, "EPSG:4326", *vertices.T)
        # Unwrapping keeps a tile on the antimeridian from spanning the globe.
        return np.column_stack([np.unwrap(longitudes, period=360), latitudes])

    return np.array([shapely.transform(polygon, transform_vertices) for polygon in polygons])
