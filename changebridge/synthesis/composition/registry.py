"""The registry of compositors: one for each control, and those that a `MethodSpec` selects instead."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from changebridge.bridge.conditioning import CONTROL_SPECS, has_class_transitions
from changebridge.data.store import PairSequence
from changebridge.settings import Control, SynthesisSettings
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.caption_model import NO_CHANGE_CAPTION, CaptionModel
from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.composition.composite import Composite, Compositor, create_single_date_composite
from changebridge.synthesis.composition.inpainting import InpaintingCompositor
from changebridge.synthesis.composition.instances import InstanceBank
from changebridge.synthesis.composition.layout import LayoutCompositor
from changebridge.synthesis.composition.neighborhoods import NeighborhoodCompositor
from changebridge.synthesis.composition.object_classes import (
    ObjectClassCompositor,
    build_control_bank,
    create_empty_labels,
)
from changebridge.synthesis.composition.semantic import SemanticCompositor
from changebridge.synthesis.composition.street_layout import StreetLayoutCompositor
from changebridge.synthesis.composition.text import CaptionLayoutCompositor, TextCompositor
from changebridge.synthesis.pseudo_labeler.model import PseudoLabeler
from changebridge.synthesis.pseudo_labeler.pool_labeler import PoolLabeler

# The probability that a bridge draws in pasted neighborhoods, rather than on the base pair's own ground.
REAL_SURROUNDINGS_PROBABILITY = 0.6


@dataclass
class CompositionContext:
    """The data that compositors are built from.

    Attributes:
        post_only: Whether the pre image must stay real.
        draws_footprints: Whether a bridge draws the objects from their footprints, so that no pixels need pasting.
        renders_pasted_objects: Whether a bridge without the filled prior renders every pair.
        caption_model: Turns the captions of the text control into maps.
        map_control: The control of those maps.
    """

    training_pairs: PairSequence
    pool: PairSequence | None
    pseudo_labeler: PseudoLabeler | None
    control: Control
    settings: SynthesisSettings
    post_only: bool = False
    pool_labeler: PoolLabeler | None = None
    draws_footprints: bool = False
    renders_pasted_objects: bool = False
    caption_model: CaptionModel | None = None
    map_control: Control | None = None

    @cached_property
    def instance_bank(self) -> InstanceBank:
        return build_control_bank(self.training_pairs, CONTROL_SPECS[self.map_control or self.control].has_classes)

    @cached_property
    def base_pair_sampler(self) -> BasePairSampler:
        margin = self.instance_bank.margin
        return BasePairSampler(
            self.training_pairs, self.pool, self.pseudo_labeler, margin, self.settings, self.pool_labeler
        )


def _mix_compositors(first: Compositor, second: Compositor, first_probability: float) -> Compositor:
    def compose(pair_index: int, rng: np.random.Generator) -> Composite:
        return (first if rng.random() < first_probability else second)(pair_index, rng)

    return compose if first_probability else second


def _build_layout_compositor(context: CompositionContext) -> Compositor:
    compositor_class = StreetLayoutCompositor if context.draws_footprints else LayoutCompositor
    arguments = context.base_pair_sampler, context.instance_bank, context.post_only
    compositor: Compositor = compositor_class(*arguments)
    neighborhood_compositor = NeighborhoodCompositor(*arguments)
    if context.renders_pasted_objects:
        return compositor
    if context.draws_footprints:
        compositor = _mix_compositors(
            neighborhood_compositor.compose_for_drawing, compositor, REAL_SURROUNDINGS_PROBABILITY
        )
    return _mix_compositors(neighborhood_compositor, compositor, context.settings.neighborhoods)


def _build_semantic_compositor(context: CompositionContext) -> Compositor:
    arguments = context.training_pairs, context.instance_bank, context.settings
    if has_class_transitions(context.training_pairs):
        return SemanticCompositor(*arguments)
    return ObjectClassCompositor(*arguments, context.draws_footprints, context.post_only)


def _build_text_compositor(context: CompositionContext) -> Compositor:
    compositor = TextCompositor(context.training_pairs, context.pool, context.settings)
    if context.caption_model is None:
        return compositor
    return CaptionLayoutCompositor(compositor, context.caption_model, context.instance_bank)


def _build_copy_paste_compositor(context: CompositionContext) -> Compositor:
    if context.settings.pool_share is None:
        context = replace(context, pool=None)  # Plain copy-paste scores higher without the pool.
    return LayoutCompositor(context.base_pair_sampler, context.instance_bank, augment=False)


COMPOSITOR_BUILDERS: dict[str, Callable[[CompositionContext], Compositor]] = {
    "layout": _build_layout_compositor,
    "semantic": _build_semantic_compositor,
    "text": _build_text_compositor,
    "copy-paste": _build_copy_paste_compositor,
    "pseudo-label": lambda context: context.base_pair_sampler.sample_base_pair,
    "inpainting": lambda context: InpaintingCompositor(context.base_pair_sampler, context.instance_bank),
}


def create_fallback(context: CompositionContext, pair_index: int, rng: np.random.Generator) -> Composite:
    """Return a pair with nothing added, which has the labels of `context.control`."""
    if context.control == "layout":
        return context.base_pair_sampler.sample_base_pair(pair_index, rng)
    base_pair = context.training_pairs[pair_index % len(context.training_pairs)]
    has_classes = context.instance_bank.is_semantic
    empty_labels = create_empty_labels(base_pair, has_classes, not has_classes and "built" in base_pair.layers)
    composite = create_single_date_composite(base_pair, "pre", empty_labels, rng)
    if context.control == "text":
        composite.metadata |= {"captions": [NO_CHANGE_CAPTION], "prompt": NO_CHANGE_CAPTION, "changeflag": 0}
    return composite


def build_compositor(method: str, context: CompositionContext) -> Compositor:
    """Build the compositor that `method` uses for `context.control`."""
    name = METHOD_SPECS[method].compositors.get(context.control, context.control)
    return COMPOSITOR_BUILDERS[name](context)
