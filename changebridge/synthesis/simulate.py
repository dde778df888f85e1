"""The simulate stage: renders post images for one image of any size, from a layout, a semantic map or a prompt."""

import logging
from itertools import batched, product
from pathlib import Path

import cv2
import numpy as np

from changebridge.bridge.conditioning import ADDED, REMOVED
from changebridge.bridge.model import Bridge, BridgeInputs
from changebridge.data.pair import Layers
from changebridge.data.raster.grid import Grid
from changebridge.data.raster.imagery import open_imagery
from changebridge.data.raster.labels import read_class_map, read_layout
from changebridge.data.raster.sliding_window import compute_window_offsets, create_blend_weights
from changebridge.data.raster.writing import create_raster, validate_new_image_path, validate_output_format
from changebridge.errors import InputError
from changebridge.nn.clip import ClipEncoder
from changebridge.settings import IngestSettings, Settings, SynthesisSettings
from changebridge.synthesis.bridge_inputs import build_text_inputs
from changebridge.synthesis.caption_model import CaptionModel
from changebridge.synthesis.composition.image_ops import to_uint8
from changebridge.synthesis.composition.instances import InstanceBank, Window
from changebridge.synthesis.composition.layout_filling import fill_layout
from changebridge.synthesis.composition.object_classes import (
    ARRANGEMENT_CANDIDATE_COUNT,
    compute_edge_energy,
    select_footprints,
)
from changebridge.synthesis.composition.simulation import FilledPriorSimulation
from changebridge.synthesis.domain_shift import warn_about_colors, warn_about_footprints
from changebridge.synthesis.generator import (
    GeneratorConfig,
    load_bridge,
    load_caption_model,
    load_instance_bank,
    read_generator_config,
)
from changebridge.utils.devices import resolve_device
from changebridge.utils.executors import create_progress_bar

logger = logging.getLogger(__name__)

# The image is held in memory, at about 40 bytes a pixel.
MAX_PIXEL_COUNT = 100_000_000
MAX_IMAGE_COUNT = 1000
# The compact network is fully convolutional, so its windows need not have the size of a training tile.
MAX_WINDOW_SIZE = 1024


def _crop_inputs(inputs: BridgeInputs, window: Window, tile_size: int, has_spatial_control: bool) -> BridgeInputs:
    """Crop `inputs` to `window`. An image smaller than `tile_size` is padded by reflection."""

    def crop_array(array: np.ndarray) -> np.ndarray:
        array = array[window]
        padding = [(0, tile_size - array.shape[0]), (0, tile_size - array.shape[1]), (0, 0)]
        return np.pad(array, padding[: array.ndim], "reflect")

    return BridgeInputs(
        reference_image=crop_array(inputs["reference_image"]),
        composite=crop_array(inputs["composite"]),
        inpaint_mask=crop_array(inputs["inpaint_mask"]),
        control=crop_array(inputs["control"]) if has_spatial_control else inputs["control"],
    )


def render_in_windows(
    bridge: Bridge, inputs: BridgeInputs, tile_size: int, settings: SynthesisSettings, rng: np.random.Generator
) -> np.ndarray:
    """Render an image of any size in overlapping windows, and blend them.

    Args:
        bridge: Renders each window that intersects the inpaint mask.
        inputs: The inputs of the full (H, W) image.
        tile_size: The windows' side length in pixels.
        settings: Supplies `batch`, `sampling_steps` and `eta`.
        rng: Supplies each window's seed. A bridge that draws footprints gets one seed, and so one style, for all.

    Returns:
        (H, W, 3) uint8. It equals the composite outside the inpaint mask.
    """
    inpaint_mask = inputs["inpaint_mask"]
    height, width = inpaint_mask.shape
    row_offsets = compute_window_offsets(max(height, tile_size), tile_size)
    column_offsets = compute_window_offsets(max(width, tile_size), tile_size)
    windows = [
        np.s_[top : top + tile_size, left : left + tile_size] for top, left in product(row_offsets, column_offsets)
    ]
    windows = [window for window in windows if inpaint_mask[window].any()]
    blend_weights = create_blend_weights(tile_size)[:height, :width, None]
    weighted_sum = np.zeros((height, width, 3), np.float32)
    weight_sum = np.zeros((height, width, 1), np.float32)
    shared_seed = int(rng.integers(2**63)) if bridge.settings.start == "filled" else None
    with create_progress_bar("simulating", len(windows)) as progress_bar:
        for batch in batched(windows, settings.batch, strict=False):
            batch_inputs = [_crop_inputs(inputs, window, tile_size, bridge.control_spec.is_spatial) for window in batch]
            seeds = rng.integers(2**63, size=len(batch)).tolist() if shared_seed is None else [shared_seed] * len(batch)
            images = bridge.sample_images(batch_inputs, seeds, settings.sampling_steps, settings.eta)
            for window, image in zip(batch, images, strict=True):
                weighted_sum[window] += image[:height, :width] * blend_weights
                weight_sum[window] += blend_weights
            progress_bar.update(len(batch))
    weighted_sum /= np.maximum(weight_sum, 1)
    return np.where(inpaint_mask[..., None], to_uint8(weighted_sum), inputs["composite"])


