import io
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from changebridge.data.ingest import ingest
from changebridge.data.pair import DATES
from changebridge.data.store import Store
from changebridge.data.summary import inspect
from changebridge.settings.generator import REGRESSION_BRIDGE
from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.generate import generate
from changebridge.synthesis.generator import Generator
from changebridge.synthesis.pipeline import MAX_ATTEMPTS, SynthesisPipeline
from changebridge.synthesis.train import train
from tests.builders import TINY_SETTINGS, read_all_pairs, write_binary_dataset
from tests.synthesis.stubs import OraclePseudoLabeler, create_pool_store, segment_change, segment_objects

NO_RECOLOR_SETTINGS = TINY_SETTINGS.with_overrides({"method": "composed", "synthesis.recolour": 0})


def read_split_layers(store, split):
    return {pair.key: pair.layers for pair in Store(store).get_split(split)}


def create_faulty_pipeline(store, failure_counts):
    """Return a pipeline whose first `failure_counts[i]` candidates for pair i are unchanged, but labeled all change."""
    generator = Generator(pseudo_labeler=OraclePseudoLabeler())
    pipeline = SynthesisPipeline(Store(store).get_split("train"), None, generator, "layout", NO_RECOLOR_SETTINGS)
    compositor, attempt_counts = pipeline.compositor, Counter()

    def compose_with_faults(pair_index, rng):
        composite = compositor(pair_index, rng)
        attempt_counts[pair_index] += 1
        if attempt_counts[pair_index] <= failure_counts[pair_index]:
            composite.layers["pre"] = composite.layers["post"]
            composite.layers["mask"][:] = True
            composite.pasted_masks["post"][:] = True
        return composite

    pipeline.compositor = compose_with_faults
    return pipeline


@pytest.mark.parametrize("failure_count", [1, MAX_ATTEMPTS])
def test_rejected_candidate_is_replaced_and_recorded(real_store, failure_count):
    pairs = list(create_faulty_pipeline(real_store, [0, failure_count, 0]).generate_pairs(range(3)))
    assert [pair.metadata["dropped"] for pair in pairs] == [0, failure_count, 0]
    assert [bool(pair.rejected) for pair in pairs] == [False, True, False]
    replacement = pairs[1]
    assert replacement.metadata["rejected_gate"] == 0
    assert (segment_change(replacement.layers) != replacement.layers["mask"]).mean() < 0.02
    rejected_panels = np.array(Image.open(io.BytesIO(replacement.rejected)))
    assert rejected_panels.shape == (64, 192, 3)
    assert rejected_panels[:, 64:128].mean() > 250


def test_fallback_pair_is_its_shifted_base_pair_without_score_or_boxes(real_store):
    [pair] = create_faulty_pipeline(real_store, [MAX_ATTEMPTS]).generate_pairs(range(1))
    assert (pair.metadata["gate"], pair.metadata["generated_boxes"], pair.metadata["sources"]) == (None, [], [])
    expected = read_split_layers(real_store, "train")[pair.metadata["host"]]
    np.testing.assert_array_equal(pair.layers["mask"], expected["mask"])
    [shifted_date] = [date for date in DATES if (pair.layers[date] != expected[date]).any()]
    assert np.corrcoef(pair.layers[shifted_date].ravel(), expected[shifted_date].ravel())[0, 1] > 0.5


def test_pairs_with_nothing_added_are_distinct_and_copy_only_pool_pairs_once(pool_store):
    settings = NO_RECOLOR_SETTINGS.with_overrides({"synthesis.groups": (0, 0)})
    training_pairs, pool = pool_store.get_split("train"), pool_store.get_split("pool")
    pipeline = SynthesisPipeline(
        training_pairs, pool, Generator(pseudo_labeler=OraclePseudoLabeler()), "layout", settings
    )
    actual, training_contents, pool_contents = (
        [pair.layers["pre"].tobytes() + pair.layers["post"].tobytes() for pair in pairs]
        for pairs in (pipeline.generate_pairs(range(36)), training_pairs, pool)
    )
    assert len(set(actual)) == 36
    assert set(actual).isdisjoint(training_contents)
    assert set(actual) >= set(pool_contents)


def test_inspect_counts_pairs_with_nothing_added(real_store, tmp_path):
    settings = NO_RECOLOR_SETTINGS.with_overrides({"synthesis.groups": (0, 1)})
    pairs = read_all_pairs(generate(real_store, tmp_path, settings, count=12))
    expected = sum(not pair.metadata["sources"] for pair in pairs)
    assert 0 < inspect(tmp_path)["pairs_with_nothing_added"] == expected < 12


def test_rejected_semantic_pair_falls_back_to_an_unchanged_pair(semantic_store, monkeypatch):
    monkeypatch.setattr("changebridge.synthesis.pipeline.compute_change_visibility", lambda *_: 0.0)
    pipeline = SynthesisPipeline(
        Store(semantic_store).get_split("train"), None, Generator(), "semantic", NO_RECOLOR_SETTINGS
    )
    [pair] = pipeline.generate_pairs(range(1))
    assert (pair.metadata["gate"], pair.metadata["dropped"]) == (None, MAX_ATTEMPTS)
    assert not any(pair.layers[name].any() for name in ("mask", "pre_classes", "post_classes"))


