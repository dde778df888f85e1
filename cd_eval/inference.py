"""Loads a trained detector, and runs it on batches of tiles or on images of any size."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from cd_eval.detector_config import DetectorConfig, find_detector_directory, read_detector_config, read_detector_weights
from cd_eval.detectors import Detector, build_detector
from cd_eval.detectors.custom import check_detector_is_trusted
from changebridge.data.pair import CLASS_MAPS, DATES, Layers
from changebridge.data.raster.sliding_window import compute_window_offsets, create_blend_weights, pad_to_size
from changebridge.errors import InputError
from changebridge.utils.devices import (
    autocast,
    get_module_device,
    limit_torch_threads,
    move_to_device,
    normalize_images,
    resolve_device,
    stack_to_tensor,
)

BATCH_SIZE = 4
ACCELERATOR_BATCH_PIXELS = 16 * 256**2
# In pixels, for a fully convolutional detector. Both are multiples of its stride.
LARGE_WINDOW_SIZE = 512
LARGE_WINDOW_OVERLAP = 32
DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class PredictedStrip:
    """The final prediction for some full-width rows of an image.

    Attributes:
        top: The index of the first row.
        layers: `pre` and `post`, (H, W, 3) uint8, and `valid`, (H, W) bool.
        logits: (C, H, W) float32, with the channels of `Detector.predict_logits`. Meaningful only where valid.
    """

    top: int
    layers: Layers
    logits: np.ndarray

    def compute_probability(self) -> np.ndarray:
        """Return the change probability, (H, W) float32 in [0, 1]."""
        return torch.from_numpy(self.logits[0]).sigmoid().numpy()


class TrainedDetector(nn.Module):
    """A detector and its config. Call it on two arrays to get a change mask.

    Attributes:
        network: The `Detector`, which takes normalized tensors.
        config: How it was trained.
    """

    def __init__(self, network: Detector, config: DetectorConfig) -> None:
        super().__init__()
        self.network = network
        self.config = config

    def predict_logits(self, pre: Tensor, post: Tensor) -> Tensor:
        """Call `Detector.predict_logits` of the network."""
        return self.network.predict_logits(pre, post)

    def _predict_windows(self, windows: list[Layers], batch_size: int) -> Iterator[np.ndarray]:
        """Return each window's logits. On a CPU, one batch for each thread is faster than all threads on one batch."""
        batches, predict = list(batched(windows, batch_size, strict=False)), partial(predict_logits, self)
        thread_count = torch.get_num_threads()
        # Other detectors may sample noise or call another process, which is not thread-safe.
        is_thread_safe = self.network.is_fully_convolutional and get_module_device(self).type == "cpu"
        if not (is_thread_safe and 1 < thread_count <= len(batches)):
            return chain.from_iterable(map(predict, batches))
        with limit_torch_threads(), ThreadPoolExecutor(thread_count) as executor:
            return chain.from_iterable(list(executor.map(predict, batches)))

    def iterate_strips(self, read_rows: Callable[[slice], Layers], height: int, width: int) -> Iterator[PredictedStrip]:
        """Predict with overlapping windows, from top to bottom, holding only one row of windows in memory.

        Args:
            read_rows: Returns `pre` and `post`, (H, W, 3) uint8, and `valid`, (H, W) bool, for a range of rows.
            height: The height of the image in pixels.
            width: Its width.
        """
        tile_size, overlap = self.config.tile, None
        batch_size = get_batch_size(tile_size, get_module_device(self))
        if self.network.is_fully_convolutional and tile_size <= LARGE_WINDOW_SIZE <= min(height, width):
            batch_size = max(batch_size * tile_size**2 // LARGE_WINDOW_SIZE**2, 1)
            tile_size, overlap = LARGE_WINDOW_SIZE, LARGE_WINDOW_OVERLAP
        blend_weights = create_blend_weights(tile_size, overlap)
        row_offsets = compute_window_offsets(height, tile_size, overlap)
        window_columns = [slice(left, left + tile_size) for left in compute_window_offsets(width, tile_size, overlap)]
        class_channel_count = 2 * max(len(self.config.classes) - 1, 0)
        # The weighted sum of each logit channel, and in the last channel the sum of the weights.
        sums = np.zeros((class_channel_count + 2, tile_size, max(width, tile_size)), np.float32)

        for top, next_top in zip(row_offsets, [*row_offsets[1:], height], strict=True):
            strip = read_rows(slice(top, min(top + tile_size, height)))
            valid_columns = [columns for columns in window_columns if strip["valid"][:, columns].any()]
            windows = [
                {date: pad_to_size(strip[date][:, columns], tile_size) for date in DATES} for columns in valid_columns
            ]
            for columns, logits in zip(valid_columns, self._predict_windows(windows, batch_size), strict=True):
                sums[:-1, :, columns] += logits * blend_weights
                sums[-1, :, columns] += blend_weights

            # No later window overlaps the rows above `next_top`.
            row_count = next_top - top
            final_sums = sums[:, :row_count, :width]
            mean_logits = final_sums[:-1] / np.maximum(final_sums[-1], np.finfo(np.float32).tiny)
            yield PredictedStrip(top, {name: pixels[:row_count] for name, pixels in strip.items()}, mean_logits)
            sums = np.roll(sums, -row_count, axis=1)
            sums[:, -row_count:] = 0

    def predict_probability(self, pre: ArrayLike, post: ArrayLike) -> np.ndarray:
        """Predict the change probability, (H, W) float32 in [0, 1]. The arguments are those of `forward`."""
        return np.concatenate([strip.compute_probability() for strip in self._iterate_array_strips(pre, post)])

    def forward(self, pre: ArrayLike, post: ArrayLike, threshold: float = DEFAULT_THRESHOLD) -> np.ndarray:
        """Predict change between two images of any size.

        Args:
            pre: The earlier image, (H, W, 3) uint8 RGB.
            post: The later image, with the same shape and dtype.
            threshold: A pixel has changed if its probability exceeds this.

        Returns:
            The change mask, (H, W) bool.
        """
        validate_threshold(threshold)
        strips = self._iterate_array_strips(pre, post)
        return np.concatenate([decode_logits(strip.logits, threshold)["mask"] for strip in strips])

    def _iterate_array_strips(self, pre: ArrayLike, post: ArrayLike) -> Iterator[PredictedStrip]:
        layers = {"pre": np.asarray(pre), "post": np.asarray(post)}
        for date, image in layers.items():
            if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
                raise InputError(
                    f"{date}: has shape {image.shape} and dtype {image.dtype}, expected (height, width, 3) uint8 RGB; "
                    "cd_eval.detect reads rasters of other types"
                )
        if layers["post"].shape != layers["pre"].shape:
            raise InputError(f"post: has shape {layers['post'].shape}, expected that of pre, {layers['pre'].shape}")
        height, width = layers["pre"].shape[:2]
        layers["valid"] = np.ones((height, width), bool)
        return self.iterate_strips(lambda rows: {name: pixels[rows] for name, pixels in layers.items()}, height, width)


def load_weights(network: Detector, state_dict: Mapping[str, Tensor], directory: Path) -> None:
    """Load the `state_dict` from the model `directory`, and raise `InputError` if it does not fit `network`."""
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{directory}: its weights do not fit the detector class ({cause:.200})") from error


def load_detector(model: str | Path, *, device: str | None = None) -> TrainedDetector:
    """Load a detector in eval mode. It predicts on the device that its weights are on, also after `.to()`.

    Args:
        model: A directory from `train_detector`, or an `augment` run.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Raises:
        InputError: The model is incomplete or damaged, or needs a custom class that the user has not named.
    """
    directory = find_detector_directory(model)
    config = read_detector_config(directory)
    check_detector_is_trusted(config.detector.name, directory)
    network = build_detector(config.detector.model_copy(update={"pretrained": False}), len(config.classes))
    load_weights(network, read_detector_weights(directory, config), directory)
    move_to_device(network, resolve_device(device))
    return TrainedDetector(network, config).eval()


def get_batch_size(tile_size: int, device: torch.device) -> int:
    """Return the number of tiles of `tile_size` px to predict at once on `device`."""
    if device.type == "cpu":
        return BATCH_SIZE
    return max(ACCELERATOR_BATCH_PIXELS // tile_size**2, BATCH_SIZE)


def predict_logits(detector: Detector | TrainedDetector, batch: Sequence[Layers]) -> np.ndarray:
    """Map pairs with `pre` and `post` layers, (H, W, 3) uint8, to logits, (B, C, H, W) float32."""
    device = get_module_device(detector)
    pre, post = (normalize_images(stack_to_tensor([layers[date] for layers in batch], device)) for date in DATES)
    with torch.inference_mode(), autocast(device):
        logits = detector.predict_logits(pre, post)
    return logits.float().cpu().numpy()


def validate_threshold(threshold: float) -> None:
    """Raise `InputError` unless `threshold` is a probability strictly between 0 and 1."""
    if not 0 < threshold < 1:
        raise InputError(f"threshold is {threshold}, expected a probability above 0 and below 1")


def decode_logits(logits: np.ndarray, threshold: float = DEFAULT_THRESHOLD) -> Layers:
    """Convert one pair's logits, (C, H, W), to labels.

    Returns:
        `mask`, (H, W) bool, true where the probability exceeds `threshold`. If C > 1, also both class maps,
        (H, W) uint8. As in SECOND, unchanged pixels have class 0.
    """
    layers = {"mask": logits[0] > math.log(threshold / (1 - threshold))}
    if len(logits) > 1:
        for name, class_logits in zip(CLASS_MAPS, np.split(logits[1:], 2), strict=True):
            layers[name] = (class_logits.argmax(axis=0) + 1).astype(np.uint8) * layers["mask"]
    return layers
