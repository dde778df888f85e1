"""The synthesis pipeline: composes pairs, renders them in batches, and filters them."""

from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np

from changebridge.bridge.model import Bridge, BridgeInputs
from changebridge.data.pair import DATES, Pair, encode_jpeg, get_valid_mask
from changebridge.data.store import PairSequence
from changebridge.data.visualization import render_panels
from changebridge.nn.clip import ClipEncoder
from changebridge.settings import Control, Settings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.bridge_datasets import list_captions
from changebridge.synthesis.bridge_inputs import build_full_tile_inputs, build_text_inputs
from changebridge.synthesis.composition.base_pairs import should_cover_pool
from changebridge.synthesis.composition.composite import Composite
from changebridge.synthesis.composition.flat_roofs import add_flat_roofs
from changebridge.synthesis.composition.footprints import build_filled_inputs
from changebridge.synthesis.composition.image_ops import apply_appearance_shift, compute_bounding_boxes
from changebridge.synthesis.composition.instances import OTHER_DATE
from changebridge.synthesis.composition.registry import CompositionContext, build_compositor, create_fallback
from changebridge.synthesis.composition.roof_constraints import constrain_roofs
from changebridge.synthesis.composition.sensor import apply_sensor_effects
from changebridge.synthesis.filtering import compute_change_visibility, compute_label_consistency
from changebridge.synthesis.generator import Generator

# The entries of a base pair's JSON that its synthetic pairs inherit.
INHERITED_METADATA_KEYS = ("scene", "block", "top", "left", "height", "width", "crs", "transform")
MAX_ATTEMPTS = 4
CHROMA_WEIGHT_RANGE = (0.3, 1.0)


