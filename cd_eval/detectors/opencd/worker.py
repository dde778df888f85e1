"""Runs in Open-CD's environment, which may be Python 3.8 and cannot import our packages.

Usage: worker.py train|predict DIRECTORY. The directory contains job.json and the input and output arrays.
Each completed step or request writes one line to standard output.
"""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch


def load_config(name: str) -> Any:
    import opencd
    from mmengine.config import Config
    from mmengine.registry import init_default_scope

    path = Path(opencd.__file__).parents[1] / "configs" / name
    if not path.is_file():
        sys.exit(f"{path} is missing; install Open-CD from a clone, with pip install -e")
    config = Config.fromfile(str(path))
    init_default_scope(config.default_scope)
    return config


def _load_job_config(job: dict[str, Any]) -> Any:
    config = load_config(job["config"])
    if "ResNet" in config.model.backbone.type:
        # The standard stem accepts the ImageNet weights of our own detectors, which start.npz contains.
        config.model.backbone.update(type="mmseg.ResNet", init_cfg=None)
    if not job.get("download"):
        config.model.pretrained = None
    return config


def build_model(config: Any) -> Any:
    from mmengine.model import revert_sync_batchnorm
    from opencd.registry import MODELS

    return revert_sync_batchnorm(MODELS.build(config.model)).to("cuda" if torch.cuda.is_available() else "cpu")


def _load_weights(directory: Path) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in np.load(directory / "start.npz").items()}


def _configure_data(config: Any, job: dict[str, Any], directory: Path) -> None:
    for split in ("train", "val"):
        loader = config[f"{split}_dataloader"]
        loader.update(num_workers=job["worker_count"], persistent_workers=job["worker_count"] > 0)
        # Labels are already 0, 1, and 255 for ignored pixels.
        loader.dataset.update(data_root=str(directory), ann_file=f"{split}.txt", format_seg_map=None)
        # Its LEVIR-CD pipeline resizes test images to 1024 px, which changes the resolution of smaller tiles.
        loader.dataset.pipeline = [step for step in loader.dataset.pipeline if step["type"] != "MultiImgResize"]
    config.train_dataloader.batch_size = job["batch_size"]
    config.update(test_dataloader=None, test_cfg=None, test_evaluator=None)
    if not job["validation_count"]:
        config.update(val_dataloader=None, val_cfg=None, val_evaluator=None)


def _scale_schedule(config: Any, job: dict[str, Any]) -> None:
    step_count = job["step_count"]
    warmup, decay = config.param_scheduler
    warmup["end"] = decay["begin"] = max(round(warmup["end"] * step_count / config.train_cfg.max_iters), 2)
    decay["end"] = max(step_count, decay["begin"] + 2)
    interval = math.ceil(step_count / max(job["validation_count"], 1))
    config.train_cfg.update(max_iters=step_count, val_interval=interval)
    config.default_hooks.checkpoint.update(interval=min(interval, 100), max_keep_ckpts=1)


def correct_dice_inputs(_loss: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """A forward pre-hook that gives mmsegmentation's `DiceLoss` the changed class as its target.

    Given one channel of logits, (B, 1, H, W), and labels, (B, H, W), version 1.2.2 keeps the first channel of the
    one-hot labels, which is the unchanged class. It uses a target with the shape of the logits as it is.
    """
    logits, labels = inputs
    if logits.shape[1] != 1:
        return inputs
    labels = labels[:, None]
    return logits.masked_fill(labels > 1, -math.inf), (labels == 1).long()


def train_model(job: dict[str, Any], directory: Path, response_stream: TextIO) -> None:
    from mmengine.hooks import Hook
    from mmengine.runner import Runner
    from mmseg.models.losses import DiceLoss

    class ProgressHook(Hook):
        def before_train(self, runner: Any) -> None:
            if runner.iter == 0:
                unexpected_keys = runner.model.load_state_dict(_load_weights(directory), strict=False).unexpected_keys
                if unexpected_keys:
                    sys.exit(f"the initial weights have an unexpected key: {unexpected_keys[0]}")

        def after_train_iter(self, runner: Any, outputs: dict[str, Any], **_: Any) -> None:
            with (directory / "losses.txt").open("a") as file:
                print(runner.iter, float(outputs["loss"]), file=file)
            print(runner.iter + 1, file=response_stream, flush=True)

    config = _load_job_config(job)
    work_directory = directory / "work"
    _configure_data(config, job, directory)
    _scale_schedule(config, job)
    config.update(work_dir=str(work_directory), resume=True, randomness={"seed": job["seed"]})
    runner = Runner.from_cfg(config)
    for module in runner.model.modules():
        if isinstance(module, DiceLoss):
            module.register_forward_pre_hook(correct_dice_inputs)
    runner.register_hook(ProgressHook())
    runner.train()
    best_checkpoints = sorted(work_directory.glob("best_*.pth"), key=lambda path: path.stat().st_mtime)
    state_dict = (
        torch.load(best_checkpoints[-1], map_location="cpu")["state_dict"]
        if best_checkpoints
        else runner.model.state_dict()
    )
    np.savez(directory / "trained.npz", **{name: tensor.cpu().numpy() for name, tensor in state_dict.items()})


def predict_masks(job: dict[str, Any], directory: Path, response_stream: TextIO) -> None:
    from mmseg.structures import SegDataSample

    model = build_model(_load_job_config(job)).eval()
    model.load_state_dict(_load_weights(directory))
    for _ in sys.stdin:
        masks = []
        for pair in np.load(directory / "pairs.npy"):
            sample = SegDataSample(metainfo={"ori_shape": pair.shape[1:], "img_shape": pair.shape[1:]})
            with torch.no_grad():
                (result,) = model.test_step({"inputs": [torch.from_numpy(pair)], "data_samples": [sample]})
            masks.append(result.pred_sem_seg.data[0].cpu().numpy() > 0)
        np.save(directory / "masks.npy", masks)
        print("done", file=response_stream, flush=True)


if __name__ == "__main__":
    # Open-CD logs to standard output. Redirect that to standard error, and reserve the original for responses.
    original_stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run_task = {"train": train_model, "predict": predict_masks}[sys.argv[1]]
    job_directory = Path(sys.argv[2])
    run_task(json.loads((job_directory / "job.json").read_bytes()), job_directory, original_stdout)
