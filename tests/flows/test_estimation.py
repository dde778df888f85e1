import logging

import pytest

from changebridge.data.store import Store
from changebridge_flows import estimation
from tests.builders import TINY_SETTINGS


@pytest.fixture
def one_second_calls(monkeypatch):
    """Runs each timed function once, and reports one second."""

    def call_once(function):
        function()
        return 1.0

    monkeypatch.setattr(estimation, "_measure_call_seconds", call_once)
    monkeypatch.setattr(estimation, "SAMPLING_SECONDS_PER_EXAMPLE", 0)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(59, "under 1 min"), (420, "about 7 min"), (2580, "about 45 min"), (11000, "about 3 h"), (9e5, "about 10 days")],
)
def test_format_duration(seconds, expected):
    assert estimation.format_duration(seconds) == expected


@pytest.mark.parametrize("store_fixture", ["real_store", "semantic_store", "caption_store"])
def test_generator_estimate_is_step_count_times_step_duration(store_fixture, request, one_second_calls):
    store = Store(request.getfixturevalue(store_fixture))
    settings = TINY_SETTINGS.with_overrides({"bridge.steps": 500, "scout.steps": 200})
    training_seconds, _ = estimation.estimate_generator_seconds(store, settings, pool_count=0)
    assert training_seconds == pytest.approx(700 if store_fixture == "real_store" else 500)


def test_segmenter_estimate_is_step_count_times_step_duration(semantic_store, one_second_calls):
    settings = TINY_SETTINGS.with_overrides({"quality.segmenter_steps": 300})
    assert estimation.estimate_segmenter_seconds(Store(semantic_store), settings) == pytest.approx(300)


def test_augment_estimate_counts_every_detector(real_store, tmp_path, one_second_calls, caplog):
    overrides = {"method": "copy-paste", "ratios": [1, 2], "verdict.seeds": 2, "detector.steps": 3600}
    with caplog.at_level(logging.INFO):
        estimation.log_augment_estimate(real_store, tmp_path, TINY_SETTINGS.with_overrides(overrides), None)
    assert caplog.messages == ["Estimated time: about 6 h (generate under 1 min, compare about 6 h)"]
