"""The train stage: fits a generator to a store's training split."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from changebridge.bridge.codecs import LatentCodec, load_codec
from changebridge.bridge.conditioning import (
    CONTROL_SPECS,
    TEXT_TOKEN_COUNT,
    get_control_palette,
    resolve_bridge_settings,
    select_control,
    select_map_control,
)
from changebridge.bridge.model import Bridge, ConditioningSpec
from changebridge.bridge.training import BridgeDataset, train_bridge
from changebridge.data.pair import Pair, get_valid_mask
from changebridge.data.pool import open_pool
from changebridge.data.store import PairSequence, Store
from changebridge.errors import InputError
from changebridge.nn.clip import ClipEncoder
from changebridge.ranks import is_rank_zero, lock_output_directory_on_rank_zero
from changebridge.settings import BridgeSettings, Settings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.bridge_datasets import DegradedCompositeDataset, RealPairDataset, list_captions
from changebridge.synthesis.caption_model import fit_caption_model
from changebridge.synthesis.composition.instances import InstanceImage, iterate_instance_images
from changebridge.synthesis.composition.object_classes import build_control_bank
from changebridge.synthesis.footprint_dataset import FilledFootprintDataset
from changebridge.synthesis.generator import GENERATOR_TYPE, GeneratorConfig, save_generator
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabeler, threshold_change_probability
from changebridge.synthesis.pseudo_labeler.self_training import select_training_pool, train_pool_labeler
from changebridge.synthesis.pseudo_labeler.training import train_pseudo_labeler
from changebridge.utils.devices import limit_torch_threads, resolve_device
from changebridge.utils.output_directory import validate_output_directory
from changebridge.utils.serialization import is_complete

# Version 2 added the pool labeler, version 3 its composed examples, and version 4 its upsampling of tokens.
ALGORITHM_VERSION = 4


def _build_conditioning_spec(
    store: Store, bridge_settings: BridgeSettings, embeddings: dict[str, np.ndarray]
) -> ConditioningSpec:
    palette = get_control_palette(store, bridge_settings.control)
    if not embeddings:
        return ConditioningSpec(palette, text_width=0)
    # The first row is the pooled embedding. An encoder with a short context gives fewer than `TEXT_TOKEN_COUNT` more.
    row_count, text_width = next(iter(embeddings.values())).shape
    return ConditioningSpec(palette, text_width, text_token_count=row_count - 1)


def _list_pool_images(pool: PairSequence, pool_labeler: PoolLabeler) -> list[InstanceImage]:
    """Return the images of the pool in which `pool_labeler` finds changed objects."""

    def label_pair(pair: Pair) -> Pair:
        change_mask, _ = threshold_change_probability(pool_labeler.predict_cached(pair.layers))
        return Pair(pair.key, pair.layers | {"mask": change_mask & get_valid_mask(pair.layers)}, pair.metadata)

    with limit_torch_threads():
        return list(iterate_instance_images(map(label_pair, select_training_pool(pool)), is_semantic=False))


def _build_bridge(
    bridge_settings: BridgeSettings, codec: LatentCodec, conditioning: ConditioningSpec, tile_size: int, seed: int
) -> Bridge:
    torch.manual_seed(seed)
    bridge = Bridge(bridge_settings, codec, conditioning)
    bridge.validate_size(tile_size)
    bridge.validate_size(bridge_settings.crop or tile_size)
    return bridge


def train(
    store: str | Path,
    out: str | Path,
    settings: Settings | None = None,
    *,
    pool: str | Path | None = None,
    replace_stale: bool = False,
    device: str | None = None,
) -> Path:
    """Train a generator: a bridge if the method uses one, and a pseudo-labeler if the control supports one.

    With a pool of pairs, a pool labeler is trained first, and supplies the pool's labels. For text on a store with
    masks, a bridge that draws footprints learns from the masks, and a caption model from the captions.

    A rerun resumes interrupted training, keeps a complete generator, and retrains a damaged one.

    Args:
        store: A real store.
        out: The generator's output directory.
        settings: Supplies `method`, `seed`, and the `bridge` and `scout` sections.
        pool: A store or directory of unlabeled imagery. By default, the pool ingested with `store`.
        replace_stale: Replace a generator in `out` that was trained with other settings or inputs.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`. By default `CHANGEBRIDGE_DEVICE`, or else `auto`.

    Returns:
        The output directory.

    Raises:
        InputError: The method has no model, the store lacks the control's labels, or `out` cannot be used.
    """
    settings = settings or Settings()
    output_directory, torch_device = Path(out), resolve_device(device)
    method_spec = METHOD_SPECS[settings.method]
    if not method_spec.is_trainable:
        raise InputError(f"the {settings.method} method has no model to train; run generate without one")
    validate_output_directory(output_directory, GENERATOR_TYPE, inputs=(store, pool))
    real_store = Store(store)
    training_pairs = real_store.get_split("train")
    if method_spec.bridge_start:
        settings = settings.with_overrides({"bridge.start": method_spec.bridge_start})
    bridge_settings = resolve_bridge_settings(settings.bridge, real_store)
    control = select_control(real_store, bridge_settings.control)
    control = method_spec.control_fallbacks.get(control, control)  # type: ignore[assignment]
    map_control = select_map_control(real_store, bridge_settings) if method_spec.uses_bridge else None
    control_spec = CONTROL_SPECS[map_control or control]
    if not (control_spec.is_spatial or method_spec.uses_bridge):
        raise InputError(f"{store}: has no masks, so the {settings.method} method has nothing to paste")
    has_pseudo_labeler = CONTROL_SPECS[control].supports_pseudo_labels and settings.scout.steps > 0
    codec = load_codec(
        bridge_settings.codec if method_spec.uses_bridge else "pixels", bridge_settings.patch, torch_device
    )
    text_encoder = None if control_spec.is_spatial else ClipEncoder(bridge_settings.text_encoder, torch_device)

    with open_pool(real_store, Path(pool) if pool else None, settings.ingest) as pool_pairs:
        input_hashes = {
            "real": training_pairs.fingerprint,
            "pool": pool_pairs.fingerprint if pool_pairs else None,
            "codec": codec.fingerprint,
            "text_encoder": text_encoder.cache_key if text_encoder else None,
        }
        cache_key: dict[str, Any] = {"method": settings.method, "seed": settings.seed, "inputs": input_hashes}
        if method_spec.uses_bridge:
            cache_key["bridge"] = bridge_settings
        if has_pseudo_labeler:
            cache_key["scout"] = settings.scout
        with lock_output_directory_on_rank_zero(
            output_directory, GENERATOR_TYPE, cache_key, replace_stale, algorithm_version=ALGORITHM_VERSION
        ):
            if is_complete(output_directory):
                return output_directory
            instance_bank = pseudo_labeler = pool_labeler = bridge = conditioning = None
            if control_spec.is_spatial:
                instance_bank = build_control_bank(training_pairs, control_spec.has_classes)
            if pool_pairs and has_pseudo_labeler:
                pool_labeler = train_pool_labeler(training_pairs, pool_pairs, settings, output_directory, torch_device)
            if instance_bank and has_pseudo_labeler:
                pseudo_labeler = train_pseudo_labeler(
                    training_pairs, pool_pairs, instance_bank, settings, output_directory, torch_device, pool_labeler
                )
            if method_spec.uses_bridge:
                embeddings = {}
                if text_encoder:
                    embeddings = text_encoder.encode_text_cached(list_captions(training_pairs), TEXT_TOKEN_COUNT)
                network_settings = bridge_settings.with_map_control(map_control)
                conditioning = _build_conditioning_spec(real_store, network_settings, embeddings)
                bridge = _build_bridge(network_settings, codec, conditioning, real_store.tile_size, settings.seed)
                dataset: BridgeDataset
                if instance_bank and bridge_settings.start == "filled":
                    pool_images = _list_pool_images(pool_pairs, pool_labeler) if pool_pairs and pool_labeler else []
                    dataset = FilledFootprintDataset(instance_bank, pool_images, bridge_settings, input_hashes)
                elif instance_bank and bridge_settings.repaint == "changes":
                    backgrounds = [training_pairs, pool_pairs] if pool_pairs else [training_pairs]
                    dataset = DegradedCompositeDataset(instance_bank, backgrounds, bridge_settings, input_hashes)
                else:
                    margin = instance_bank.margin if instance_bank else 0
                    dataset = RealPairDataset(training_pairs, control, bridge_settings.crop, margin, embeddings)
                allows_downloads = bool(settings.scout.backbone and settings.scout.pretrained)
                train_bridge(bridge.to(torch_device), dataset, settings.seed, output_directory, allows_downloads)
            if is_rank_zero():
                config = GeneratorConfig(
                    **cache_key,
                    tile=real_store.tile_size,
                    labels=real_store.label_types,
                    classes=real_store.classes,
                    preprocessing=real_store.manifest.preprocessing,
                    conditioning=conditioning,
                    map_control=map_control,
                    scout_downsampling=pseudo_labeler.downsampling if pseudo_labeler else 1,
                    pool_labeler_upsampling=pool_labeler.network.upsampling if pool_labeler else 1,
                )
                caption_model = (
                    fit_caption_model(training_pairs, instance_bank) if map_control and instance_bank else None
                )
                save_generator(
                    output_directory, config, bridge, pseudo_labeler, pool_labeler, instance_bank, caption_model
                )
    return output_directory
