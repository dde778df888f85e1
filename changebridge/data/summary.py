"""Summary statistics of a store."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from changebridge.data.manifest import Manifest
from changebridge.data.store import SPLITS, PairSequence, Store

# Object sizes are measured on at most this many evenly spaced pairs with change in each split.
MAX_MEASURED_PAIRS = 500
PERCENTILES = {"p10": 10, "median": 50, "p90": 90}


def _compute_object_sizes(pairs: PairSequence) -> dict[str, int] | None:
    areas = []
    for pair in pairs.filter_changed().select_evenly(MAX_MEASURED_PAIRS):
        _, _, statistics, _ = cv2.connectedComponentsWithStats(pair.layers["mask"].astype(np.uint8))
        areas += statistics[1:, cv2.CC_STAT_AREA].tolist()
    if not areas:
        return None
    return {name: int(np.percentile(areas, percentile)) for name, percentile in PERCENTILES.items()}


def _summarize_split(pairs: PairSequence) -> dict[str, Any]:
    changed_pixels = int(pairs.rows["changed_pixels"].sum())
    valid_pixels = int(pairs.rows["valid_pixels"].sum())
    return {
        "pairs": len(pairs),
        "scenes": int(pairs.rows["scene"].nunique()),
        "changed_pixels": changed_pixels,
        "valid_pixels": valid_pixels,
        "change_share": changed_pixels / max(valid_pixels, 1),
        "object_pixels": _compute_object_sizes(pairs),
    }


def _summarize_preprocessing(manifest: Manifest) -> dict[str, Any]:
    """Report the bands that were set, or else each distinct triple that the files' tags selected."""
    bands, value_range = manifest.preprocessing.bands, manifest.preprocessing.value_range
    selected_bands = (manifest.model_extra or {}).get("bands", [])
    return {"bands": [list(bands)] if bands else selected_bands, "value_range": list(value_range or (0, 255))}


def _summarize_synthesis(index: pd.DataFrame) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    if "dropped" in index:
        scores = index["gate"].dropna() if "gate" in index else pd.Series()
        summary["gate"] = {
            "dropped": int(index["dropped"].sum()),
            "mean_score": float(scores.mean()) if len(scores) else None,
            "failed_pairs": len(index) - len(scores),
        }
    if "generated_boxes" in index:
        summary["pairs_with_nothing_added"] = int((index["generated_boxes"].dropna().map(len) == 0).sum())
    if "model_labelled" in index:
        summary["model_labelled_pairs"] = int(index["model_labelled"].sum())
    return summary


def inspect(folder: Path | str) -> dict[str, Any]:
    """Summarize the store in `folder` as a JSON value: its description, and the statistics of each split."""
    store = Store(folder)
    manifest = store.manifest
    return {
        **manifest.model_dump(include={"kind", "dataset", "format", "tile", "labels", "classes"}),
        **_summarize_preprocessing(manifest),
        **_summarize_synthesis(store.index),
        "shards": len(manifest.shards),
        "splits": {split: _summarize_split(store.get_split(split)) for split in SPLITS if store.has_split(split)},
    }
