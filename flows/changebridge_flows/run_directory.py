"""The output directory of `augment`: its layout and its validation."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from changebridge.errors import InputError
from changebridge.utils.output_directory import (
    adopt_output_directory,
    validate_output_directory,
)
from changebridge.utils.provenance import PROVENANCE_FILENAME, read_provenance
from changebridge_flows.validation import validate_local_path

OUTPUT_TYPE = "augment run"
# This cache key entry distinguishes the copy that `publish_detector` writes from an output of `train-detector`.
SELECTED_DETECTOR_KEY = "selected_config"


@dataclass(frozen=True)
class RunDirectory:
    """The paths of one run's outputs."""

    path: Path

    @property
    def real(self) -> Path:
        return self.path / "real"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def synthetic(self) -> Path:
        return self.path / "synthetic"

    @property
    def comparison(self) -> Path:
        return self.path / "comparison"

    @property
    def provenance(self) -> Path:
        return self.path / PROVENANCE_FILENAME

    @property
    def detector(self) -> Path:
        return self.path / "detector"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def prepare(self, input_paths: Iterable[Path | None]) -> None:
        """Check, before any work, that the inputs exist and that the run would overwrite no file of the user's.

        A run of release 0.4.0 that DVC restored has no provenance file, and gets one here.

        Args:
            input_paths: The source, the pool and the labeled area. `None` entries are ignored.
        """
        given_paths = [path for path in input_paths if path]
        validate_local_path(self.path)
        for path in given_paths:
            validate_local_path(path)
            if not path.exists():
                raise InputError(f"{path}: no such file or directory")
        if self.real.with_suffix(".dvc").is_file():
            if read_provenance(self.real):
                adopt_output_directory(self.path, OUTPUT_TYPE)
            elif not self.provenance.exists():
                raise InputError(f"{self.path}: contains DVC pointer files without their data; run `dvc pull` first")
        validate_output_directory(self.path, OUTPUT_TYPE, given_paths)
        validate_output_directory(self.comparison, "comparison", given_paths)
        validate_output_directory(self.detector, "detector", given_paths)
        provenance = read_provenance(self.detector)
        if provenance and SELECTED_DETECTOR_KEY not in provenance.identity:
            raise InputError(f"{self.detector}: is an output of train-detector, which augment would replace; move it")
        if self.report.exists(follow_symlinks=False):
            from cd_eval.report import validate_report_path  # It imports PyTorch, which is slow.

            validate_report_path(self.report)
