"""The `augment` flow: every stage from labeled imagery to synthetic pairs, a detector and a report."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from cd_eval.compare import compare, validate_comparison_inputs
from cd_eval.report import report
from cd_eval.verdict import VERDICT_FILENAME, Outcome, format_detect_command, read_verdict
from changebridge.data.ingest import ingest
from changebridge.data.store import MANIFEST_FILENAME
from changebridge.settings import Settings, load_settings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.utils.executors import Executor
from changebridge.utils.output_directory import lock_output_directory
from changebridge.utils.processes import map_in_processes
from changebridge_flows.artifacts import publish_gallery, publish_outputs, publish_scores
from changebridge_flows.cluster import spread_over
from changebridge_flows.commands.launching import select_local_executor
from changebridge_flows.curves import log_curves
from changebridge_flows.estimation import log_augment_estimate, log_device
from changebridge_flows.evidence import publish_detector, remove_outdated_evidence, update_store
from changebridge_flows.run_directory import OUTPUT_TYPE, RunDirectory
from changebridge_flows.runtime import create_task, run_context
from changebridge_flows.versioning import version_with_dvc

logger = logging.getLogger(__name__)


def _run_stage(name: str, stage: Callable[[], Any], executor: Executor | None = None) -> Any:
    """Call `stage` as a task, unless its jobs are tasks on `executor`: each would carry the parent task to Dask."""
    return stage() if executor not in (None, map_in_processes) else create_task(name, stage)()


def _generate_pairs(
    run: RunDirectory, settings: Settings, pool_store: Path | None, executor: Executor | None, replace_stale: bool
) -> None:
    model = None
    if METHOD_SPECS[settings.method].is_trainable:
        train_stage = partial(train, run.real, run.model, settings, pool=pool_store, replace_stale=replace_stale)
        model = _run_stage("train", train_stage)
    generate_stage = partial(generate, run.real, run.synthetic, settings, model=model, pool=pool_store, spread=executor)
    _run_stage("generate", partial(update_store, run, generate_stage, replace_stale), executor)
    _run_stage("gallery", partial(publish_gallery, run.synthetic))


def _evaluate_pairs(run: RunDirectory, settings: Settings, executor: Executor | None, replace_stale: bool) -> None:
    paths = (run.real, run.synthetic, run.comparison)
    compare_stage = partial(
        compare, *paths, settings, log_curves=log_curves, spread=executor, replace_stale=replace_stale
    )
    _run_stage("compare", compare_stage, executor)
    verdict = read_verdict(run.comparison)
    if verdict.detector:
        _run_stage("detector", partial(publish_detector, run, verdict.detector))
    _run_stage("report", partial(report, *paths, run.report, model=run.path))
    _run_stage("scores", partial(publish_scores, verdict))


def _version_outputs(run: RunDirectory) -> None:
    # The provenance file holds the report's checksum, and identifies the directory after `dvc pull`.
    paths = (run.real, run.model, run.synthetic, run.detector, run.report, run.provenance)
    output_status = {path: path.exists() for path in paths}
    output_status[run.comparison] = (run.comparison / VERDICT_FILENAME).exists()
    dvc_hashes = version_with_dvc(run.path, output_status)
    publish_outputs((path for path, is_current in output_status.items() if is_current), dvc_hashes)
    if dvc_hashes:
        logger.info(f"Versioned with DVC: commit the .dvc files and .gitignore in {run.path}")


def _log_verdict(run: RunDirectory) -> None:
    verdict = read_verdict(run.comparison)
    logger.info(verdict.format_summary())
    for recommendation in verdict.list_recommendations():
        logger.info(f"- {recommendation}")
    if verdict.detector and verdict.outcome is not Outcome.NOT_LEARNED:
        logger.info(f"To map changes with {run.detector}:\n  {format_detect_command(run.path)}")


@flow(name="augment")
def augment(
    source: Path | list[Path],
    out: Path,
    recipe: str = "fast",
    settings: dict[str, Any] | None = None,
    dataset: str | None = None,
    pool: Path | None = None,
    replace_stale: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    labeled_area: Path | None = None,
    local_processes: bool = False,
) -> Path:
    """Generate synthetic pairs, measure their effect on a detector, and version the results.

    Args:
        source: A dataset directory, or the pre image, the post image and the labels of one scene.
        out: The run directory. A repeated run resumes in it.
        recipe: The name of the recipe that `settings` overrides.
        settings: Overrides by setting name, as in {"detector.steps": 200}.
        dataset: The name of the source's layout. Detected by default.
        pool: Unlabeled imagery, as a directory of images or a store.
        replace_stale: Replace outputs that were made with other settings or inputs.
        workers: The number of local Dask workers to start.
        scheduler: The address of a running Dask scheduler.
        labeled_area: Polygons of the area that was labeled. Imagery outside them becomes the pool.
        local_processes: Without Dask, train detectors in spawned processes, and on a CUDA device generate shards in
            them too. The calling script then needs an `if __name__ == "__main__"` guard.

    Returns:
        The path of the report, or of the synthetic store if the setting `verdict.enabled` is false.
    """
    with run_context():
        dataset_override = {"ingest.dataset": dataset} if dataset else {}
        run_settings = load_settings(recipe, changes=(settings or {}) | dataset_override)
        run = RunDirectory(out)
        run.prepare([*(source if isinstance(source, list) else [source]), pool, labeled_area])
        log_device()
        # A directory of images is ingested with the labeled scenes. A store is read in place.
        is_pool_store = pool is not None and (pool / MANIFEST_FILENAME).exists()
        pool_store, pool_images = (pool, None) if is_pool_store else (None, pool)
        ingest_stage = partial(ingest, source, run.real, run_settings, pool=pool_images, labeled_area=labeled_area)
        version_task = create_task("version", partial(_version_outputs, run))

        with lock_output_directory(run.path, OUTPUT_TYPE, {}), spread_over(workers, scheduler) as dask_executor:
            shard_executor = detector_executor = dask_executor
            if local_processes and not dask_executor:
                shard_executor = select_local_executor()
                detector_executor = select_local_executor(run_settings.detector)
            _run_stage("ingest", partial(update_store, run, ingest_stage, replace_stale))
            remove_outdated_evidence(run)
            if run_settings.verdict.enabled:
                validate_comparison_inputs(run.real, run_settings)
            if not run.report.exists():
                log_augment_estimate(run.real, run.model, run_settings, pool_store)
            _generate_pairs(run, run_settings, pool_store, shard_executor, replace_stale)
            if run_settings.verdict.enabled:
                logger.info(f"The synthetic pairs are ready in {run.synthetic}; comparing detectors")
                # A failure here fails only its task. The comparison still runs, and the last call fails the flow.
                version_task(return_state=True)
                _evaluate_pairs(run, run_settings, detector_executor, replace_stale)

        # The provenance file is final only after the lock is released.
        version_task()
        if not run_settings.verdict.enabled:
            logger.info(f"The synthetic pairs are in {run.synthetic}. Not compared, because verdict.enabled is false")
            return run.synthetic
        _log_verdict(run)
        return run.report
