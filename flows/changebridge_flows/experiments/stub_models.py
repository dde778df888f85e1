"""Tiny networks with random weights that replace CLIP and Inception offline. Their outputs measure nothing."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from changebridge.utils.outputs import write_output_bytes, write_output_json

CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 16},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}
EXTRACTOR_NAME = "test_resnet"


def get_stub_model_settings(directory: Path) -> dict[str, str]:
    """Return the settings overrides that select the stub models in `directory`."""
    return {
        "bridge.text_encoder": str(directory / "random-clip"),
        "quality.extractor": f"timm/{EXTRACTOR_NAME}",
        "quality.weights": str(directory / "random.safetensors"),
    }


def _write_weights(path: Path, network: nn.Module) -> None:
    write_output_bytes(path, safetensors.torch.save(network.state_dict()), backup=True)


def write_stub_models(directory: Path) -> dict[str, str]:
    """Write the stub models to `directory`, and return `get_stub_model_settings`."""
    import open_clip
    import timm

    overrides = get_stub_model_settings(directory)
    clip_directory = Path(overrides["bridge.text_encoder"])
    torch.manual_seed(0)
    _write_weights(clip_directory / "open_clip_model.safetensors", open_clip.CLIP(**CLIP_CONFIG))
    write_output_json(clip_directory / "open_clip_config.json", {"model_cfg": CLIP_CONFIG}, backup=True)
    torch.manual_seed(0)
    _write_weights(Path(overrides["quality.weights"]), timm.create_model(EXTRACTOR_NAME, zero_init_last=False))
    return overrides
