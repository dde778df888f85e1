from typing import get_args

import numpy as np
import pytest

from changebridge.data.ingest import ingest
from changebridge.data.pair import DATES
from changebridge.data.store import Store
from changebridge.settings import Control
from changebridge.settings.methods import METHOD_SPECS
from changebridge.synthesis.composition.base_pairs import BasePairSampler
from changebridge.synthesis.composition.instances import assign_objects_to_dates, build_instance_bank
from changebridge.synthesis.composition.layout import LayoutCompositor
from changebridge.synthesis.composition.registry import COMPOSITOR_BUILDERS, CompositionContext, build_compositor
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from tests import builders
from tests.builders import TINY_SETTINGS, create_scene, read_all_pairs, write_image
from tests.synthesis.stubs import OraclePseudoLabeler, segment_change, segment_objects


def create_pool_sampler(store, pseudo_labeler):
    settings = TINY_SETTINGS.with_overrides({"synthesis.pool_share": 1}).synthesis
    return BasePairSampler(store.get_split("train"), store.get_split("pool"), pseudo_labeler, 4, settings)


def sample_composites(compositor, count):
    return [compositor(index, np.random.default_rng(index)) for index in range(count)]


def test_registry_has_a_compositor_for_every_control_and_method():
    method_compositors = {name for spec in METHOD_SPECS.values() for name in spec.compositors.values()}
    assert COMPOSITOR_BUILDERS.keys() == {*get_args(Control), *method_compositors}


def test_assign_objects_to_dates_infers_date_from_edges():
    empty_image, object_image, mask = create_scene(0)
    added = assign_objects_to_dates({"pre": empty_image, "post": object_image, "mask": mask})
    removed = assign_objects_to_dates({"pre": object_image, "post": empty_image, "mask": mask})
    assert (added["pre"].sum(), added["post"].sum()) == (0, 192)
    assert (removed["pre"].sum(), removed["post"].sum()) == (192, 0)


@pytest.mark.parametrize(
    ("method", "pseudo_labeler", "expected_fraction"),
    [("composed", OraclePseudoLabeler(), 1 / 3), ("composed", None, 0.5), ("copy-paste", None, 0)],
)
def test_default_fraction_of_base_pairs_from_pool(pool_store, method, pseudo_labeler, expected_fraction):
    settings = TINY_SETTINGS.with_overrides({"synthesis.groups": (0, 0)}).synthesis
    training_pairs, pool = pool_store.get_split("train"), pool_store.get_split("pool")
    context = CompositionContext(training_pairs, pool, pseudo_labeler, "layout", settings)
    composites = sample_composites(build_compositor(method, context), 1000)
    splits = [composite.base_pair.metadata["split"] for composite in composites]
    assert splits.count("pool") / 1000 == pytest.approx(expected_fraction, abs=0.06)


def test_base_pair_sampler_labels_confident_changes_and_erases_uncertain_ones(pool_store):
    confident = sample_composites(create_pool_sampler(pool_store, OraclePseudoLabeler(1)).sample_base_pair, 6)
    uncertain = sample_composites(create_pool_sampler(pool_store, OraclePseudoLabeler(0.6)).sample_base_pair, 6)
    for labeled, erased in zip(confident, uncertain, strict=True):
        change_mask = labeled.layers["mask"]
        np.testing.assert_array_equal(change_mask, segment_change(labeled.layers))
        assert change_mask.sum() == 192
        assert not erased.layers["mask"].any()
        assert not erased.generated_mask.any()
        difference = erased.layers["pre"].astype(int) - erased.layers["post"]
        assert abs(difference[change_mask].mean()) < 30


