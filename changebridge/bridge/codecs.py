"""The latent space that the bridge runs in: unshuffled pixels, or the latents of a frozen autoencoder."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from changebridge.errors import InputError
from changebridge.utils.devices import CPU
from changebridge.utils.serialization import hash_state_dict, translate_download_errors


class LatentCodec(Protocol):
    """Converts between (B, 3, H, W) images in [-1, 1] and (B, channels, H / f, W / f) latents, both floating-point.

    Attributes:
        downsample_factor: f.
        fingerprint: Identifies the codec's weights, for cache keys and model configs.
    """

    downsample_factor: int
    channels: int
    fingerprint: str

    def encode(self, images: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


class PixelUnshuffleCodec:
    """A lossless codec that moves each square of `downsample_factor` x `downsample_factor` pixels into channels."""

    fingerprint = "pixels"

    def __init__(self, downsample_factor: int = 4) -> None:
        self.downsample_factor = downsample_factor
        self.channels = 3 * downsample_factor**2

    def encode(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(images, self.downsample_factor)

    def decode(self, latents: Tensor) -> Tensor:
        return F.pixel_shuffle(latents, self.downsample_factor)


def _parse_model_location(name: str) -> tuple[str, str | None]:
    """Return the directory or hub repository ID in `name`, and the subfolder within the repository."""
    if Path(name).is_dir():
        return name, None
    owner, _, remainder = name.partition("/")
    repository, _, subfolder = remainder.partition("/")
    if not repository or owner in ("", ".", ".."):
        raise InputError(f"{name}: no such directory; bridge.codec must be 'pixels', a directory or a hub repository")
    return f"{owner}/{repository}", subfolder or None


class PretrainedAutoencoder:
    """A diffusers `VQModel` or `AutoencoderKL`.

    Args:
        name: A directory, or `owner/repository[/subfolder]` on the Hugging Face hub.
        device: Where it runs.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        from diffusers import AutoencoderKL, VQModel

        location, subfolder = _parse_model_location(name)
        with translate_download_errors(name, "download it, and pass --set bridge.codec=DIRECTORY"):
            class_name = VQModel.load_config(location, subfolder=subfolder)["_class_name"]
            if class_name not in ("VQModel", "AutoencoderKL"):
                raise InputError(f"{name}: model class is {class_name}, expected VQModel or AutoencoderKL")
            self.is_quantized = class_name == "VQModel"
            model_class = VQModel if self.is_quantized else AutoencoderKL
            self.model = model_class.from_pretrained(location, subfolder=subfolder, low_cpu_mem_usage=False)
        self.fingerprint = hash_state_dict(self.model.state_dict())
        self.model.requires_grad_(False).eval().to(device)
        config = self.model.config
        self.downsample_factor = 2 ** (len(config.block_out_channels) - 1)
        self.channels = config.get("vq_embed_dim") or config.latent_channels
        self.scaling_factor = 1.0 if self.is_quantized else config.scaling_factor

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the latents before quantization, as in the paper. `decode` quantizes them."""
        output = self.model.encode(images)
        latents = output.latents if self.is_quantized else output.latent_dist.mode()
        return latents.float() * self.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return self.model.decode(latents / self.scaling_factor).sample


def load_codec(name: str, patch_size: int = 4, device: torch.device = CPU) -> LatentCodec:
    """Load the codec that `bridge.codec` names. `patch_size`, from `bridge.patch`, applies only to `pixels`."""
    return PixelUnshuffleCodec(patch_size) if name == "pixels" else PretrainedAutoencoder(name, device)
