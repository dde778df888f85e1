"""Trains each detector once, and prints its training time, peak memory and validation F1.

Usage: python benchmarks/detectors.py STORE OUTPUT_DIRECTORY NAME:STEPS...
"""

import json
import sys
from pathlib import Path

from measuring import measure_command


def main(store: Path, output_directory: Path, run_specs: list[str]) -> None:
    for run_spec in run_specs:
        name, _, step_count = run_spec.rpartition(":")
        model = output_directory / f"{name}-{step_count}"
        if model.exists():
            sys.exit(f"{model}: already exists, so its training time cannot be measured")
        options = ["--detector", name, "--steps", step_count, "--set", "detector.validations=1"]
        seconds, megabytes = measure_command("train-detector", store, "--out", model, *options)
        # Importing cd_eval here would add to the peak memory of later child processes.
        config = json.loads((model / "config.json").read_bytes())
        if validation_curve := config["curves"]["val_f1"]:
            _, f1 = validation_curve[-1]
        else:
            from cd_eval.evaluate import evaluate

            f1 = evaluate(store, model)["f1"]
        cells = [name, config["pretrained"], step_count, f"{seconds / 60:.1f} min", f"{megabytes:.0f} MB", f"{f1:.1f}"]
        print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
