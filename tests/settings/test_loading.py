import pytest

from changebridge import InputError, load_settings


def test_later_sources_override_earlier_ones(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("settings: {recipe: demo, seed: 2, detector: {batch: 3, steps: 3}}")
    inherited = {"seed": 1, "bridge.batch": 1}
    settings = load_settings(
        None, str(path), ["detector.batch=4", "detector.steps=4"], {"detector.steps": 5}, inherited
    )
    assert settings.detector.name == "tiny"
    assert (settings.bridge.batch, settings.seed, settings.detector.batch, settings.detector.steps) == (1, 2, 4, 5)


@pytest.mark.parametrize(
    ("assignment", "expected_message"),
    [
        ("detector.stepz=1", "unknown setting 'detector.stepz'"),
        ("seed.value=1", "unknown setting 'seed.value'"),
        ("seed=-1", "setting seed:"),
        ("ratios=[]", "setting ratios:"),
        ("seed", "expected name=value"),
        ("seed=[", "not valid YAML"),
    ],
)
def test_invalid_assignment_is_named(assignment, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_settings(assignments=[assignment])


@pytest.mark.parametrize(
    ("ratios", "available_ratio", "expected"),
    [(None, 1, (1, 2, 3)), (None, 3, (1, 2, 3)), (None, 4, (4,)), ([2], 9, (2,))],
)
def test_resolve_ratios_prefers_explicit_ratios(ratios, available_ratio, expected):
    assert load_settings(changes={"ratios": ratios}).resolve_ratios(available_ratio) == expected
