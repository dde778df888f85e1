"""Feature extractors for FID, KID and IS. An extractor that cannot be loaded is an error, with no fallback."""

from collections.abc import Iterable
from itertools import batched
from unittest.mock import patch

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from changebridge.errors import InputError
from changebridge.settings import QualitySettings
from changebridge.utils.devices import move_to_device, normalize_images, stack_to_tensor
from changebridge.utils.executors import create_progress_bar
from changebridge.utils.serialization import translate_download_errors

BATCH_SIZE = 16
PYTORCH_FID_EXTRACTOR = "pytorch-fid"
TIMM_PREFIX = "timm/"
PYTORCH_FID_HINT = (
    "download pt_inception-2015-12-05-6726825d.pth from pytorch-fid's GitHub releases and pass "
    "--set quality.weights=FILE, or choose another extractor: --set quality.extractor=timm/inception_v3.tv_in1k"
)
TIMM_HINT = "connect to the network once, or pass --set quality.weights=FILE"


class _PytorchFidNetwork(nn.Module):
    """The Inception v3 of pytorch-fid, with its classifier."""

    def __init__(self, settings: QualitySettings) -> None:
        from pytorch_fid import inception

        super().__init__()
        with translate_download_errors(str(settings.weights or settings.extractor), PYTORCH_FID_HINT):
            if settings.weights:
                state_dict = torch.load(settings.weights, map_location="cpu", weights_only=True)
            else:
                state_dict = inception.load_state_dict_from_url(inception.FID_WEIGHTS_URL, weights_only=True)
            # pytorch-fid accepts weights only through its own download, and discards the classifier that IS needs.
            with patch.object(inception, "load_state_dict_from_url", return_value=state_dict):
                self.backbone = inception.InceptionV3(normalize_input=False)
        self.classifier_weight = nn.Buffer(state_dict["fc.weight"])

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map images of shape (B, 3, H, W), in [-1, 1], to features (B, 2048) and logits (B, 1008)."""
        features = self.backbone(images)[0].flatten(1)
        return features, F.linear(features, self.classifier_weight)


class _TimmNetwork(nn.Module):
    """Any pretrained classifier of timm."""

    def __init__(self, settings: QualitySettings) -> None:
        super().__init__()
        overlay = {"file": str(settings.weights)} if settings.weights else None
        model_name = settings.extractor.removeprefix(TIMM_PREFIX)
        with translate_download_errors(str(settings.weights or settings.extractor), TIMM_HINT):
            self.backbone = timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=overlay)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map images of shape (B, 3, H, W), in [-1, 1], to features (B, D) and logits (B, C)."""
        config = self.backbone.pretrained_cfg
        mean = images.new_tensor(config["mean"]).view(3, 1, 1)
        std = images.new_tensor(config["std"]).view(3, 1, 1)
        images = F.interpolate(((images + 1) / 2 - mean) / std, config["input_size"][1:], mode="bilinear")
        feature_maps = self.backbone.forward_features(images)
        return self.backbone.forward_head(feature_maps, pre_logits=True), self.backbone.forward_head(feature_maps)


class FeatureExtractor:
    """The network that `quality.extractor` names, in evaluation mode on `device`.

    Attributes:
        name: The extractor's name, followed by that of its weights file if `quality.weights` is set.
    """

    def __init__(self, settings: QualitySettings, device: torch.device) -> None:
        self.device = device
        network: nn.Module
        if settings.extractor == PYTORCH_FID_EXTRACTOR:
            network = _PytorchFidNetwork(settings)
        elif settings.extractor.startswith(TIMM_PREFIX):
            network = _TimmNetwork(settings)
        else:
            raise InputError(
                f"quality.extractor is {settings.extractor!r}, expected {PYTORCH_FID_EXTRACTOR} or {TIMM_PREFIX}<model>"
            )
        self.name = f"{settings.extractor} ({settings.weights.name})" if settings.weights else settings.extractor
        self.network = move_to_device(network, device).eval()

    @torch.inference_mode()
    def __call__(self, images: Iterable[np.ndarray], image_count: int) -> tuple[Tensor, Tensor]:
        """Run the network in float32, so that results are comparable between machines.

        Args:
            images: RGB images of one size, each (H, W, 3) uint8.
            image_count: The number N of images, for the progress bar.

        Returns:
            Pooled features of shape (N, D) and class logits of shape (N, C), both float32 on the CPU.
        """
        feature_batches, logit_batches = [], []
        with (
            create_progress_bar("extracting features", image_count) as progress,
            # TF32 convolutions round their inputs to a 10-bit mantissa.
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            for batch in batched(images, BATCH_SIZE, strict=False):
                features, logits = self.network(normalize_images(stack_to_tensor(list(batch), self.device)))
                feature_batches.append(features)
                logit_batches.append(logits)
                progress.update(len(batch))
        return torch.cat(feature_batches).cpu(), torch.cat(logit_batches).cpu()
