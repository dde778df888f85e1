"""The `unet` denoiser: a diffusers UNet that takes the control by concatenation, cross-attention (Eq. 12) or both."""

import torch
from torch import Tensor, nn

from changebridge.bridge.conditioning import get_control_spec
from changebridge.settings import BridgeSettings

# A spatial control becomes one token for each square of this many latent positions a side.
TOKEN_PATCH_SIZE = 4
MAX_TOKEN_CHANNELS = 512
POSITION_CHANNELS = 8
# Maps normalized time to the range that diffusers' sinusoidal embedding is designed for.
TIMESTEP_SCALE = 1000


def _encode_positions(latents: Tensor) -> Tensor:
    """Return a sinusoidal encoding, (B, POSITION_CHANNELS, h, w) in [-1, 1], of the positions in `latents`."""
    axes = [(torch.arange(size, device=latents.device) + 0.5) / size * torch.pi for size in latents.shape[-2:]]
    angles = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    encoding = torch.cat([angles.sin(), angles.cos(), (4 * angles).sin(), (4 * angles).cos()])
    return encoding.expand(len(latents), -1, -1, -1)


class Denoiser(nn.Module):
    """The paper's network, at any size.

    Args:
        settings: The architecture.
        channels: Channels of a latent.
        context_channels: Total channels of the tensors in `context`.
        text_width: Size of a caption's embedding, for the text control.
    """

    def __init__(self, settings: BridgeSettings, channels: int, context_channels: int, text_width: int) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.concatenates_control = settings.concatenate
        self.is_text = not get_control_spec(settings.control).is_spatial
        widths = settings.widths
        token_channels = min(widths[-1], MAX_TOKEN_CHANNELS)
        self.tokens: nn.Module | None = None
        if settings.cross_attention and self.is_text:
            self.tokens = nn.Linear(text_width, token_channels)
        elif settings.cross_attention:
            # A token must bind its content to its position, which a linear projection of the two cannot do.
            self.tokens = nn.Sequential(
                nn.Conv2d(channels + POSITION_CHANNELS, token_channels, TOKEN_PATCH_SIZE, TOKEN_PATCH_SIZE),
                nn.SiLU(),
                nn.Conv2d(token_channels, token_channels, 1),
            )
        self.unet = UNet2DConditionModel(
            # Without the concatenated control, a query needs its position in order to select a token.
            in_channels=channels + context_channels + (channels if settings.concatenate else POSITION_CHANNELS),
            out_channels=channels,
            block_out_channels=widths,
            layers_per_block=settings.blocks,
            down_block_types=("ResnetDownsampleBlock2D",) * len(widths),
            up_block_types=("ResnetUpsampleBlock2D",) * len(widths),
            mid_block_type="UNetMidBlock2DSimpleCrossAttn" if settings.cross_attention else "UNetMidBlock2D",
            mid_block_only_cross_attention=True,
            resnet_time_scale_shift="scale_shift",
            norm_num_groups=32 if all(width % 128 == 0 for width in widths) else 8,
            cross_attention_dim=token_channels,
            attention_head_dim=64 if widths[-1] % 64 == 0 else 8,
            # One attention layer conditions a small network weakly, so the pooled text also modulates every block.
            class_embed_type="simple_projection" if self.is_text else None,
            projection_class_embeddings_input_dim=text_width if self.is_text else None,
        )
        nn.init.zeros_(self.unet.conv_out.weight)
        nn.init.zeros_(self.unet.conv_out.bias)

    def forward(self, sample: Tensor, m: Tensor, context: list[Tensor], control: Tensor) -> Tensor:
        """Return the model output, float32 with the shape of `sample`.

        Args:
            sample: (B, channels, h, w).
            m: Normalized time in [0, 1], (B, 1, 1, 1).
            context: Tensors of shape (B, *, h, w) to concatenate to `sample`.
            control: The latent of a control map, (B, channels, h, w). For text, (B, N, text_width): the pooled
                embedding, followed by those of the tokens if the model has any.
        """
        tokens = None
        if self.tokens and self.is_text:
            tokens = self.tokens(control)
        elif self.tokens:
            tokens = self.tokens(torch.cat([control, _encode_positions(control)], dim=1)).flatten(2).transpose(1, 2)
        spatial_input = control if self.concatenates_control else _encode_positions(sample)
        inputs = torch.cat([sample, *context, spatial_input], dim=1).contiguous(memory_format=torch.channels_last)
        pooled_text = control[:, 0] if self.is_text else None
        return self.unet(inputs, m.flatten() * TIMESTEP_SCALE, tokens, class_labels=pooled_text).sample.float()
