"""Executes one run whose inputs are complete, and writes its record."""

import logging
import time
from datetime import UTC, datetime
from pathlib import Path

from pydantic_core import to_jsonable_python

from cd_eval.detector_config import read_detector_config
from cd_eval.detectors import get_detector_spec
from cd_eval.evaluate import evaluate_cached
from cd_eval.experiments.records import (
    DetectorInfo,
    RealDataInfo,
    RunRecord,
    SyntheticDataInfo,
    Timing,
    get_record_path,
)
from cd_eval.experiments.runs import EvaluationProtocol, RunSpec, StoreSpec
from cd_eval.inference import load_detector
from cd_eval.metrics.confusion import ConfusionMatrix
from cd_eval.metrics.quality_scores import ImageQuality
from cd_eval.quality import measure_image_quality
from changebridge.data.store import HELD_OUT_SPLITS
from changebridge.errors import InputError
from changebridge.utils.filesystem import hash_json, read_json
from changebridge.utils.serialization import CONFIG_FILENAME
from changebridge_flows.experiments.provenance import get_code_version, get_hardware_info
from changebridge_flows.experiments.workspace import ExperimentWorkspace

logger = logging.getLogger(__name__)


def _describe_real_data(workspace: ExperimentWorkspace, run: RunSpec) -> RealDataInfo:
    training_pairs = workspace.open_store(StoreSpec(run.dataset)).get_split("train")
    return RealDataInfo(scenes=training_pairs.rows["block"].nunique(), pairs=len(training_pairs))


def _describe_synthetic_data(workspace: ExperimentWorkspace, run: RunSpec) -> SyntheticDataInfo | None:
    store = run.get_synthetic_store(workspace.profile)
    if store is None:
        return None
    pairs = workspace.open_store(store).get_split("train").select_first(workspace.count_synthetic_pairs(run))
    generator = workspace.get_generator_directory(store)
    generator_files = read_json(generator / CONFIG_FILENAME)["files"] if generator else None
    return SyntheticDataInfo(
        pairs=len(pairs),
        fingerprint=pairs.fingerprint,
        pool_pair_count=int(pairs.rows["host"].str.startswith("pool-").sum()) if "host" in pairs.rows else None,
        generator_hash=hash_json(generator_files) if generator else None,
    )


def _describe_detector(workspace: ExperimentWorkspace, run: RunSpec) -> DetectorInfo:
    directory = workspace.get_detector_directory(run)
    config = read_detector_config(directory)
    phases = filter(None, (run.pretraining_run, run))
    return DetectorInfo(
        sha256=config.files["weights.safetensors"],
        pretrained=config.pretrained,
        parameter_count=sum(parameter.numel() for parameter in load_detector(directory, device="cpu").parameters()),
        steps=sum(
            read_detector_config(workspace.get_detector_directory(phase)).detector.steps or 0 for phase in phases
        ),
    )


def _measure_quality(workspace: ExperimentWorkspace, run: RunSpec) -> ImageQuality:
    synthetic_store = run.get_synthetic_store(workspace.profile)
    assert synthetic_store is not None
    evaluator_run = workspace.get_upstream_run(run)
    return measure_image_quality(
        workspace.open_store(synthetic_store),
        workspace.open_store(StoreSpec(workspace.profile.get_parent_dataset(run.dataset))),
        workspace.apply_stub_models(run.get_settings(workspace.profile)),
        workspace.get_detector_directory(evaluator_run) if evaluator_run else None,
    )


def _score_detector(workspace: ExperimentWorkspace, run: RunSpec) -> dict[str, dict[str, ConfusionMatrix]]:
    """Return the confusion matrices by split and block, after training the detector unless another run did."""
    store = workspace.open_store(StoreSpec(run.scored_on or run.dataset))
    requested_splits = HELD_OUT_SPLITS if run.get_settings(workspace.profile).verdict.test else ("val",)
    splits = list(filter(store.has_split, requested_splits))
    if not splits:
        raise InputError(f"{store.directory}: has no {' or '.join(requested_splits)} split to score on")
    if run.scored_on:
        for training_store in run.training_run.list_inputs(workspace.profile):
            workspace.check_data_leakage(training_store, run.scored_on)
    else:
        workspace.train_detector(run)
    counts = {split: evaluate_cached(workspace.get_detector_directory(run), store.get_split(split)) for split in splits}
    if "val" in counts:
        logger.info(f"{run.name}: validation F1 {ConfusionMatrix.from_sum(counts['val'].values()).f1:.1f}")
    return counts


def execute_run(workspace: ExperimentWorkspace, results_directory: Path, run: RunSpec) -> None:
    """Measure `run`, and write its record to `results_directory`."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    # A worker may load a user's detector class only after the profile has named it.
    get_detector_spec((workspace.get_upstream_run(run) or run).get_settings(workspace.profile).detector.name)
    is_quality_run = run.protocol is EvaluationProtocol.QUALITY
    quality = _measure_quality(workspace, run) if is_quality_run else None
    counts = {} if is_quality_run else _score_detector(workspace, run)
    record = RunRecord(
        name=run.name,
        run=run,
        settings=to_jsonable_python(run.get_effective_settings(workspace.profile)),
        input_hashes={store.name: workspace.hash_store(store) for store in run.list_inputs(workspace.profile)},
        real=_describe_real_data(workspace, run),
        synthetic=_describe_synthetic_data(workspace, run),
        detector=None if is_quality_run else _describe_detector(workspace, run),
        counts=counts,
        quality=quality,
        code=get_code_version(),
        hardware=get_hardware_info(),
        time=Timing(
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            seconds=round(time.perf_counter() - start_time, 1),
            cpu_seconds=round(time.process_time() - start_cpu_time, 1),
        ),
    )
    record.write(get_record_path(results_directory, run.name))
