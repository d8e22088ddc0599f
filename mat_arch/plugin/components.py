"""Checking the sections that name a component, such as a loss or an optimizer, against that component's own code."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from mat_arch.errors import InputError
from mat_arch.plugin.option_files import Options
from mat_arch.plugin.schema import REQUIRED, TEXT, check_names, checked, nearest


def component(where: str, name: Any, choices: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The choice called `name`. `where` is the key that named it."""
    name = checked(where, TEXT(REQUIRED), name)
    found = choices.get(name) or choices.get(f"{name}_basicsr")  # As BasicSR's registries look it up.
    if found is None:
        raise InputError(f"{where} is {name!r}, which does not exist. {nearest(name, choices)}")
    return found


def check_component(
    where: str, section: Options, choices: Mapping[str, Callable[..., Any]], supplied: Collection[str] = ()
) -> Callable[..., Any]:
    """Check a section's keys against the parameters of its `type`, which is returned. `supplied` are not the user's."""
    found = component(f"{where}.type", section.get("type"), choices)
    parameters = inspect.signature(found).parameters.values()
    named = {
        each.name: each.default
        for each in parameters
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and each.name not in supplied
    }
    for key in [key for key, value in section.items() if value is None and key not in named]:
        del section[key]  # A null takes back a key of another type, from `base` or under `--force_yml`.
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters)
    check_names(f"{where}.", section, {"type", "better", *named} if "img" in supplied else {"type", *named}, open_ended)
    for key, default in named.items():
        if default is inspect.Parameter.empty and section.get(key) is None:
            raise InputError(f"{where}.{key} is missing, and {section['type']} needs it. Add it.")
        if isinstance(section.get(key), str) and isinstance(default, int | float):
            kind = "true or false" if isinstance(default, bool) else "a number"
            raise InputError(f"{where}.{key} is {section[key]!r}. Make it {kind}.")
    return found


def keys_read_by(reader: Any) -> set[str]:
    """The words in quotes in the source of a model or dataset class: its option keys are among them."""
    bases = [
        base for base in inspect.getmro(reader) if not base.__module__.startswith(("builtins", "typing", "torch."))
    ]
    source = "".join(Path(inspect.getfile(base)).read_text("utf-8") for base in bases)
    return set(re.findall(r"""['"](\w+)['"]""", source))


def built(where: str, build: Callable[[], Any]) -> Any:
    """The result of `build`, whose objections are then the user's to mend."""
    try:
        return build()
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AssertionError, RuntimeError) as error:
        raise InputError(f"{where}: {error}") from None
