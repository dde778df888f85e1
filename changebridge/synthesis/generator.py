"""A generator on disk: its typed config, bridge, pseudo-labeler, pool labeler, caption model and instance bank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor

from changebridge.bridge.codecs import load_codec
from changebridge.bridge.conditioning import CONTROL_SPECS
from changebridge.bridge.model import Bridge, ConditioningSpec
from changebridge.data.manifest import Preprocessing
from changebridge.errors import InputError
from changebridge.nn.folding import fold_batch_norms
from changebridge.settings import BridgeSettings, Control, PseudoLabelerSettings
from changebridge.settings.methods import METHOD_SPECS, Method
from changebridge.synthesis.caption_model import CaptionModel
from changebridge.synthesis.composition.instances import InstanceBank, InstanceImage
from changebridge.synthesis.pseudo_labeler.model import PseudoLabeler, PseudoLabelerNetwork
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabeler
from changebridge.utils.devices import move_to_device
from changebridge.utils.serialization import ModelConfig, read_model_config, read_model_tensors, write_model

# The type of every generator's config and output directory, including generators without a bridge.
GENERATOR_TYPE = "bridge"
# A generator stores this many instance images, so that `simulate` needs no store.
SAVED_IMAGE_COUNT = 48


class GeneratorInputs(BaseModel):
    """The fingerprints of what a generator was trained from."""

    real: str
    pool: str | None
    codec: str
    text_encoder: Any


class GeneratorConfig(ModelConfig):
    """A generator's config.json.

    Attributes:
        method: The method that it was trained for.
        seed: The training seed.
        inputs: The fingerprints of its training inputs.
        tile: The training store's tile size in pixels.
        labels: The training store's label types.
        classes: The training store's class names.
        preprocessing: The training store's record. Formats 1 and 2 did not store it, and get the default.
        bridge: The bridge's resolved settings, if it has a bridge.
        conditioning: The dimensions of the bridge's control, if it has a bridge.
        map_control: The spatial control that the bridge was trained on, if a caption model supplies its maps.
        scout: The pseudo-labeler's settings, if it has a pseudo-labeler.
        scout_downsampling: The factor by which the pseudo-labeler reduces its input.
        pool_labeler_upsampling: The number of cells along a side of a token in the pool labeler's decoder.
    """

    type: str = GENERATOR_TYPE
    method: Method
    seed: int
    inputs: GeneratorInputs
    tile: int
    labels: list[str]
    classes: list[str]
    preprocessing: Preprocessing = Preprocessing()
    bridge: BridgeSettings | None = None
    conditioning: ConditioningSpec | None = None
    map_control: Control | None = None
    scout: PseudoLabelerSettings | None = None
    scout_downsampling: PositiveInt = 1
    pool_labeler_upsampling: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _migrate_formats(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rename `shape`, and state the settings that formats 1 and 2 implied, so that later defaults do not apply."""
        if values.get("format") not in (1, 2) or not isinstance(values.get("bridge"), dict):
            return values
        implied_settings = {"network": "unet", "patch": 4, "drift": 0}
        return values | {"bridge": implied_settings | values["bridge"], "conditioning": values.get("shape")}

    @model_validator(mode="after")
    def _validate_bridge(self) -> Self:
        if METHOD_SPECS[self.method].uses_bridge and not (self.bridge and self.bridge.control and self.conditioning):
            raise ValueError(f"method {self.method!r} requires `bridge.control` and `conditioning`")
        return self


@dataclass(frozen=True)
class Generator:
    """The networks that one run of `generate` uses. A method without a model has none."""

    bridge: Bridge | None = None
    pseudo_labeler: PseudoLabeler | None = None
    pool_labeler: PoolLabeler | None = None
    caption_model: CaptionModel | None = None


def read_generator_config(directory: Path) -> GeneratorConfig:
    """Read a generator's config of any released format, and raise `InputError` if it is missing or damaged."""
    return read_model_config(directory, GeneratorConfig)


def load_bridge(directory: Path, config: GeneratorConfig, device: torch.device) -> Bridge:
    """Load a generator's bridge onto `device`, in eval mode.

    Raises:
        InputError: The generator has no bridge, its weights are damaged, or its autoencoder has changed.
    """
    if config.bridge is None or config.conditioning is None:
        raise InputError(f"{directory}: was trained for the {config.method} method, and holds no bridge")
    codec = load_codec(config.bridge.codec, config.bridge.patch, device)
    if codec.fingerprint != config.inputs.codec:
        raise InputError(f"{config.bridge.codec}: is not the autoencoder that {directory} was trained with")
    bridge = Bridge(config.bridge.with_map_control(config.map_control), codec, config.conditioning)
    bridge.load_state_dict(read_model_tensors(directory, config, "weights"))
    return move_to_device(bridge, device).eval()


