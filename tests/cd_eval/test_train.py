import shutil
from pathlib import Path

import pytest

from cd_eval.detector_config import read_detector_config
from cd_eval.evaluate import evaluate, evaluate_cached
from cd_eval.sampling import MixedPairSampler
from cd_eval.train import compute_default_step_count, resolve_detector_settings, train_detector
from changebridge.data.ingest import ingest
from changebridge.data.store import Store
from changebridge.errors import InputError
from changebridge.settings import Settings, load_settings
from changebridge.utils.filesystem import read_json, write_json
from tests.builders import TINY_SETTINGS, write_binary_dataset

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "format-1"
RELEASED_DETECTOR = RELEASED_DIRECTORY / "comparison" / "r0-seed0"


def create_settings(**overrides):
    return TINY_SETTINGS.with_overrides({"detector": overrides})


def test_trained_detector_generalizes_to_test_split(real_store, tmp_path):
    model = train_detector(str(real_store), str(tmp_path), create_settings(steps=120))
    assert evaluate(str(real_store), str(model), "test")["f1"] > 80


def test_ratio_selects_that_many_pairs_or_is_refused(real_store, synthetic_store, tmp_path):
    model = train_detector(real_store, tmp_path / "a", TINY_SETTINGS, synthetic=synthetic_store, ratio=2)
    assert read_detector_config(model).pairs.model_dump() == {"real": 12, "synthetic": 24}
    with pytest.raises(InputError, match="has 36 pairs, but ratio 4 needs 48"):
        train_detector(real_store, tmp_path / "b", TINY_SETTINGS, synthetic=synthetic_store, ratio=4)


def test_synthetic_store_made_from_held_out_scenes_is_refused(synthetic_store, tmp_path):
    source = write_binary_dataset(tmp_path / "source", size=128)
    for old_name, new_name in [("train", "previous-train"), ("test", "train"), ("previous-train", "test")]:
        (source / old_name).rename(source / new_name)
    swapped_store = ingest(source, tmp_path / "real", TINY_SETTINGS)
    with pytest.raises(InputError, match="generate the synthetic pairs again"):
        train_detector(swapped_store, tmp_path / "model", TINY_SETTINGS, synthetic=synthetic_store)
    assert not (tmp_path / "model").exists()


def test_training_keeps_best_weights_and_logs_curves(real_store, tmp_path):
    logged_curves = []
    settings = create_settings(steps=60, validations=6)
    model = train_detector(real_store, tmp_path, settings, log_curves=lambda _, curves: logged_curves.append(curves))
    steps, scores = zip(*read_detector_config(model).curves["val_f1"], strict=True)
    assert steps == (10, 20, 30, 40, 50, 60)
    assert evaluate(real_store, model)["f1"] == max(scores)
    assert [len(curves["loss"]) for curves in logged_curves] == [*steps, 60]


def test_training_starts_from_saved_weights(real_store, synthetic_store, tmp_path):
    initial = train_detector(synthetic_store, tmp_path / "initial", create_settings(steps=120))
    settings = create_settings(learning_rate=1e-5)
    fine_tuned = train_detector(real_store, tmp_path / "fine-tuned", settings, start=initial)
    from_scratch = train_detector(real_store, tmp_path / "from-scratch", settings)
    assert evaluate(real_store, fine_tuned)["f1"] > evaluate(real_store, from_scratch)["f1"] + 30
    saw_synthetic = [read_detector_config(model).saw_synthetic for model in (initial, fine_tuned, from_scratch)]
    assert saw_synthetic == [True, True, False]
    with pytest.raises(InputError, match="is a tiny detector"):
        train_detector(real_store, tmp_path / "other", create_settings(name="fc-ef"), start=initial)
    with pytest.raises(InputError, match="both an input and the output"):
        train_detector(real_store, initial, TINY_SETTINGS, start=initial, replace_stale=True)


def test_run_interrupted_in_second_phase_resumes_to_same_weights(real_store, tmp_path, monkeypatch):
    settings = create_settings(name="smdnet", steps=5, validations=0, smdnet={"layers": 4})
    batch_size = settings.detector.batch
    expected = read_detector_config(train_detector(real_store, tmp_path / "uninterrupted", settings))
    sample_example = MixedPairSampler.__call__
    call_count = 0

    def fail_in_fifth_step(sampler, rng):
        nonlocal call_count
        call_count += 1
        if call_count == 4 * batch_size + 1:
            raise ZeroDivisionError
        return sample_example(sampler, rng)

    monkeypatch.setattr(MixedPairSampler, "__call__", fail_in_fifth_step)
    with pytest.raises(ZeroDivisionError):
        train_detector(real_store, tmp_path / "resumed", settings)
    actual = read_detector_config(train_detector(real_store, tmp_path / "resumed", settings))
    assert call_count == 4 * batch_size + 1 + 2 * batch_size
    assert actual == expected


