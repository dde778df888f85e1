"""The detect stage: a change map for a pair of images of any size, or for two directories of them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rasterio.windows import Window

from cd_eval.detection_writers import (
    StripWriter,
    get_auxiliary_path,
    is_png_path,
    open_label_writer,
    open_overlay_writer,
    open_polygon_writer,
    open_probability_writer,
)
from cd_eval.detectors.custom import is_class_reference
from cd_eval.inference import DEFAULT_THRESHOLD, TrainedDetector, decode_logits, load_detector, validate_threshold
from cd_eval.polygons import validate_polygon_grid
from changebridge.data.pair import CLASS_MAPS, Layers
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.imagery import ImageryReader, open_imagery
from changebridge.data.raster.vector_writing import VECTOR_FORMATS, is_vector_path, list_sidecar_paths
from changebridge.data.raster.writing import validate_output_format
from changebridge.data.sources.discovery import Scene, match_files
from changebridge.errors import InputError, collect_errors, raise_if_errors
from changebridge.nn.folding import fold_batch_norms
from changebridge.settings import IngestSettings, Settings
from changebridge.utils.executors import create_progress_bar
from changebridge.utils.filesystem import hash_file, hash_json
from changebridge.utils.output_directory import lock_output_directory, validate_output_directory
from changebridge.utils.outputs import validate_output_file

ALGORITHM_VERSION = 2
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (*TIFF_SUFFIXES, ".png")


class _Output(NamedTuple):
    path: Path
    open_writer: Callable[[Path, Grid], AbstractContextManager[StripWriter]]


class _OutputPaths(NamedTuple):
    """The output arguments of `detect`: all files, or all directories."""

    out: Path
    overlay: Path | None
    probability: Path | None


@dataclass(frozen=True)
class _DetectionJob:
    detector: TrainedDetector
    ingest_settings: IngestSettings
    threshold: float

    @property
    def class_layers(self) -> tuple[str, ...]:
        return CLASS_MAPS if self.detector.config.classes else ()

    def open_scene(self, scene: Scene) -> AbstractContextManager[ImageryReader]:
        return open_imagery(scene.files, self.detector.config.preprocessing, self.ingest_settings)

    def read_grid(self, scene: Scene) -> Grid:
        """Validate the headers of a scene's files, and return the grid of its outputs."""
        with self.open_scene(scene) as imagery:
            return imagery.grid

    def run(self, scene: Scene, outputs: Iterable[_Output]) -> None:
        """Predict a scene once, and stream the result to all `outputs`. The first output appears last."""
        with self.open_scene(scene) as imagery, ExitStack() as stack:
            grid = imagery.grid

            def read_rows(rows: slice) -> Layers:
                return imagery.read(Window.from_slices(rows, (0, grid.width)))

            writers = [stack.enter_context(output.open_writer(output.path, grid)) for output in outputs]
            with create_progress_bar(f"{scene.files['post'].name}: detecting", grid.height) as progress_bar:
                for strip in self.detector.iterate_strips(read_rows, *grid.shape):
                    valid = strip.layers["valid"]
                    labels = {
                        name: layer * valid for name, layer in decode_logits(strip.logits, self.threshold).items()
                    }
                    for write_strip in writers:
                        write_strip(strip, labels)
                    progress_bar.update(len(valid))

    def build_cache_key(self, scenes: list[Scene]) -> dict[str, Any]:
        """Return what a directory of outputs depends on, in the layout of release 0.4.0."""
        config = self.detector.config
        value_range = self.ingest_settings.stretch or config.preprocessing.value_range
        return {
            "model": config.files,
            "images": hash_json([[scene.name, *map(hash_file, scene.files.values())] for scene in scenes]),
            "bands": self.ingest_settings.bands or config.preprocessing.bands,
            "stretch": {"low": value_range[0], "high": value_range[1]} if value_range else None,
            "threshold": None if self.threshold == DEFAULT_THRESHOLD else self.threshold,
        }


def _validate_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path}: expected a file name that ends in {', '.join(suffixes)}")


def _validate_distinct_paths(paths: Iterable[Path]) -> None:
    resolved_paths = set()
    for path in paths:
        if path.resolve() in resolved_paths:
            raise InputError(f"{path}: is the path of two outputs; give each its own")
        resolved_paths.add(path.resolve())


