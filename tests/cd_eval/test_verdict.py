import shlex
from pathlib import Path

import pytest

from cd_eval.metrics.statistics import GainEstimate
from cd_eval.verdict import Outcome, RatioScores, Verdict, format_detect_command, read_verdict
from changebridge.errors import InputError
from changebridge.utils.filesystem import read_json, write_json

RELEASED_COMPARISON = Path(__file__).parents[1] / "released/format-1/comparison"


def create_scores(baseline_f1, mean, low, high):
    """Create the scores of ratios 0 and 2, with the given gain."""
    unused = dict.fromkeys(("precision", "recall", "iou", "oa"), 0.0) | {"f1_by_seed": []}
    return {
        0: RatioScores(f1=baseline_f1, gain=None, **unused),
        2: RatioScores(f1=baseline_f1 + mean, gain=GainEstimate(mean, low, high), **unused),
    }


def create_verdict(validation_scores, **fields):
    return Verdict(
        ratio=2 if validation_scores[2].gain.is_significant else 0,
        seeds=[0, 1, 2],
        scenes={"val": 4, "test": 4},
        interval_levels={"val": 0.9, "test": 0.95},
        val=validation_scores,
        settings={"detector": {"steps": 100}},
        **fields,
    )


@pytest.mark.parametrize(
    ("scores", "constant_f1", "expected_outcome", "expected_summary", "expected_recommendation"),
    [
        ((70, 5, 1, 9), 10, Outcome.GAIN, "from 70.0 to 75.0 (+5.0, 90% interval +1.0 to +9.0)", "with R = 2"),
        ((0, 60, 50, 70), 10, Outcome.GAIN, "from 0.0 to 60.0", "with R = 2"),
        ((70, 0.5, -0.9, 1.9), 10, Outcome.NO_GAIN, "excludes a gain of 2 F1 points", "--pool"),
        ((70, -6, -9, -3), 10, Outcome.NO_GAIN, "validation F1 is 70.0", "real pairs only"),
        ((70, 0.5, -1.1, 2.1), 10, Outcome.INSUFFICIENT_DATA, "90% interval -1.1 to +2.1", "verdict.seeds=5"),
        ((70, 5, None, None), 10, Outcome.INSUFFICIENT_DATA, "at least two seeds", "Label more"),
        ((0, 0, 0, 0), 10, Outcome.NOT_LEARNED, "best validation F1 at any ratio is 0.0", "detector.steps=400"),
        ((20, 7, 5, 9), 10, Outcome.NOT_LEARNED, "is 27.0", "detector.steps=400"),
        ((66, 0, 0, 0), 66, Outcome.NOT_LEARNED, "did not learn", "labels cover the changes"),
    ],
)
def test_verdict_classifies_and_explains_the_outcome(
    scores, constant_f1, expected_outcome, expected_summary, expected_recommendation
):
    verdict = create_verdict(create_scores(*scores), constant_f1=constant_f1)
    assert verdict.outcome is expected_outcome
    assert expected_summary in verdict.format_summary()
    assert expected_recommendation in " ".join(verdict.list_recommendations())


@pytest.mark.parametrize(("low", "high", "is_confirmed"), [(0.1, 9, True), (-0.1, 9, False), (None, None, False)])
def test_summary_states_whether_the_test_split_confirms_the_gain(low, high, is_confirmed):
    summary = create_verdict(create_scores(80, 3, 1, 5), test=create_scores(70, 5, low, high)).format_summary()
    assert "test F1 from 70.0 to 75.0 (+5.0" in summary
    assert ("95% interval" in summary) == (low is not None)
    assert ("does not confirm" in summary) != is_confirmed


@pytest.mark.parametrize("ratios", [[], [0, 2]])
def test_verdict_states_when_detectors_were_still_improving(ratios):
    verdict = create_verdict(create_scores(70, 0, -1, 1), still_improving=ratios)
    assert ("still improving when training ended (R = 0, 2)" in verdict.format_summary()) == bool(ratios)
    assert ("detector.steps=200" in " ".join(verdict.list_recommendations())) == bool(ratios)


def test_released_verdict_keeps_every_field_and_gets_its_interval_levels():
    verdict = read_verdict(str(RELEASED_COMPARISON))
    assert verdict.model_dump(mode="json").items() >= read_json(RELEASED_COMPARISON / "verdict.json").items()
    assert (verdict.detector, verdict.outcome) == ("r0-seed0", Outcome.INSUFFICIENT_DATA)
    assert verdict.format_interval_level("test") == "90%"


@pytest.mark.parametrize("field", ["settings", "seeds", "val", "scenes"])
def test_read_verdict_names_a_file_with_a_missing_field(tmp_path, field):
    document = read_json(RELEASED_COMPARISON / "verdict.json")
    del document[field]
    write_json(tmp_path / "verdict.json", document)
    with pytest.raises(InputError, match=r"verdict\.json: damaged"):
        read_verdict(tmp_path)


def test_detect_command_quotes_the_model_path():
    arguments = shlex.split(format_detect_command("my run; it's $HOME"))
    assert arguments[arguments.index("--model") + 1] == "my run; it's $HOME"
