"""The registry of synthesis methods. It is in `settings` because validation and `cd_eval` cannot import `synthesis`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator


@dataclass(frozen=True)
class MethodSpec:
    """How one value of `Settings.method` trains and generates.

    Attributes:
        is_trainable: Whether `train` produces a generator for the method, and `generate` accepts one.
        uses_bridge: Whether a bridge renders the composites. Otherwise they are stored as composed.
        adds_objects: Whether it generates changes. Otherwise it only labels base pairs, and nothing is filtered.
        bridge_start: The value of `bridge.start` that the method requires, if any.
        compositors: By control, the name in `synthesis.composition.registry` that replaces the control's compositor.
        control_fallbacks: By unsupported control, the control that the method uses instead.
    """

    is_trainable: bool = False
    uses_bridge: bool = False
    adds_objects: bool = True
    bridge_start: str | None = None
    compositors: Mapping[str, str] = field(default_factory=dict)
    control_fallbacks: Mapping[str, str] = field(default_factory=dict)

    @property
    def supports_classes(self) -> bool:
        """Whether pairs generated from a store with class maps have class maps too."""
        return "semantic" not in self.control_fallbacks


METHOD_SPECS = {
    "bridge": MethodSpec(is_trainable=True, uses_bridge=True),
    "noise-to-image": MethodSpec(is_trainable=True, uses_bridge=True, bridge_start="noise"),
    "composed": MethodSpec(is_trainable=True),
    "pseudo-label": MethodSpec(
        is_trainable=True,
        adds_objects=False,
        compositors={"layout": "pseudo-label"},
        control_fallbacks={"semantic": "layout"},
    ),
    "copy-paste": MethodSpec(compositors={"layout": "copy-paste"}),
    "inpainting": MethodSpec(compositors={"layout": "inpainting"}, control_fallbacks={"semantic": "layout"}),
}


def _validate_method(name: str) -> str:
    if name not in METHOD_SPECS:
        raise ValueError(f"unknown method {name!r}; expected one of {', '.join(METHOD_SPECS)}")
    return name


Method = Annotated[str, AfterValidator(_validate_method)]
