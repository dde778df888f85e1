"""The result of a comparison, as `verdict.json` stores it, and its interpretation."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from cd_eval.metrics.quality_scores import ImageQuality
from cd_eval.metrics.statistics import GainEstimate, compute_selection_level
from changebridge.utils.filesystem import read_document

VERDICT_FILENAME = "verdict.json"
FORMAT_VERSION = 1
SPLIT_NAMES = {"val": "validation", "test": "test"}
# In F1 points. "No gain" is reported only if every interval excludes a gain of this size.
MIN_USEFUL_GAIN = 2.0
# A detector has learned if it covers this fraction of the distance from the best constant prediction to an F1 of 100.
MIN_SKILL = 0.2


class Outcome(StrEnum):
    """What a comparison shows. docs/evaluation.md defines each value."""

    GAIN = "gain"
    NO_GAIN = "no-gain"
    INSUFFICIENT_DATA = "insufficient-data"
    NOT_LEARNED = "not-learned"
    IMAGE_QUALITY = "image-quality"


class RatioScores(BaseModel):
    """The scores of one ratio's detectors on one split: means over seeds, in percent, for the change class."""

    precision: float
    recall: float
    f1: float
    iou: float
    oa: float
    f1_by_seed: list[float]
    gain: GainEstimate | None


class ComparedPairs(BaseModel):
    """Identifies the pairs that a verdict was computed from.

    Attributes:
        real: By split, the fingerprint of the real pairs.
        synthetic: The fingerprint of the first `synthetic_count` synthetic pairs.
    """

    real: dict[str, str]
    synthetic: str
    synthetic_count: int


def format_detector_name(ratio: int, seed: int) -> str:
    """Return the name of a detector's directory within a comparison."""
    return f"r{ratio}-seed{seed}"


def format_detect_command(model: str | Path) -> str:
    """Return a shell command that applies the detector at `model` to two example rasters."""
    return shlex.join(["changebridge", "detect", "pre.tif", "post.tif", "--model", str(model), "--out", "found.gpkg"])


