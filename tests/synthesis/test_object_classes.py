"""The semantic and text controls on a store with captions, and one class map of roads and buildings."""

import json

import numpy as np
import pytest
from PIL import Image

from changebridge import InputError, Store, generate, ingest, simulate, train
from changebridge.bridge.conditioning import resolve_bridge_settings, select_map_control
from changebridge.data.pair import DATES
from changebridge.synthesis.generator import load_caption_model, load_instance_bank, read_generator_config
from changebridge_flows import estimation
from tests.builders import TINY_SETTINGS, read_all_pairs, write_image

ROAD, BUILDING = 1, 2
SETTINGS = TINY_SETTINGS.with_overrides({"ingest.dataset": "LEVIR-MCI", "bridge.control": "text"})


def create_ground(seed, height=64, width=64):
    return np.random.default_rng(seed).integers(70, 90, (height, width, 3), dtype=np.uint8)


def segment_classes(image):
    """Roads are blue and buildings are bright. Both survive an appearance shift, and a change of roof color."""
    is_road = image[..., 2].astype(int) - image[..., 0] > 100
    return np.where(is_road, ROAD, BUILDING * (image.mean(axis=2) > 1.4 * np.median(image)))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Each pair has a road, a house with a shadow on the left, or such a house at the top."""
    directory = tmp_path_factory.mktemp("object_classes")
    entries = []
    for index, split in enumerate(["train"] * 18 + ["val", "test"]):
        pre, post, label = create_ground(index), create_ground(100 + index), np.zeros((64, 64), np.uint8)
        offset = 20 + index // 3
        if index % 3 == 0:
            caption = "a road is built"
            post[offset : offset + 8], label[offset : offset + 8] = (20, 90, 220), 128
        else:
            side, top, left = ("left", offset, 3) if index % 3 == 1 else ("top", 3, offset)
            caption = f"a house is built on the {side}"
            post[top + 3 : top + 17, left : left + 14] = 20
            post[top : top + 14, left : left + 14], label[top : top + 14, left : left + 14] = 210, 255
        name = f"{split}_{index:06d}.png"
        for subdirectory, image in {"A": pre, "B": post, "label": label}.items():
            write_image(directory / "source" / "images" / split / subdirectory / name, image)
        sentences = [{"raw": caption}] * 5
        entries.append({"filepath": split, "filename": name, "split": split, "changeflag": 1, "sentences": sentences})
    (directory / "source" / "LevirCCcaptions.json").write_text(json.dumps({"images": entries}))
    return ingest(directory / "source", directory / "store", SETTINGS)


@pytest.fixture(scope="module")
def text_model(store, tmp_path_factory):
    return train(store, tmp_path_factory.mktemp("text_model"), SETTINGS)


def simulate_classes(model, tmp_path, shape=(64, 64), **control):
    pre_file = write_image(tmp_path / "pre.png", create_ground(0, *shape))
    [path] = simulate(pre_file, model, tmp_path / "post.png", TINY_SETTINGS, **control)
    return segment_classes(np.array(Image.open(path)))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, "semantic"), ({"start": "pre"}, None), ({"cross_attention": True}, None), ({"repaint": "tile"}, None)],
)
def test_only_the_filled_start_draws_captions_through_a_map(store, overrides, expected):
    settings = resolve_bridge_settings(SETTINGS.bridge.model_copy(update=overrides), Store(store))
    assert select_map_control(Store(store), settings) == expected
    assert settings.cross_attention == (expected is None)


@pytest.mark.parametrize("start", ["filled", "pre"])
@pytest.mark.parametrize("control", ["layout", "semantic", "text"])
def test_time_estimate_runs_a_step_of_every_bridge(store, control, start, monkeypatch):
    monkeypatch.setattr(estimation, "MIN_TIMING_SECONDS", 0.01)
    settings = SETTINGS.with_overrides({"bridge": {"control": control, "start": start, "steps": 100}})
    training_seconds, _ = estimation.estimate_generator_seconds(Store(store), settings, pool_count=0)
    assert training_seconds > 0


def test_instance_bank_has_objects_at_their_date_and_shadows_only_for_buildings(text_model):
    bank = load_instance_bank(text_model, read_generator_config(text_model), is_semantic=True)
    assert bank.raised_classes == [BUILDING]
    assert len(bank.images) == 18
    for source in bank.images:
        np.testing.assert_array_equal(segment_classes(source.image), source.class_map)


def test_semantic_map_draws_a_street_and_houses(text_model, tmp_path):
    expected = np.zeros((70, 90), np.uint8)
    expected[30:38], expected[8:22, 10:24], expected[46:60, 50:64] = ROAD, BUILDING, BUILDING
    map_file = write_image(tmp_path / "map.png", np.uint8([0, 128, 255])[expected])
    assert (simulate_classes(text_model, tmp_path, (70, 90), semantic=map_file) == expected).mean() > 0.98


@pytest.mark.parametrize("method", ["bridge", "composed"])
def test_semantic_pairs_have_the_class_maps_of_their_images(store, tmp_path, method):
    settings = SETTINGS.with_overrides({"method": method, "bridge.control": "semantic"})
    model = train(store, tmp_path / "model", settings) if method == "bridge" else None
    pairs = read_all_pairs(generate(store, tmp_path / "synthetic", settings, model=model, count=12))
    for pair in pairs:
        pre_classes, post_classes = (segment_classes(pair.layers[date]) for date in DATES)
        assert (pair.layers["post_classes"] == post_classes * (pre_classes != post_classes)).mean() > 0.98
        np.testing.assert_array_equal(pair.layers["pre_classes"], pair.layers["post_classes"])
        np.testing.assert_array_equal(pair.layers["mask"], pair.layers["post_classes"] > 0)
        assert pair.metadata["gate"] == 1
    assert sum(bool(pair.metadata["generated_boxes"]) for pair in pairs) >= 10


def test_text_pairs_have_masks_that_match_their_captions(store, text_model, tmp_path):
    pairs = read_all_pairs(generate(store, tmp_path, TINY_SETTINGS, model=text_model, count=12))
    assert (Store(tmp_path).manifest.control, Store(tmp_path).label_types) == ("text", ["mask", "classes", "captions"])
    for pair in pairs:
        [caption], class_map = pair.metadata["captions"], pair.layers["post_classes"]
        assert class_map.max() == (ROAD if "road" in caption else BUILDING)
        assert (segment_classes(pair.layers["post"]) == class_map).mean() > 0.98
        if "house" in caption:
            assert np.nonzero(pair.layers["mask"])[int("left" in caption)].max() < 32


@pytest.mark.parametrize("shape", [(40, 40), (150, 200)])
@pytest.mark.parametrize(
    ("side", "axis", "is_first_half"), [("left", 1, True), ("right", 1, False), ("lower side", 0, False)]
)
def test_caption_positions_a_house_even_on_a_side_absent_from_training(
    text_model, tmp_path, shape, side, axis, is_first_half
):
    pixels = np.argwhere(simulate_classes(text_model, tmp_path, shape, text=f"A house on the {side}.") == BUILDING)
    assert len(pixels) > 50
    assert ((pixels[:, axis] < shape[axis] / 2) == is_first_half).all()


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("There is no difference.", 0),
        ("the scene is the same as before", 0),
        ("no change on the left, but a road is built", ROAD),
    ],
)
def test_clause_that_states_no_change_adds_nothing(text_model, caption, expected):
    caption_model = load_caption_model(text_model, read_generator_config(text_model))
    caption_model.validate_caption(caption)
    assert np.max(caption_model.sample_arrangements(caption, 8, np.random.default_rng(0))) == expected


def test_caption_of_unknown_words_is_refused(text_model, tmp_path):
    with pytest.raises(InputError, match="no word of the model's captions, such as built, house"):
        simulate_classes(text_model, tmp_path, text="un volcan")
