"""Estimates how long the missing runs of an experiment take on one device."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain

from cd_eval.experiments.runs import RunSpec, StoreSpec
from changebridge.data.store import MANIFEST_FILENAME
from changebridge.errors import InputError
from changebridge.settings import DetectorSettings
from changebridge.utils.serialization import is_complete
from changebridge_flows.estimation import (
    count_pool_tiles,
    estimate_detector_seconds,
    estimate_generator_seconds,
    estimate_segmenter_seconds,
)
from changebridge_flows.experiments.workspace import ExperimentWorkspace


def _estimate_synthesis_seconds(workspace: ExperimentWorkspace, runs: list[RunSpec]) -> float:
    @cache
    def estimate_rates(dataset: str, method: str | None) -> tuple[float, float]:
        real_store, settings = workspace.open_store(StoreSpec(dataset)), workspace.profile.get_settings(dataset)
        settings = workspace.apply_stub_models(settings.with_overrides({"method": method}))
        return estimate_generator_seconds(real_store, settings, count_pool_tiles(real_store, None))

    seconds_by_directory = {}
    for store in dict.fromkeys(run.get_synthetic_store(workspace.profile) for run in runs):
        if not store or store.is_input or (workspace.get_store_directory(store) / MANIFEST_FILENAME).exists():
            continue
        generator, generator_directory = workspace.get_generator(store), workspace.get_generator_directory(store)
        with suppress(InputError):  # The job reports it.
            pair_seconds = estimate_rates(store.dataset, store.method)[1]
            seconds_by_directory[workspace.get_store_directory(store)] = pair_seconds * workspace.count_store_pairs(
                store
            )
            if generator and generator_directory and not is_complete(generator_directory):
                seconds_by_directory[generator_directory] = estimate_rates(store.dataset, generator.method)[0]
    return sum(seconds_by_directory.values())


def _estimate_detection_seconds(workspace: ExperimentWorkspace, runs: list[RunSpec]) -> float:
    seconds_by_settings: dict[tuple[str, DetectorSettings], float] = {}
    total_seconds = 0.0
    for run in runs:
        if not run.detector or run.scored_on or is_complete(workspace.get_detector_directory(run)):
            continue
        if workspace.find_equivalent_baseline(run):
            continue
        real_store, settings = workspace.open_store(StoreSpec(run.dataset)), workspace.get_detector_settings(run)
        key = run.dataset, settings.detector
        with suppress(InputError):  # The job reports it.
            if key not in seconds_by_settings:
                seconds_by_settings[key] = estimate_detector_seconds(real_store, settings)
            total_seconds += seconds_by_settings[key]
    return total_seconds


def _estimate_segmentation_seconds(workspace: ExperimentWorkspace, runs: list[RunSpec]) -> float:
    return sum(
        estimate_segmenter_seconds(workspace.open_store(StoreSpec(run.dataset)), run.get_settings(workspace.profile))
        for run in filter(workspace.requires_segmenter, runs)
    )


def _iterate_dependency_chain(workspace: ExperimentWorkspace, run: RunSpec) -> Iterator[RunSpec]:
    yield run
    if upstream_run := workspace.get_upstream_run(run):
        yield from _iterate_dependency_chain(workspace, upstream_run)


def estimate_experiment_seconds(workspace: ExperimentWorkspace, runs: list[RunSpec]) -> dict[str, float]:
    """Estimate the seconds of the models and stores that `runs` and their upstream runs still lack.

    The feature extraction for image quality is not counted.
    """
    runs = list(dict.fromkeys(chain.from_iterable(_iterate_dependency_chain(workspace, run) for run in runs)))
    return {
        "generators": _estimate_synthesis_seconds(workspace, runs),
        "detectors": _estimate_detection_seconds(workspace, runs) + _estimate_segmentation_seconds(workspace, runs),
    }
