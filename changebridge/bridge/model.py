"""The bridge: a codec, a denoiser and the scheduler, with their regression losses and the sampling of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from changebridge.bridge.codecs import LatentCodec
from changebridge.bridge.compact_denoiser import NOISE_CHANNELS, CompactDenoiser, sample_noise_input
from changebridge.bridge.conditioning import get_control_spec
from changebridge.bridge.denoiser import Denoiser
from changebridge.bridge.scheduler import BrownianBridgeScheduler
from changebridge.errors import InputError
from changebridge.nn.losses import compute_masked_mean
from changebridge.settings import BridgeSettings
from changebridge.training.loop import Batch
from changebridge.utils.devices import autocast, denormalize_images, normalize_images, stack_to_tensor

# By objective, the fraction of training examples at m = 1. Sampling in a few steps depends most on that time.
PRIOR_TIME_PROBABILITY = {"paper": 0.0, "preconditioned": 0.15, "adversarial": 0.75}
# Pixels of context around the inpainting mask, when only a window is sampled.
WINDOW_MARGIN = 32


class BridgeInputs(TypedDict):
    """The inputs for one image.

    Attributes:
        reference_image: The other date, (H, W, 3) uint8. A bridge with a filled prior ignores it.
        composite: The image to inpaint, (H, W, 3) uint8. The output equals it outside `inpaint_mask`.
        inpaint_mask: The pixels to generate, (H, W) bool.
        control: Indices into the palette, (H, W) uint8; or a caption's embedding, of `ConditioningSpec.text_shape`.
    """

    reference_image: np.ndarray
    composite: np.ndarray
    inpaint_mask: np.ndarray
    control: np.ndarray


class BridgeExample(BridgeInputs):
    """A training example.

    Attributes:
        target: The expected output, (H, W, 3) uint8.
        valid: The pixels of `target` that have data, (H, W) bool.
    """

    target: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True)
class ConditioningSpec:
    """The properties of the control that a bridge takes from its training data.

    Attributes:
        palette: The RGB color, in [0, 255], of each value of a control map.
        text_width: The size of a text embedding, or 0 for a spatial control.
        text_token_count: The token embeddings that follow the pooled one. Models up to 0.4.0 have none.
    """

    palette: Sequence[Sequence[int]]
    text_width: int
    text_token_count: int = 0

    @property
    def text_shape(self) -> tuple[int, ...]:
        return (1 + self.text_token_count, self.text_width) if self.text_token_count else (self.text_width,)


def _migrate_state_dict(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Up to 0.4.0, `sigma_data` was stored as `spread`."""
    if f"{prefix}spread" in state_dict:
        state_dict[f"{prefix}sigma_data"] = state_dict.pop(f"{prefix}spread")


def find_bounding_window(mask: np.ndarray, margin: int, multiple: int) -> tuple[slice, slice]:
    """Return the bounding box of a nonempty (H, W) bool `mask`, padded by `margin` and aligned to `multiple`."""

    def find_interval(is_occupied: np.ndarray) -> slice:
        indices = np.flatnonzero(is_occupied)
        start = max(int(indices[0]) - margin, 0)
        stop = int(indices[-1]) + 1 + margin
        return slice(start - start % multiple, min(stop + -stop % multiple, len(is_occupied)))

    return find_interval(mask.any(axis=1)), find_interval(mask.any(axis=0))


