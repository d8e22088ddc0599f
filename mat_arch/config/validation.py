"""Validating a section of options with pydantic, and turning its errors into messages that name the key and the fix."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from mat_arch.errors import InputError

Options = dict[str, Any]


class Section(BaseModel):
    """A section of an option file. A null leaves a key at its default, and an unknown key is an error."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            raise PydanticCustomError("rule", "a section of indented `key: value` lines")
        unknown = [key for key in values if key not in cls.model_fields]
        if unknown and not (info.context or {}).get("allow_unknown"):
            raise PydanticCustomError("unknown", "", {"key": unknown[0], "known": list(cls.model_fields)})
        return {key: value for key, value in values.items() if value is not None or key in unknown}

    def to_options(self) -> Options:
        """Return the section as a dictionary, without the known keys that have no value."""
        values = {key: value for key, value in self if value is not None or key not in type(self).model_fields}
        return {key: value.to_options() if isinstance(value, Section) else value for key, value in values.items()}


def rule(text: str, holds: Callable[[Any], Any] = lambda value: True) -> WrapValidator:
    """Return a validator that answers any mistake in a value with "Make it `text`". `holds` is a further condition."""

    def check(value: Any, convert: Callable[[Any], Any]) -> Any:
        try:
            converted = convert(value)
            if holds(converted) and (isinstance(converted, bool) or not isinstance(value, bool)):  # `yes` is not 1.
                return converted
        except ValidationError:
            pass
        raise PydanticCustomError("rule", text)

    return WrapValidator(check)


def validate[AnySection: Section](
    schema: type[AnySection], values: Any, where: str = "", homes: Options | None = None, **context: Any
) -> AnySection:
    """Validate `values`, the section named `where`, and raise InputError for the first mistake.

    `homes` maps keys to the places where they belong, for the message about a misplaced one.
    """
    try:
        return schema.model_validate(values, context=context)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "unknown")
    name, details = ".".join(filter(None, [where, *map(str, first["loc"])])), first.get("ctx", {})
    if first["type"] == "unknown":
        prefix, home = name and f"{name}.", (homes or {}).get(details["key"])
        hint = f"Did you mean {home}?" if home else suggest(details["key"], details["known"], prefix)
        raise InputError(f"{prefix}{details['key']} is not a known key. {hint}")
    if first["type"] == "missing":
        raise InputError(f"{name} is missing. Add it.")
    if first["type"] == "rule":
        raise InputError(f"{name} is {first['input']!r}. Make it {first['msg']}.")
    raise InputError(f"{name}{details.get('error') or ': ' + first['msg']}")


def suggest(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return a sentence that offers the closest of `known`, or all of them if none is close."""
    by_lower = {each.lower(): each for each in known}
    if matches := get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5):
        return f"Did you mean {prefix}{by_lower[matches[0]]}?"
    return f"Use one of {', '.join(sorted(known))}." if known else "Remove it."