def _detect_files(job: _DetectionJob, scene: Scene, paths: _OutputPaths, replace_stale: bool) -> None:
    grid = job.read_grid(scene)
    _validate_suffix(paths.out, (*IMAGE_SUFFIXES, *VECTOR_FORMATS))
    if is_vector_path(paths.out):
        validate_polygon_grid(paths.out, grid)
        outputs = [_Output(paths.out, open_polygon_writer)]
        sidecar_paths = list_sidecar_paths(paths.out)
        raster_suffix = ".tif"
    else:
        validate_output_format(paths.out, grid)
        outputs = [_Output(paths.out, partial(open_label_writer, "mask"))]
        sidecar_paths = []
        raster_suffix = paths.out.suffix
    for layer in job.class_layers:
        class_map_path = paths.out.with_name(f"{paths.out.stem}-{layer}{raster_suffix}")
        outputs.append(_Output(class_map_path, partial(open_label_writer, layer)))
    if paths.probability:
        _validate_suffix(paths.probability, TIFF_SUFFIXES)
        outputs.append(_Output(paths.probability, open_probability_writer))
    if paths.overlay:
        _validate_suffix(paths.overlay, IMAGE_SUFFIXES)
        outputs.append(_Output(paths.overlay, open_overlay_writer))
        if is_png_path(paths.overlay) and grid.is_georeferenced:
            sidecar_paths.append(get_auxiliary_path(paths.overlay))

    all_paths = [output.path for output in outputs] + sidecar_paths
    _validate_distinct_paths(all_paths)
    for path in all_paths:
        validate_output_file(path, scene.files.values(), replace=replace_stale)
    job.run(scene, outputs)


def _list_scene_outputs(job: _DetectionJob, scene: Scene, directories: _OutputPaths) -> list[_Output]:
    is_tiff = job.read_grid(scene).is_georeferenced or scene.files["pre"].suffix.lower() in TIFF_SUFFIXES
    file_name = f"{scene.name}.tif" if is_tiff else f"{scene.name}.png"
    outputs = [_Output(directories.out / file_name, partial(open_label_writer, "mask"))]
    for layer in job.class_layers:
        outputs.append(_Output(directories.out / layer / file_name, partial(open_label_writer, layer)))
    if directories.probability:
        outputs.append(_Output(directories.probability / f"{scene.name}.tif", open_probability_writer))
    if directories.overlay:
        outputs.append(_Output(directories.overlay / f"{scene.name}.png", open_overlay_writer))
    return outputs


def _detect_directories(
    job: _DetectionJob, scenes: list[Scene], inputs: list[Path], directories: _OutputPaths, replace_stale: bool
) -> None:
    if is_vector_path(directories.out):
        raise InputError(f"{directories.out}: polygons need two files as input; mosaic each date with gdalbuildvrt")
    _validate_distinct_paths(filter(None, directories))
    all_output_types = ("set of masks", "set of overlays", "set of probability rasters")
    output_types = {path: name for path, name in zip(directories, all_output_types, strict=True) if path}
    for directory, output_type in output_types.items():
        validate_output_directory(directory, output_type, inputs)
        for input_directory in inputs:
            if directory.resolve().is_relative_to(input_directory.resolve()):
                raise InputError(f"{directory}: is inside the input {input_directory}; choose another directory")
    errors: list[str] = []
    scene_outputs = []
    for scene in scenes:
        with collect_errors(errors):
            scene_outputs.append(_list_scene_outputs(job, scene, directories))
    raise_if_errors(errors)

    cache_key = job.build_cache_key(scenes)
    with ExitStack() as stack:
        for directory, output_type in output_types.items():
            stack.enter_context(lock_output_directory(directory, output_type, cache_key, replace_stale))
        progress_bar = stack.enter_context(create_progress_bar("detecting", len(scenes)))
        for scene, outputs in zip(scenes, scene_outputs, strict=True):
            if missing_outputs := [output for output in outputs if not output.path.exists()]:
                with collect_errors(errors):
                    job.run(scene, missing_outputs)
            progress_bar.update()
        raise_if_errors(errors)


def detect(
    pre: str | Path,
    post: str | Path,
    model: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    overlay: str | Path | None = None,
    probability: str | Path | None = None,
    threshold: float = DEFAULT_THRESHOLD,
    replace_stale: bool = False,
    device: str | None = None,
) -> Path:
    """Detect change. The outputs are files if the inputs are files, and directories if they are directories.

    Args:
        pre: The earlier image, or a directory of images.
        post: The later image, or a directory of images with the same names.
        model: A directory from `train_detector`, or an `augment` run.
        out: The mask (.tif or .png), or the polygons (.gpkg, .geojson or .shp).
        settings: `ingest.bands` and `ingest.stretch`, where set, override the model's preprocessing.
        overlay: Also write the post image with change in red (.tif or .png).
        probability: Also write the change probability (.tif).
        threshold: A pixel has changed if its probability exceeds this.
        replace_stale: Replace the unedited outputs of an earlier run.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        `out`.

    Raises:
        InputError: An input is unreadable or in other units than the model's, or an output may not be written.
    """
    validate_threshold(threshold)
    pre, post = Path(pre), Path(post)
    paths = _OutputPaths(Path(out), Path(overlay) if overlay else None, Path(probability) if probability else None)
    detector = load_detector(model, device=device)
    if not is_class_reference(detector.config.detector.name):  # A user's detector may read its layers' attributes.
        fold_batch_norms(detector)
    job = _DetectionJob(detector, (settings or Settings()).ingest, threshold)
    scenes = match_files({"pre": pre, "post": post})
    if pre.is_dir():
        _detect_directories(job, scenes, [pre, post], paths, replace_stale)
    else:
        _detect_files(job, scenes[0], paths, replace_stale)
    return paths.out
