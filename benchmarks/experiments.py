"""Usage: python benchmarks/experiments.py

Times `experiment` and `tables` as commands, as functions and as a flow. `experiment` runs the demo profile. `tables`
reads that run's records, and then one record for each run of the paper profile, with random counts for 1000 scenes.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import measure_command, print_row

PARAMS = Path(__file__).parents[1] / "params.yaml"
SCENE_COUNT = 1000


def time_call(name: str, function: Callable[[], object]) -> None:
    """Call `function`, and print its wall time."""
    start_time = time.perf_counter()
    function()
    print_row(name, time.perf_counter() - start_time)


def write_paper_records(demo_directory: Path, output_directory: Path) -> int:
    """Write a manifest and random records for the paper profile, and return the number of records."""
    import numpy as np
    from pydantic_core import to_jsonable_python

    from cd_eval.experiments.manifest import MANIFEST_FILENAME, build_manifest
    from cd_eval.experiments.profile import load_profile
    from cd_eval.experiments.records import get_record_path, read_records
    from cd_eval.experiments.table_specs import list_runs
    from cd_eval.metrics.confusion import ConfusionMatrix

    profile, rng = load_profile("paper", PARAMS), np.random.default_rng(0)
    templates = {record.run.protocol: record for record in read_records(demo_directory).records.values()}
    build_manifest(profile, {}, {}).write(output_directory / MANIFEST_FILENAME)
    runs = list_runs(profile)
    for run in runs:
        template, counts = templates[run.protocol], {}
        for split in template.counts:
            matrices = rng.integers(1, 10_000, (SCENE_COUNT, 4)).tolist()
            counts[split] = {str(index): ConfusionMatrix(*matrix) for index, matrix in enumerate(matrices)}
        settings = to_jsonable_python(run.get_effective_settings(profile))
        record = template.model_copy(update={"name": run.name, "run": run, "settings": settings, "counts": counts})
        record.write(get_record_path(output_directory, run.name))
    return len(runs)


def main(directory: Path) -> None:
    """Print one table row for each measurement."""
    small, large, work = directory / "small", directory / "large", directory / "work"
    demo_arguments = ("experiment", "demo", "--params", PARAMS, "--results", small, "--work", work)
    # Commands run before the imports, because on Linux a child's peak memory starts at its parent's.
    print_row("command: experiment, nothing cached", *measure_command(*demo_arguments))
    print_row("command: experiment, all cached", *measure_command(*demo_arguments))
    print_row("command: experiment --dry-run", *measure_command(*demo_arguments, "--dry-run"))
    print_row("command: tables, small", *measure_command("tables", "--results", small))
    record_count = write_paper_records(small / "demo", large / "paper")
    print_row(f"command: tables, {record_count} records", *measure_command("tables", "--results", large))

    from cd_eval.experiments.profile import load_profile
    from cd_eval.experiments.tables import tables
    from changebridge_flows.commands.launching import prepare_prefect
    from changebridge_flows.experiments.running import run_experiment

    time_call("Python: tables, small", partial(tables, small))
    time_call("Python: tables, large", partial(tables, large))
    run_demo = partial(run_experiment, load_profile("demo", PARAMS), directory / "results", directory / "python-work")
    time_call("Python: experiment, nothing cached", run_demo)
    time_call("Python: experiment, all cached", run_demo)
    prepare_prefect()
    from changebridge_flows.experiments.flow import experiment

    time_call("flow: experiment, all cached", partial(experiment, "demo", PARAMS, results=small, work=work))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