class SynthesisPipeline:
    """Maps pair indices to synthetic pairs. Each attempt at each pair has its own random generator.

    Args:
        training_pairs: The labeled pairs.
        pool: Unlabeled pairs, used as base pairs.
        generator: Without a bridge, composites are not rendered. Without a pseudo-labeler, layouts are not filtered.
        control: The control to compose.
        settings: Supplies `method`, `seed` and the `synthesis` section.
    """

    def __init__(
        self,
        training_pairs: PairSequence,
        pool: PairSequence | None,
        generator: Generator,
        control: Control,
        settings: Settings,
    ) -> None:
        self.bridge = generator.bridge
        self.pseudo_labeler = generator.pseudo_labeler if METHOD_SPECS[settings.method].adds_objects else None
        self.control = control
        self.settings = settings
        self.renders_full_tiles = self.bridge is not None and self.bridge.settings.repaint == "tile"
        self.draws_footprints = self.bridge is not None and self.bridge.settings.start == "filled"
        # Such a bridge keeps the pairs that release 0.4.0 generated with it.
        self.has_unfilled_prior = self.bridge is not None and not self.draws_footprints
        self.filters_by_visibility = control != "layout" and not self.has_unfilled_prior
        self.context = CompositionContext(
            training_pairs,
            pool,
            generator.pseudo_labeler,
            control,
            settings.synthesis,
            post_only=self.renders_full_tiles,
            pool_labeler=generator.pool_labeler,
            draws_footprints=self.draws_footprints,
            renders_pasted_objects=self.has_unfilled_prior,
            caption_model=generator.caption_model,
            map_control=self.bridge.control_spec.name if self.bridge else None,
        )
        self.compositor = build_compositor(settings.method, self.context)
        self.embeddings: dict[str, np.ndarray] = {}
        if self.bridge and not self.bridge.control_spec.is_spatial:
            text_encoder = ClipEncoder(self.bridge.settings.text_encoder, self.bridge.device)
            token_count = self.bridge.conditioning.text_token_count
            self.embeddings = text_encoder.encode_text_cached(list_captions(training_pairs), token_count)

    def _get_inpaint_masks(self, composite: Composite) -> dict[str, np.ndarray]:
        """Return, by date, the pixels that the bridge may modify, (H, W) bool."""
        if self.renders_full_tiles:
            return {"post": composite.layers["valid"]}
        if composite.needs_rendering and composite.simulated_date and self.bridge and self.bridge.settings.drift:
            return composite.pasted_masks | {composite.simulated_date: composite.layers["valid"]}
        return composite.pasted_masks

    def _fill_footprints(self, composite: Composite, rng: np.random.Generator) -> None:
        """Replace each image that has new objects with the prior of a bridge that draws."""
        layers, instance_bank = composite.layers, self.context.instance_bank
        roof_seed = int(rng.integers(2**63))
        for date, ground_image in composite.ground_images.items():
            class_map, shadow = composite.class_maps[date], composite.shadows.get(date)
            inputs = build_filled_inputs(ground_image, layers[date], class_map, instance_bank, shadow)
            add_flat_roofs(inputs["composite"], class_map, instance_bank, shadow, roof_seed)
            inpaint_mask = inputs["inpaint_mask"] & layers["valid"] & ~composite.protected_mask
            composite.pasted_masks[date] |= inpaint_mask
            layers[date] = np.where(inpaint_mask[..., None], inputs["composite"], ground_image)

    def _build_bridge_inputs(self, composite: Composite) -> dict[str, BridgeInputs]:
        """Return the inputs of each date that needs rendering."""
        layers = composite.layers
        if self.embeddings:
            return {"post": build_text_inputs(layers, self.embeddings[composite.metadata["prompt"]])}
        if self.renders_full_tiles:
            return {"post": build_full_tile_inputs(layers, self.control, self.context.instance_bank.margin)}
        inpaint_masks = self._get_inpaint_masks(composite)
        return {
            date: BridgeInputs(
                reference_image=layers[OTHER_DATE[date]],
                composite=layers[date],
                inpaint_mask=inpaint_masks[date],
                control=composite.class_maps[date],
            )
            for date in DATES
            if inpaint_masks[date].any()
        }

    def _postprocess_image(
        self, image: np.ndarray, composite: Composite, date: str, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the bridge's `image` of `date` with constrained roofs, and with sensor effects around objects."""
        prior, class_map = composite.layers[date], composite.class_maps[date]
        image = constrain_roofs(image, prior, class_map, self.context.instance_bank, rng.uniform(*CHROMA_WEIGHT_RANGE))
        return apply_sensor_effects(image, class_map > 0, composite.pasted_masks[date], rng)

    def _render_batch(self, bridge: Bridge, composites: list[Composite], rngs: list[np.random.Generator]) -> None:
        """Replace the images of `composites` with the bridge's, in one batch."""
        destinations, batch_inputs, seeds = [], [], []
        for composite, rng in zip(composites, rngs, strict=True):
            if not composite.needs_rendering:
                continue
            if self.draws_footprints:
                self._fill_footprints(composite, rng)
            for date, inputs in self._build_bridge_inputs(composite).items():
                destinations.append((composite, date, rng))
                batch_inputs.append(inputs)
                seeds.append(int(rng.integers(2**63)))
        if not batch_inputs:
            return
        synthesis_settings = self.settings.synthesis
        images = bridge.sample_images(batch_inputs, seeds, synthesis_settings.sampling_steps, synthesis_settings.eta)
        for (composite, date, rng), image in zip(destinations, images, strict=True):
            if self.draws_footprints:
                image = self._postprocess_image(image, composite, date, rng)
            composite.layers[date] = image

    def _generate_candidates(self, pair_indices: Sequence[int], attempt: int) -> list[Composite]:
        """Compose, render and score one candidate for each index. `gate` is the score."""
        rngs = [np.random.default_rng((self.settings.seed, index, attempt)) for index in pair_indices]
        candidates = [self.compositor(index, rng) for index, rng in zip(pair_indices, rngs, strict=True)]
        if self.bridge:
            self._render_batch(self.bridge, candidates, rngs)
        if self.pseudo_labeler:
            min_area = self.context.instance_bank.typical_side_length**2
            predictions = self.pseudo_labeler.predict_batch([candidate.layers for candidate in candidates])
            for candidate, pseudo_labels in zip(candidates, predictions, strict=True):
                rendered_mask = np.any(list(self._get_inpaint_masks(candidate).values()), axis=0)
                score = compute_label_consistency(candidate, pseudo_labels, rendered_mask, min_area)
                candidate.metadata |= {"gate": round(score, 4), "dropped": attempt}
        elif self.filters_by_visibility:
            for candidate in candidates:
                score = compute_change_visibility(candidate, self.context.instance_bank.typical_side_length**2)
                candidate.metadata |= {"gate": round(score, 4), "dropped": attempt}
        return candidates

    def _create_fallback(self, pair_index: int) -> Composite:
        """Return the base pair with nothing added. It is neither rendered nor scored, so its `gate` is `None`."""
        rng = np.random.default_rng((self.settings.seed, pair_index))
        composite = create_fallback(self.context, pair_index, rng)
        composite.metadata |= {"gate": None, "dropped": MAX_ATTEMPTS}
        return composite

    def _filter_candidates(self, pair_indices: Sequence[int]) -> tuple[dict[int, Composite], dict[int, Composite]]:
        """Retry until a candidate passes the filter. Return, by index, the result and the first rejected candidate."""
        accepted: dict[int, Composite] = {}
        first_rejected: dict[int, Composite] = {}
        pending_indices = list(pair_indices)
        for attempt in range(MAX_ATTEMPTS):
            candidates = self._generate_candidates(pending_indices, attempt)
            for index, candidate in zip(pending_indices, candidates, strict=True):
                if candidate.metadata.get("gate", 1) < self.settings.synthesis.gate:
                    first_rejected.setdefault(index, candidate)
                else:
                    accepted[index] = candidate
            pending_indices = [index for index in pending_indices if index not in accepted]
            if not pending_indices:
                break
        for index in pending_indices:
            accepted[index] = self._create_fallback(index)
        return accepted, first_rejected

    def _is_bare_copy(self, pair_index: int, composite: Composite) -> bool:
        """Return whether `composite` would repeat a training pair, or a pool pair that has been used before."""
        if composite.generated_mask.any() or composite.simulated_date:
            return False
        context = self.context
        if not composite.metadata.get("model_labelled"):
            return True
        is_first_cycle = pair_index < len(context.training_pairs) + len(context.pool or ())
        return not (is_first_cycle and should_cover_pool(context.pool, context.settings, has_labeler=True))

    def _shift_appearance(self, pair_index: int, composite: Composite) -> None:
        """Simulate another acquisition of one date. The labels still hold."""
        rng = np.random.default_rng((self.settings.seed, pair_index, MAX_ATTEMPTS))
        date = rng.choice(DATES)
        image = composite.layers[date]
        has_data = get_valid_mask(composite.base_pair.layers)[..., None]
        composite.layers[date] = np.where(has_data, apply_appearance_shift(image, rng), image)

    def _build_pair(self, pair_index: int, composite: Composite, rejected: Composite | None) -> Pair:
        adds_objects = METHOD_SPECS[self.settings.method].adds_objects
        if adds_objects and not self.has_unfilled_prior and self._is_bare_copy(pair_index, composite):
            self._shift_appearance(pair_index, composite)
        base_metadata = composite.base_pair.metadata
        metadata = {
            **{key: base_metadata[key] for key in INHERITED_METADATA_KEYS if key in base_metadata},
            "split": "train",
            "method": self.settings.method,
            "host": composite.base_pair.key,
            "sources": composite.source_keys,
            "seed": self.settings.seed,
            "number": pair_index,
            "model_labelled": False,
            "generated_boxes": compute_bounding_boxes(composite.generated_mask),
            **composite.metadata,
        }
        pair = Pair(f"synthetic-{pair_index:09d}", composite.layers, metadata)
        if rejected:
            pair.rejected = encode_jpeg(np.hstack(render_panels(rejected.layers, [])))
            pair.metadata["rejected_gate"] = rejected.metadata["gate"]
        return pair

    def generate_pairs(self, pair_indices: range) -> Iterator[Pair]:
        """Yield the pair of each index in order, in batches of `synthesis.batch`."""
        for batch_indices in batched(pair_indices, self.settings.synthesis.batch, strict=False):
            accepted, first_rejected = self._filter_candidates(batch_indices)
            for index in batch_indices:
                yield self._build_pair(index, accepted[index], first_rejected.get(index))