def _compute_window_size(bridge: Bridge, grid: Grid, tile_size: int) -> int:
    if not (bridge.is_compact and bridge.settings.start == "filled"):
        return tile_size
    window_size = min(max(grid.shape), MAX_WINDOW_SIZE)
    return window_size + -window_size % bridge.size_multiple


def _read_control_map(
    path: Path, grid: Grid, bridge: Bridge, config: GeneratorConfig, ingest_settings: IngestSettings
) -> np.ndarray:
    """Read a layout or a semantic map on `grid`, as indices into the bridge's palette, (H, W) uint8."""
    if bridge.control_spec.has_classes:
        palette = dict(zip(config.classes, map(tuple, bridge.palette.tolist()), strict=True))
        return read_class_map(path, grid, palette, ingest_settings)
    added_mask, removed_mask = read_layout(path, grid)
    if removed_mask.any() and bridge.settings.repaint == "tile" and "direction" not in config.labels:
        raise InputError(f"{path}: marks objects to remove, but the model's labels did not tell built from removed")
    return np.where(removed_mask, np.uint8(REMOVED), added_mask * np.uint8(ADDED))


def _validate_classes(path: Path, control_map: np.ndarray, instance_bank: InstanceBank, class_names: list[str]) -> None:
    for class_id in np.unique(control_map[control_map > 0]).tolist():
        if class_id not in instance_bank.instances_by_class:
            raise InputError(f"{path}: asks for {class_names[class_id]}, which the model never saw")


def _sample_caption_map(
    caption_model: CaptionModel, caption: str, layers: Layers, rng: np.random.Generator
) -> np.ndarray:
    """Return a control map for `caption`, (H, W) uint8. It covers one tile, in the part of the image that it names."""
    height, width = layers["valid"].shape
    arrangements = caption_model.sample_arrangements(caption, ARRANGEMENT_CANDIDATE_COUNT, rng)
    size = min(arrangements[0].shape[-1], height, width)
    left, top = (caption_model.predict_position(caption) * (width - size, height - size)).round().astype(int)
    window = np.s_[top : top + size, left : left + size]
    class_maps = [cv2.resize(post_map, (size, size), interpolation=cv2.INTER_NEAREST) for _, post_map in arrangements]
    index = select_footprints([class_map > 0 for class_map in class_maps], compute_edge_energy(layers["pre"][window]))
    removed_area, added_area = np.count_nonzero(arrangements[index], axis=(1, 2))
    if removed_area > added_area:
        logger.warning("A caption cannot locate the objects to remove, so none are removed; mark them in a --layout")
    control_map = np.zeros((height, width), np.uint8)
    control_map[window] = class_maps[index]
    return control_map * layers["valid"]


def _compose_pasted_inputs(
    bridge: Bridge, layers: Layers, control_map: np.ndarray, instance_bank: InstanceBank, rng: np.random.Generator
) -> BridgeInputs:
    composite, modified_mask = fill_layout(layers["pre"], control_map, instance_bank, rng)
    inpaint_mask = layers["valid"]
    if bridge.settings.repaint == "changes":
        inpaint_mask = inpaint_mask & modified_mask
        if not instance_bank.is_semantic:
            # This bridge is conditioned on the objects present, so a removed object's ground is plain background.
            control_map = control_map * (control_map == ADDED)
    return BridgeInputs(
        reference_image=layers["pre"], composite=composite, inpaint_mask=inpaint_mask, control=control_map
    )


def _write_image(path: Path, image: np.ndarray, valid_mask: np.ndarray, grid: Grid) -> None:
    """Write `image`, (H, W, 3) uint8, with an alpha band if any pixel of `valid_mask` is false."""
    if not valid_mask.all():
        image = np.dstack([image * valid_mask[..., None], valid_mask * np.uint8(255)])
    with create_raster(path, grid, image.shape[2]) as dataset:
        dataset.write(image.transpose(2, 0, 1))


