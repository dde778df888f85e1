"""The score stage: predicted masks or polygons from any source, against labels."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cd_eval.metrics.confusion import ConfusionMatrix
from changebridge.data.raster.alignment import select_reference_grid
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.io import open_raster, read_grid
from changebridge.data.raster.labels import MaskSet, map_collecting_errors
from changebridge.data.raster.vectors import PolygonLayer, PolygonRasterizer, is_vector_file, read_polygons
from changebridge.data.sources.discovery import Scene, match_files
from changebridge.errors import InputError, raise_if_errors
from changebridge.settings import Settings

WINDOW_ROW_COUNT = 512

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SceneScorer:
    predictions: MaskSet
    labels: MaskSet
    grid: Grid | None
    labeled_area: PolygonLayer | None

    def is_readable(self, scene: Scene) -> bool:
        return self.labels.is_readable(scene.files["labels"]) and self.predictions.is_readable(
            scene.files["predictions"]
        )

    def _select_grid(self, scene: Scene) -> Grid:
        """Prefer the grid that the user gave, then that of the labels, then that of the prediction."""
        if self.grid:
            return self.grid
        raster_paths = [
            scene.files[role] for role in ("labels", "predictions") if not is_vector_file(scene.files[role])
        ]
        if not raster_paths:
            raise InputError(
                f"{scene.files['labels']}: both files are polygons, so there are no pixels to count; "
                "pass one of the images as --grid"
            )
        with ExitStack() as stack:
            return select_reference_grid([stack.enter_context(open_raster(path)) for path in raster_paths])

    def count_pixels(self, scene: Scene) -> tuple[ConfusionMatrix, int]:
        """Return the confusion matrix, and the number of labeled pixels at which the prediction has no data."""
        grid = self._select_grid(scene)
        area = PolygonRasterizer(self.labeled_area, grid) if self.labeled_area else None
        matrices = []
        unpredicted_count = 0
        with (
            self.predictions.open(scene.files["predictions"], grid) as read_prediction,
            self.labels.open(scene.files["labels"], grid) as read_ground_truth,
        ):
            for window in grid.iterate_row_windows(WINDOW_ROW_COUNT):
                prediction, is_predicted = read_prediction(window)
                ground_truth, is_labeled = read_ground_truth(window)
                if area:
                    is_labeled &= area.rasterize(window) > 0
                matrices.append(ConfusionMatrix.from_masks(prediction, ground_truth, is_labeled))
                unpredicted_count += int(np.count_nonzero(is_labeled & ~is_predicted))
        return ConfusionMatrix.from_sum(matrices), unpredicted_count


def score(
    predictions: str | Path,
    labels: str | Path,
    settings: Settings | None = None,
    *,
    grid: str | Path | None = None,
    labeled_area: str | Path | None = None,
) -> dict[str, float]:
    """Score predictions over all labeled pixels. Where a prediction has no data, it counts as unchanged.

    Args:
        predictions: A mask, a polygon file, or a directory of masks.
        labels: The ground truth: a file, or a directory with the same file names.
        settings: `ingest.changed_values` and `ingest.ignore_values` apply to `labels`.
        grid: A raster whose pixels are counted. By default, those of `labels`, or else of `predictions`.
        labeled_area: A polygon file. Pixels outside its polygons are not counted.

    Returns:
        `precision`, `recall`, `f1`, `iou` and `oa` of the change class, in percent.

    Raises:
        InputError: Files are unpaired, unreadable or cannot be aligned, or no pixel is labeled.
    """
    scenes = match_files({"predictions": Path(predictions), "labels": Path(labels)})
    scorer = _SceneScorer(
        MaskSet([scene.files["predictions"] for scene in scenes], is_ground_truth=False),
        MaskSet([scene.files["labels"] for scene in scenes], (settings or Settings()).ingest),
        read_grid(Path(grid)) if grid else None,
        read_polygons(Path(labeled_area)) if labeled_area else None,
    )
    errors = [*scorer.predictions.errors, *scorer.labels.errors]
    readable_scenes = list(filter(scorer.is_readable, scenes))
    results = [result for _, result in map_collecting_errors(scorer.count_pixels, readable_scenes, "scoring", errors)]
    raise_if_errors(sorted(errors))

    total = ConfusionMatrix.from_sum(matrix for matrix, _ in results)
    if sum(total) == 0:
        raise InputError(f"{labels}: has no labeled pixel in the area to score")
    if unpredicted_count := sum(count for _, count in results):
        logger.warning(
            f"{predictions}: has no data at {unpredicted_count:,} of {sum(total):,} labeled pixels; "
            "they count as predicted unchanged"
        )
    return total.compute_metrics()
