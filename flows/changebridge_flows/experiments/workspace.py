"""The work directory of an experiment: the path of each store and model, and the stage that makes it."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from cd_eval.detector_config import read_detector_config
from cd_eval.experiments.profile import Profile
from cd_eval.experiments.runs import EvaluationProtocol, RunSpec, StoreSpec
from cd_eval.experiments.table_specs import list_runs
from cd_eval.train import resolve_detector_settings, train_detector
from changebridge.data.ingest import ingest
from changebridge.data.leakage.checks import find_store_leaks
from changebridge.data.scenes import write_scenes
from changebridge.data.store import MANIFEST_FILENAME, Store
from changebridge.data.subset import create_labeled_subset
from changebridge.errors import InputError, raise_if_errors
from changebridge.settings import Settings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.utils.filesystem import hash_json
from changebridge.utils.output_directory import adopt_output_directory, is_complete_output, lock_output_directory
from changebridge_flows.experiments.status import get_input_paths
from changebridge_flows.experiments.stub_models import get_stub_model_settings

# An external generator's pairs are all training pairs, and do not have the dataset's directory layout.
EXTERNAL_PAIRS_OVERRIDES = {"ingest": {"dataset": None, "val_share": 0, "test_share": 0, "swap_dates": False}}
OUTPUT_TYPE = "experiment"
OUTPUT_DIRECTORY_NAMES = {"stores", "generators", "detectors"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExperimentWorkspace:
    """The stores and models of one profile. Each method reuses a complete output, and resumes an incomplete one.

    Attributes:
        profile: The profile.
        directory: The work directory.
        replace_stale: Replace stores and models that were made from other settings or inputs.
    """

    profile: Profile
    directory: Path
    replace_stale: bool

    @property
    def stub_model_directory(self) -> Path:
        """Where the stub models are, if the profile uses them."""
        return self.directory / "stub-models"

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the whole directory, waiting for other processes. One that holds only copied outputs is accepted."""
        names = {path.name for path in self.directory.glob("*")}
        if names and names <= OUTPUT_DIRECTORY_NAMES:
            adopt_output_directory(self.directory, OUTPUT_TYPE)
        with lock_output_directory(self.directory, OUTPUT_TYPE, {}, wait=True):
            yield

    @contextmanager
    def lock_job(self, name: str) -> Iterator[None]:
        """Wait until no other process that shares the directory is running the job `name`, and exclude them."""
        lock = FileLock(self.directory / "locks" / f"{name}.lock")
        try:
            acquired_lock = lock.acquire(timeout=0)
        except Timeout:
            logger.info(f"{name}: waiting for another process")
            acquired_lock = lock.acquire()
        with acquired_lock:
            yield

    def apply_stub_models(self, settings: Settings) -> Settings:
        """Return `settings`, with the stub models selected if the profile uses them."""
        if not self.profile.use_stub_models:
            return settings
        return settings.with_overrides(get_stub_model_settings(self.stub_model_directory))

    def get_store_directory(self, store: StoreSpec) -> Path:
        """Return a store's directory. A source that is already a store is read in place."""
        has_source = store.is_input and (store.method or self.profile.datasets[store.dataset].source)
        if has_source:
            source = get_input_paths(self.profile, store)[0]
            if (source / MANIFEST_FILENAME).exists():
                return source
        return self.directory / "stores" / store.name

    @cached_property
    def _runs_by_store(self) -> dict[StoreSpec | None, list[RunSpec]]:
        runs_by_store: dict[StoreSpec | None, list[RunSpec]] = {}
        for run in list_runs(self.profile):
            runs_by_store.setdefault(run.get_synthetic_store(self.profile), []).append(run)
        return runs_by_store

    def get_generator(self, store: StoreSpec) -> StoreSpec | None:
        """Return the dataset, method and seed of the generator that generates `store`, if its method has one.

        A method without a bridge uses the generator of `bridge` if the profile trains one, which has the same labelers.
        """
        if store.is_input or not (method_spec := METHOD_SPECS[str(store.method)]).is_trainable:
            return None
        has_classes = "classes" in self.open_store(StoreSpec(store.dataset)).label_types
        can_share = not method_spec.uses_bridge and (method_spec.supports_classes or not has_classes)
        if can_share and (bridge_store := replace(store, method="bridge")) in self._runs_by_store:
            store = bridge_store
        return replace(store, dataset=self.profile.get_generator_dataset(store.dataset))

    def get_generator_directory(self, store: StoreSpec) -> Path | None:
        """Return the directory of the generator of a synthetic store, if it has one."""
        generator = self.get_generator(store)
        return self.directory / "generators" / generator.name if generator else None

    def get_detector_directory(self, run: RunSpec) -> Path:
        """Return the directory of the detector that `run` scores."""
        return self.directory / "detectors" / run.training_run.name

    def open_store(self, store: StoreSpec) -> Store:
        """Open a store that is complete."""
        return Store(self.get_store_directory(store))

    def hash_store(self, store: StoreSpec) -> str:
        """Hash the checksums of a store's shards."""
        return hash_json(self.open_store(store).manifest.model_dump()["shards"])

    def prepare_input(self, store: StoreSpec) -> None:
        """Make an input store. Its parent's store, or the real store of an external generator, must be complete."""
        dataset, settings = self.profile.datasets[store.dataset], self.profile.get_settings(store.dataset)
        directory, input_paths = self.get_store_directory(store), get_input_paths(self.profile, store)
        pool = input_paths[1] if len(input_paths) > 1 else None
        if directory in input_paths:
            if pool:
                raise InputError(
                    f"{directory}: is a store; ingest its pool with it, and remove `pool` from the profile"
                )
        elif store.method:
            external_settings = settings.with_overrides(EXTERNAL_PAIRS_OVERRIDES)
            ingest(input_paths[0], directory, external_settings, replace_stale=self.replace_stale)
        elif dataset.parent and dataset.labeled_scenes:
            parent_directory = self.get_store_directory(StoreSpec(dataset.parent))
            create_labeled_subset(
                parent_directory, directory, dataset.labeled_scenes, settings.seed, replace_stale=self.replace_stale
            )
        elif dataset.procedural_labels:
            # The seed depends on the name, so that two procedural datasets share no scene.
            seed, scene_size = int(hash_json(store.name)[:8], 16), 2 * settings.ingest.tile
            scenes = self.directory / "scenes" / store.name
            write_scenes(scenes, seed, dataset.procedural_labels, scene_size, replace_stale=self.replace_stale)
            ingest(scenes, directory, settings, replace_stale=self.replace_stale)
        else:
            ingest(input_paths[0], directory, settings, pool=pool, replace_stale=self.replace_stale)
        if store.method:
            self.check_data_leakage(store, store.dataset)

    def check_data_leakage(self, training_store: StoreSpec, scored_dataset: str) -> None:
        """Raise `InputError` if the training or pool pairs of a store repeat held-out imagery of a dataset."""
        store, scored_store = self.open_store(training_store), self.open_store(StoreSpec(scored_dataset))
        for split in filter(store.has_split, ("train", "pool")):
            raise_if_errors(filter(None, find_store_leaks(store.get_split(split), store.directory, scored_store)))

    def count_synthetic_pairs(self, run: RunSpec) -> int:
        """Return the number of synthetic pairs that `run` uses."""
        if run.protocol is EvaluationProtocol.QUALITY:
            return run.get_settings(self.profile).quality.samples
        return run.ratio * len(self.open_store(StoreSpec(run.dataset)).get_split("train"))

    def count_store_pairs(self, store: StoreSpec) -> int:
        """Return the most pairs that any run of the profile uses, so that no process extends a store that is in use."""
        return max(map(self.count_synthetic_pairs, self._runs_by_store[store]))

    def _get_synthesis_settings(self, store: StoreSpec, method: str | None) -> Settings:
        settings = self.profile.get_settings(store.dataset).with_overrides({"method": method, "seed": store.seed})
        return self.apply_stub_models(settings)

    def train_generator(self, store: StoreSpec) -> None:
        """Train the generator of a synthetic store whose method has one."""
        generator, generator_directory = self.get_generator(store), self.get_generator_directory(store)
        assert generator and generator_directory
        real_directory = self.get_store_directory(StoreSpec(store.dataset))
        settings = self._get_synthesis_settings(store, generator.method)
        train(real_directory, generator_directory, settings, replace_stale=self.replace_stale)

    def generate_pairs(self, store: StoreSpec) -> None:
        """Generate a synthetic store. Its generator must be complete."""
        generate(
            self.get_store_directory(StoreSpec(store.dataset)),
            self.get_store_directory(store),
            self._get_synthesis_settings(store, store.method),
            model=self.get_generator_directory(store),
            count=self.count_store_pairs(store),
            replace_stale=self.replace_stale,
        )

    def _has_class_maps(self, store: StoreSpec) -> bool:
        """Return whether a store has class maps, or will have once it is generated."""
        if store.is_input:
            return "classes" in self.open_store(store).label_types
        real_store = self.open_store(StoreSpec(store.dataset))
        return "classes" in real_store.label_types and METHOD_SPECS[str(store.method)].supports_classes

    def requires_segmenter(self, run: RunSpec) -> bool:
        """Return whether `run` measures the quality of class maps, for which it trains a segmenter."""
        synthetic_store = run.get_synthetic_store(self.profile)
        if run.protocol is not EvaluationProtocol.QUALITY or not synthetic_store:
            return False
        parent_store = StoreSpec(self.profile.get_parent_dataset(run.dataset))
        return self._has_class_maps(parent_store) and self._has_class_maps(synthetic_store)

    def get_upstream_run(self, run: RunSpec) -> RunSpec | None:
        """Return the run whose detector `run` scores, fine-tunes, or evaluates masks with."""
        if run.protocol is not EvaluationProtocol.QUALITY:
            return run.training_run if run.scored_on else run.pretraining_run
        parent = self.profile.get_parent_dataset(run.dataset)
        if self.requires_segmenter(run) or "mask" not in self.open_store(StoreSpec(parent)).label_types:
            return None
        settings = self.profile.get_settings(parent)
        return replace(run.baseline, dataset=parent, detector=settings.detector.name, seed=settings.seed)

    def get_detector_settings(self, run: RunSpec) -> Settings:
        """Return the settings of `run`, with a concrete `detector.steps`."""
        real_store = self.open_store(StoreSpec(run.dataset))
        default_settings = resolve_detector_settings(self.profile.get_settings(run.dataset, run.detector), real_store)
        return run.get_settings(self.profile, default_settings.detector.steps)

    def find_equivalent_baseline(self, run: RunSpec) -> Path | None:
        """Return another dataset's complete detector that has the inputs and settings of the baseline `run`, if any.

        Datasets that differ only in their pools or generators have such baselines, unless their step counts differ.
        """
        if run.protocol is not EvaluationProtocol.REAL:
            return None
        store, settings = self.open_store(StoreSpec(run.dataset)), self.get_detector_settings(run)
        for dataset in self.profile.list_datasets_with_same_source(run.dataset):
            directory = self.get_detector_directory(replace(run, dataset=dataset))
            if is_complete_output(directory, "detector"):
                config = read_detector_config(directory)
                if config.detector == settings.detector and config.inputs.real == store.get_split("train").fingerprint:
                    return directory
        return None

    def _copy_equivalent_baseline(self, run: RunSpec) -> None:
        directory = self.get_detector_directory(run)
        if not directory.exists() and (source_directory := self.find_equivalent_baseline(run)):
            with TemporaryDirectory(dir=directory.parent, prefix=".") as temporary_directory:
                shutil.copytree(source_directory, Path(temporary_directory) / run.name).rename(directory)
            logger.info(f"{run.name}: reusing the equivalent detector {source_directory.name}")

    def train_detector(self, run: RunSpec) -> Path:
        """Train the detector of `run`. Its stores and its upstream run's detector must be complete."""
        self._copy_equivalent_baseline(run)
        real_store, pretraining_run = self.open_store(StoreSpec(run.dataset)), run.pretraining_run
        synthetic_store = None if pretraining_run else run.get_synthetic_store(self.profile)
        return train_detector(
            real_store.directory,
            self.get_detector_directory(run),
            self.get_detector_settings(run),
            synthetic=self.get_store_directory(synthetic_store) if synthetic_store else None,
            ratio=run.ratio if synthetic_store else None,
            start=self.get_detector_directory(pretraining_run) if pretraining_run else None,
            replace_stale=self.replace_stale,
        )
