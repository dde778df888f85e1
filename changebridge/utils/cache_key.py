"""Cache keys: the settings and inputs that an output depends on. Values are JSON values or pydantic models."""

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python


def list_differences(stored: Any, current: Any, *, allow_previous_defaults: bool = False, name: str = "") -> list[str]:
    """List the dotted names of the entries in which two cache keys differ.

    Args:
        stored: The JSON form of an existing output's cache key.
        current: Today's cache key. Where it holds a model, the stored section is parsed by that model's class, so
            that a field added since takes its default.
        allow_previous_defaults: Accept a field that is at its default today, and was stored at its value in
            `SettingsModel.previous_defaults`.
        name: The prefix of the returned names.
    """
    if isinstance(current, BaseModel) and isinstance(stored, dict):
        try:
            entries = _pair_model_fields(stored, current, allow_previous_defaults)
        except ValidationError:
            return [name]
    elif isinstance(current, dict) and isinstance(stored, dict):
        entries = {key: (stored.get(key), current.get(key)) for key in stored | current}
    else:
        return [] if stored == to_jsonable_python(current) else [name]
    differences = []
    for key, values in entries.items():
        entry_name = f"{name}.{key}" if name else key
        differences += list_differences(*values, allow_previous_defaults=allow_previous_defaults, name=entry_name)
    return differences


def _pair_model_fields(
    stored: dict[str, Any], current: BaseModel, allow_previous_defaults: bool
) -> dict[str, tuple[Any, Any]]:
    """Map the name of each field to be compared to its stored JSON value and its current value."""
    model_class = type(current)
    previous_defaults = getattr(model_class, "previous_defaults", {}) if allow_previous_defaults else {}
    parsed = model_class.model_validate(previous_defaults | stored, extra="ignore").model_dump(mode="json")
    entries = {}
    for name, field in model_class.model_fields.items():
        current_value = getattr(current, name)
        if isinstance(current_value, BaseModel):
            entries[name] = (stored.get(name, {}), current_value)
            continue
        was_default = name in previous_defaults and parsed[name] == to_jsonable_python(previous_defaults[name])
        if not (was_default and current_value == field.get_default(call_default_factory=True)):
            entries[name] = (parsed[name], current_value)
    return entries
