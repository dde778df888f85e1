"""The settings models, and `load_settings`."""

from changebridge.settings.base import SettingsModel
from changebridge.settings.detector import DetectorSettings, SMDNetSettings
from changebridge.settings.evaluation import QualitySettings, VerdictSettings
from changebridge.settings.generator import (
    BridgeSettings,
    Control,
    PseudoLabelerSettings,
    SynthesisSettings,
)
from changebridge.settings.ingest import IngestSettings
from changebridge.settings.loading import Settings, flatten_keys, load_settings, parse_yaml
from changebridge.settings.methods import Method
from changebridge.settings.recipes import DETECTOR_RECIPES, RECIPES

__all__ = [
    "DETECTOR_RECIPES",
    "RECIPES",
    "BridgeSettings",
    "Control",
    "DetectorSettings",
    "IngestSettings",
    "Method",
    "PseudoLabelerSettings",
    "QualitySettings",
    "SMDNetSettings",
    "Settings",
    "SettingsModel",
    "SynthesisSettings",
    "VerdictSettings",
    "flatten_keys",
    "load_settings",
    "parse_yaml",
]
