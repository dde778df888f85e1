"""Settings of generator training and of synthesis."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from changebridge.errors import InputError
from changebridge.settings.base import Fraction, Schedule, SettingsModel, SideLength

Control = Literal["layout", "semantic", "text"]
# The limit of one synthetic store. Its list of shards is held in memory.
MAX_PAIR_COUNT = 10_000_000
# The bridge that harmonizes pasted objects with a squared-error loss. It was the default up to release 0.5.0.
REGRESSION_BRIDGE: dict[str, Any] = {
    "start": "composed",
    "patch": 4,
    "network": "unet",
    "widths": (64, 96, 128),
    "objective": "preconditioned",
    "steps": 1000,
    "learning_rate": 1e-3,
    "weight_decay": 0.01,
}


def validate_pair_count(pair_count: int) -> None:
    """Raise `InputError` unless `pair_count` is in [1, `MAX_PAIR_COUNT`]."""
    if not 1 <= pair_count <= MAX_PAIR_COUNT:
        raise InputError(
            f"the pair count must be at least 1 and at most {MAX_PAIR_COUNT:,}, found {pair_count:,}; "
            "change --count or --ratio"
        )


class BridgeSettings(SettingsModel):
    """The bridge's architecture and training.

    With an autoencoder `codec` or `cross_attention`, the settings left at their defaults change to
    those of a regression bridge: see [the regression defaults](#regression-defaults).
    """

    previous_defaults: ClassVar = REGRESSION_BRIDGE | {"adversarial_weight": 0.15}

    control: Control | None = None
    """The conditioning input. By default `semantic` if the store has a class map for each date, else `layout` if it has
    masks, else `text`."""
    start: Literal["filled", "composed", "pre", "noise"] = "filled"
    """The prior from which the bridge starts. `filled` is the unedited image with each footprint filled with one color,
    and a shadow. `composed` is the composite of pasted objects, `pre` is the earlier image, and `noise` is Gaussian
    noise."""
    repaint: Literal["changes", "tile"] = "changes"
    """The region to inpaint: around the `changes`, or the whole `tile`."""
    codec: str = "pixels"
    """`pixels`, or a diffusers `VQModel` or `AutoencoderKL`: a directory, or `owner/repository[/subfolder]` on the
    Hugging Face hub."""
    patch: Literal[1, 2, 4] = 2
    """The pixel-unshuffle factor of codec `pixels`."""
    network: Literal["unet", "compact"] = "compact"
    """The denoiser. `compact` is fully convolutional, and has no cross-attention."""
    text_encoder: str = "ViT-B-32-quickgelu/openai"
    """An open_clip `architecture/weights`, or a directory in open_clip's format."""
    widths: Annotated[tuple[Annotated[int, Field(gt=0, multiple_of=8)], ...], Field(min_length=1)] = (32, 64, 96, 128)
    """The denoiser's channel count at each level."""
    blocks: PositiveInt = 1
    """The number of residual blocks at each level."""
    cross_attention: bool = False
    """Whether the control enters by cross-attention. It always does for text."""
    concatenate: bool = True
    """Whether a spatial control is also an input channel."""
    timesteps: Annotated[int, Field(ge=2)] = 1000
    """T, the number of diffusion timesteps."""
    variance: PositiveFloat | None = None
    """v, the scale of the noise variance. By default, the noise at T / 2 is as large as the measured difference between
    the target and the prior."""
    objective: Literal["preconditioned", "paper", "adversarial"] = "adversarial"
    """The training loss. The next five settings configure [`adversarial`](method.md#the-adversarial-objective)."""
    feature_backbone: str | None = "resnet18.a1_in1k"
    """The frozen timm network of the feature loss, or `null` for a random encoder. The encoder is also random, and
    nothing is downloaded, if `scout.pretrained` is false or `scout.backbone` is `null`."""
    pixel_weight: NonNegativeFloat = 2.0
    """The weight of the L1 loss on pixels."""
    feature_weight: NonNegativeFloat = 1.0
    """The weight of the L1 loss on features."""
    adversarial_weight: NonNegativeFloat = 0.35
    """The weight of the adversarial loss."""
    discriminator_rate: PositiveFloat = 0.5
    """The discriminator's learning rate, as a multiple of the bridge's."""
    steps: PositiveInt = 1500
    """The number of training steps. Setting it overrides a recipe's `epochs`."""
    epochs: PositiveInt | None = None
    """The number of passes over the training tiles. It replaces `steps`."""
    batch: PositiveInt = 8
    """The training batch size."""
    crop: SideLength | None = 96
    """The training crop size in pixels, or `null` for whole tiles. Text and autoencoders always use whole tiles."""
    learning_rate: PositiveFloat = 1.2e-3
    """AdamW's learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    schedule: Schedule = "cosine"
    """The learning rate schedule. `cosine` and `linear` warm up over 5% of the steps."""
    ema: Annotated[float, Field(ge=0, lt=1)] = 0.995
    """The decay of the exponential moving average of the weights. The average is what is saved."""
    drift: Fraction = 0.2
    """The fraction of training examples that render one date from the other. At 0, a simulated date has no appearance
    shift."""

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if not (self.cross_attention or self.concatenate):
            raise ValueError("with concatenate off, the control needs cross_attention on")
        return self

    def with_map_control(self, map_control: Control | None) -> Self:
        """Return the settings of the network: a text bridge that draws through `map_control` has that control."""
        return self.model_copy(update={"control": map_control or self.control})

    def resolve_architecture(self) -> Self:
        """Return these settings; or, if the drawing bridge cannot serve them, with `REGRESSION_BRIDGE` as defaults.

        The drawing bridge needs pixels for its losses and has no attention. Its filled prior repaints only changes.
        """
        if self.codec == "pixels" and not self.cross_attention:
            is_filled_tile = self.start == "filled" and self.repaint == "tile"
            return self.model_copy(update={"start": "composed"}) if is_filled_tile else self
        fields = type(self).model_fields
        defaults = {
            name: value for name, value in REGRESSION_BRIDGE.items() if getattr(self, name) == fields[name].default
        }
        return self.model_copy(update=defaults)


class PseudoLabelerSettings(SettingsModel):
    """The architecture and training of the pool labeler and the pseudo-labeler."""

    previous_defaults: ClassVar = {"foundation": None, "foundation_rounds": 3}

    foundation: str | None = "vit_small_patch14_dinov2.lvd142m"
    """The [pool labeler's](method.md#the-pool-labeler) frozen timm vision transformer, or `local-dir:DIRECTORY`. `null`
    disables the pool labeler."""
    foundation_rounds: PositiveInt = 2
    """The pool labeler's number of training rounds."""
    backbone: str | None = "resnet18.a1_in1k"
    """The pseudo-labeler's timm ResNet, or `null` for a tiny encoder."""
    pretrained: bool = True
    """Whether to use pretrained weights, which are downloaded once from the Hugging Face hub."""
    steps: NonNegativeInt = 600
    """The training steps in a round of either labeler. 0 disables both, and with them the quality filter."""
    rounds: PositiveInt = 2
    """The pseudo-labeler's number of training rounds if it must label a pool. Otherwise it trains for one."""
    batch: Annotated[int, Field(ge=2)] = 8
    """The training batch size."""
    crop: SideLength = 96
    """The training crop size in pixels."""
    learning_rate: PositiveFloat = 1.5e-3
    """AdamW's learning rate."""


class SynthesisSettings(SettingsModel):
    """Composition, sampling and the quality filter."""

    previous_defaults: ClassVar = {"neighborhoods": 0.0}

    sampling_steps: PositiveInt | None = None
    """Denoiser calls for each image. By default 1 for the `compact` network or a `composed` prior, else 2."""
    eta: Fraction = 0.0
    """DBIM's stochasticity: 0 is deterministic, and 1 is the paper's sampler."""
    compile: bool = False
    """Whether to run the denoiser through `torch.compile`. Compilation saves time only in long runs."""
    batch: PositiveInt = 8
    """The number of pairs rendered at once."""
    neighborhoods: Fraction = 0.5
    """The probability that a layout pair gets [real objects with their surroundings](method.md#neighborhoods) instead
    of drawn or pasted ones."""
    scale: tuple[PositiveFloat, PositiveFloat] = (0.75, 2.0)
    """`[minimum, maximum]` of an instance's scale factor."""
    recolour: Fraction = 0.7
    """The probability that an instance is recolored."""
    decoys: Fraction = 0.25
    """The probability that an instance is added to both dates, as a hard negative."""
    pool_share: Fraction | None = None
    """The probability that a base pair comes from the pool. By default, pool pairs that a model labels are each used in
    turn; otherwise it is 0.5, and 0 for `copy-paste`."""
    groups: tuple[NonNegativeInt, NonNegativeInt] = (2, 6)
    """`[minimum, maximum]` of the number of instance groups tried on a base pair."""
    unchanged: Fraction = 0.1
    """The probability that a pair gets only hard negatives."""
    label_pool: bool = True
    """Whether to use both dates of a pool pair, with model labels. If false, one date is used, and no label comes from
    a model."""
    real_changes: bool = True
    """Whether the base pair of a layout may contain real change. If false, base pairs are those in which neither a
    label nor a model finds any, so every change is generated, and `pool_share` has no effect."""
    shadows: Fraction = 0.6
    """The fraction of dates in which added objects cast a shadow."""
    gate: Fraction = 0.9
    """The minimum [quality filter score](method.md#the-quality-filter) of a pair. 0 keeps every pair."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for name, (minimum, maximum) in {"scale": self.scale, "groups": self.groups}.items():
            if minimum > maximum:
                raise ValueError(f"{name} must be [minimum, maximum], found [{minimum}, {maximum}]")
        return self
