"""The result of discovery: the files of each scene, before any pixel is read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from changebridge.data.sources.specs import DatasetSpec

# A built object stands in the later image, and a removed one in the earlier.
_SWAPPED_LAYERS = {
    "pre": "post",
    "post": "pre",
    "pre_classes": "post_classes",
    "post_classes": "pre_classes",
    "built": "removed",
    "removed": "built",
}


@dataclass
class Scene:
    """The files that cover one area.

    Attributes:
        name: The file stem, preceded by any subdirectory.
        split: The split that the source assigns, or `None`.
        files: The path of each layer, such as "pre", "post" and "mask".
        metadata: Fields that are copied to each pair's JSON, such as captions.
        band_files: For a date that is stored as one file per band, the red, green and blue files.
            `files` then holds the red one.
    """

    name: str
    split: str | None
    files: dict[str, Path]
    metadata: dict[str, Any] = field(default_factory=dict)
    band_files: dict[str, tuple[Path, ...]] = field(default_factory=dict)

    def list_paths(self) -> list[Path]:
        """List every file of the scene."""
        return [*self.files.values(), *(path for paths in self.band_files.values() for path in paths)]

    def swap_dates(self) -> Self:
        """Return the scene with its dates exchanged. Each label stays with its image, and a single image is kept."""
        if "post" not in self.files:
            return self
        return replace(
            self,
            files={_SWAPPED_LAYERS.get(layer, layer): path for layer, path in self.files.items()},
            band_files={_SWAPPED_LAYERS[date]: paths for date, paths in self.band_files.items()},
        )


@dataclass
class Source:
    """The scenes of a dataset.

    Attributes:
        errors: One message for each file that prevents ingestion.
        messages: Lines for the summary, which name the files that are skipped.
    """

    spec: DatasetSpec
    scenes: list[Scene]
    errors: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
