"""Exports a store to the directory layout that other change-detection tools read."""

from pathlib import Path
from typing import Any

from changebridge.data.pair import LAYER_DIRECTORIES, encode_png
from changebridge.data.sources.annotations import build_caption_document
from changebridge.data.sources.specs import CAPTIONS_FILENAME
from changebridge.data.store import PairSequence, Store, read_pair
from changebridge.utils.executors import map_in_threads
from changebridge.utils.filesystem import format_json
from changebridge.utils.output_directory import lock_output_directory, validate_output_directory
from changebridge.utils.outputs import write_missing_output


def export(store: Path | str, out: Path | str, *, flat: bool = False, replace_stale: bool = False) -> Path:
    """Write each pair as `<split>/{A,B,label}/<key>.png`, and each split's file names as `list/<split>.txt`.

    A rerun writes only the missing files, so it keeps labels that the user has corrected.

    Args:
        store: The store's directory.
        out: The output directory.
        flat: Write all labeled splits to one `{A,B,label}`.
        replace_stale: Replace an export of another store.

    Returns:
        The output directory.
    """
    output_directory = Path(out)
    validate_output_directory(output_directory, "export", inputs=[store])
    source = Store(store)
    pairs = PairSequence(source, source.index)

    def export_pair(index: int) -> tuple[str, dict[str, Any]]:
        pair = read_pair(pairs.get_location(index))
        split, filename = pair.metadata["split"], f"{pair.key}.png"
        # Unlabeled pairs stay separate, so that no tool reads them as training data.
        root = output_directory if flat and split != "pool" else output_directory / split
        for name, pixels in pair.layers.items():
            write_missing_output(root / LAYER_DIRECTORIES.get(name, name) / filename, encode_png(pixels))
        return filename, pair.metadata

    with lock_output_directory(
        output_directory, "export", {"store": source.hash_manifest(), "flat": flat}, replace_stale
    ):
        exported = list(map_in_threads(export_pair, range(len(pairs)), "exporting"))
        for split in set(pairs.rows["split"]) - {"pool"}:
            lines = [f"{filename}\n" for filename, metadata in exported if metadata["split"] == split]
            write_missing_output(output_directory / "list" / f"{split}.txt", "".join(lines))
        if "captions" in source.label_types:
            captioned = [(filename, metadata) for filename, metadata in exported if "captions" in metadata]
            write_missing_output(output_directory / CAPTIONS_FILENAME, format_json(build_caption_document(captioned)))
    return output_directory
