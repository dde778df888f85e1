"""An Open-CD model behind the `Detector` interface. Open-CD trains it and predicts; we score its masks."""

import os
import shutil
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cd_eval.detectors.base import Detector
from changebridge.data.pair import DATES, LAYER_DIRECTORIES, encode_png, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.errors import InputError
from changebridge.nn.backbones import RESNET, Backbone
from changebridge.settings import DetectorSettings
from changebridge.utils.devices import denormalize_images
from changebridge.utils.executors import create_progress_bar, get_cpu_count, map_in_threads
from changebridge.utils.filesystem import write_json
from changebridge.utils.output_directory import TEMPORARY_DIRECTORY_NAME

# This is not a setting, because models store their settings, and a downloaded model must not name a program to run.
PYTHON_VARIABLE = "CHANGEBRIDGE_OPENCD_PYTHON"
IGNORE_INDEX = 255
MAX_LOADER_WORKERS = 4


@dataclass(frozen=True)
class OpenCDConfig:
    """One of Open-CD's LEVIR-CD configurations.

    Attributes:
        prefix: The start of its path under `configs/`.
        resnet_stage_count: The number of ResNet-18 stages in its backbone; `None` for another backbone.
    """

    prefix: str
    resnet_stage_count: int | None

    @property
    def path(self) -> str:
        return f"{self.prefix}_256x256_40k_levircd.py"


OPENCD_CONFIGS = {
    "bit": OpenCDConfig("bit/bit_r18", 3),
    "stanet": OpenCDConfig("stanet/stanet_base", 4),
    "stanet-pam": OpenCDConfig("stanet/stanet_pam", 4),
    "changeformer-b0": OpenCDConfig("changeformer/changeformer_mit-b0", None),
    "changeformer-b1": OpenCDConfig("changeformer/changeformer_mit-b1", None),
    "changestar": OpenCDConfig("changestar/changestar_farseg_1x96", 4),
}


class _WorkerProcess:
    """A child process that runs worker.py, and exchanges files with it in `directory`."""

    def __init__(
        self, python: str, task: str, directory: Path, job: dict[str, Any], weights: Mapping[str, Tensor]
    ) -> None:
        self.python = python
        self.log_path = directory / "opencd.log"
        write_json(directory / "job.json", job)
        arrays = {key: tensor.numpy() for key, tensor in weights.items()}
        np.savez(directory / "start.npz", **arrays)  # type: ignore[arg-type]
        # The only checkpoints that it loads are its own in `directory`, and they contain more than tensors.
        environment = {**os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
        command = [python, str(Path(__file__).with_name("worker.py")), task, str(directory.absolute())]
        with self.log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file, env=environment, bufsize=0
            )
        weakref.finalize(self, _kill_process, self.process)

    def read_response(self) -> bytes:
        """Return the next line of output, or an empty one after a successful exit."""
        line = self.process.stdout.readline()  # type: ignore[union-attr]
        if not line and self.process.wait():
            log_lines = self.log_path.read_text(errors="replace").strip().splitlines() or ["no message"]
            raise InputError(f"{self.python}: Open-CD failed ({log_lines[-1]}); see {self.log_path}")
        return line


def _kill_process(process: subprocess.Popen) -> None:
    process.kill()
    process.communicate()


def _export_pairs(pairs: PairSequence, directory: Path, prefix: str) -> list[str]:
    """Write `pairs` as PNG files in Open-CD's layout, and return their names."""
    for layer in (*DATES, "mask"):
        (directory / LAYER_DIRECTORIES[layer]).mkdir(parents=True, exist_ok=True)

    def write_pair(index: int) -> str:
        layers = pairs[index].layers
        label = np.where(get_valid_mask(layers), layers["mask"], IGNORE_INDEX).astype(np.uint8)
        name = f"{prefix}{index}"
        for layer, pixels in {"pre": layers["pre"], "post": layers["post"], "mask": label}.items():
            (directory / LAYER_DIRECTORIES[layer] / f"{name}.png").write_bytes(encode_png(pixels))
        return name

    return list(map_in_threads(write_pair, range(len(pairs)), "exporting for Open-CD"))