def load_pseudo_labeler(directory: Path, config: GeneratorConfig, device: torch.device) -> PseudoLabeler | None:
    """Load a generator's pseudo-labeler, or return `None` if it has none."""
    if config.scout is None:
        return None
    network = PseudoLabelerNetwork(config.scout.backbone, pretrained=False, downsampling=config.scout_downsampling)
    network.load_state_dict(read_model_tensors(directory, config, "scout"))
    fold_batch_norms(network.eval())
    return PseudoLabeler(network, device)


def load_pool_labeler(directory: Path, config: GeneratorConfig, device: torch.device) -> PoolLabeler | None:
    """Load a generator's pool labeler, or return `None` if it has none."""
    settings = config.scout
    if not (settings and settings.foundation and settings.backbone and "pool_labeler.safetensors" in config.files):
        return None
    pool_labeler = PoolLabeler(
        settings.foundation,
        settings.backbone,
        pretrained=False,
        device=device,
        upsampling=config.pool_labeler_upsampling,
    )
    pool_labeler.load_state_dict(read_model_tensors(directory, config, "pool_labeler"))
    return pool_labeler


def load_caption_model(directory: Path, config: GeneratorConfig) -> CaptionModel | None:
    """Load a generator's caption model, or return `None` if it has none."""
    if config.map_control is None:
        return None
    return CaptionModel.from_state_dict(read_model_tensors(directory, config, "caption_model"))


def load_generator(directory: Path | None, method: str, control: Control, device: torch.device) -> Generator:
    """Load those networks of the generator in `directory` that `method` and `control` use."""
    if directory is None:
        return Generator()
    config = read_generator_config(directory)
    bridge = load_bridge(directory, config, device) if METHOD_SPECS[method].uses_bridge else None
    if not CONTROL_SPECS[control].supports_pseudo_labels:
        return Generator(bridge, caption_model=load_caption_model(directory, config) if bridge else None)
    return Generator(
        bridge, load_pseudo_labeler(directory, config, device), load_pool_labeler(directory, config, device)
    )


def load_instance_bank(directory: Path, config: GeneratorConfig, is_semantic: bool) -> InstanceBank:
    """Load the instances saved with a bridge. Their images serve as their own reference images."""
    arrays = {name: tensor.numpy() for name, tensor in read_model_tensors(directory, config, "exemplars").items()}
    class_maps = arrays["class_map" if config.format >= 3 else "kinds"]
    images = [
        InstanceImage("model", "post", image, image, class_map, valid_mask)
        for image, class_map, valid_mask in zip(arrays["image"], class_maps, arrays["valid"], strict=True)
    ]
    return InstanceBank(images, is_semantic, arrays.get("raised_classes", np.empty(0)).tolist())


def _serialize_instance_bank(instance_bank: InstanceBank) -> dict[str, Tensor]:
    """Stack the images with the most instances, and the image with the largest instance of each class."""
    instance_counts = np.array([len(instances) for instances in instance_bank.instances_by_image])
    indices = set(np.argsort(-instance_counts, kind="stable")[:SAVED_IMAGE_COUNT].tolist())
    instances_by_area = sorted(instance_bank.instances, key=lambda instance: instance.area)
    indices |= set({instance.class_id: instance.image_index for instance in instances_by_area}.values())
    images = [instance_bank.images[index] for index in sorted(indices)]
    return {
        "image": torch.from_numpy(np.stack([source.image for source in images])),
        "class_map": torch.from_numpy(np.stack([source.class_map for source in images])),
        "valid": torch.from_numpy(np.stack([source.valid_mask for source in images])),
        "raised_classes": torch.tensor(instance_bank.raised_classes, dtype=torch.int64),
    }


def save_generator(
    directory: Path,
    config: GeneratorConfig,
    bridge: Bridge | None,
    pseudo_labeler: PseudoLabelerNetwork | None,
    pool_labeler: PoolLabeler | None,
    instance_bank: InstanceBank | None,
    caption_model: CaptionModel | None = None,
) -> None:
    """Write the given parts and then `config` to a locked directory. Only a bridge needs the instance bank."""
    parts: dict[str, dict[str, Tensor]] = {}
    if pseudo_labeler:
        parts["scout"] = pseudo_labeler.state_dict()
    if pool_labeler:
        parts["pool_labeler"] = pool_labeler.state_dict()
    if bridge:
        parts["weights"] = bridge.state_dict()
    if bridge and instance_bank:
        parts["exemplars"] = _serialize_instance_bank(instance_bank)
    if caption_model:
        parts["caption_model"] = caption_model.state_dict()
    write_model(directory, config, **parts)