def _create_optional_field(default: Any) -> Any:
    """Create a field that the file omits while it has its default value."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Verdict(BaseModel):
    """Detector scores at each ratio or, for pairs without masks, image quality.

    Attributes:
        ratio: The ratio selected on validation; 0 if no gain is significant. `None` for pairs without masks.
        detector: The directory name of the detector with the best validation F1 at `ratio`.
        seeds: The training seeds, in the order of `RatioScores.f1_by_seed`.
        pretrained: Whether the detectors started from pretrained backbones.
        scenes: By split, the number of scenes or spatial blocks.
        interval_levels: By split, the two-sided confidence level of the gains' intervals.
        constant_f1: The validation F1 of predicting change at every pixel. Release 0.4.0 did not store it.
        still_improving: The ratios at which most detectors were still improving when training ended.
        val: By ratio, the scores on the validation split.
        test: The scores of ratio 0 and of `ratio` on the test split; empty if that split was not scored.
        quality: The image quality, for pairs without masks.
        inputs: The pairs that were compared. Release 0.4.0 did not store them.
        settings: The settings sections that the result depends on.
    """

    model_config = ConfigDict(frozen=True)

    type: Literal["verdict"] = "verdict"
    format: int = FORMAT_VERSION
    ratio: int | None = _create_optional_field(None)
    detector: str | None = _create_optional_field(None)
    seeds: list[int] = _create_optional_field([])
    pretrained: bool | None = _create_optional_field(None)
    scenes: dict[str, int] = _create_optional_field({})
    interval_levels: dict[str, float] = _create_optional_field({})
    constant_f1: float = _create_optional_field(0.0)
    still_improving: list[int] = _create_optional_field([])
    val: dict[int, RatioScores] = _create_optional_field({})
    test: dict[int, RatioScores] = _create_optional_field({})
    quality: ImageQuality | None = _create_optional_field(None)
    inputs: ComparedPairs | None = None
    settings: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _migrate_release_0_4(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Derive the fields that 0.4.0 did not store. Each bound of its test interval had `verdict.confidence`."""
        if "val" not in values or "interval_levels" in values:
            return values
        try:
            confidence = values["settings"]["verdict"]["confidence"]
            f1_by_seed = values["val"][str(values["ratio"])]["f1_by_seed"]
            best_seed = values["seeds"][f1_by_seed.index(max(f1_by_seed))]
        except (LookupError, TypeError) as error:
            raise ValueError(f"missing or invalid field {error}") from None
        levels = {"val": compute_selection_level(confidence, len(values["val"]) - 1), "test": 2 * confidence - 1}
        return values | {"interval_levels": levels, "detector": format_detector_name(values["ratio"], best_seed)}

    @model_validator(mode="after")
    def _validate_detector_fields(self) -> Verdict:
        is_complete = {0, self.ratio} <= self.val.keys() and self.scores_by_split.keys() <= self.scenes.keys()
        if not (self.quality or is_complete):
            raise ValueError("expected either quality, or ratio, val and scenes")
        return self

    @property
    def scores_by_split(self) -> dict[str, dict[int, RatioScores]]:
        """The splits that were scored, validation first."""
        return {split: scores for split, scores in {"val": self.val, "test": self.test}.items() if scores}

    @property
    def detector_names(self) -> list[str]:
        """The directory names of all detectors that were compared."""
        return [format_detector_name(ratio, seed) for ratio in self.val for seed in self.seeds]

    @property
    def validation_gains(self) -> dict[int, GainEstimate]:
        """By nonzero ratio, the gain on the validation split."""
        return {ratio: scores.gain for ratio, scores in self.val.items() if scores.gain}

    @property
    def best_ratio(self) -> int:
        """The selected ratio or, if that is 0, the nonzero ratio with the highest validation F1."""
        return self.ratio or max(self.validation_gains, key=lambda ratio: self.val[ratio].f1)

    @property
    def outcome(self) -> Outcome:
        """The category of the result, which depends on the validation split only."""
        if self.quality:
            return Outcome.IMAGE_QUALITY
        if not (self._has_learned(0) or self._has_learned(self.best_ratio)):
            return Outcome.NOT_LEARNED
        if self.ratio:
            return Outcome.GAIN
        if all(gain.high is not None and gain.high < MIN_USEFUL_GAIN for gain in self.validation_gains.values()):
            return Outcome.NO_GAIN
        return Outcome.INSUFFICIENT_DATA

    def _has_learned(self, ratio: int) -> bool:
        return self.val[ratio].f1 >= self.constant_f1 + MIN_SKILL * (100 - self.constant_f1)

    def format_interval_level(self, split: str) -> str:
        """Format the confidence level of a split's intervals, as in "96.7%"."""
        return f"{round(100 * self.interval_levels[split], 1):g}%"

    def _format_gain(self, split: str, gain: GainEstimate) -> str:
        if gain.low is None:
            return f"{gain.mean:+.1f}"
        return f"{gain.mean:+.1f}, {self.format_interval_level(split)} interval {gain.low:+.1f} to {gain.high:+.1f}"

    def format_headline(self) -> str:
        """State the outcome in one short sentence."""
        return {
            Outcome.GAIN: f"Synthetic pairs improve the detector on validation, at R = {self.ratio}.",
            Outcome.NO_GAIN: "No gain from synthetic pairs (R = 0).",
            Outcome.INSUFFICIENT_DATA: "Too little data to tell whether synthetic pairs help (R = 0).",
            Outcome.NOT_LEARNED: "The detector did not learn, so the comparison says nothing about the pairs.",
            Outcome.IMAGE_QUALITY: "No masks to score a detector on.",
        }[self.outcome]

    def _format_outcome_evidence(self) -> str:
        if self.quality:
            return f"Image quality: KID {self.quality.kid:.4f} ({self.quality.extractor})."
        if self.outcome is Outcome.NOT_LEARNED:
            return f"The best validation F1 at any ratio is {max(scores.f1 for scores in self.val.values()):.1f}."

        split = "test" if self.test else "val"
        split_name, scores = SPLIT_NAMES[split], self.scores_by_split[split]
        if self.ratio and (gain := scores[self.ratio].gain):
            evidence = (
                f"They take {split_name} F1 from {scores[0].f1:.1f} to {scores[self.ratio].f1:.1f} "
                f"({self._format_gain(split, gain)})."
            )
            return evidence if gain.is_significant else f"{evidence} The {split_name} split does not confirm the gain."

        gain = self.validation_gains[self.best_ratio]
        if self.outcome is Outcome.NO_GAIN:
            reason = f"Validation excludes a gain of {MIN_USEFUL_GAIN:g} F1 points or more at every ratio."
        elif gain.low is None:
            reason = "An interval needs at least two seeds and two validation scenes or blocks."
        else:
            reason = f"The best validation gain, at R = {self.best_ratio}, is {self._format_gain('val', gain)}."
        return f"{reason} On real pairs alone, {split_name} F1 is {scores[0].f1:.1f}."

    def format_evidence(self) -> str:
        """State the figures behind the outcome, and whether training ended too early."""
        evidence = self._format_outcome_evidence()
        if not self.still_improving:
            return evidence
        ratios = ", ".join(map(str, self.still_improving))
        return f"{evidence} The detector was still improving when training ended (R = {ratios})."

    def format_summary(self) -> str:
        """State the outcome and its evidence in one line."""
        return f"{self.format_headline()} {self.format_evidence()}"

    def list_recommendations(self) -> list[str]:
        """List what the user can do next, most useful first."""
        if self.outcome is Outcome.IMAGE_QUALITY:
            return ["To measure the effect on a detector, add change masks for some of the scenes and run again."]
        step_count = self.settings["detector"]["steps"]
        if self.outcome is Outcome.NOT_LEARNED:
            return [
                f"Train for longer: --set detector.steps={4 * step_count} --replace-stale.",
                "Check in the report's real pairs that the labels cover the changes and that both dates are aligned.",
            ]
        recommendations = []
        if self.outcome is Outcome.GAIN:
            recommendations.append(f"Use the selected detector, or train your own with R = {self.ratio}.")
        elif self.outcome is Outcome.NO_GAIN:
            recommendations.append("Use the selected detector, which was trained on real pairs only.")
            recommendations.append("Add unlabeled imagery that differs from the labeled scenes: --pool DIRECTORY.")
        else:
            recommendations.append(
                f"Label more validation scenes; the split has {self.scenes['val']} scene(s) or block(s)."
            )
            recommendations.append(f"Train more detectors at each ratio: --set verdict.seeds={len(self.seeds) + 2}.")
        if self.still_improving:
            recommendations.append(
                f"Train for longer, which can change the result: --set detector.steps={2 * step_count} --replace-stale."
            )
        return recommendations


def read_verdict(comparison: str | Path) -> Verdict:
    """Read the verdict of a `comparison` directory. Raises `InputError` if it is missing or damaged."""
    return read_document(Path(comparison) / VERDICT_FILENAME, Verdict)
