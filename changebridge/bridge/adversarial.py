"""The `adversarial` objective: pixel, feature and patch-discriminator losses on the bridge's estimate of the target."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from changebridge.bridge.compact_denoiser import normalize_channels
from changebridge.bridge.model import Bridge
from changebridge.errors import InputError
from changebridge.nn.backbones import Backbone, PlainEncoder
from changebridge.nn.layers import flip_by_index
from changebridge.nn.losses import compute_masked_mean
from changebridge.training.loop import Batch
from changebridge.utils.devices import move_to_device, normalize_images

ADAM_BETAS = (0.5, 0.99)
FEATURE_LEVELS = (1, 2, 3)
HEAD_CHANNELS = 64
CONTROL_CHANNELS = 3
LEAKY_RELU_SLOPE = 0.2

# A run has collapsed if any of these limits is crossed. Errors are mean absolute errors of pixels in [-1, 1].
MAX_ERROR_RATIO = 2.0  # Relative to the error of the prior,
MAX_ERROR_OFFSET = 0.1  # plus this offset, because new texture differs from the target even where the prior is close.
MIN_CONTRAST_RATIO = 0.1
MIN_DISCRIMINATOR_LOSS = 0.02  # At chance level the loss is 2 ln 2 = 1.39.
DISCRIMINATOR_LOSS_WINDOW = 100


def _build_patch_head(*convolutions: nn.Conv2d) -> nn.Sequential:
    layers: list[nn.Module] = []
    for convolution in convolutions:
        layers += [spectral_norm(convolution), nn.LeakyReLU(LEAKY_RELU_SLOPE)]
    return nn.Sequential(*layers[:-1])


class PatchDiscriminator(nn.Module):
    """Spectrally normalized patch classifiers: one for the image, and one for each of its feature maps."""

    def __init__(self, feature_channels: Sequence[int]) -> None:
        super().__init__()
        pixel_head = _build_patch_head(
            nn.Conv2d(3 + CONTROL_CHANNELS, HEAD_CHANNELS // 2, 4, 2, 1),
            nn.Conv2d(HEAD_CHANNELS // 2, HEAD_CHANNELS, 4, 2, 1),
            nn.Conv2d(HEAD_CHANNELS, HEAD_CHANNELS, 4, 2, 1),
            nn.Conv2d(HEAD_CHANNELS, 1, 3, padding=1),
        )
        feature_heads = [
            _build_patch_head(
                nn.Conv2d(channels + CONTROL_CHANNELS, HEAD_CHANNELS, 3, padding=1),
                nn.Conv2d(HEAD_CHANNELS, HEAD_CHANNELS, 1),
                nn.Conv2d(HEAD_CHANNELS, 1, 3, padding=1),
            )
            for channels in feature_channels
        ]
        self.heads = nn.ModuleList([pixel_head, *feature_heads])

    def forward(self, pyramid: Sequence[Tensor], control: Tensor) -> list[Tensor]:
        """Return each head's logits that a patch is real, (B, 1, h, w) float32.

        Args:
            pyramid: The images, (B, 3, H, W) in [-1, 1], followed by their feature maps.
            control: The control map in its palette's colors, (B, 3, H, W) in [-1, 1].
        """
        logits = []
        for head, features in zip(self.heads, pyramid, strict=True):
            resized_control = F.adaptive_avg_pool2d(control, (features.shape[2], features.shape[3]))
            inputs = torch.cat([features, resized_control.to(features.dtype)], dim=1)
            logits.append(head(inputs.contiguous(memory_format=torch.channels_last)).float())
        return logits


def _resize_mask(mask: Tensor, logits: Tensor) -> Tensor:
    """Mark the patches of `logits` that overlap `mask`, (B, 1, H, W) in {0, 1}."""
    return F.adaptive_max_pool2d(mask, (logits.shape[2], logits.shape[3]))


class AdversarialLoss:
    """The losses of a bridge and of its discriminator. Each step must compute them in that order.

    Without `bridge.feature_backbone`, or with `pretrained` off, the features come from a frozen random encoder.

    Images are flipped before the losses. The gradients of strided convolutions have a periodic pattern that a
    generator would learn to draw, and a flip shifts its phase.
    """

    def __init__(self, bridge: Bridge, pretrained: bool = True) -> None:
        self.bridge = bridge
        self.feature_extractor: Backbone | PlainEncoder
        if pretrained and (backbone_name := bridge.settings.feature_backbone):
            hint = "connect once, or pass --set bridge.feature_backbone=null"
            self.feature_extractor = Backbone(backbone_name, True, FEATURE_LEVELS, hint)
        else:
            self.feature_extractor = PlainEncoder()
        self.discriminator = PatchDiscriminator(self.feature_extractor.feature_channels)
        self.feature_extractor.requires_grad_(False).eval()
        for network in (self.feature_extractor, self.discriminator):
            move_to_device(network, bridge.device)
        # The real and generated images with their features, which the discriminator's update reuses.
        self._paired_pyramid: list[Tensor] = []

    def _extract_pyramid(self, images: Tensor) -> list[Tensor]:
        feature_maps = self.feature_extractor(images.contiguous(memory_format=torch.channels_last))
        return [images, *map(normalize_channels, feature_maps)]

    def _prepare_conditions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the flipped control, (B, 3, H, W) in [-1, 1], and inpainting mask, (B, 1, H, W) in {0, 1}."""
        control = normalize_images(self.bridge.palette[batch["control"].long()])
        return flip_by_index(control), flip_by_index((batch["inpaint_mask"] & batch["valid"])[:, None].float())

    def compute_generator_loss(self, batch: Batch) -> Tensor:
        """Compute the bridge's scalar loss on a batch of `BridgeExample`.

        All three terms average over whole crops, so their balance does not depend on the area of the inpainting mask.
        """
        settings = self.bridge.settings
        control, mask = self._prepare_conditions(batch)
        estimate, _ = self.bridge.predict_from_noised_target(self.bridge.encode(batch))
        target = flip_by_index(normalize_images(batch["target"]))
        generated = flip_by_index(self.bridge.codec.decode(estimate))
        real_pyramid = self._extract_pyramid(target)
        fake_pyramid = self._extract_pyramid(torch.where(mask > 0, generated, target))
        levels = list(zip(real_pyramid, fake_pyramid, strict=True))
        self._paired_pyramid = [torch.cat([real, fake.detach()]) for real, fake in levels]

        pixel_loss, *feature_losses = (F.l1_loss(fake, real) for real, fake in levels)
        self.discriminator.requires_grad_(False)
        head_logits = self.discriminator(fake_pyramid, control)
        self.discriminator.requires_grad_(True)
        adversarial_losses = [(F.softplus(-logits) * _resize_mask(mask, logits)).mean() for logits in head_logits]
        return (
            settings.pixel_weight * pixel_loss
            + settings.feature_weight * torch.stack(feature_losses).mean()
            + settings.adversarial_weight * torch.stack(adversarial_losses).mean()
        )

    def compute_discriminator_loss(self, batch: Batch) -> Tensor:
        """Compute the scalar logistic loss on the images that `compute_generator_loss` generated from `batch`."""
        control, mask = self._prepare_conditions(batch)
        head_losses = []
        for logits in self.discriminator(self._paired_pyramid, torch.cat([control, control])):
            real_logits, fake_logits = logits.chunk(2)
            patch_losses = F.softplus(-real_logits) + F.softplus(fake_logits)
            head_losses.append(compute_masked_mean(patch_losses, _resize_mask(mask, logits)))
        return torch.stack(head_losses).mean()


