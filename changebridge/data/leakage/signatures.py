"""Content signatures that identify copies of an image at any offset.

A signature is a set of keypoints, each with a perceptual hash of its patch. The hashes are invariant to flips,
90-degree rotations, and the gain, offset and dtype of the values, and most of them survive JPEG compression.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PATCH_RADIUS = 7
PATCH_SIZE = 2 * PATCH_RADIUS + 1
FREQUENCY_COUNT = 6
# A match needs this many keypoints that agree on one transform, and this fraction of the keypoints in the overlap.
MIN_MATCH_COUNT = 3
MIN_MATCH_FRACTION = 0.02
# Bounds the cost of a hash that is frequent in the index.
MAX_CANDIDATES_PER_HASH = 16

# Equal hashes count only if their coefficients, in 1/127 of the patch's norm, differ by at most this much.
COEFFICIENT_TOLERANCE = 5

KEYPOINT_DTYPE = np.dtype(
    [("hash", np.uint32), ("coefficients", np.int8, 5), ("position", np.int16, 2), ("orientation", np.uint8)]
)

_PATCH_KERNEL = np.ones((PATCH_SIZE, PATCH_SIZE), np.uint8)
_FREQUENCIES = np.arange(FREQUENCY_COUNT)
_DCT_BASIS = np.cos(np.outer(_FREQUENCIES, np.arange(PATCH_SIZE) + 0.5) * np.pi / PATCH_SIZE)
_DCT_MATRIX = np.ascontiguousarray(np.kron(_DCT_BASIS, _DCT_BASIS).T, np.float32)
# The mean and the two gradients, which define the orientation, are not hashed. Nor is the last coefficient.
_HASHED_COEFFICIENTS = np.setdiff1d(np.arange(FREQUENCY_COUNT**2 - 1), (0, 1, FREQUENCY_COUNT))
_STORED_COEFFICIENTS = ([0, 1, 1, 0, 2], [1, 0, 1, 2, 0])
# For each orientation (4 * transpose + 2 * flip_rows + flip_columns), the map from (row, column) to canonical axes.
_ORIENTATION_MATRICES = np.array(
    [np.diag([row_sign, column_sign])[::order] for order, row_sign, column_sign in product((1, -1), repeat=3)]
)


@dataclass(frozen=True, slots=True)
class Signature:
    """What the leakage check keeps of one image.

    Attributes:
        keypoints: Shape (N,), dtype `KEYPOINT_DTYPE`; positions are (row, column).
        outline: Convex hull of the valid pixels as (column, row) vertices, shape (M, 2), int32.
    """

    keypoints: np.ndarray
    outline: np.ndarray


def compute_signature(image: np.ndarray, valid: np.ndarray) -> Signature:
    """Compute the signature of an image. A constant image has no keypoints, and so matches nothing.

    Args:
        image: Shape (H, W, 1) or (H, W, 3), of any real dtype and range.
        valid: Shape (H, W), bool.
    """
    gray = _convert_to_gray(image, valid)
    outline = _compute_outline(valid)
    values = gray if valid.all() else gray[valid]
    if values.size < PATCH_SIZE**2 or values.min() == values.max():
        return Signature(np.empty(0, KEYPOINT_DTYPE), outline)
    keypoints = _hash_patches(gray, _detect_keypoints(gray, valid))
    if len(keypoints) < MIN_MATCH_COUNT:
        left, top, width, height = cv2.boundingRect(outline)
        keypoints = np.concatenate([keypoints, _hash_whole_image(gray[top : top + height, left : left + width])])
    return Signature(keypoints, outline)


def _convert_to_gray(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:
        # The bound keeps the filters finite on untagged fill values such as -3.4e38.
        image = np.nan_to_num(image.astype(np.float64)).clip(-1e15, 1e15)
    pixels = image.astype(np.float32)
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels[..., 0]
    return gray if valid.all() else gray * valid


def _compute_outline(valid: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(valid.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(contours)).reshape(-1, 2) if contours else np.empty((0, 2), np.int32)


def _detect_keypoints(gray: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the (row, column) of each local maximum of a band-pass filter whose patch is valid, shape (N, 2)."""
    response: np.ndarray = cv2.GaussianBlur(gray, (5, 5), 0)
    response -= cv2.blur(gray, (9, 9))
    response *= cv2.erode(valid.view(np.uint8), _PATCH_KERNEL, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    # A small image needs denser keypoints. The maxima of a smaller window include those of a larger one.
    window_size = np.clip(2 * (math.isqrt(gray.size) // 32) + 1, 3, PATCH_SIZE)
    window_maxima = cv2.dilate(response, _PATCH_KERNEL[:window_size, :window_size])
    indices = np.flatnonzero(response == window_maxima)
    # In a flat region, rounding errors would make every pixel a keypoint.
    indices = indices[response.take(indices) > 1e-5 * np.abs(gray.take(indices))]
    return np.column_stack(np.divmod(indices, gray.shape[1]))


def _hash_patches(gray: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hash each patch as the signs of its low DCT coefficients, in the orientation that its gradient defines."""
    keypoints = np.empty(len(positions), KEYPOINT_DTYPE)
    if not len(positions):
        return keypoints
    tops, lefts = (positions - PATCH_RADIUS).T
    patches = sliding_window_view(gray, (PATCH_SIZE, PATCH_SIZE))[tops, lefts].reshape(len(positions), -1)
    # Subtracting the center value keeps a large offset from reducing the precision of the coefficients.
    patches -= gray[*positions.T, None]
    coefficients = (patches @ _DCT_MATRIX).reshape(-1, FREQUENCY_COUNT, FREQUENCY_COUNT)

    row_gradient, column_gradient = coefficients[:, 1, 0].copy(), coefficients[:, 0, 1].copy()
    flip_rows, flip_columns = row_gradient < 0, column_gradient < 0
    transpose = np.abs(row_gradient) < np.abs(column_gradient)
    # A flip negates the odd frequencies along its axis.
    coefficients[flip_rows, 1::2] *= -1
    coefficients[flip_columns, :, 1::2] *= -1
    coefficients[transpose] = coefficients[transpose].transpose(0, 2, 1)
    hashed = coefficients.reshape(len(positions), -1).take(_HASHED_COEFFICIENTS, axis=1)

    keypoints["hash"] = np.packbits(hashed > 0, axis=1).view(np.uint32)[:, 0]
    # Signs alone do not distinguish patches with few degrees of freedom, as in nearest-neighbor upsampling.
    norms = np.linalg.norm(coefficients.reshape(len(positions), -1)[:, 1:], axis=1, keepdims=True)
    keypoints["coefficients"] = (127 * coefficients[:, *_STORED_COEFFICIENTS] / norms.clip(min=1e-30)).round()
    keypoints["position"] = positions
    keypoints["orientation"] = 4 * transpose + 2 * flip_rows + flip_columns
    # Noise-free symmetric shapes have vanishing coefficients, and are equal in unrelated images.
    magnitudes = np.abs(hashed)
    vanishing_count = (magnitudes <= 1e-5 * magnitudes.max(axis=1, keepdims=True)).sum(axis=1)
    return keypoints[vanishing_count < 2]


def _hash_whole_image(gray: np.ndarray) -> np.ndarray:
    """Encode a digest as `MIN_MATCH_COUNT` keypoints, so that an exact copy matches even without texture."""
    digest = hashlib.sha1(gray.tobytes(), usedforsecurity=False).digest()
    keypoints = np.zeros(MIN_MATCH_COUNT, KEYPOINT_DTYPE)
    keypoints["hash"] = np.frombuffer(digest, np.uint32, MIN_MATCH_COUNT)
    keypoints["position"] = PATCH_RADIUS + np.arange(MIN_MATCH_COUNT)[:, None]
    return keypoints


class SignatureIndex:
    """Finds the tiles that share pixels with a query tile. A tile is given as the signatures of its dates."""

    def __init__(self, tiles: Sequence[Sequence[Signature]]) -> None:
        signatures = [signature for tile in tiles for signature in tile]
        keypoints = np.concatenate([np.empty(0, KEYPOINT_DTYPE), *(signature.keypoints for signature in signatures)])
        image_indices = np.repeat(
            np.arange(len(signatures), dtype=np.int32), [len(signature.keypoints) for signature in signatures]
        )
        order = np.argsort(keypoints["hash"], kind="stable")
        self._tiles = tiles
        self._keypoints = keypoints[order]
        self._hashes = np.ascontiguousarray(self._keypoints["hash"])
        self._image_indices = image_indices[order]
        self._tile_indices = np.repeat(np.arange(len(tiles)), [len(tile) for tile in tiles])
        self._date_indices = np.array([date_index for tile in tiles for date_index in range(len(tile))], int)

    def find_matches(self, query: Sequence[Signature]) -> dict[int, tuple[int, int]]:
        """Map the index of each matching tile to the indices of the query's date and its own date that match."""
        keypoints = np.concatenate([signature.keypoints for signature in query])
        query_dates = np.repeat(np.arange(len(query)), [len(signature.keypoints) for signature in query])
        query_rows, index_rows = self._find_similar_keypoints(keypoints)
        if len(query_rows) < MIN_MATCH_COUNT:
            return {}

        # Each pair of similar keypoints votes for a tile and a transform, indexed = matrix @ queried + offset.
        queried, indexed = keypoints[query_rows], self._keypoints[index_rows]
        inverse_matrices = _ORIENTATION_MATRICES[indexed["orientation"]].transpose(0, 2, 1)
        matrices = inverse_matrices @ _ORIENTATION_MATRICES[queried["orientation"]]
        offsets = indexed["position"] - np.matvec(matrices, queried["position"])
        image_indices = self._image_indices[index_rows]
        tile_indices = self._tile_indices[image_indices]
        votes = np.column_stack([tile_indices, matrices.reshape(-1, 4), offsets])
        # A feature that is the same at both dates votes once.
        _, distinct_votes = np.unique(np.column_stack([votes, queried["position"]]), axis=0, return_index=True)
        _, first_votes, vote_counts = np.unique(votes[distinct_votes], axis=0, return_index=True, return_counts=True)
        first_votes = distinct_votes[first_votes]

        matches = {}
        is_candidate = vote_counts >= MIN_MATCH_COUNT
        for vote, vote_count in zip(first_votes[is_candidate], vote_counts[is_candidate], strict=True):
            tile_index, date_index = int(tile_indices[vote]), int(self._date_indices[image_indices[vote]])
            outline = self._tiles[tile_index][date_index].outline[:, ::-1]
            positions = keypoints["position"] @ matrices[vote].T + offsets[vote]
            is_in_overlap = ((positions >= outline.min(axis=0)) & (positions <= outline.max(axis=0))).all(axis=1)
            # A shared watermark matches only a small fraction of the overlap that its transform implies.
            if vote_count >= MIN_MATCH_FRACTION * is_in_overlap.sum():
                matches[tile_index] = (int(query_dates[query_rows[vote]]), date_index)
        return matches

    def _find_similar_keypoints(self, keypoints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row in `keypoints` and the row in the index of each similar pair, both of shape (N,)."""
        starts = np.searchsorted(self._hashes, keypoints["hash"])
        counts = np.searchsorted(self._hashes, keypoints["hash"], side="right") - starts
        query_rows, ranks = np.nonzero(np.arange(MAX_CANDIDATES_PER_HASH) < counts[:, None])
        index_rows = starts[query_rows] + ranks
        differences = keypoints["coefficients"][query_rows].astype(int) - self._keypoints["coefficients"][index_rows]
        is_similar = (np.abs(differences) <= COEFFICIENT_TOLERANCE).all(axis=1)
        return query_rows[is_similar], index_rows[is_similar]
