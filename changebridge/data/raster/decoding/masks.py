"""Infers which values of a dataset's mask files mean change, or reports why that is ambiguous."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from changebridge.data.raster.decoding.pixels import LabelPixels, Unlabeled
from changebridge.data.raster.decoding.statistics import MIN_BRIGHT_VALUE, MaskStatistics
from changebridge.errors import InputError, collect_errors
from changebridge.settings import IngestSettings

THRESHOLD = 128
# A 0/1 mask that was saved as JPEG rings up to 2 or 3.
MAX_RINGING_VALUE = 8
MIN_BLURRED_VALUE_COUNT = 16
# Of a blurred file's pixels, the fraction that may lie in gray regions.
MAX_SOLID_GRAY_FRACTION = 0.005
# Stray values are thresholded if a file has at most this many, or the dataset this many for each bright pixel.
MAX_STRAY_COUNT = 16
MAX_STRAY_RATIO = 0.05

# The split and the file suffix.
type GroupKey = tuple[str | None, str]

REMEDY = "list the values in ingest.changed_values and ingest.ignore_values, or name classes in ingest.class_names"


@dataclass(frozen=True)
class MaskEncoding:
    """Decodes one mask file.

    Attributes:
        changed_values: The values that mean change. `None` selects `threshold` instead.
        threshold: The lowest value that means change.
        background: The kinds of unlabeled pixels that stand for unchanged ground in this file.
    """

    changed_values: Sequence[float] | None = None
    threshold: float = THRESHOLD
    background: tuple[Unlabeled, ...] = ()

    def find_changed(self, values: np.ndarray) -> np.ndarray:
        """Return where `values` (any shape and dtype) mean change."""
        if self.changed_values is None:
            return values >= self.threshold
        return np.isin(values, self.changed_values, kind="sort")

    def count_pixels(self, statistics: MaskStatistics) -> tuple[int, int]:
        """Count the file's unchanged and changed pixels, without its background."""
        counts = np.array(list(statistics.value_counts.values()), int)
        is_changed = self.find_changed(np.array(list(statistics.value_counts)))
        return int(counts[~is_changed].sum()), int(counts[is_changed].sum())

    def decode(self, pixels: LabelPixels) -> np.ndarray:
        """Return label codes, shape (H, W), uint8: 0 for unchanged, 1 for changed, or an `Unlabeled` member."""
        codes = self.find_changed(pixels.values).astype(np.uint8)
        if pixels.status.any():
            codes = np.where(pixels.status == 0, codes, pixels.status)
            codes[np.isin(codes, self.background)] = 0
        return codes


@dataclass(frozen=True)
class KnownValues:
    """The label values of a public dataset. They apply to the files that contain no other value."""

    changed: Sequence[int] = ()
    unchanged: Sequence[int] = ()

    def covers(self, statistics: MaskStatistics) -> bool:
        known_values = {*self.changed, *(self.unchanged or (0,))}
        return bool(self.changed) and not statistics.is_lossy and statistics.value_counts.keys() <= known_values


def _format_values(statistics: MaskStatistics) -> str:
    values = [f"{value:g}" for value in sorted(statistics.value_counts)]
    return ", ".join(values if len(values) <= 8 else [*values[:6], "...", values[-1]])


def _create_listed_encoding(statistics: MaskStatistics, changed_values: Sequence[int]) -> MaskEncoding:
    """Apply `ingest.changed_values`. In a lossy file, each value counts as the nearest of them and 0."""
    if not statistics.is_lossy:
        return MaskEncoding(changed_values)
    unchanged_value = 255 if 0 in changed_values else 0
    nearest_values = [
        value
        for value in statistics.value_counts
        if min(abs(value - changed) for changed in changed_values) < abs(value - unchanged_value)
    ]
    return MaskEncoding(nearest_values)


