"""The `compact` denoiser: a small, fully convolutional UNet.

No layer aggregates over the whole image, so a network that is trained on crops applies to tiles of any size.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from changebridge.settings import BridgeSettings

TIME_CHANNELS = 32
# The noise input has channels that vary by position, for texture, and channels that are constant, for style.
TEXTURE_NOISE_CHANNELS = 4
STYLE_NOISE_CHANNELS = 4
NOISE_CHANNELS = TEXTURE_NOISE_CHANNELS + STYLE_NOISE_CHANNELS


def normalize_channels(features: Tensor) -> Tensor:
    """Scale the channel vector at each position of (B, C, H, W) `features` to a root mean square of 1."""
    return F.rms_norm(features.permute(0, 2, 3, 1), (features.shape[1],), eps=1e-6).permute(0, 3, 1, 2)


def sample_noise_input(
    shape: tuple[int, int, int], device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """Sample standard normal noise, (B, NOISE_CHANNELS, h, w) float32, where `shape` is (B, h, w)."""
    batch_size, height, width = shape
    texture = torch.randn(batch_size, TEXTURE_NOISE_CHANNELS, height, width, generator=generator, device=device)
    style = torch.randn(batch_size, STYLE_NOISE_CHANNELS, 1, 1, generator=generator, device=device)
    return torch.cat([texture, style.expand(-1, -1, height, width)], dim=1)


class ResidualBlock(nn.Module):
    """Two pre-activation convolutions, with a scale and shift from the time embedding between them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.input_conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.modulation = nn.Conv2d(TIME_CHANNELS, 2 * channels, 1)
        self.output_conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, features: Tensor, time_embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(time_embedding).chunk(2, dim=1)
        hidden = self.input_conv(F.silu(normalize_channels(features)))
        hidden = torch.addcmul(shift, normalize_channels(hidden), 1 + scale)
        return features + self.output_conv(F.silu(hidden))


class ResidualStage(nn.ModuleList):
    def __init__(self, channels: int, block_count: int) -> None:
        super().__init__(ResidualBlock(channels) for _ in range(block_count))

    def forward(self, features: Tensor, time_embedding: Tensor) -> Tensor:
        for block in self:
            features = block(features, time_embedding)
        return features


class CompactDenoiser(nn.Module):
    """A UNet with additive skip connections and one level for each of `settings.widths`. It initially outputs 0.

    Args:
        settings: The architecture.
        channels: Channels of a latent.
        context_channels: Total channels of the tensors in `context`, the noise input included.
    """

    def __init__(self, settings: BridgeSettings, channels: int, context_channels: int) -> None:
        super().__init__()
        widths = settings.widths
        self.time_embedding = nn.Sequential(nn.Conv2d(1, TIME_CHANNELS, 1), nn.SiLU())
        self.input_conv = nn.Conv2d(2 * channels + context_channels, widths[0], 3, padding=1)
        self.encoder_stages = nn.ModuleList(ResidualStage(width, settings.blocks) for width in widths)
        self.decoder_stages = nn.ModuleList(ResidualStage(width, settings.blocks) for width in widths)
        self.down_convs = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in pairwise(widths))
        self.up_convs = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.output_conv = nn.Conv2d(widths[0], channels, 3, padding=1, bias=False)
        nn.init.zeros_(self.output_conv.weight)

    def forward(self, sample: Tensor, m: Tensor, context: list[Tensor], control: Tensor) -> Tensor:
        """Return the model output, float32 with the shape of `sample`.

        Args:
            sample: (B, channels, h, w), where h and w are multiples of `2 ** (len(widths) - 1)`.
            m: Normalized time in [0, 1], (B, 1, 1, 1).
            context: Tensors of shape (B, *, h, w) to concatenate to `sample`.
            control: The latent of a control map, (B, channels, h, w).
        """
        time_embedding = self.time_embedding(m)
        inputs = torch.cat([sample, *context, control], dim=1).contiguous(memory_format=torch.channels_last)
        features = self.encoder_stages[0](self.input_conv(inputs), time_embedding)
        skip_features = []
        for level, down_conv in enumerate(self.down_convs, 1):
            skip_features.append(features)
            features = self.encoder_stages[level](down_conv(features), time_embedding)
        features = self.decoder_stages[-1](features, time_embedding)
        for level in reversed(range(len(self.up_convs))):
            upsampled = F.interpolate(self.up_convs[level](features), scale_factor=2, mode="nearest")
            features = self.decoder_stages[level](skip_features[level] + upsampled, time_embedding)
        return self.output_conv(features).float()
