"""Sliding windows over an image of any size. Blending their overlap, by default a quarter, hides their seams."""

import numpy as np


def compute_window_offsets(length: int, window_size: int, overlap: int | None = None) -> list[int]:
    """Return the start of each window along an axis of `length` pixels. The last window ends with the axis."""
    stride = window_size - overlap if overlap else window_size * 3 // 4
    return [*range(0, length - window_size, stride), max(length - window_size, 0)]


def create_blend_weights(window_size: int, overlap: int | None = None) -> np.ndarray:
    """Return a window's weights, shape (window_size, window_size), float32: 1 at a corner, rising over the overlap."""
    distance = np.arange(1, window_size + 1)
    edge_distance = np.minimum(distance, distance[::-1])
    ramp = np.minimum(edge_distance, overlap or window_size // 4).astype(np.float32)
    return np.outer(ramp, ramp)


def pad_to_size(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pad shape (H, W) or (H, W, C) with zeros, at the bottom and the right, to `size` rows and columns."""
    if pixels.shape[:2] == (size, size):
        return pixels
    padding = [(0, size - pixels.shape[0]), (0, size - pixels.shape[1]), (0, 0)]
    return np.pad(pixels, padding[: pixels.ndim])
