"""The typed contents of a store's manifest.json, and the preprocessing record."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from changebridge.data.pair import CLASS_MAPS, DATES
from changebridge.errors import InputError
from changebridge.utils.filesystem import read_document

FORMAT_VERSION = 2
MANIFEST_FILENAME = "manifest.json"
INDEX_FILENAME = "index.parquet"
LAYERS_BY_LABEL_TYPE = {"mask": ("mask",), "direction": ("built", "removed"), "classes": CLASS_MAPS}


class Preprocessing(BaseModel):
    """How source rasters map to 8-bit RGB. It travels from a real store to every model and store derived from it.

    Attributes:
        bands: The 1-based indices of the red, green and blue bands. `None` selects them from each file's tags.
        value_range: The source values that map to 0 and 255. `None` for 8-bit imagery.
    """

    model_config = ConfigDict(frozen=True)

    bands: tuple[int, int, int] | None = None
    value_range: tuple[float, float] | None = None


class ShardInfo(BaseModel):
    """The checksum and the pair count of one shard."""

    sha256: str
    pairs: int


class Manifest(BaseModel):
    """A store's description. docs/formats.md defines the fields."""

    model_config = ConfigDict(extra="allow")

    type: Literal["store"] = "store"
    format: int = FORMAT_VERSION
    kind: Literal["real", "pool", "synthetic"]
    dataset: str
    tile: int
    labels: list[str]
    classes: list[str]
    palette: list[tuple[int, int, int]]
    settings: dict[str, Any]
    inputs: dict[str, Any]
    preprocessing: Preprocessing = Preprocessing()
    # The next four fields are set in synthetic stores only.
    real_pairs: int | None = None
    method: str | None = None
    control: str | None = None
    seed: int | None = None
    index_sha256: str = ""
    shards: dict[str, ShardInfo] = {}

    @property
    def pair_count(self) -> int:
        """The number of pairs in all splits."""
        return sum(shard.pairs for shard in self.shards.values())

    @property
    def layer_names(self) -> list[str]:
        """The PNG members that every sample has, from format 2 on."""
        label_layers = [name for label_type in self.labels for name in LAYERS_BY_LABEL_TYPE.get(label_type, ())]
        return [*DATES, *label_layers, "valid"]

    def get_checksum(self, filename: str) -> str:
        """Return the SHA-256 of the index or of a shard."""
        return self.index_sha256 if filename == INDEX_FILENAME else self.shards[filename].sha256

    @model_validator(mode="before")
    @classmethod
    def _migrate_preprocessing(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Release 0.4.0 stored the bands in `settings`, and the value range in `stretch`."""
        if "preprocessing" in values:
            return values
        try:
            stretch = values.get("stretch")
            value_range = (stretch["low"], stretch["high"]) if stretch else None
            preprocessing = {"bands": dict(values["settings"]).get("bands"), "value_range": value_range}
        except (KeyError, TypeError) as error:
            raise ValueError(f"invalid `settings` or `stretch`: {error}") from error
        return values | {"preprocessing": preprocessing}


def read_manifest(directory: Path) -> Manifest:
    """Read a complete store's manifest, and raise `InputError` if it is missing, damaged or of a newer format."""
    path = directory / MANIFEST_FILENAME
    manifest = read_document(path, Manifest)
    if not manifest.shards or not manifest.index_sha256:
        raise InputError(f"{path}: damaged (`shards` or `index_sha256` is missing); rerun the command that wrote it")
    return manifest
