"""Experiment profiles: the datasets, detectors and budgets of a set of tables. Field aliases are the YAML keys."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, StringConstraints, ValidationError, model_validator

from changebridge.errors import InputError
from changebridge.settings import Settings, SettingsModel, flatten_keys, load_settings, parse_yaml
from changebridge.settings.methods import METHOD_SPECS, Method

# Names become parts of file names, which underscores separate.
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]{0,39}$")]
# A built-in detector, or "module:Class".
DetectorName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]{0,79}(:\w{1,40})?$")]
Names = Annotated[tuple[Name, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]
SceneNames = Annotated[tuple[str, ...], Field(min_length=1)]


class DatasetConfig(SettingsModel):
    """A dataset: a source on disk, procedural scenes, or a subset of another dataset's labels.

    Attributes:
        source: A directory to ingest, or a store.
        procedural_labels: The label type of procedural scenes.
        parent: The dataset that this one is a subset of.
        labeled_scenes: The parent's training scenes that keep their labels: a count, or their names.
        pool: A directory of unlabeled imagery to ingest with `source`.
        bound: A dataset with every label and the same held-out splits. Its baseline is this one's upper bound.
        ratio: The number of synthetic pairs for each real one.
        methods: The rows of the tables that compare methods.
        settings: Overrides of the profile's settings.
    """

    source: Path | None = None
    procedural_labels: Literal["mask", "classes", "captions"] | None = Field(default=None, alias="made_up")
    parent: Name | None = Field(default=None, alias="of")
    labeled_scenes: PositiveInt | SceneNames | None = Field(default=None, alias="labelled")
    pool: Path | None = None
    bound: Name | None = None
    ratio: PositiveInt = 3
    methods: tuple[Method, ...] = ("bridge", "noise-to-image", "copy-paste", "inpainting")
    settings: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_origin(self) -> Self:
        if sum(origin is not None for origin in (self.source, self.procedural_labels, self.parent)) != 1:
            raise ValueError("expected exactly one of `source`, `made_up` and `of`")
        if (self.parent is None) != (self.labeled_scenes is None):
            raise ValueError("expected both `of` and `labelled`, or neither")
        if self.pool and not self.source:
            raise ValueError("`pool` requires `source`")
        return self


class DetectorOverrides(SettingsModel):
    """One detector's seed count, and its overrides of the `detector` settings."""

    seeds: PositiveInt | None = None
    settings: dict[str, Any] = Field(default_factory=dict)


class ExternalGeneratorConfig(SettingsModel):
    """Pairs that another generator made.

    Attributes:
        training_labels: The real labels that the generator was trained on, in its author's words.
        pairs: By dataset, a directory or a store of the pairs made for it.
    """

    training_labels: str = Field(default="not stated", alias="saw")
    pairs: dict[Name, Path]


class TableConfig(SettingsModel):
    """The datasets of one table, and overrides of its default detectors and of the datasets' methods.

    Attributes:
        seeds: The number of seeds in each row but a bound's, instead of the detector's or the profile's.
        transfer_targets: By training dataset, other datasets to score the same detectors on.
    """

    datasets: tuple[Name, ...]
    detectors: tuple[DetectorName, ...] | None = None
    methods: tuple[Method, ...] | None = None
    seeds: PositiveInt | None = None
    transfer_targets: dict[Name, Names] = Field(default_factory=dict, alias="cross")