class _EncodingInference:
    """Infers each file's encoding from its own values, its group's and the dataset's."""

    def __init__(self, groups: Mapping[GroupKey, Sequence[MaskStatistics]]) -> None:
        files = [statistics for group in groups.values() for statistics in group]
        self._values = set().union(*(statistics.nonzero_values for statistics in files))
        self._group_maxima = {
            key: max((value for statistics in group for value in statistics.value_counts), default=0)
            for key, group in groups.items()
        }
        stray_count = sum(statistics.count_pixels(2, MIN_BRIGHT_VALUE - 1) for statistics in files)
        bright_count = sum(statistics.count_pixels(MIN_BRIGHT_VALUE, 255) for statistics in files)
        self._has_bright_values = bright_count > 0
        self._has_few_strays = stray_count <= MAX_STRAY_RATIO * bright_count

    def infer(self, statistics: MaskStatistics, group_key: GroupKey) -> MaskEncoding:
        path, values = statistics.path, statistics.nonzero_values
        if len(statistics.colors) > 1:
            raise InputError(
                f"{path}: has {len(statistics.colors)} colors besides black, which fit no mask encoding; "
                "name them in ingest.class_names and ingest.class_colors"
            )
        if statistics.is_lossy and self._group_maxima[group_key] <= MAX_RINGING_VALUE:
            return MaskEncoding(threshold=1)
        if not statistics.is_lossy:
            if values in (set(), {255}):
                return MaskEncoding()
            # Any value other than 1 and 255 must be the only one in the dataset.
            if values == {1} or (len(self._values) == 1 and min(values) > 0):
                return MaskEncoding(threshold=min(values))
        if not self._can_threshold(statistics):
            raise InputError(f"{path}: its values ({_format_values(statistics)}) fit no known mask encoding; {REMEDY}")
        return MaskEncoding()

    def _can_threshold(self, statistics: MaskStatistics) -> bool:
        """Return whether the values between 0 and 255 are compression artifacts, soft edges or a few strays."""
        if not statistics.has_8_bit_values or not self._has_bright_values:
            return False
        has_many_values = len(statistics.value_counts) >= MIN_BLURRED_VALUE_COUNT
        if statistics.is_lossy or (has_many_values and statistics.count_pixels(MIN_BRIGHT_VALUE, 254)):
            return statistics.solid_gray_count <= MAX_SOLID_GRAY_FRACTION * statistics.value_counts.total()
        if statistics.solid_index_count > MAX_STRAY_COUNT:
            return False
        has_few_strays = self._has_few_strays or statistics.count_pixels(1, MIN_BRIGHT_VALUE - 1) <= MAX_STRAY_COUNT
        # A wide band of a single gray value is an outline that marks pixels to ignore, or a class.
        is_outline = len(statistics.nonzero_values - {255}) == 1 and statistics.wide_intermediate_count > 0
        return has_few_strays or (statistics.off_edge_count == 0 and not is_outline)


def _validate_change_values(groups: Mapping[GroupKey, Sequence[MaskStatistics]]) -> None:
    """Refuse a mix of 0/1 and 0/255 files, in which 255 may mark pixels to ignore.

    A mix is unambiguous between formats, or if a whole split of several files uses 255.
    """

    def select_files(group: Sequence[MaskStatistics], value: int) -> list[MaskStatistics]:
        return [file for file in group if file.nonzero_values == {value} and not (file.has_palette or file.is_lossy)]

    for (_, suffix), group in groups.items():
        files_with_255 = select_files(group, 255)
        compared_files = group
        if len(files_with_255) == 1:
            compared_files = [file for key, other_group in groups.items() if key[1] == suffix for file in other_group]
        if files_with_255 and (files_with_1 := select_files(compared_files, 1)):
            with_1, with_255 = files_with_1[0], files_with_255[0]
            raise InputError(
                f"{with_255.path}: its values ({_format_values(with_255)}) conflict with those of {with_1.path} "
                f"({_format_values(with_1)}); set ingest.ignore_values=[255] if 255 is unlabeled, "
                "or ingest.changed_values=[1,255] if both mean change"
            )


def _validate_nodata_tags(files: Sequence[MaskStatistics]) -> None:
    """Refuse a nodata tag on what appears to be the value of change."""
    values = set().union(*(statistics.nonzero_values for statistics in files if not statistics.is_lossy))
    for statistics in files:
        nodata = statistics.nodata
        is_suspect = nodata in (1, 255) and (nodata in values or not values) and not statistics.nonzero_values
        if is_suspect and statistics.count_unlabeled(Unlabeled.NODATA):
            raise InputError(
                f"{statistics.path}: has no change, but its only nonzero value ({nodata:g}) is tagged as nodata; "
                f"set ingest.changed_values=[{nodata:g}] if it means change, or else ingest.ignore_values=[{nodata:g}]"
            )


