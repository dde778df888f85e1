"""The profile that the experiment tests run, on the datasets that the `completed_experiment` fixture writes."""

from cd_eval.experiments.profile import Profile
from tests.builders import TINY_SETTINGS

TABLES = {
    "changebridge-2": {"datasets": ["boxes"], "detectors": ["tiny"]},
    "changebridge-4": {"datasets": ["boxes"], "detectors": ["tiny"]},
    "changebridge-5": {"datasets": ["boxes"], "detectors": ["tiny"], "cross": {"boxes": "other"}},
    "few-labels": {"datasets": ["boxes-2", "boxes"]},
}
SETTINGS = TINY_SETTINGS.with_overrides(
    {"method": "copy-paste", "ratios": [1, 2], "detector.steps": 4, "detector.validations": 0}
)


def create_profile_values(root, settings=(), **overrides):
    """Return the profile as it would be parsed from YAML, with its datasets in `root / "raw"`."""
    values = {
        "about": "Boxes | <b>procedural</b>",
        "data": str(root / "raw"),
        "settings": SETTINGS.with_overrides(dict(settings)).model_dump(mode="json"),
        "datasets": {
            "boxes": {"source": "boxes", "ratio": 1, "methods": ["copy-paste"]},
            "boxes-2": {"of": "boxes", "labelled": 2, "ratio": 1},
            "other": {"source": "other"},
        },
        "folders": {"External": {"saw": "=every label | 100%", "pairs": {"boxes": "external"}}},
        "tables": TABLES,
    }
    return values | overrides


def create_profile(root, settings=(), **overrides):
    return Profile.model_validate(create_profile_values(root, settings, **overrides))