class Bridge(nn.Module):
    """A conditional Brownian bridge from a prior image to a target image.

    Attributes:
        sigma_data: The standard deviation of `target - prior`, measured before training.
        text_mean: The mean of the captions' embeddings, measured before training.
        text_deviation: Their standard deviation around `text_mean`.
    """

    palette: Tensor
    sigma_data: Tensor
    text_mean: Tensor
    text_deviation: Tensor

    def __init__(self, settings: BridgeSettings, codec: LatentCodec, conditioning: ConditioningSpec) -> None:
        super().__init__()
        self.settings = settings
        self.codec = codec
        self.conditioning = conditioning
        self.control_spec = get_control_spec(settings.control)
        self.is_compact = settings.network == "compact"
        # Otherwise the prior is the reference image or zero everywhere, and carries no further information.
        self.conditions_on_prior = settings.repaint == "changes" or settings.start in ("filled", "composed")
        # A network that sees the ground under a footprint draws its texture onto the roof.
        self.conditions_on_reference = settings.start != "filled"
        context_channels = codec.channels if self.conditions_on_reference else 0
        if self.conditions_on_prior:
            context_channels += codec.channels + 1
        self.denoiser: nn.Module
        if self.is_compact:
            self.denoiser = CompactDenoiser(settings, codec.channels, context_channels + NOISE_CHANNELS)
        else:
            self.denoiser = Denoiser(settings, codec.channels, context_channels, conditioning.text_width)
        self.register_buffer("palette", torch.tensor(conditioning.palette, dtype=torch.uint8), persistent=False)
        self.register_buffer("sigma_data", torch.ones(()))
        self.register_buffer("text_mean", torch.zeros(conditioning.text_shape))
        self.register_buffer("text_deviation", torch.ones(()))
        self.register_load_state_dict_pre_hook(_migrate_state_dict)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.sigma_data.device

    @property
    def size_multiple(self) -> int:
        """The number of pixels that an image's height and width must be multiples of."""
        return self.codec.downsample_factor * 2 ** (len(self.settings.widths) - 1)

    def validate_size(self, size: int) -> None:
        """Raise `InputError` unless the network accepts tiles or crops of `size` pixels a side."""
        if size % self.size_multiple:
            raise InputError(
                f"this codec and network need tiles and crops that are multiples of {self.size_multiple} px, not {size}"
            )

    def _create_scheduler(self, sigma_data: float | Tensor) -> BrownianBridgeScheduler:
        if self.settings.start == "noise":
            return BrownianBridgeScheduler(self.settings.timesteps, self.settings.variance or 1.0, prior_variance=1.0)
        # By default, the noise at m = 1/2 has the variance of `target - prior`.
        return BrownianBridgeScheduler(self.settings.timesteps, self.settings.variance or 2 * sigma_data**2)

    def _encode_images(self, images: Tensor) -> Tensor:
        return self.codec.encode(normalize_images(images))

    def _downsample_mask(self, mask: Tensor) -> Tensor:
        return F.max_pool2d(mask[:, None].float(), self.codec.downsample_factor)

    def encode(self, batch: Batch) -> Batch:
        """Encode a batch of `BridgeInputs` or of `BridgeExample`.

        Returns:
            The latents `reference`, `prior` and `control`, each (B, C, h, w), and `inpaint_mask`, (B, 1, h, w) in
            {0, 1}. A text `control` is unchanged. Examples also get the latent `target` and the mask `loss_weight`.
        """
        reference = self._encode_images(batch["reference_image"])
        inpaint_mask = self._downsample_mask(batch["inpaint_mask"])
        prior = self._encode_images(batch["composite"]) if self.conditions_on_prior else reference
        if self.settings.start == "pre":
            prior = torch.where(inpaint_mask > 0, reference, prior)
        elif self.settings.start == "noise":
            prior = prior * (1 - inpaint_mask)
        control = batch["control"]
        if self.control_spec.is_spatial:
            control = self._encode_images(self.palette[control.long()])
        latents = {"reference": reference, "inpaint_mask": inpaint_mask, "prior": prior, "control": control}
        if "target" in batch:
            latents["target"] = self._encode_images(batch["target"])
            latents["loss_weight"] = inpaint_mask * (1 - self._downsample_mask(~batch["valid"]))
        return latents

    def _predict_target(self, sample: Tensor, m: Tensor, latents: Batch) -> tuple[Tensor, Tensor]:
        """Return the estimate of the target, and the scale by which the regression loss divides its error."""
        prior, control, inpaint_mask = latents["prior"], latents["control"], latents["inpaint_mask"]
        if not self.control_spec.is_spatial:
            control = (control - self.text_mean) / self.text_deviation
            control = control.reshape(len(control), -1, self.conditioning.text_width)
        context = [latents["reference"]] if self.conditions_on_reference else []
        if self.conditions_on_prior:
            context += [prior, inpaint_mask]
        if self.is_compact:
            context.append(latents["noise_input"])
        if self.settings.objective == "paper":
            # Eq. 13: the network predicts `sample - target`, and the squared error is weighted by 1 / t.
            return sample - self.denoiser(sample, m, context, control), (m * self.settings.timesteps).sqrt()
        scheduler = self._create_scheduler(self.sigma_data)
        c_skip, c_out = scheduler.compute_preconditioning(m, self.sigma_data)
        displacement = (sample - prior) * inpaint_mask
        displacement_variance = ((1 - m) * self.sigma_data) ** 2 + scheduler.compute_variance(m)
        displacement_std = displacement_variance.sqrt().clamp(min=1e-3 * self.sigma_data)
        model_output = self.denoiser(displacement / displacement_std, m, context, control)
        return prior + c_skip * displacement + c_out * model_output, c_out

    def predict_from_noised_target(self, latents: Batch, m: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Run the forward process on encoded examples, and estimate their targets.

        Args:
            latents: The output of `encode` for a batch of examples.
            m: Normalized times, (B, 1, 1, 1). By default they are sampled as the objective requires.

        Returns:
            The estimated target, (B, C, h, w), and the scale of its expected error, (B, 1, 1, 1). Both are float32.
        """
        target, prior = latents["target"], latents["prior"]
        if m is None:
            timestep_count = self.settings.timesteps
            m = torch.randint(1, timestep_count + 1, (len(target), 1, 1, 1), device=target.device) / timestep_count
            if probability := PRIOR_TIME_PROBABILITY[self.settings.objective]:
                m = torch.where(torch.rand_like(m) < probability, 1.0, m)
        sample = self._create_scheduler(self.sigma_data).add_noise(target, prior, m, torch.randn_like(target))
        if self.is_compact:
            batch_size, _, height, width = prior.shape
            latents = latents | {"noise_input": sample_noise_input((batch_size, height, width), prior.device)}
        return self._predict_target(torch.where(latents["inpaint_mask"] > 0, sample, prior), m, latents)

    def compute_loss(self, latents: Batch) -> Tensor:
        """Compute the scalar loss of the `preconditioned` or `paper` objective on encoded examples."""
        estimate, error_scale = self.predict_from_noised_target(latents)
        squared_error = ((estimate - latents["target"]) / error_scale).square().mean(dim=1, keepdim=True)
        return compute_masked_mean(squared_error, latents["loss_weight"])

    def get_sampling_steps(self, requested: int | None) -> int:
        """Return `requested`, or else the fewest steps at which the outputs vary.

        One step adds no noise, so it suffices only if the variety comes from the composite or from a noise input.
        """
        return requested or (1 if self.settings.start == "composed" or self.is_compact else 2)

    @torch.inference_mode()
    def sample_images(
        self, inputs: Sequence[BridgeInputs], seeds: Sequence[int], step_count: int | None, eta: float
    ) -> np.ndarray:
        """Generate one image for each of `inputs`, which must share one size.

        On a CPU, the compact network runs only on the bounding window of each inpainting mask. On a GPU, one batch
        of whole images is faster. The noise is the same, but context beyond `WINDOW_MARGIN` has a small effect.

        Args:
            inputs: B sets of inputs.
            seeds: The seed of each image's own random generator.
            step_count: Sampling steps, or None for the default of `get_sampling_steps`.
            eta: The stochasticity of the steps after the first, in [0, 1].

        Returns:
            The images, (B, H, W, 3) uint8.

        Raises:
            InputError: The network's output is not finite.
        """
        step_count = self.get_sampling_steps(step_count)
        images = np.stack([item["composite"] for item in inputs])
        inpaint_masks = np.stack([item["inpaint_mask"] for item in inputs]).astype(bool)
        if self.is_compact and self.device.type == "cpu":
            jobs = [
                (slice(index, index + 1), find_bounding_window(mask, WINDOW_MARGIN, self.size_multiple))
                for index, mask in enumerate(inpaint_masks)
                if mask.any()
            ]
        else:
            jobs = [(slice(None), (slice(0, images.shape[1]), slice(0, images.shape[2])))]
        for indices, (rows, columns) in jobs:
            generated = self._sample_window(inputs[indices], seeds[indices], rows, columns, step_count, eta)
            np.copyto(images[indices, rows, columns], generated, where=inpaint_masks[indices, rows, columns, None])
        return images

    def _sample_window(
        self,
        inputs: Sequence[BridgeInputs],
        seeds: Sequence[int],
        rows: slice,
        columns: slice,
        step_count: int,
        eta: float,
    ) -> np.ndarray:
        """Generate the same window of each input, (B, rows, columns, 3) uint8, in one batch."""
        device = self.device
        control_window = (rows, columns) if self.control_spec.is_spatial else ()
        arrays = {
            "reference_image": [item["reference_image"][rows, columns] for item in inputs],
            "composite": [item["composite"][rows, columns] for item in inputs],
            "inpaint_mask": [item["inpaint_mask"][rows, columns] for item in inputs],
            "control": [item["control"][control_window] for item in inputs],
        }
        # Noise is sampled on the CPU for the whole image, so that it depends on neither the device nor the window.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        factor = self.codec.downsample_factor
        height, width = (size // factor for size in inputs[0]["inpaint_mask"].shape)
        latent_rows = slice(rows.start // factor, rows.stop // factor)
        latent_columns = slice(columns.start // factor, columns.stop // factor)

        def crop_noise(noise: list[Tensor]) -> Tensor:
            return torch.cat(noise)[..., latent_rows, latent_columns].to(device)

        def sample_noise() -> Tensor:
            noise = [torch.randn(1, self.codec.channels, height, width, generator=each) for each in generators]
            return crop_noise(noise) * latents["inpaint_mask"]

        def predict_target(sample: Tensor, m: float) -> Tensor:
            estimate, _ = self._predict_target(sample, torch.full((len(sample), 1, 1, 1), m, device=device), latents)
            return torch.where(latents["inpaint_mask"] > 0, estimate, latents["prior"])

        with autocast(device):
            latents = self.encode({name: stack_to_tensor(values, device) for name, values in arrays.items()})
            if self.is_compact:
                noise_inputs = [sample_noise_input((1, height, width), each.device, each) for each in generators]
                latents["noise_input"] = crop_noise(noise_inputs)
            scheduler = self._create_scheduler(self.sigma_data.item())
            images = self.codec.decode(
                scheduler.sample(predict_target, latents["prior"], step_count, eta, sample_noise)
            )
        if not images.isfinite().all():
            raise InputError("the bridge produced values that are not finite, so its weights have diverged; retrain it")
        return denormalize_images(images)
