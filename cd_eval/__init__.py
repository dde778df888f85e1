"""Evaluates pairs by the detectors that they train, and by their image quality.

The public API is imported lazily, so `import cd_eval` does not import PyTorch.
"""

import inspect
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cd_eval.compare import compare
    from cd_eval.detect import detect
    from cd_eval.detectors import Detector, list_detectors
    from cd_eval.evaluate import evaluate
    from cd_eval.inference import load_detector
    from cd_eval.quality import quality
    from cd_eval.report import report
    from cd_eval.score import score
    from cd_eval.train import train_detector

__all__ = [
    "Detector",
    "compare",
    "detect",
    "evaluate",
    "list_detectors",
    "load_detector",
    "quality",
    "report",
    "score",
    "train_detector",
]

# The remaining exports are stage functions, each in a submodule of the same name.
_MODULE_BY_EXPORT = {
    "Detector": "detectors",
    "list_detectors": "detectors",
    "load_detector": "inference",
    "train_detector": "train",
}


class _StageModule(ModuleType):
    """A submodule that calls its stage function, so `cd_eval.detect(...)` and `cd_eval.detect.detect(...)` agree."""

    def _get_stage(self) -> Any:
        return getattr(self, self.__name__.rpartition(".")[2])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_stage()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.__name__,)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._get_stage())


class _Package(ModuleType):
    """Importing a submodule binds it here, which would otherwise hide the exported function of the same name."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in __all__ and isinstance(value, ModuleType):
            value.__class__ = _StageModule
        super().__setattr__(name, value)


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_EXPORT:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


sys.modules[__name__].__class__ = _Package