def build_weighted_list(groups: Sequence[tuple[list[str], float]]) -> list[str]:
    """Repeat each group's names until uniform sampling, as in Open-CD, selects the group with its probability."""
    total_count = max(len(names) / probability for names, probability in groups)
    weighted_names = []
    for names, probability in groups:
        weighted_names += np.resize(names, round(total_count * probability)).tolist()
    return weighted_names


class OpenCDDetector(Detector):
    """A proxy for a model in Open-CD's environment. It stores the weights, and its logits are -1 or 1."""

    def __init__(self, config: OpenCDConfig, settings: DetectorSettings) -> None:
        super().__init__()
        self.settings = settings
        self.pretrained = settings.pretrained
        self.job = {"config": config.path}
        self.python = os.environ.get(PYTHON_VARIABLE, "")
        if not self.python:
            raise InputError(f"{settings.name}: set {PYTHON_VARIABLE} to the Python of an environment with Open-CD")
        if not shutil.which(self.python):
            raise InputError(f"{PYTHON_VARIABLE} is {self.python!r}, which is not a program")
        self.weights: dict[str, Tensor] = {}
        if settings.pretrained and config.resnet_stage_count:
            backbone = Backbone(RESNET, True, (config.resnet_stage_count,)).network
            self.weights = backbone.state_dict(prefix="backbone.")

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self.weights

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *_: Any, **__: Any) -> None:  # type: ignore[override]
        self.weights = dict(state_dict)

    def train_externally(
        self,
        sources: Sequence[tuple[PairSequence, float]],
        validation_pairs: PairSequence | None,
        seed: int,
        output_directory: Path,
    ) -> list[float]:
        """Train with Open-CD's recipe, and return the loss of each step.

        Args:
            sources: The training pairs of each store, and the probability of sampling from it.
            validation_pairs: The pairs that select the best checkpoint, if any.
            seed: Open-CD's random seed.
            output_directory: The locked model directory. Work files go in its temporary subdirectory.
        """
        step_count = self.settings.steps
        assert step_count is not None  # `train_detector` resolves the default.
        directory = output_directory / TEMPORARY_DIRECTORY_NAME
        groups = [
            (_export_pairs(pairs, directory / "train", f"{index}-"), probability)
            for index, (pairs, probability) in enumerate(sources)
        ]
        validation_names = _export_pairs(validation_pairs, directory / "val", "") if validation_pairs else []
        for split, names in {"train": build_weighted_list(groups), "val": validation_names}.items():
            (directory / f"{split}.txt").write_text("".join(f"{name}\n" for name in names))
        job = self.job | {
            "step_count": step_count,
            "batch_size": self.settings.batch,
            "validation_count": self.settings.validations if validation_pairs else 0,
            "seed": seed,
            "worker_count": min(get_cpu_count() - 1, MAX_LOADER_WORKERS),
            "download": self.pretrained and not self.weights,
        }
        worker = _WorkerProcess(self.python, "train", directory, job, self.weights)
        with create_progress_bar(f"{output_directory.name}: training in Open-CD", step_count) as progress_bar:
            while completed_steps := worker.read_response():
                progress_bar.update(int(completed_steps) - progress_bar.n)
        self.weights = {key: torch.from_numpy(array) for key, array in np.load(directory / "trained.npz").items()}
        # A step that was repeated after an interruption is logged twice.
        loss_by_step = dict(line.split() for line in (directory / "losses.txt").read_text().splitlines())
        return [float(loss) for loss in loss_by_step.values()]

    @cached_property
    def _predictor(self) -> tuple[TemporaryDirectory, _WorkerProcess]:
        directory = TemporaryDirectory()
        return directory, _WorkerProcess(self.python, "predict", Path(directory.name), self.job, self.weights)

    def forward(self, pre: Tensor, post: Tensor) -> Tensor:
        directory, worker = self._predictor
        bgr_pairs = np.concatenate([denormalize_images(images)[..., ::-1] for images in (pre, post)], axis=3)
        np.save(Path(directory.name, "pairs.npy"), bgr_pairs.transpose(0, 3, 1, 2))
        worker.process.stdin.write(b"\n")  # type: ignore[union-attr]
        worker.read_response()
        return torch.from_numpy(np.load(Path(directory.name, "masks.npy"))) * 2.0 - 1