def _list_output_paths(output_path: Path, image_count: int) -> list[Path]:
    if not 1 <= image_count <= MAX_IMAGE_COUNT:
        raise InputError(f"count must be at least 1 and at most {MAX_IMAGE_COUNT:,}, found {image_count:,}")
    if image_count == 1:
        return [output_path]
    return [output_path.parent / f"{output_path.stem}-{index + 1}{output_path.suffix}" for index in range(image_count)]


def simulate(
    pre: str | Path,
    model: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    layout: str | Path | None = None,
    semantic: str | Path | None = None,
    text: str | None = None,
    count: int = 1,
    device: str | None = None,
) -> list[Path]:
    """Render post images for one pre image. Give exactly one control, the one that `model` was trained with.

    Args:
        pre: An image of at most `MAX_PIXEL_COUNT` pixels. It is read with the model's bands and value range.
        model: A generator from `train` that has a bridge.
        out: A new .png or .tif file. For `count` > 1, "-1", "-2" and so on are inserted before its suffix.
        settings: Supplies `seed` and the `synthesis` section. `ingest.bands` and `ingest.stretch` override the model's.
        layout: A mask or polygons of the objects to add. Pure red marks objects to remove.
        semantic: A map of the post classes. Class 0 means no change.
        text: A caption of the change. A text model that was trained with masks also accepts its layout or map.
        count: The number of images, each from its own seed.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        The paths of the images, which are 8-bit RGB on the grid of `pre`.

    Raises:
        InputError: The control does not fit the model or the image, a limit is exceeded, or an output exists.
    """
    settings = settings or Settings()
    model_directory = Path(model)
    output_paths = _list_output_paths(Path(out), count)
    for output_path in output_paths:
        validate_new_image_path(output_path)
    control_arguments = {"layout": layout, "semantic": semantic, "text": text and text.strip()}
    given_controls = [name for name, value in control_arguments.items() if value]
    if len(given_controls) != 1:
        raise InputError("give one control: --layout FILE, --semantic FILE or --text TEXT")
    config = read_generator_config(model_directory)
    bridge = load_bridge(model_directory, config, resolve_device(device))
    caption_model = load_caption_model(model_directory, config)
    model_controls = ["text", bridge.settings.control] if caption_model else [bridge.settings.control]
    if given_controls[0] not in model_controls:
        options = " or ".join(f"--{control}" for control in model_controls)
        raise InputError(f"{model}: is controlled by {options}, not --{given_controls[0]}")
    caption = control_arguments["text"]
    if caption_model and caption:
        caption_model.validate_caption(str(caption))

    with open_imagery({"pre": Path(pre)}, config.preprocessing, settings.ingest) as imagery:
        grid = imagery.grid
        if grid.height * grid.width > MAX_PIXEL_COUNT:
            raise InputError(f"{pre}: {grid.width}x{grid.height} px is past simulate's limit of {MAX_PIXEL_COUNT:,} px")
        validate_output_format(Path(out), grid)
        layers = imagery.read()
    simulation = None
    if bridge.control_spec.is_spatial:
        instance_bank = load_instance_bank(model_directory, config, bridge.control_spec.has_classes)
        if bridge.settings.start == "filled":
            simulation = FilledPriorSimulation(instance_bank, config.classes)
        warn_about_colors(layers, instance_bank)
    else:
        text_encoder = ClipEncoder(bridge.settings.text_encoder, bridge.device)
        [embedding] = text_encoder.encode_text([str(text)], bridge.conditioning.text_token_count)
        inputs = build_text_inputs(layers, embedding)
    if control_path := layout or semantic:
        control_map = _read_control_map(Path(control_path), grid, bridge, config, settings.ingest) * layers["valid"]
        if instance_bank.is_semantic:
            _validate_classes(Path(control_path), control_map, instance_bank, config.classes)
        warn_about_footprints(control_map, instance_bank)

    for image_index, output_path in enumerate(output_paths):
        rng = np.random.default_rng((settings.seed, image_index))
        if caption_model and caption:
            control_map = _sample_caption_map(caption_model, str(caption), layers, rng)
        if simulation:
            inputs = simulation.build_inputs(layers, control_map, rng)
        elif bridge.control_spec.is_spatial:
            inputs = _compose_pasted_inputs(bridge, layers, control_map, instance_bank, rng)
        image = render_in_windows(
            bridge, inputs, _compute_window_size(bridge, grid, config.tile), settings.synthesis, rng
        )
        if simulation:
            image = simulation.postprocess_image(image, inputs)
        _write_image(output_path, image, layers["valid"], grid)
    return output_paths