def test_rerun_repairs_damaged_weights_and_score_cache(real_store, tmp_path):
    model = train_detector(real_store, tmp_path, TINY_SETTINGS)
    validation_pairs = Store(real_store).get_split("val")
    expected = evaluate_cached(model, validation_pairs)
    for path in (model / "weights.safetensors", *model.glob("val-*.json")):
        path.write_bytes(path.read_bytes()[:20])
    train_detector(real_store, model, TINY_SETTINGS)
    assert evaluate_cached(model, validation_pairs) == expected


@pytest.mark.parametrize(("tile_count", "expected"), [(1, 700), (64, 700), (800, 2000), (7120, 4800), (10**6, 6000)])
def test_default_step_count_follows_amount_of_data(tile_count, expected):
    assert compute_default_step_count(tile_count * 256**2) == expected


def test_default_step_count_includes_pool_and_is_equal_across_ratios(
    real_store, synthetic_store, tmp_path, monkeypatch
):
    monkeypatch.setattr("cd_eval.train.compute_default_step_count", lambda pixel_count: pixel_count // 64**2)
    settings = create_settings(steps=None, validations=0)
    for ratio in (0, 3):
        model = train_detector(real_store, tmp_path / f"r{ratio}", settings, synthetic=synthetic_store, ratio=ratio)
        config = read_detector_config(model)
        assert config.detector.steps == config.curves["loss"][-1][0] == 12
    store = Store(real_store)
    store.index = store.index.replace({"split": {"test": "pool"}})
    assert resolve_detector_settings(settings, store).detector.steps == 12 + 8
    assert resolve_detector_settings(create_settings(steps=5), store).detector.steps == 5


@pytest.mark.parametrize(
    ("scores", "expected"), [([70], None), ([60, 70, 72], True), ([60, 70, 70.5], False), ([75, 60, 70], False)]
)
def test_is_still_improving_compares_last_validation_with_best(scores, expected):
    config = read_detector_config(RELEASED_DETECTOR).model_copy(update={"curves": {"val_f1": list(enumerate(scores))}})
    assert config.is_still_improving is expected


def test_legacy_config_is_migrated(tmp_path):
    model = shutil.copytree(RELEASED_DETECTOR, tmp_path / "model")
    legacy_record = {"bands": [3, 2, 1], "stretch": {"low": 7, "high": 3000}}
    write_json(model / "config.json", read_json(model / "config.json") | {"ingest": legacy_record})
    config = read_detector_config(model)
    assert (config.preprocessing.bands, config.preprocessing.value_range) == ((3, 2, 1), (7, 3000))
    assert (config.detector.scale, config.detector.jitter, config.detector.blur) == ((1, 1), 0.25, 0)


@pytest.mark.parametrize(
    ("stored_values", "requested_values"),
    [({}, {"steps": 100, "validations": 1}), ({"steps": 700, "validations": 2}, {})],
    ids=["explicit", "defaults"],
)
def test_legacy_detector_is_kept_unless_settings_differ(tmp_path, stored_values, requested_values):
    model = shutil.copytree(RELEASED_DETECTOR, tmp_path / "model")
    config, provenance = read_json(model / "config.json"), read_json(model / ".changebridge.json")
    config["detector"] |= stored_values
    provenance["identity"]["detector"] |= stored_values
    write_json(model / "config.json", config)
    write_json(model / ".changebridge.json", provenance)
    expected_weights = (model / "weights.safetensors").read_bytes()
    overrides = {"name": "tiny", "pretrained": False, "batch": 4, "crop": 32, "learning_rate": 4e-3}
    settings = Settings().with_overrides({"detector": overrides | requested_values, "detector.smdnet.pretraining": 0.6})
    for _ in range(2):
        train_detector(RELEASED_DIRECTORY / "real", model, settings, replace_stale=True)
        assert (model / "weights.safetensors").read_bytes() == expected_weights
    with pytest.raises(InputError, match=r"other settings or inputs \(.*detector\.blur"):
        train_detector(RELEASED_DIRECTORY / "real", model, settings.with_overrides({"detector.blur": 0.5}))


def test_paper_recipe_keeps_mild_augmentation():
    expected = {"steps": 40_000, "rotate": 0.5, "scale": (1, 1), "jitter": 0.25, "blur": 0, "validations": 10}
    assert load_settings("paper").detector.model_dump(include=set(expected)) == expected
