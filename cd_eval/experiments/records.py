"""Run records: what one run measured, and from which inputs. Field aliases are the stored names."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cd_eval.experiments.runs import RunSpec
from cd_eval.metrics.confusion import ConfusionMatrix
from cd_eval.metrics.quality_scores import ImageQuality
from changebridge.errors import InputError
from changebridge.utils.filesystem import NewerFormatError, hash_json, read_json, write_atomically
from changebridge.utils.outputs import OutputFile

RECORD_FORMAT_VERSION = 2
RECORDS_DIRECTORY_NAME = "records"


class StoredModel(BaseModel):
    """A model whose fields are stored under their aliases."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


def create_stored_field(stored_name: str, **options: Any) -> Any:
    """Create a field of a `StoredModel` that has `stored_name` in JSON."""
    return Field(validation_alias=stored_name, serialization_alias=stored_name, **options)


class ChecksummedDocument(StoredModel):
    """A JSON file with a checksum of its own values, so that edits are detected wherever the file is copied.

    A subclass's defaults of `type` and `format` are the expected type and the newest format.
    """

    type: str
    format: int

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate `path`. Raises `InputError` if it is damaged, newer, or of another type."""
        expected_type, max_format = cls.model_fields["type"].default, cls.model_fields["format"].default
        values = read_json(path)
        if not isinstance(values, dict) or values.get("type") != expected_type:
            raise InputError(f"{path}: not a {expected_type}")
        if isinstance(values.get("format"), int) and values["format"] > max_format:
            raise NewerFormatError(
                f"{path}: format {values['format']} is newer than this release's {max_format}; upgrade"
            )
        if values.pop("checksum", None) != hash_json(values):
            raise InputError(f"{path}: damaged (its checksum does not match)")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(
                f"{path}: damaged ({'.'.join(map(str, first_error['loc']))}: {first_error['msg']})"
            ) from None

    def write(self, path: Path) -> None:
        """Write `path` atomically. An existing file that fails validation is first moved to the backup directory."""
        if path.exists():
            try:
                self.read(path)
            except NewerFormatError:
                raise
            except InputError:
                OutputFile(path, directory=None).move_to_backup()
        values = self.model_dump(mode="json")
        values["checksum"] = hash_json(values)
        # One line for each top-level field keeps diffs short.
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


class RealDataInfo(StoredModel):
    """The size of the real training split, in scenes or blocks, and in pairs."""

    scenes: int
    pairs: int


class SyntheticDataInfo(StoredModel):
    """The synthetic pairs that a run used.

    Attributes:
        pairs: Their number.
        fingerprint: Their fingerprint.
        pool_pair_count: How many have a base pair from the pool. `None` for an external generator.
        generator_hash: A hash of the generator's weights, if it has any.
    """

    pairs: int
    fingerprint: str
    pool_pair_count: int | None = create_stored_field("on_pool")
    generator_hash: str | None = create_stored_field("model")


class DetectorInfo(StoredModel):
    """The detector that a run scored.

    Attributes:
        sha256: The checksum of its weights file.
        pretrained: Whether its backbone was pretrained.
        parameter_count: The number of its parameters.
        steps: Its training steps over all phases. Format 1 has them in the settings only.
    """

    sha256: str
    pretrained: bool
    parameter_count: int = create_stored_field("weights")
    steps: int | None = None


class CodeVersion(StoredModel):
    """The code that made a record. An installed package has no commit."""

    version: str
    commit: str | None
    uncommitted_changes: bool
    torch: str


class HardwareInfo(StoredModel):
    """The machine that made a record."""

    cpu: str
    threads: int
    gpu: str | None


class Timing(StoredModel):
    """The ISO 8601 time at which a run finished, and its duration without that of its generator."""

    finished: str
    seconds: float
    cpu_seconds: float


class RunRecord(ChecksummedDocument):
    """The result of one run.

    Attributes:
        settings: The JSON form of `RunSpec.get_effective_settings`.
        input_hashes: By name, the hash of each ingested store.
        counts: By split and block, the detector's confusion matrix. Empty for the quality protocol.
        quality: The result of the quality protocol.
    """

    type: Literal["record"] = "record"
    format: int = RECORD_FORMAT_VERSION
    name: str
    run: RunSpec = create_stored_field("cell")
    settings: dict[str, Any]
    input_hashes: dict[str, str] = create_stored_field("data")
    real: RealDataInfo
    synthetic: SyntheticDataInfo | None
    detector: DetectorInfo | None = Field(default=None, exclude_if=lambda detector: detector is None)
    counts: dict[str, dict[str, ConfusionMatrix]] = Field(default={}, exclude_if=lambda counts: not counts)
    quality: ImageQuality | None = Field(default=None, exclude_if=lambda quality: quality is None)
    code: CodeVersion
    hardware: HardwareInfo
    time: Timing

    @property
    def is_legacy(self) -> bool:
        """Whether release 0.4.0 or earlier made it, with that release's defaults and one generator for all seeds."""
        return self.format < RECORD_FORMAT_VERSION

    @property
    def generator_seed(self) -> int | None:
        """The seed of the run's generator. `None` for a baseline or an external generator."""
        return self.settings.get("generator", {}).get("seed")


@dataclass
class RecordSet:
    """The contents of a records directory.

    Attributes:
        records: By run name, the usable records.
        errors: By path, why each other file is unusable.
    """

    records: dict[str, RunRecord] = field(default_factory=dict)
    errors: dict[Path, str] = field(default_factory=dict)


def get_record_path(results_directory: Path, run_name: str) -> Path:
    """Return the path of a run's record in a profile's results directory."""
    return results_directory / RECORDS_DIRECTORY_NAME / f"{run_name}.json"


def read_records(results_directory: Path) -> RecordSet:
    """Read every record of a profile, and collect an error for each damaged, duplicated or misnamed one."""
    record_set = RecordSet()
    for path in sorted((results_directory / RECORDS_DIRECTORY_NAME).rglob("[!.]*.json")):
        try:
            record = RunRecord.read(path)
        except InputError as error:
            record_set.errors[path] = str(error)
            continue
        expected_path = get_record_path(results_directory, record.name)
        if path == expected_path:
            record_set.records[record.name] = record
        elif expected_path.exists():
            record_set.errors[path] = f"{path}: duplicates {expected_path.name}"
        else:
            record_set.errors[path] = f"{path}: is misnamed; expected {expected_path}"
    return record_set
