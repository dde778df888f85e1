"""Renders pairs as images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from changebridge.data.pair import Layers, encode_png
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.utils.outputs import validate_output_file, write_output_bytes

MISSING_LAYER_LEVEL = 40
CELL_MARGIN = 4


def render_panels(layers: Layers, palette: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Render pre, label and post. A missing layer is dark gray.

    Args:
        layers: The pair's arrays.
        palette: The RGB color of each class. If it is empty, the label is the change mask.

    Returns:
        Three (H, W, 3) uint8 RGB images.
    """
    blank = np.full_like(layers["pre"], MISSING_LAYER_LEVEL)
    if palette and "post_classes" in layers:
        label = np.array(palette, np.uint8)[layers["post_classes"]]
    elif "mask" in layers:
        label = np.dstack([layers["mask"].astype(np.uint8) * 255] * 3)
    else:
        label = blank
    return [layers["pre"], label, layers.get("post", blank)]


def sample_example_pairs(store: Store, count: int) -> PairSequence:
    """Sample at most `count` pairs with a fixed seed, from those with change if there are any."""
    # Evenly spaced synthetic pairs could all have the same base pair.
    pairs = PairSequence(store, store.index)
    rows = (pairs.filter_changed() or pairs).rows
    return PairSequence(store, rows.sample(min(count, len(rows)), random_state=0).sort_index())


def write_contact_sheet(store_directory: Path | str, output_path: Path | str, count: int = 12) -> Path:
    """Write pre, label and post of `count` sampled pairs to a new PNG, two pairs to a row, and return its path."""
    output_path = Path(output_path)
    validate_output_file(output_path)
    if output_path.suffix.lower() != ".png":
        raise InputError(f"{output_path}: expected a .png file name for the contact sheet")
    store = Store(store_directory)
    margins = ((CELL_MARGIN, CELL_MARGIN), (CELL_MARGIN, CELL_MARGIN), (0, 0))
    cells = []
    for pair in sample_example_pairs(store, count):
        panels = np.hstack(render_panels(pair.layers, store.manifest.palette))
        cells.append(np.pad(panels, margins, constant_values=255))
    if len(cells) % 2:
        cells.append(np.full_like(cells[0], 255))
    sheet = np.hstack([np.vstack(cells[0::2]), np.vstack(cells[1::2])])
    write_output_bytes(output_path, encode_png(sheet))
    return output_path