def _find_collapse_symptom(bridge: Bridge, latents: Batch, discriminator_losses: Sequence[float]) -> str | None:
    target, prior = latents["target"], latents["prior"]
    weight = latents["loss_weight"].expand_as(target)
    estimate, _ = bridge.predict_from_noised_target(latents, m=torch.ones_like(target[:, :1, :1, :1]))

    def compute_error(images: Tensor, expected: Tensor) -> float:
        return compute_masked_mean((images - expected).abs(), weight).item()

    def compute_contrast(images: Tensor) -> float:
        """Compute the mean absolute deviation from each channel's mean over the whole batch."""
        channel_sums = (images * weight).sum(dim=(0, 2, 3), keepdim=True)
        return compute_error(images, channel_sums / latents["loss_weight"].sum().clamp(min=1))

    error, prior_error = compute_error(estimate, target), compute_error(prior, target)
    if not error <= MAX_ERROR_RATIO * prior_error + MAX_ERROR_OFFSET:  # NaN is a collapse too.
        return f"the mean absolute error of the output is {error:.2f}, against {prior_error:.2f} for the prior"
    contrast, input_contrast = compute_contrast(estimate), min(compute_contrast(prior), compute_contrast(target))
    if contrast < MIN_CONTRAST_RATIO * input_contrast:
        return f"the output is almost constant, with a contrast of {contrast:.3f} against {input_contrast:.3f}"
    recent_loss = fmean(discriminator_losses[-DISCRIMINATOR_LOSS_WINDOW:])
    if recent_loss < MIN_DISCRIMINATOR_LOSS:
        return f"the discriminator rejects every generated patch, with a loss of {recent_loss:.4f}"
    return None


@torch.no_grad()
def raise_if_collapsed(
    bridge: Bridge, latents: Batch, discriminator_losses: Sequence[float], output_directory: Path
) -> None:
    """Raise `InputError` if adversarial training diverged, gave a constant output, or lost to its discriminator.

    Args:
        bridge: The trained bridge.
        latents: The output of `bridge.encode` for a batch of examples.
        discriminator_losses: The discriminator's loss at each step.
        output_directory: The directory to name in the message.
    """
    if symptom := _find_collapse_symptom(bridge, latents, discriminator_losses):
        raise InputError(
            f"{output_directory}: adversarial training collapsed, so no model was saved: {symptom}; "
            "lower bridge.learning_rate or bridge.adversarial_weight, or change the seed"
        )