def _select_background(
    files: Sequence[MaskStatistics], encodings: Mapping[Path, MaskEncoding], settings: IngestSettings
) -> tuple[Unlabeled, ...]:
    """Select the kinds of unlabeled pixels that stand for unchanged ground, because their files have no other."""
    background = []
    for reason in (Unlabeled.TRANSPARENT, Unlabeled.NODATA) if settings.changed_values else (Unlabeled.TRANSPARENT,):
        unchanged_count = 0
        for statistics in files:
            encoding = encodings[statistics.path]
            if statistics.count_unlabeled(reason):
                # The faint values of a thresholded file are noise, and no evidence of an unchanged class.
                is_thresholded = encoding.changed_values is None or statistics.is_lossy
                unchanged_count += (
                    statistics.value_counts[0] if is_thresholded else encoding.count_pixels(statistics)[0]
                )
        if unchanged_count == 0:
            background.append(reason)
    return tuple(background)


def _validate_unchanged_pixels(files: Sequence[MaskStatistics], encodings: Mapping[Path, MaskEncoding]) -> None:
    """Refuse labels without unchanged pixels. A fully changed tile is ordinary if other tiles have some."""
    without_unchanged = []
    has_unchanged = False
    for statistics in files:
        encoding = encodings[statistics.path]
        unchanged_count, changed_count = encoding.count_pixels(statistics)
        if unchanged_count + statistics.count_unlabeled(*encoding.background):
            has_unchanged = True
        elif changed_count:
            is_mostly_unlabeled = statistics.count_unlabeled(Unlabeled.TRANSPARENT, Unlabeled.NODATA) > changed_count
            without_unchanged.append((statistics, is_mostly_unlabeled))
    for statistics, is_mostly_unlabeled in without_unchanged:
        if is_mostly_unlabeled or not has_unchanged:
            raise InputError(
                f"{statistics.path}: has no unchanged pixel; every pixel is nodata or has the value "
                f"{_format_values(statistics)}. To confirm which values mean change, set ingest.changed_values; "
                "nodata then counts as unchanged, unless a file with nodata also has unchanged pixels"
            )


def infer_encodings(
    files: Sequence[MaskStatistics],
    settings: IngestSettings,
    *,
    is_ground_truth: bool,
    known_values: KnownValues,
    splits: Mapping[Path, str | None],
) -> tuple[dict[Path, MaskEncoding], list[str]]:
    """Infer the encoding of every mask file of one layer of a dataset.

    Args:
        settings: Its `changed_values`, if set, replace the inference.
        is_ground_truth: Whether to refuse files without unchanged pixels.
        splits: The split of each file. Files of one split and format must agree on 0/1 or 0/255.

    Returns:
        The encoding of each file that has one, and the error messages.
    """
    encodings: dict[Path, MaskEncoding] = {}
    errors: list[str] = []
    groups: dict[GroupKey, list[MaskStatistics]] = defaultdict(list)
    for statistics in files:
        if settings.changed_values:
            encodings[statistics.path] = _create_listed_encoding(statistics, settings.changed_values)
        elif known_values.covers(statistics):
            encodings[statistics.path] = MaskEncoding(known_values.changed)
        else:
            groups[splits.get(statistics.path), statistics.path.suffix.lower()].append(statistics)
    inference = _EncodingInference(groups)
    with collect_errors(errors):
        _validate_change_values(groups)
    for group_key, group in groups.items():
        for statistics in group:
            with collect_errors(errors):
                encodings[statistics.path] = inference.infer(statistics, group_key)

    files = [statistics for statistics in files if statistics.path in encodings]
    background = _select_background(files, encodings, settings)
    encodings = {path: replace(encoding, background=background) for path, encoding in encodings.items()}
    if not settings.changed_values and not errors:
        with collect_errors(errors):
            _validate_nodata_tags(files)
            if is_ground_truth:
                _validate_unchanged_pixels(files, encodings)
    return encodings, errors
