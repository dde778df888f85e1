"""The specification of one run. Tables that need the same run have equal specifications, and share its record."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from cd_eval.experiments.profile import Profile
from changebridge.settings import DetectorSettings, Settings, SettingsModel
from changebridge.settings.methods import METHOD_SPECS

# No real pair is sampled, and none selects the checkpoint.
ZERO_SHOT_OVERRIDES = {"mix": "share", "synthetic_share": 1, "validations": 0}


class EvaluationProtocol(StrEnum):
    """What a run trains on. docs/experiments.md defines each value."""

    REAL = "real"
    AUGMENTATION = "augmentation"
    ADAPTATION = "adaptation"
    ZERO_SHOT = "zero-shot"
    QUALITY = "quality"


@dataclass(frozen=True)
class StoreSpec:
    """One store of an experiment.

    Attributes:
        dataset: The dataset of a real store, or the one that a synthetic store is for.
        method: The method or external generator of a synthetic store.
        seed: The generator's seed. `None` unless the experiment generates the store.
    """

    dataset: str
    method: str | None = None
    seed: int | None = None

    @property
    def name(self) -> str:
        """The name of the store's directory."""
        seed = None if self.seed is None else f"seed{self.seed}"
        return "_".join(filter(None, (self.dataset, self.method, seed)))

    @property
    def is_input(self) -> bool:
        """Whether the pairs are ingested, rather than generated."""
        return self.seed is None


def compute_fine_tuning_steps(step_count: int, fraction: float) -> int:
    """Compute the length of an adaptation run's second phase from that of its first."""
    return max(round(fraction * step_count), 1)


def _reset_unused_sections(settings: DetectorSettings) -> DetectorSettings:
    """Reset each subsection that is named after another detector, because it has no effect on this one."""
    unused_sections = {
        name: type(value)() for name, value in settings if isinstance(value, SettingsModel) and name != settings.name
    }
    return settings.model_copy(update=unused_sections)


@dataclass(frozen=True)
class RunSpec:
    """One trained and scored detector, or one image quality measurement.

    Attributes:
        dataset: The dataset that the detector and the generator are trained on.
        protocol: What the detector is trained on.
        method: The method or external generator of the synthetic pairs. `None` for a baseline.
        ratio: The number of synthetic pairs for each real one.
        detector: The detector's name. `None` for the quality protocol.
        variant: The SMDNet settings that differ from the profile's, as sorted (name, value) pairs.
        seed: The seed of the detector and of the generator.
        scored_on: Another dataset to score on, instead of `dataset`.
    """

    dataset: str
    protocol: EvaluationProtocol
    method: str | None = None
    ratio: int = 0
    detector: str | None = None
    variant: tuple[tuple[str, int | str], ...] = ()
    seed: int = 0
    scored_on: str | None = None

    @property
    def name(self) -> str:
        """The stem of the record's file name."""
        parts = (
            self.dataset,
            self.protocol,
            self.method,
            f"r{self.ratio}" if self.ratio else None,
            self.detector and self.detector.replace(":", "-"),
            *(f"{setting}-{value}" for setting, value in self.variant),
            f"seed{self.seed}",
            self.scored_on and f"on-{self.scored_on}",
        )
        return "_".join(filter(None, parts))

    @property
    def baseline(self) -> RunSpec:
        """The same run on real pairs only. An adaptation baseline keeps both phases, so that the steps are equal."""
        protocol = self.protocol if self.protocol is EvaluationProtocol.ADAPTATION else EvaluationProtocol.REAL
        return replace(self, protocol=protocol, method=None, ratio=0)

    @property
    def pretraining_run(self) -> RunSpec | None:
        """The run whose detector this one fine-tunes, if any."""
        if self.protocol is not EvaluationProtocol.ADAPTATION:
            return None
        protocol = EvaluationProtocol.ZERO_SHOT if self.method else EvaluationProtocol.REAL
        return replace(self, protocol=protocol, scored_on=None)

    @property
    def training_run(self) -> RunSpec:
        """The run that trains the detector that this one scores."""
        return replace(self, scored_on=None)

    def get_synthetic_store(self, profile: Profile) -> StoreSpec | None:
        """Return the store of the run's synthetic pairs. Each seed has its own, unless the generator is external."""
        if self.method is None:
            return None
        return StoreSpec(self.dataset, self.method, None if self.method in profile.external_generators else self.seed)

    def list_inputs(self, profile: Profile) -> list[StoreSpec]:
        """List the ingested stores that the result depends on."""
        stores = [StoreSpec(self.dataset)]
        if self.protocol is EvaluationProtocol.QUALITY:
            stores.append(StoreSpec(profile.get_parent_dataset(self.dataset)))
        if self.scored_on:
            stores.append(StoreSpec(self.scored_on))
        if (synthetic_store := self.get_synthetic_store(profile)) and synthetic_store.is_input:
            stores.append(synthetic_store)
        return list(dict.fromkeys(stores))

    def get_settings(self, profile: Profile, default_step_count: int | None = None) -> Settings:
        """Return the run's settings. `default_step_count` applies if the profile leaves `detector.steps` unset."""
        settings = profile.get_settings(self.dataset, self.detector)
        step_count = settings.detector.steps or default_step_count
        if self.pretraining_run and step_count:
            step_count = compute_fine_tuning_steps(step_count, profile.fine_tuning)
        detector_overrides: dict[str, Any] = {"steps": step_count, "smdnet": dict(self.variant)}
        if self.protocol is EvaluationProtocol.ZERO_SHOT:
            detector_overrides |= ZERO_SHOT_OVERRIDES
        return settings.with_overrides({"seed": self.seed, "detector": detector_overrides})

    def get_effective_settings(self, profile: Profile) -> dict[str, Any]:
        """Return the run's cache key: only the settings that its result depends on, under their stored names."""
        settings, dataset_settings = self.get_settings(profile), profile.get_settings(self.dataset)
        effective: dict[str, Any]
        if self.protocol is EvaluationProtocol.QUALITY:
            evaluator = profile.get_settings(profile.get_parent_dataset(self.dataset)).detector
            effective = {"quality": settings.quality, "judge": evaluator, "stand_ins": profile.use_stub_models}
        else:
            effective = {"detector": _reset_unused_sections(settings.detector), "test": settings.verdict.test}
        if self.pretraining_run:
            effective["start"] = self.pretraining_run.get_effective_settings(profile)["detector"]
            if settings.detector.steps is None:
                effective["fine_tuning"] = profile.fine_tuning
        if self.method and self.method not in profile.external_generators:
            generator = {"seed": self.seed, "synthesis": dataset_settings.synthesis, "bridge": dataset_settings.bridge}
            if METHOD_SPECS[self.method].is_trainable:
                generator["scout"] = dataset_settings.scout
            effective["generator"] = generator
        return effective
