"""The Prefect artifacts of an `augment` run."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from prefect.artifacts import create_markdown_artifact, create_table_artifact

from cd_eval.reporting.galleries import encode_data_uri
from cd_eval.verdict import Verdict
from changebridge.data.store import Store
from changebridge.data.visualization import render_panels, sample_example_pairs

GALLERY_PAIR_COUNT = 6
DETECTOR_METRICS = ("f1", "iou", "precision", "recall")
QUALITY_FIELDS = ("extractor", "kid", "fid", "diversity")


def publish_scores(verdict: Verdict) -> None:
    """Create the `scores` table: a row for each split and ratio, or the image quality of pairs without masks."""
    rows: list[dict[str, Any]] = []
    for split, scores_by_ratio in verdict.scores_by_split.items():
        for ratio, scores in scores_by_ratio.items():
            metrics = {name: round(getattr(scores, name), 2) for name in DETECTOR_METRICS}
            rows.append({"split": split, "R": ratio, **metrics})
    if verdict.quality:
        rows.append({name: getattr(verdict.quality, name) for name in QUALITY_FIELDS})
    create_table_artifact(rows, key="scores", description=verdict.format_summary())


def publish_gallery(synthetic_directory: Path) -> None:
    """Create the `gallery` page, which embeds a few synthetic pairs."""
    store = Store(synthetic_directory)
    images = []
    for pair in sample_example_pairs(store, GALLERY_PAIR_COUNT):
        panels = np.hstack(render_panels(pair.layers, store.manifest.palette))
        images.append(f"![pre, label, post]({encode_data_uri(panels)})")
    create_markdown_artifact("\n\n".join(images), key="gallery")


def publish_outputs(paths: Iterable[Path], dvc_hashes: dict[Path, str]) -> None:
    """Create the `outputs` table: the absolute path of each output, and its DVC hash if it has one."""
    rows = [{"path": str(path.absolute()), "dvc_hash": dvc_hashes.get(path)} for path in paths]
    create_table_artifact(rows, key="outputs", description="The outputs of this run, with their DVC hashes")
