"""python benchmarks/leakage.py STORE...: the matches and the recall of the leakage check by content.

Every tile of a store is compared with every other, whatever their splits. On data without duplicates, each match is
a false alarm. Recall is measured on altered copies of evenly spaced tiles.
"""

import sys
from collections.abc import Callable

import cv2
import numpy as np

from changebridge.data.leakage.signatures import Signature, SignatureIndex, compute_signature
from changebridge.data.pair import DATES, Pair, get_valid_mask
from changebridge.data.store import PairSequence, Store

RECALL_SAMPLE_COUNT = 40


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Compress a crop, so that the JPEG blocks differ from those of a source that was itself a JPEG."""
    _, data = cv2.imencode(".jpg", cv2.cvtColor(image[3:, 5:], cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


ALTERATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "flipped and rotated": lambda image: np.rot90(image[::-1]),
    "float, gamma 0.7": lambda image: (image / 255) ** 0.7,
    "JPEG 90": lambda image: compress_jpeg(image, 90),
    "JPEG 75": lambda image: compress_jpeg(image, 75),
    "JPEG 50": lambda image: compress_jpeg(image, 50),
    "20 px strip": lambda image: image[:, :20],
}


def compute_signatures(pair: Pair) -> list[Signature]:
    valid = get_valid_mask(pair.layers)
    return [compute_signature(pair.layers[date], valid) for date in DATES if date in pair.layers]


def compute_altered_signatures(pair: Pair, alter: Callable[[np.ndarray], np.ndarray]) -> list[Signature]:
    images = [alter(pair.layers[date]) for date in DATES if date in pair.layers]
    return [compute_signature(image, np.ones(image.shape[:2], bool)) for image in images]


def measure_store(store: Store) -> None:
    pairs, keys = PairSequence(store, store.index), store.index["key"]
    tiles = [compute_signatures(pair) for pair in pairs]
    index = SignatureIndex(tiles)
    matches = [
        (query, other) for query, tile in enumerate(tiles) for other in index.find_matches(tile) if other > query
    ]
    print(f"{store.directory}: {len(tiles)} tiles, {len(matches)} matching pairs of tiles")
    for query, other in matches:
        print(f"  {keys[query]} matches {keys[other]}")

    sample = np.unique(np.linspace(0, len(pairs) - 1, RECALL_SAMPLE_COUNT).astype(int)).tolist()
    for name, alter in ALTERATIONS.items():
        found_count = sum(
            pair_index in index.find_matches(compute_altered_signatures(pairs[pair_index], alter))
            for pair_index in sample
        )
        print(f"  {name}: found {found_count} of {len(sample)}", flush=True)


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        measure_store(Store(directory))
