"""A detector on disk: its typed config.json, its weights, and the migrations of both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor

from changebridge.data.manifest import Preprocessing
from changebridge.errors import InputError
from changebridge.settings import DetectorSettings
from changebridge.utils.serialization import CONFIG_FILENAME, ModelConfig, read_model_config, read_model_tensors

# The (completed steps, value) points of each curve: `loss` and `val_f1`.
Curves = dict[str, list[tuple[int, float]]]

RUN_DETECTOR_DIRECTORY_NAME = "detector"
# The last format that releases up to 0.4.0 wrote, and the module attributes renamed since.
LAST_LEGACY_FORMAT = 2
RENAMED_ATTRIBUTES = {
    "name_classes": "semantic_head",
    "token_places": "position_embedding",
    "enlarge": "upsample",
    "enter": "input_conv",
}
# In F1 points. A smaller rise between two validations is treated as a plateau.
MIN_F1_IMPROVEMENT = 1.0


class TrainingInputs(BaseModel):
    """The fingerprints of the training and validation pairs, and the SHA-256 of the initial weights."""

    real: str
    synthetic: str | None = None
    validation: str | None = None
    start: str | None = None


class PairCounts(BaseModel):
    """The number of training pairs from each store."""

    real: int
    synthetic: int


class DetectorConfig(ModelConfig):
    """The contents of a detector's config.json.

    Attributes:
        detector: The training settings, with `steps` resolved.
        pretrained: Whether the backbone was initialized from pretrained weights.
        seed: The training seed.
        inputs: What it was trained on.
        pairs: How many pairs it was trained on.
        saw_synthetic: Whether it, or a detector that it started from, was trained on synthetic pairs.
        classes: The names of the classes that it predicts; empty for binary change.
        tile: The training tile size in pixels, which is also the window size for prediction.
        preprocessing: How the training rasters were mapped to 8-bit RGB.
        curves: The training loss and the validation F1.
    """

    type: Literal["detector"] = "detector"
    detector: DetectorSettings
    pretrained: bool
    seed: int
    inputs: TrainingInputs
    pairs: PairCounts
    saw_synthetic: bool
    classes: list[str]
    tile: PositiveInt
    preprocessing: Preprocessing
    curves: Curves

    @model_validator(mode="before")
    @classmethod
    def _migrate_preprocessing(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Release 0.4.0 stored the bands and the value range under `ingest`."""
        ingest = values.get("ingest")
        if not isinstance(ingest, dict):
            return values
        stretch = ingest.get("stretch")
        value_range = (stretch["low"], stretch["high"]) if stretch else None
        return values | {"preprocessing": {"bands": ingest.get("bands"), "value_range": value_range}}

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.4.0 or an earlier one trained this detector."""
        return self.format <= LAST_LEGACY_FORMAT

    @property
    def is_still_improving(self) -> bool | None:
        """Whether the last validation F1 clearly exceeds all earlier ones. `None` with fewer than two."""
        scores = [f1 for _, f1 in self.curves.get("val_f1", [])]
        if len(scores) < 2:
            return None
        return scores[-1] - max(scores[:-1]) > MIN_F1_IMPROVEMENT


def find_detector_directory(model: str | Path) -> Path:
    """Return the detector directory that `--model` means: `model` itself, or the detector of an `augment` run."""
    model = Path(model)
    if (model / CONFIG_FILENAME).exists():
        return model
    if (model / RUN_DETECTOR_DIRECTORY_NAME).is_dir():
        return model / RUN_DETECTOR_DIRECTORY_NAME
    if (model / "comparison").is_dir():
        raise InputError(f"{model}: has no {RUN_DETECTOR_DIRECTORY_NAME} directory; rerun `augment` to write it")
    return model


def read_detector_config(directory: Path) -> DetectorConfig:
    """Read a detector's config.json, and raise `InputError` if it is missing, damaged or of another type."""
    return read_model_config(directory, DetectorConfig)


def migrate_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys of a legacy detector's `state_dict` to today's attribute names."""
    migrated = {}
    for key, tensor in state_dict.items():
        attributes = [RENAMED_ATTRIBUTES.get(attribute, attribute) for attribute in key.split(".")]
        migrated[".".join(attributes)] = tensor
    return migrated


def read_detector_weights(directory: Path, config: DetectorConfig) -> dict[str, Tensor]:
    """Read a detector's `state_dict` to the CPU, with today's keys."""
    state_dict = read_model_tensors(directory, config, "weights")
    return migrate_state_dict(state_dict) if config.is_legacy else state_dict
