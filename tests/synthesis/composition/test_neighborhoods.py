import numpy as np
import pytest

from changebridge.data.ingest import ingest
from changebridge.data.pair import DATES
from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.synthesis.composition.image_ops import dilate_mask
from changebridge.synthesis.composition.registry import CompositionContext, build_compositor
from changebridge.synthesis.generate import generate
from changebridge.synthesis.train import train
from tests.builders import TINY_SETTINGS, read_all_pairs, write_binary_dataset, write_image
from tests.synthesis.stubs import OraclePoolLabeler, OraclePseudoLabeler, segment_change

YARD_COLOR = (20, 130, 20)
SETTINGS = TINY_SETTINGS.with_overrides({"method": "composed", "synthesis.neighborhoods": 1, "synthesis.decoys": 0})


def write_pair(directory, seed, has_change, has_label=True):
    """A new 16 px box gets a yard of 6 px. An unchanged box stands 8 px from it, within the pasted surroundings."""
    pre, post = np.random.default_rng(seed).integers(40, 100, (2, 64, 64, 3), dtype=np.uint8)
    mask = np.zeros((64, 64), bool)
    if has_change:
        mask[20:36, 20:36] = True
        post[14:42, 14:42] = YARD_COLOR
        post[mask] = 230
        pre[20:36, 44:56] = post[20:36, 44:56] = 230
    for name, pixels in {"A": pre, "B": post, **({"label": mask} if has_label else {})}.items():
        write_image(directory / name / f"s{seed}.png", pixels)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Two of four training pairs, and three of six pool pairs, contain a change."""
    directory = tmp_path_factory.mktemp("neighborhoods")
    for seed, split in enumerate(["train"] * 4 + ["val", "test"]):
        write_pair(directory / "source" / split, seed, has_change=seed % 2)
    for seed in range(10, 16):
        write_pair(directory / "pool", seed, has_change=seed % 2, has_label=False)
    return Store(ingest(directory / "source", directory / "store", TINY_SETTINGS, pool=directory / "pool"))


def sample_composites(store, overrides, **options):
    settings = SETTINGS.with_overrides({"synthesis.real_changes": False} | overrides).synthesis
    pairs = store.get_split("train"), store.get_split("pool")
    context = CompositionContext(
        *pairs, OraclePseudoLabeler(), "layout", settings, pool_labeler=OraclePoolLabeler(), **options
    )
    compositor = build_compositor("composed", context)
    return [compositor(index, np.random.default_rng(index)) for index in range(60)]


def test_neighborhood_has_the_yard_but_not_the_unchanged_object(store, monkeypatch):
    monkeypatch.setattr("changebridge.synthesis.composition.neighborhoods.RECOLOR_PROBABILITY", 0)
    composites = sample_composites(store, {"synthesis.groups": (1, 1), "synthesis.unchanged": 0})
    assert sum(composite.layers["mask"].sum() for composite in composites) > 50 * 128
    for composite in composites:
        layers = composite.layers
        np.testing.assert_array_equal(segment_change(layers), layers["mask"])
        assert (layers["post"][dilate_mask(layers["mask"], 3) & ~layers["mask"]] == YARD_COLOR).all()


@pytest.mark.parametrize("label_pool", [True, False])
def test_pair_is_model_labelled_if_its_base_pair_or_a_source_is(store, label_pool):
    pool_keys = set(store.get_split("pool").rows["key"]) if label_pool else set()
    composites = sample_composites(store, {"synthesis.label_pool": label_pool})
    for composite in composites:
        expected = not pool_keys.isdisjoint([composite.base_pair.key, *composite.source_keys])
        assert composite.metadata.get("model_labelled", False) == expected
    source_keys = {key for composite in composites for key in composite.source_keys}
    assert len(source_keys) == (5 if label_pool else 2)


@pytest.mark.parametrize("probability", [0, 0.25, 1])
def test_fraction_of_pairs_with_neighborhoods(store, probability):
    composites = sample_composites(store, {"synthesis.neighborhoods": probability})
    assert np.mean([not composite.needs_rendering for composite in composites]) == pytest.approx(probability, abs=0.1)


def test_without_real_changes_every_unchanged_pair_is_a_base_pair_equally_often(store):
    base_pairs = [composite.base_pair for composite in sample_composites(store, {})]
    assert not any(segment_change(pair.layers).any() for pair in base_pairs)
    assert np.unique([pair.key for pair in base_pairs], return_counts=True)[1].tolist() == [12] * 5


def test_without_real_changes_a_store_of_changed_pairs_is_refused(tmp_path):
    store = ingest(write_binary_dataset(tmp_path / "source"), tmp_path / "store", TINY_SETTINGS)
    with pytest.raises(InputError, match=r"has no unchanged pair, which synthesis\.real_changes=false needs"):
        generate(store, tmp_path / "synthetic", SETTINGS.with_overrides({"synthesis.real_changes": False}))


def test_bridge_leaves_neighborhoods_unchanged(store, tmp_path):
    settings = SETTINGS.with_overrides({"method": "bridge"})
    model = train(store.directory, tmp_path / "model", settings)
    rendered, composed = (
        read_all_pairs(generate(store.directory, tmp_path / each.method, each, model=model, count=8))
        for each in (settings, SETTINGS)
    )
    assert any(pair.metadata["sources"] for pair in rendered)
    for actual, expected in zip(rendered, composed, strict=True):
        for date in DATES:
            np.testing.assert_array_equal(actual.layers[date], expected.layers[date])


def test_footprints_to_draw_lie_in_pasted_surroundings(store, monkeypatch):
    monkeypatch.setattr("changebridge.synthesis.composition.registry.REAL_SURROUNDINGS_PROBABILITY", 1)
    overrides = {"synthesis.neighborhoods": 0, "synthesis.groups": (1, 1), "synthesis.unchanged": 0}
    composites = sample_composites(store, overrides, draws_footprints=True)
    assert sum(composite.layers["mask"].sum() for composite in composites) > 50 * 128
    for composite in composites:
        mask = composite.layers["mask"]
        assert composite.needs_rendering
        np.testing.assert_array_equal(composite.pasted_masks["post"], mask)
        if mask.any():
            yard_mask = dilate_mask(mask, 4) & ~dilate_mask(mask, 2)
            assert (composite.ground_images["post"][yard_mask] == YARD_COLOR).all()
