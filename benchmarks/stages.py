"""python benchmarks/stages.py SOURCE: times every stage through the command line, Python and the flow, at two scales.

SOURCE has {train,val,test}/{A,B,label} directories, with at least 30 training scenes. Scale 1 is 3 training scenes,
10 steps for each network, and one synthetic pair per tile. Scale 10 has ten times the scenes and steps. Both have one
validation scene.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import measure_command

SCALES = (1, 10)
STAGE_NAMES = ("ingest", "train", "generate", "compare", "report")


def get_overrides(scale: int) -> dict[str, object]:
    step_counts = dict.fromkeys(("bridge.steps", "scout.steps", "detector.steps"), 10 * scale)
    return step_counts | {
        "ratios": [1],
        "verdict.seeds": 1,
        "verdict.test": False,
        # With a barely trained pseudo-labeler, the quality filter would retry at random.
        "synthesis.gate": 0,
        "ingest.test_share": 0,
    }


def link_subset(source: Path, scale: int, output_directory: Path) -> Path:
    for split, scene_count in (("train", 3 * scale), ("val", 1)):
        for layer in ("A", "B", "label"):
            (output_directory / split / layer).mkdir(parents=True)
            for path in sorted((source / split / layer).iterdir())[:scene_count]:
                (output_directory / split / layer / path.name).symlink_to(path.resolve())
    return output_directory


def time_commands(source: Path, run_directory: Path, scale: int) -> dict[str, str]:
    real, model, synthetic, comparison = (run_directory / name for name in ("real", "model", "synthetic", "comparison"))
    options = [f"--set={name}={json.dumps(value)}" for name, value in get_overrides(scale).items()]
    arguments_by_stage = {
        "ingest": (source, "--out", real, *options),
        "train": (real, "--out", model, *options),
        "generate": (real, "--model", model, "--out", synthetic, *options),
        "compare": (real, synthetic, "--out", comparison, *options),
        "report": (real, synthetic, comparison, "--out", run_directory / "report.html"),
    }
    results = {}
    for stage_name, arguments in arguments_by_stage.items():
        seconds, megabytes = measure_command(stage_name, *arguments)
        results[stage_name] = f"{seconds:.1f} s, {megabytes:.0f} MB"
    return results


def time_functions(source: Path, run_directory: Path, scale: int) -> dict[str, str]:
    from cd_eval.compare import compare
    from cd_eval.report import report
    from changebridge import generate, ingest, load_settings, train

    settings = load_settings(changes=get_overrides(scale))
    results = {}

    def time_stage(stage: Callable[..., Path], *args: Any, **kwargs: Any) -> Path:
        start_time = time.perf_counter()
        output = stage(*args, **kwargs)
        results[stage.__name__] = f"{time.perf_counter() - start_time:.1f} s"
        return output

    real = time_stage(ingest, source, run_directory / "real", settings)
    model = time_stage(train, real, run_directory / "model", settings)
    synthetic = time_stage(generate, real, run_directory / "synthetic", settings, model=model)
    comparison = time_stage(compare, real, synthetic, run_directory / "comparison", settings)
    time_stage(report, real, synthetic, comparison, run_directory / "report.html")
    return results


def time_flow(source: Path, run_directory: Path, scale: int) -> dict[str, str]:
    """Run the flow, and read each stage's duration from its Prefect task run."""
    from changebridge_flows.commands.launching import prepare_prefect

    prepare_prefect()
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    from changebridge_flows.augment import augment

    start_time = time.perf_counter()
    state = augment(source, run_directory, settings=get_overrides(scale), return_state=True)
    results = {"whole flow": f"{time.perf_counter() - start_time:.1f} s"}
    state.result()  # Raises if the flow failed.
    run_filter = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
    with get_client(sync_client=True) as client:
        for task_run in client.read_task_runs(flow_run_filter=run_filter):
            results[task_run.name.rpartition("-")[0]] = f"{task_run.total_run_time.total_seconds():.1f} s"
    return results


def main(source: Path, directory: Path) -> None:
    sources = {scale: link_subset(source, scale, directory / f"source-{scale}") for scale in SCALES}
    columns = {}
    # Commands run first: on Linux, a child's peak memory starts from its parent's.
    for interface, time_stages in {"command": time_commands, "python": time_functions, "flow": time_flow}.items():
        for scale in SCALES:
            run_directory = directory / f"{interface}-{scale}"
            columns[f"{interface}, scale {scale}"] = time_stages(sources[scale], run_directory, scale)
    print("| Stage |", *(f"{title} |" for title in columns))
    for row_name in (*STAGE_NAMES, "whole flow"):
        print(f"| {row_name} |", *(f"{results.get(row_name, '')} |" for results in columns.values()))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(temporary_directory))