def test_inspect_reports_rejections_and_excludes_fallbacks_from_mean_score(real_store, tmp_path, monkeypatch):
    pipeline = create_faulty_pipeline(real_store, [0, 2, MAX_ATTEMPTS, 0])
    scores = iter([0.92, 0, 0, 0.96, 0, 0, 0.97, 0, 0])
    monkeypatch.setattr("changebridge.synthesis.pipeline.compute_label_consistency", lambda *_: next(scores))
    monkeypatch.setattr("changebridge.synthesis.jobs.SynthesisPipeline", lambda *_: pipeline)
    generate(real_store, tmp_path, NO_RECOLOR_SETTINGS, count=4)
    np.testing.assert_array_equal(Store(tmp_path).index["gate"], [0.92, 0.97, np.nan, 0.96])
    summary = inspect(tmp_path)["gate"]
    assert summary["dropped"] == 2 + MAX_ATTEMPTS
    assert summary["mean_score"] == pytest.approx(0.95)


def test_generated_boxes_enclose_the_pasted_objects_only(real_store, tmp_path):
    base_layers = read_split_layers(real_store, "train")
    box_count = 0
    for pair in read_all_pairs(generate(real_store, tmp_path, NO_RECOLOR_SETTINGS, count=12)):
        base = base_layers[pair.metadata["host"]]
        new_objects = np.any([segment_objects(pair.layers[date]) & ~segment_objects(base[date]) for date in DATES], 0)
        box_mask = np.zeros_like(new_objects)
        for top, left, height, width in pair.metadata["generated_boxes"]:
            window = np.s_[top : top + height, left : left + width]
            assert new_objects[window].mean() > 0.3
            box_mask[window] = True
            box_count += 1
        assert not (pair.layers["mask"] & ~base["mask"] & ~box_mask).any()
        assert not (new_objects & ~dilate_mask(box_mask, 2)).any()
    assert box_count >= 12


def test_regression_bridge_modifies_only_pasted_pixels(real_store, tmp_path):
    bridge_settings = TINY_SETTINGS.with_overrides({"bridge": REGRESSION_BRIDGE | {"widths": (16, 16), "steps": 3}})
    model = train(real_store, tmp_path / "model", bridge_settings)
    synthetic_store = generate(real_store, tmp_path / "rendered", bridge_settings, model=model, count=12)
    base_layers = read_split_layers(real_store, "train")
    settings = TINY_SETTINGS.with_overrides({"method": "composed", "synthesis.neighborhoods": 0})
    composites = read_all_pairs(generate(real_store, tmp_path / "composed", settings, model=model, count=12))
    rendered_area = 0
    for rendered, composite in zip(read_all_pairs(synthetic_store), composites, strict=True):
        np.testing.assert_array_equal(rendered.layers["mask"], composite.layers["mask"])
        if not composite.metadata["generated_boxes"]:
            continue  # The composed method shifts the appearance of such a pair.
        for date in DATES:
            pasted_mask = (composite.layers[date] != base_layers[composite.metadata["host"]][date]).any(axis=2)
            rendered_mask = (rendered.layers[date] != composite.layers[date]).any(axis=2)
            # At the matte's edge, pasting can round to no change.
            near_pasted_mask = cv2.dilate(pasted_mask.astype(np.uint8), np.ones((7, 7), np.uint8)) > 0
            assert not (rendered_mask & ~near_pasted_mask).any()
            rendered_area += rendered_mask.sum()
    assert rendered_area > 1000


def test_padding_stays_empty(tmp_path):
    store = ingest(write_binary_dataset(tmp_path / "source", size=40), tmp_path / "store", TINY_SETTINGS)
    model = train(store, tmp_path / "model", TINY_SETTINGS)
    for pair in read_all_pairs(generate(store, tmp_path / "synthetic", TINY_SETTINGS, model=model)):
        assert pair.metadata["valid_pixels"] == 1600
        for name in (*DATES, "mask"):
            assert not pair.layers[name][~pair.layers["valid"]].any()


def test_bridge_renders_second_date_of_a_single_image_and_preserves_structure(tmp_path):
    store = create_pool_store(tmp_path, single_date=True)
    settings = TINY_SETTINGS.with_overrides(
        {"synthesis": {"pool_share": 1, "groups": (0, 0), "neighborhoods": 0}, "bridge.steps": 30}
    )
    composed_settings = settings.with_overrides({"method": "composed"})
    model = train(store, tmp_path / "model", settings)
    rendered_pairs = read_all_pairs(generate(store, tmp_path / "rendered", settings, model=model, count=6))
    composites = read_all_pairs(generate(store, tmp_path / "composed", composed_settings, model=model, count=6))
    base_layers = read_split_layers(store, "pool")
    for pair, composite in zip(rendered_pairs, composites, strict=True):
        real_image = base_layers[pair.metadata["host"]]["pre"]
        [simulated_date] = [date for date in DATES if (pair.layers[date] != real_image).any()]
        simulated_image = pair.layers[simulated_date]
        assert (simulated_image != composite.layers[simulated_date]).mean() > 0.2
        assert np.corrcoef(simulated_image.mean(axis=2).ravel(), real_image.mean(axis=2).ravel())[0, 1] > 0.9
        assert not pair.layers["mask"].any()
