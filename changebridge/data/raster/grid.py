"""The pixel grid of a raster: its size and its georeferencing."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.windows import Window

from changebridge.errors import InputError


@dataclass(frozen=True)
class Grid:
    """The size of a raster in pixels, and its location on the ground.

    Attributes:
        crs: The coordinate reference system of `transform` or of `gcps`.
        transform: Maps (column, row) to map coordinates. The identity means that there is none.
        gcps: Ground control points.
        rpcs: Rational polynomial coefficients.
    """

    height: int
    width: int
    crs: CRS | None = None
    transform: Affine = field(default_factory=Affine.identity)
    gcps: tuple[GroundControlPoint, ...] = ()
    rpcs: RPC | None = None

    @classmethod
    def from_dataset(cls, dataset: DatasetReader) -> Self:
        """Read the grid of an open dataset."""
        height, width = dataset.shape
        if not dataset.transform.is_identity:
            return cls(height, width, dataset.crs, dataset.transform)
        gcps, gcp_crs = dataset.gcps
        # A query for RPCs probes for the sidecar files of many vendors, none of which delivers these formats.
        rpcs = None if dataset.driver in ("PNG", "JPEG", "BMP") else dataset.rpcs
        return cls(height, width, dataset.crs or gcp_crs, gcps=tuple(gcps), rpcs=rpcs)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def has_transform(self) -> bool:
        return not self.transform.is_identity

    @property
    def is_georeferenced(self) -> bool:
        return self.has_transform or bool(self.gcps) or self.rpcs is not None

    @property
    def full_window(self) -> Window:
        return Window(0, 0, self.width, self.height)

    def iterate_row_windows(self, row_count: int) -> Iterator[Window]:
        """Yield full-width windows of at most `row_count` rows, from top to bottom."""
        for top in range(0, self.height, row_count):
            yield Window(0, top, self.width, min(row_count, self.height - top))

    def get_window_transform(self, window: Window) -> Affine:
        """Return the transform whose origin is the top left corner of `window`."""
        return self.transform * Affine.translation(window.col_off, window.row_off)

    def downsample(self, step: int) -> Self:
        """Return the grid of `array[::step, ::step]`."""
        transform = self.transform * Affine.scale(step) if self.has_transform else self.transform
        gcps = tuple(
            GroundControlPoint(point.row / step, point.col / step, point.x, point.y, point.z, point.id)
            for point in self.gcps
        )
        rpcs = self.rpcs
        if rpcs is not None:
            coefficients = rpcs.to_dict()
            for axis in ("line", "samp"):
                # RPC offsets refer to pixel centers.
                coefficients[f"{axis}_off"] = (coefficients[f"{axis}_off"] + 0.5) / step - 0.5
                coefficients[f"{axis}_scale"] /= step
            rpcs = RPC(**coefficients)
        height, width = -(-self.height // step), -(-self.width // step)
        return replace(self, height=height, width=width, transform=transform, gcps=gcps, rpcs=rpcs)

    def convert_to_pixels(self, points: np.ndarray, crs: CRS | None) -> np.ndarray:
        """Convert map coordinates (x, y) in `crs` to (column, row) on this grid. Both have shape (N, 2), float64.

        Raises:
            InputError: The points cannot be expressed in this grid's CRS.
        """
        x, y = points.T
        if crs and self.crs and crs != self.crs:
            message = f"its coordinates in {crs} cannot be transformed to {self.crs}; check its CRS"
            try:
                x, y = np.array(warp.transform(crs, self.crs, x, y))
            except CPLE_BaseError as error:
                raise InputError(message) from error
            if not np.isfinite([x, y]).all():
                raise InputError(message)
        return np.column_stack(~self.transform * (x, y))

    def compute_pixel_area(self) -> float | None:
        """Return the ground area of the central pixel in square meters, or `None` if the grid does not define it."""
        if not self.has_transform or not self.crs or not (self.crs.is_projected or self.crs.is_geographic):
            return None
        columns, rows = np.array([0, 1, 0]) + self.width / 2, np.array([0, 0, 1]) + self.height / 2
        equal_area_crs = CRS.from_epsg(6933)
        corners = np.array(warp.transform(self.crs, equal_area_crs, *(self.transform * (columns, rows))))
        return abs(float(np.linalg.det(corners[:, 1:] - corners[:, :1])))
