"""Users' own detectors, named by a reference of the form `package.module:ClassName`.

Importing a module runs its code, and a model directory may come from anyone. A reference in a saved model is
therefore imported only if the user has passed the same reference before, and it still resolves to the same location.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cd_eval.detectors.base import Detector
from changebridge.errors import InputError
from changebridge.utils.cache import get_cache_directory
from changebridge.utils.filesystem import hash_json


def is_class_reference(name: str) -> bool:
    """Return whether a detector name has the form `module:ClassName`, as opposed to a built-in name."""
    return ":" in name


@contextmanager
def _search_working_directory() -> Iterator[None]:
    """Append the working directory to `sys.path`, where a console script does not put it."""
    directory = str(Path.cwd())
    sys.path.append(directory)
    try:
        yield
    finally:
        sys.path.remove(directory)


def _get_trust_marker(reference: str) -> Path:
    """Return the marker file of `reference` and the location of its top-level package. Nothing is imported."""
    package_name = reference.partition(":")[0].partition(".")[0]
    locations = []
    with _search_working_directory(), suppress(ValueError):  # `__main__` may have no spec.
        if spec := importlib.util.find_spec(package_name):
            locations = [str(spec.origin), *sorted(set(spec.submodule_search_locations or ()))]
    return get_cache_directory("trusted-detectors") / hash_json([reference, locations])


def _is_detector_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Detector) and value.forward is not Detector.forward


def import_detector_class(reference: str) -> type[Detector]:
    """Import the class that the user named, and record that saved models may refer to it.

    Raises:
        InputError: The module is not importable, or the class is not a `Detector` that can be built.
    """
    module_name, _, class_name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), class_name)):
        raise InputError(f"detector {reference!r}: expected the form package.module:ClassName")
    try:
        with _search_working_directory():
            module = importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(f"detector {reference!r}: {error}; install it, or run from its directory") from error
    if not hasattr(module, class_name):
        raise InputError(f"detector {reference!r}: module {module_name} does not define {class_name}")
    detector_class = getattr(module, class_name)
    if not _is_detector_class(detector_class):
        raise InputError(f"detector {reference!r}: expected a subclass of cd_eval.Detector that implements forward")
    if detector_class.from_settings.__func__ is Detector.from_settings.__func__:  # type: ignore[attr-defined]
        try:
            inspect.signature(detector_class).bind()
        except TypeError as error:
            raise InputError(f"detector {reference!r}: {error}; give it a default, or override from_settings") from None
    _get_trust_marker(reference).touch()
    return detector_class


def check_detector_is_trusted(name: str, model_directory: Path) -> None:
    """Raise `InputError` if building the detector `name` would import a module that the user has not named."""
    if not is_class_reference(name):
        return
    module_name, _, class_name = name.partition(":")
    # `getattr_static` does not trigger the lazy imports of a module's `__getattr__`.
    imported_value = inspect.getattr_static(sys.modules.get(module_name), class_name, None)
    if not _is_detector_class(imported_value) and not _get_trust_marker(name).exists():
        raise InputError(
            f"{model_directory}: needs the custom detector {name!r}, and importing it would run its code; "
            "if you trust it, pass that name as --detector once (in Python, import its module first)"
        )
