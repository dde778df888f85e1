"""python -m tests.flows.killing STAGE REAL MODEL OUT: kills a stage before each of its file system changes in turn.

OUT/<n> is the output of a run that was killed just before change n. The run with the highest n was not killed.
"""

import os
import signal
import sys
from itertools import count
from pathlib import Path

import lightning.fabric  # noqa: F401  The training loop imports it lazily, which each forked child would repeat.

from cd_eval.train import train_detector
from changebridge.data.ingest import ingest
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from changebridge.training import loop
from tests.builders import TINY_SETTINGS

SETTINGS = TINY_SETTINGS.with_overrides({"scout.steps": 2, "bridge.steps": 2, "detector.steps": 2})
# Each takes the real store, the generator and the output directory.
STAGES = {
    "ingest": lambda real, _, output: ingest(real.parent / "source", output, SETTINGS),
    "train": lambda real, _, output: train(real, output, SETTINGS),
    "generate": lambda real, model, output: generate(real, output, SETTINGS, model=model, count=14),
    "train-detector": lambda real, _, output: train_detector(real, output, SETTINGS),
}
CHANGE_EVENTS = ("os.rename", "os.remove", "shutil.rmtree")


def kill_at_change(change_index, directory):
    """Send SIGKILL to this process just before it renames or deletes a path in `directory` for that time."""
    change_indices = count()

    def handle_audit_event(event, arguments):
        if event in CHANGE_EVENTS and str(directory) in str(arguments[0]) and next(change_indices) == change_index:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(handle_audit_event)


def main(stage_name, real_store, model_directory, output_root):
    loop.CHECKPOINT_SECONDS = 0
    for change_index in count():
        # Forking imports the libraries only once.
        child_pid = os.fork()
        if child_pid == 0:
            kill_at_change(change_index, output_root)
            STAGES[stage_name](real_store, model_directory, output_root / str(change_index))
            os._exit(0)
        _, wait_status = os.waitpid(child_pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code != -signal.SIGKILL:
            return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(Path, sys.argv[2:])))