def test_layout_compositor_avoids_existing_objects_and_roads(pool_store):
    instance_bank = build_instance_bank(pool_store.get_split("train"))

    def count_overlaps(pseudo_labeler):
        compositor = LayoutCompositor(create_pool_sampler(pool_store, pseudo_labeler), instance_bank)
        composites = sample_composites(compositor, 40)
        generated = np.stack([composite.generated_mask for composite in composites])
        existing = np.stack([segment_objects(composite.base_pair.layers["pre"]) for composite in composites])
        assert generated.sum() > 4000
        return generated[existing].sum(), generated[:, :12].sum()

    assert count_overlaps(OraclePseudoLabeler()) == (0, 0)
    assert min(count_overlaps(None)) > 0


@pytest.mark.parametrize(("method", "has_hard_negatives"), [("composed", True), ("copy-paste", False)])
def test_layout_labels_match_objects_present_at_one_date(real_store, tmp_path, method, has_hard_negatives):
    settings = TINY_SETTINGS.with_overrides({"method": method, "synthesis.recolour": 0})
    error_area = change_area = hard_negative_area = 0
    for pair in read_all_pairs(generate(real_store, tmp_path, settings)):
        layers = pair.layers
        error_area += (segment_change(layers) != layers["mask"]).sum()
        change_area += layers["mask"].sum()
        hard_negative_area += (segment_objects(layers["pre"]) & segment_objects(layers["post"])).sum()
    assert change_area > 36 * 192
    assert error_area < 0.04 * change_area
    assert (hard_negative_area > 1000) == has_hard_negatives


def test_inpainting_labels_the_erased_objects(real_store, tmp_path):
    pairs = read_all_pairs(generate(real_store, tmp_path, TINY_SETTINGS.with_overrides({"method": "inpainting"})))
    changed_pairs = [pair for pair in pairs if pair.layers["mask"].any()]
    assert 0 < len(changed_pairs) < len(pairs)
    assert [pair.key for pair in pairs if pair.metadata["generated_boxes"]] == [pair.key for pair in changed_pairs]
    for pair in changed_pairs:
        mask = pair.layers["mask"]
        contrast = {date: pair.layers[date][mask].mean() - pair.layers[date][~mask].mean() for date in DATES}
        assert contrast["post"] > 100
        assert abs(contrast["pre"]) < 20


def test_semantic_changes_follow_training_transitions(semantic_store, tmp_path):
    pairs = read_all_pairs(generate(semantic_store, tmp_path, TINY_SETTINGS.with_overrides({"method": "composed"})))
    transitions = set()
    for pair in pairs:
        mask, pre_classes, post_classes = (pair.layers[name] for name in ("mask", "pre_classes", "post_classes"))
        np.testing.assert_array_equal(mask, post_classes > 0)
        transitions |= set(zip(pre_classes[mask], post_classes[mask], strict=True))
    assert transitions == {(2, 1), (2, 5), (4, 2)}
    water_pixels = np.concatenate([pair.layers["post"][pair.layers["post_classes"] == 1] for pair in pairs])
    assert (water_pixels[:, 2] > water_pixels[:, 0] + 80).mean() > 0.85
    assert Store(tmp_path).classes == Store(semantic_store).classes


def test_text_captions_come_from_pairs_similar_to_the_base_pair(tmp_path, tiny_clip):
    source = builders.write_levir_cc_dataset(tmp_path / "source", sizes={"train": 20, "val": 1})
    for index in range(1, 20, 2):
        write_image(source / f"images/train/A/train_{index:06d}.png", create_scene(index)[0] + 130)
    settings = TINY_SETTINGS.with_overrides({"bridge.text_encoder": tiny_clip})
    store = ingest(source, tmp_path / "store", TINY_SETTINGS)
    model = train(store, tmp_path / "model", settings)
    output_directory = generate(store, tmp_path / "synthetic", settings, model=model)
    assert Store(output_directory).label_types == ["captions"]
    for pair in read_all_pairs(output_directory):
        assert sorted(pair.layers) == ["post", "pre"]
        assert pair.metadata["prompt"] == builders.CAPTIONS[int(pair.layers["pre"].mean() > 150)]
        assert pair.metadata["generated_boxes"] == [[0, 0, 64, 64]]
