"""Reads masks, class maps and layouts, from rasters or polygons, on the grid of their imagery."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from natsort import natsorted
from rasterio.enums import Resampling
from rasterio.windows import Window

from changebridge.data.raster.alignment import AlignedReader
from changebridge.data.raster.decoding.class_maps import Palette, create_palette, decode_class_map
from changebridge.data.raster.decoding.masks import THRESHOLD, KnownValues, infer_encodings
from changebridge.data.raster.decoding.pixels import Unlabeled, is_changed, is_labeled, read_label_pixels
from changebridge.data.raster.decoding.statistics import (
    MaskStatistics,
    compute_mask_statistics,
    measure_intermediate_values,
)
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.io import Raster, open_raster
from changebridge.data.raster.metadata import has_lossy_compression
from changebridge.data.raster.vectors import PolygonLayer, PolygonRasterizer, is_vector_file, read_polygons
from changebridge.errors import InputError, raise_if_errors
from changebridge.settings.ingest import MAX_CLASS_COUNT, IngestSettings
from changebridge.utils.executors import map_in_threads

DEFAULT_CLASS_ATTRIBUTE = "class"
LAYOUT_ATTRIBUTE = "change"

# Maps a window to its label codes, shape (H, W), uint8: a class index or an `Unlabeled` member.
type CodeReader = Callable[[Window], np.ndarray]


def map_collecting_errors[Item, Result](
    function: Callable[[Item], Result], items: list[Item], description: str, errors: list[str]
) -> Iterator[tuple[Item, Result]]:
    """Apply `function` in threads. Yield each item with its result, or append its `InputError` to `errors`."""

    def call_function(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return InputError(str(error))  # The original's traceback would keep its arrays alive.

    results = map_in_threads(call_function, items, description) if len(items) > 1 else map(call_function, items)
    for item, result in zip(items, results, strict=True):
        if isinstance(result, InputError):
            errors.append(str(result))
        else:
            yield item, result


def _align_codes(raster: Raster, read_codes: CodeReader, grid: Grid) -> CodeReader:
    def read_source(window: Window) -> tuple[np.ndarray, np.ndarray]:
        codes = read_codes(window)
        return codes[..., None], np.ones(codes.shape, bool)

    reader = AlignedReader(raster.path, read_source, raster.grid, grid, Resampling.nearest)

    def read_aligned(window: Window) -> np.ndarray:
        codes, is_inside = reader.read(window)
        codes[~is_inside] = Unlabeled.OUTSIDE
        return codes[..., 0]

    return read_aligned


class LabelSet(ABC):
    """The label files of one layer of a dataset. Subclasses decode them.

    Args:
        paths: The file of each scene. Polygons that several scenes share need not overlap each of them.

    Attributes:
        errors: A message for each file that cannot be read.
        polygons: The contents of each vector file.
    """

    def __init__(self, paths: Iterable[Path], settings: IngestSettings | None) -> None:
        self.settings = settings or IngestSettings()
        self.errors: list[str] = []
        self._use_counts = Counter(paths)
        paths = list(self._use_counts)
        vector_paths = list(filter(is_vector_file, paths))
        self._raster_paths = [path for path in paths if not is_vector_file(path)]
        self.polygons = dict(map_collecting_errors(read_polygons, vector_paths, "reading polygons", self.errors))
        self._rasterizers: dict[tuple[Path, str], PolygonRasterizer] = {}

    @abstractmethod
    def _get_polygon_values(self, layer: PolygonLayer) -> list[int] | None:
        """Return the label code of each polygon; `None` for 1."""

    @abstractmethod
    def _decode_window(self, raster: Raster, window: Window) -> np.ndarray:
        """Return label codes, shape (H, W), uint8."""

    def is_readable(self, path: Path) -> bool:
        """Return whether `path` can be opened. If not, `errors` has the cause."""
        return path in self.polygons or not is_vector_file(path)

    def create_reader(self, source: Raster | Path, grid: Grid) -> CodeReader:
        """Create a reader of windows of `grid`, from an open raster or from the path of a vector file."""
        if isinstance(source, Raster):
            return _align_codes(source, lambda window: self._decode_window(source, window), grid)
        key = (source, repr(grid))
        if key not in self._rasterizers:
            layer = self.polygons[source]
            self._rasterizers[key] = PolygonRasterizer(
                layer, grid, self._get_polygon_values(layer), require_overlap=self._use_counts[source] == 1
            )
        return self._rasterizers[key].rasterize

    @contextmanager
    def open_codes(self, path: Path, grid: Grid) -> Iterator[CodeReader]:
        """Open one of the files, aligned to `grid`."""
        if not self.is_readable(path):
            raise_if_errors(self.errors)
        if is_vector_file(path):
            yield self.create_reader(path, grid)
        else:
            with open_raster(path) as raster:
                yield self.create_reader(raster, grid)


class MaskSet(LabelSet):
    """Binary masks. Every file is read once, to infer which values mean change.

    Args:
        settings: Its `changed_values` and `ignore_values` apply.
        is_ground_truth: Whether masks without any unchanged pixel are an error.
        known_values: The label values of the public dataset that the files belong to.
        splits: The split of each file. One split may use 0/1 and another 0/255.
    """

    def __init__(
        self,
        paths: Iterable[Path],
        settings: IngestSettings | None = None,
        *,
        is_ground_truth: bool = True,
        known_values: KnownValues | None = None,
        splits: Mapping[Path, str | None] | None = None,
    ) -> None:
        super().__init__(paths, settings)
        self._known_values = known_values or KnownValues()
        results = map_collecting_errors(self._compute_statistics, self._raster_paths, "checking masks", self.errors)
        self._encodings, encoding_errors = infer_encodings(
            [statistics for _, statistics in results],
            self.settings,
            is_ground_truth=is_ground_truth,
            known_values=self._known_values,
            splits=splits or {path: path.parent.name for path in self._raster_paths},
        )
        self.errors += encoding_errors

    def _compute_statistics(self, path: Path) -> MaskStatistics:
        with open_raster(path) as raster:
            statistics = compute_mask_statistics(raster, self.settings)
            if not (self.settings.changed_values or self._known_values.covers(statistics)):
                measure_intermediate_values(raster, self.settings, statistics)
            return statistics

    def _get_polygon_values(self, layer: PolygonLayer) -> list[int] | None:
        settings = self.settings
        if not settings.class_attribute:
            return None
        codes = {str(value): 1 for value in settings.changed_values or ()}
        codes |= {str(value): Unlabeled.IGNORED.value for value in settings.ignore_values or ()}
        default_code = 0 if settings.changed_values else 1
        return [codes.get(value, default_code) for value in layer.get_attribute(settings.class_attribute)]

    def _decode_window(self, raster: Raster, window: Window) -> np.ndarray:
        return self._encodings[raster.path].decode(read_label_pixels(raster, window, self.settings))

    def is_readable(self, path: Path) -> bool:
        return path in self.polygons or path in self._encodings

    @contextmanager
    def open(self, path: Path, grid: Grid) -> Iterator[Callable[[Window], tuple[np.ndarray, np.ndarray]]]:
        """Yield a function from a window of `grid` to its changed and its labeled pixels, both (H, W) bool."""
        with self.open_codes(path, grid) as read_codes:

            def read_window(window: Window) -> tuple[np.ndarray, np.ndarray]:
                codes = read_codes(window)
                return is_changed(codes), is_labeled(codes)

            yield read_window


class ClassMapSet(LabelSet):
    """Class maps.

    Args:
        palette: The classes. If it is empty, they are "unchanged" and the values of the polygons' class attribute.
        settings: Its `ignore_values` and `class_attribute` apply.
    """

    def __init__(self, paths: Iterable[Path], palette: Palette, settings: IngestSettings | None = None) -> None:
        super().__init__(paths, settings)
        self._attribute = self.settings.class_attribute or DEFAULT_CLASS_ATTRIBUTE
        self._ignored_names = [str(value) for value in self.settings.ignore_values or ()]
        self.palette = palette or self._create_attribute_palette()

    def _create_attribute_palette(self) -> Palette:
        values = {value for layer in self.polygons.values() for value in layer.get_attribute(self._attribute)}
        class_names = ["unchanged", *natsorted(values - {"unchanged", "0", *self._ignored_names})]
        if len(class_names) > MAX_CLASS_COUNT:
            raise InputError(
                f"{next(iter(self.polygons))}: the attribute {self._attribute!r} has {len(values)} values, "
                f"past the limit of {MAX_CLASS_COUNT} classes; set ingest.class_attribute to another one"
            )
        return create_palette(class_names)

    def _get_polygon_values(self, layer: PolygonLayer) -> list[int]:
        codes = {str(index): index for index in range(len(self.palette))}
        codes |= {name: index for index, name in enumerate(self.palette)}
        codes |= dict.fromkeys(self._ignored_names, Unlabeled.IGNORED.value)
        values = layer.get_attribute(self._attribute)
        if unknown_values := set(values) - codes.keys():
            raise InputError(
                f"{layer.path}: the attribute {self._attribute!r} has the value {min(unknown_values)!r}, "
                f"which is not one of the classes ({', '.join(self.palette)})"
            )
        return [codes[value] for value in values]

    def _decode_window(self, raster: Raster, window: Window) -> np.ndarray:
        pixels = read_label_pixels(raster, window, self.settings)
        return decode_class_map(raster.path, pixels, self.palette, is_lossy=has_lossy_compression(raster.dataset))


def read_class_map(path: Path, grid: Grid, palette: Palette, settings: IngestSettings | None = None) -> np.ndarray:
    """Read a class map, or polygons with a class attribute.

    Returns:
        Class indices, shape `grid.shape`, uint8, with 0 at unlabeled pixels.
    """
    with ClassMapSet([path], palette, settings).open_codes(path, grid) as read_codes:
        codes = read_codes(grid.full_window)
    return codes * is_labeled(codes)


def _read_polygon_layout(path: Path, grid: Grid) -> np.ndarray:
    layer = read_polygons(path)
    codes = None
    if LAYOUT_ATTRIBUTE in layer.attributes:
        codes = [2 if str(value).lower() == "removed" else 1 for value in layer.attributes[LAYOUT_ATTRIBUTE]]
    return PolygonRasterizer(layer, grid, codes).rasterize(grid.full_window)


def _read_color_layout(path: Path, grid: Grid) -> np.ndarray | None:
    """Return `None` if the file is grayscale."""
    with open_raster(path) as raster:

        def read_codes(window: Window) -> np.ndarray:
            pixels = read_label_pixels(raster, window, IngestSettings())
            red, green, blue = np.moveaxis((pixels.colors >= THRESHOLD) & (pixels.status == 0)[..., None], 2, 0)
            return np.where(red & ~green & ~blue, np.uint8(2), red | green | blue)

        strips = (raster.read_rgb(window) for window in raster.grid.iterate_row_windows(512))
        if not any((colors[..., 0] != colors[..., -1]).any() for colors in strips):
            return None
        return _align_codes(raster, read_codes, grid)(grid.full_window)


def read_layout(path: Path, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Read where objects are to be added and removed.

    Pure red pixels, and polygons whose `change` attribute is "removed", mark removal. Any other mark is an addition.

    Returns:
        The added mask and the removed mask, both of shape `grid.shape`, bool.
    """
    codes = _read_polygon_layout(path, grid) if is_vector_file(path) else _read_color_layout(path, grid)
    if codes is None:
        masks = MaskSet([path], is_ground_truth=False)
        raise_if_errors(masks.errors)
        with masks.open_codes(path, grid) as read_codes:
            codes = read_codes(grid.full_window)
    return codes == 1, codes == 2