class Profile(SettingsModel):
    """One entry of `profiles` in params.yaml. docs/experiments.md defines the keys."""

    description: str = Field(alias="about")
    data: Path = Path("data/raw")
    recipe: str = "fast"
    settings: dict[str, Any] = Field(default_factory=dict)
    seeds: PositiveInt = 1
    fine_tuning: Annotated[float, Field(gt=0)] = 0.5
    use_stub_models: bool = Field(default=False, alias="stand_ins")
    datasets: dict[Name, DatasetConfig]
    detectors: dict[DetectorName, DetectorOverrides] = Field(default_factory=dict)
    external_generators: dict[Name, ExternalGeneratorConfig] = Field(default_factory=dict, alias="folders")
    tables: dict[Name, TableConfig]

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        parents = [dataset.parent for dataset in self.datasets.values() if dataset.parent]
        referenced_datasets = parents + [dataset.bound for dataset in self.datasets.values() if dataset.bound]
        for name, table in self.tables.items():
            referenced_datasets += [*table.datasets, *chain(*table.transfer_targets.values())]
            if not table.transfer_targets.keys() <= set(table.datasets):
                raise ValueError(f"table {name}: expected the keys of `cross` to be among its `datasets`")
        for name, generator in self.external_generators.items():
            referenced_datasets += generator.pairs
            if name in (*METHOD_SPECS, "real"):
                raise ValueError(f"an entry of `folders` cannot be named {name}, which is reserved")
        for name in referenced_datasets:
            if name not in self.datasets:
                raise ValueError(f"the dataset {name} is not declared")
        for name in parents:
            if self.datasets[name].parent:
                raise ValueError(f"the dataset {name} is a subset, so `of` cannot name it")
        return self

    def get_parent_dataset(self, dataset: str) -> str:
        """Return the dataset that `dataset` is a subset of, or else `dataset` itself."""
        return self.datasets[dataset].parent or dataset

    def get_generator_dataset(self, dataset: str) -> str:
        """Return the first dataset whose generators equal those of `dataset`, because only `synthesis` may differ."""

        def get_training_inputs(name: str) -> tuple[object, ...]:
            config, settings = self.datasets[name], self.get_settings(name)
            # Procedural scenes are seeded by the dataset's name.
            origin = (config.source, config.pool) if config.source else name
            return origin, settings.ingest, settings.bridge, settings.scout

        expected = get_training_inputs(dataset)
        return next(name for name in self.datasets if get_training_inputs(name) == expected)

    def list_datasets_with_same_source(self, dataset: str) -> list[str]:
        """List the other datasets that ingest the `source` of `dataset` with the same settings."""
        source, ingest_settings = self.datasets[dataset].source, self.get_settings(dataset).ingest
        names = [name for name, config in self.datasets.items() if source and config.source == source]
        return [name for name in names if name != dataset and self.get_settings(name).ingest == ingest_settings]

    def list_methods(self, dataset: str) -> list[str]:
        """List the dataset's methods, and then the external generators that have pairs for it."""
        external_names = [name for name, generator in self.external_generators.items() if dataset in generator.pairs]
        return [*self.datasets[dataset].methods, *external_names]

    def with_methods(self, methods: tuple[str, ...]) -> Self:
        """Return a copy in which every dataset has `methods`."""
        datasets = {name: dataset.model_copy(update={"methods": methods}) for name, dataset in self.datasets.items()}
        return self.model_copy(update={"datasets": datasets})

    def get_settings(self, dataset: str, detector: str | None = None) -> Settings:
        """Apply to the recipe the overrides of the profile, the parent dataset, the dataset and the detector."""
        overrides = flatten_keys(self.settings)
        for name in (self.get_parent_dataset(dataset), dataset):
            overrides |= flatten_keys(self.datasets[name].settings)
        detector = detector or load_settings(self.recipe, changes=overrides).detector.name
        overrides |= flatten_keys(self.detectors.get(detector, DetectorOverrides()).settings, "detector.")
        return load_settings(self.recipe, changes=overrides | {"detector.name": detector})

    def get_seeds(self, dataset: str, detector: str, seed_count: int | None = None) -> range:
        """Return the consecutive seeds of `detector` on `dataset`. `seed_count` overrides the configured count."""
        first_seed = self.get_settings(dataset).seed
        seed_count = seed_count or self.detectors.get(detector, DetectorOverrides()).seeds or self.seeds
        return range(first_seed, first_seed + seed_count)


def load_profile(name: str, params: str | Path, data: str | Path | None = None) -> Profile:
    """Read and validate a profile.

    Args:
        name: The profile's key in `profiles`.
        params: The YAML file.
        data: The directory of the datasets, instead of the profile's `data`.
    """
    document = parse_yaml(Path(params).read_bytes(), params)
    profiles = document.get("profiles") if isinstance(document, dict) else None
    if not isinstance(profiles, dict):
        raise InputError(f"{params}: has no `profiles` section")
    if name not in profiles:
        raise InputError(f"{params}: has no profile {name!r}; choose from {', '.join(map(str, profiles))}")
    try:
        profile = Profile.model_validate(profiles[name])
        for dataset in profile.datasets:
            for detector in (None, *profile.detectors):
                profile.get_settings(dataset, detector)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, ("profiles", name, *first_error["loc"])))
        raise InputError(f"{params}: {location}: {first_error['msg']}") from None
    except InputError as error:
        raise InputError(f"{params}: profiles.{name}: {error}") from None
    return profile.model_copy(update={"data": Path(data)}) if data else profile
