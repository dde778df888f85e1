"""Change detectors: the base class, and the registry of the names that `--detector` accepts."""

from cd_eval.detectors.base import Detector
from cd_eval.detectors.registry import DetectorSpec, build_detector, get_detector_spec, list_detectors

__all__ = ["Detector", "DetectorSpec", "build_detector", "get_detector_spec", "list_detectors"]
