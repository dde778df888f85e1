"""Writes training curves as the DVCLive files that `dvc plots` reads."""

from pathlib import Path
from tempfile import TemporaryDirectory

from cd_eval.train import Curves
from changebridge.utils.outputs import write_output_bytes


def log_curves(model_directory: Path, curves: Curves) -> None:
    """Write each curve, a list of (step, value) points, to `model_directory/dvclive/plots/metrics/<name>.tsv`."""
    # `dvclive.Live` would run `dvc init` in any enclosing git repository, and may post to DVC Studio.
    from dvclive.plots import Metric

    for name, points in curves.items():
        if not points:
            continue
        # `Metric` appends, and a resumed run repeats some steps, so each file starts empty.
        with TemporaryDirectory() as temporary_directory:
            metric = Metric(name, temporary_directory)
            for step, value in points:
                metric.step = step
                metric.dump(value)
            relative_path = metric.output_path.relative_to(temporary_directory)
            write_output_bytes(model_directory / "dvclive" / "plots" / relative_path, metric.output_path.read_bytes())
