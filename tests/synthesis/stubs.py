"""Stub labelers and a store with a pool, for procedural scenes. Their objects are bright boxes."""

import numpy as np

from changebridge.data.ingest import ingest
from changebridge.data.pair import DATES, Pair
from changebridge.synthesis.pseudo_labeler.model import PseudoLabels
from tests.builders import TINY_SETTINGS, create_scene, write_binary_dataset, write_image

ROAD_ROW_COUNT = 16


def segment_objects(image):
    return image.mean(axis=2) > 140


def segment_change(layers):
    return segment_objects(layers["pre"]) != segment_objects(layers["post"])


class OraclePseudoLabeler:
    """Finds every change, with probability `confidence`. It reports the top rows of each 64 px tile as a road."""

    def __init__(self, confidence=1.0):
        self.confidence = confidence

    def predict_batch(self, pairs):
        return [self.predict_cached(Pair("", layers)) for layers in pairs]

    def predict_cached(self, pair, average_rotations=False):
        images = {date: pair.layers.get(date, pair.layers["pre"]) for date in DATES}
        objects = {date: segment_objects(image).astype(np.float32) for date, image in images.items()}
        placement = np.ones((64, 64), np.float32)
        placement[:ROAD_ROW_COUNT] = 0
        return PseudoLabels(self.confidence * segment_change(images), objects, dict.fromkeys(DATES, placement))


class OraclePoolLabeler:
    """Finds every change with certainty."""

    def predict_cached(self, layers):
        return segment_change(layers) * np.uint8(255)


def create_pool_store(directory, single_date=False):
    """Ingest 12 training pairs, and 6 pool pairs that each have one added box and one unchanged box."""
    for index in range(6):
        pre, post, mask = create_scene(50 + index)
        unchanged_mask = np.roll(mask, 32, axis=1)
        pre[unchanged_mask] += 120
        post[unchanged_mask] += 120
        images = {"": post} if single_date else {"A": pre, "B": post}
        for subdirectory, image in images.items():
            write_image(directory / "pool" / subdirectory / f"p{index}.png", image)
    source = write_binary_dataset(directory / "source", size=128)
    return ingest(source, directory / "store", TINY_SETTINGS, pool=directory / "pool")
