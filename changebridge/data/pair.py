"""A pair in memory, and as the members of a WebDataset sample."""

import json
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import cv2
import imagecodecs
import numpy as np

DATES = ("pre", "post")
# Boolean in memory, 0 or 255 on disk.
MASKS = ("mask", "valid", "built", "removed")
CLASS_MAPS = ("pre_classes", "post_classes")
# The directory of each layer in the layout that other change-detection tools read.
LAYER_DIRECTORIES = {"pre": "A", "post": "B", "mask": "label", "valid": "valid_pixels"}
JPEG_QUALITY = 88
# The PNGs of an empty mask and of an all-valid layer are smaller than this, and recur in many pairs.
MAX_CACHED_PNG_BYTES = 600
# The metadata key that lists the layers stored only to give all samples the same members.
PLACEHOLDERS_KEY = "placeholders"

# Arrays by layer name. `DATES`: (H, W, 3) uint8 RGB. `MASKS`: (H, W) bool. `CLASS_MAPS`: (H, W) uint8 class indices.
Layers = dict[str, np.ndarray]


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image, an (H, W) uint8 array, or an (H, W) bool mask as 0 and 255."""
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".png", pixels)
    return encoded.tobytes()


def encode_uncompressed_png(image: np.ndarray) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image. On aerial imagery it is a quarter larger, and decodes ten times as fast."""
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(image), level=0, filter=imagecodecs.PNG.FILTER.NONE))


def encode_jpeg(image: np.ndarray, quality: int = JPEG_QUALITY) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image with loss. The layers of a pair are never stored this way."""
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return encoded.tobytes()


def decode_layer(name: str, png: bytes) -> np.ndarray:
    """Decode the layer `name` to the shape and dtype that `Layers` specifies."""
    if len(png) <= MAX_CACHED_PNG_BYTES:
        return _decode_png_cached(name, png).copy()
    return _decode_png(name, png)


def _decode_png(name: str, png: bytes) -> np.ndarray:
    try:
        pixels = imagecodecs.png_decode(png)  # About twice as fast as OpenCV and Pillow.
    except (ValueError, imagecodecs.PngError) as error:
        raise ValueError(f"layer {name!r} is not a readable PNG") from error
    return pixels > 0 if name in MASKS else pixels


_decode_png_cached = lru_cache(16)(_decode_png)


def get_valid_mask(layers: Layers) -> np.ndarray:
    """Return the (H, W) bool mask of the pixels that count in losses and scores: all, if there is no `valid` layer."""
    return layers["valid"] if "valid" in layers else np.ones(layers["pre"].shape[:2], bool)


@cache
def _encode_constant_png(shape: tuple[int, ...], value: int) -> bytes:
    return encode_png(np.full(shape, value, np.uint8))


@dataclass
class Pair:
    """One sample of a store.

    Attributes:
        key: Its unique name in the store.
        layers: Its images and labels.
        metadata: Its JSON fields.
        rejected: A JPEG of pre, label and post of the first candidate that the quality filter rejected for this
            pair. It is input to `write_store`; `Store.read_rejected` reads it back.
    """

    key: str
    layers: Layers
    metadata: dict[str, Any] = field(default_factory=dict)
    rejected: bytes | None = None

    def to_tar_members(self, required_layers: Collection[str] = (), compress_images: bool = True) -> dict[str, bytes]:
        """Encode the pair as contents by member suffix.

        Args:
            required_layers: Layers to write even if the pair lacks them: `valid` as all valid, and any other as a
                black placeholder.
            compress_images: Whether to compress `pre` and `post`. Labels are always compressed.
        """
        members = {
            f"{name}.png": encode_png(pixels)
            if compress_images or name not in DATES
            else encode_uncompressed_png(pixels)
            for name, pixels in self.layers.items()
        }
        image_shape = self.layers["pre"].shape
        missing_layers = sorted(set(required_layers) - self.layers.keys())
        for name in missing_layers:
            shape = image_shape if name in DATES else image_shape[:2]
            members[f"{name}.png"] = _encode_constant_png(shape, 255 if name == "valid" else 0)
        metadata = dict(self.metadata)
        if placeholders := [name for name in missing_layers if name != "valid"]:
            metadata[PLACEHOLDERS_KEY] = placeholders
        return {"json": json.dumps(metadata, sort_keys=True).encode(), **members}

    @classmethod
    def from_tar_members(cls, key: str, members: Mapping[str, bytes]) -> Pair:
        """Decode contents by member suffix, omitting placeholders and a `valid` layer that excludes no pixel."""
        metadata = json.loads(members["json"])
        placeholders = metadata.pop(PLACEHOLDERS_KEY, ())
        names = [suffix.removesuffix(".png") for suffix in members if suffix.endswith(".png")]
        layers = {name: decode_layer(name, members[f"{name}.png"]) for name in names if name not in placeholders}
        if "valid" in layers and layers["valid"].all():
            del layers["valid"]
        return cls(key, layers, metadata)


PairStream = Generator[Pair]
