"""Reading option files and `--force_yml`. Neither runs code, and neither needs torch or BasicSR."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from mat_arch.config.validation import Options
from mat_arch.errors import InputError

_TAG = "tag:yaml.org,2002:"
_TEXT_KEYS = ("name", "suffix", "dataroot_gt", "dataroot_lq", "project", "resume_id")  # Even if they look like 007.


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """A number or a truth value is one in quotes too."""
        unquoted = super().resolve(kind, value, (True, False))
        if unquoted.removeprefix(_TAG) in ("int", "float", "bool"):
            return unquoted
        return super().resolve(kind, value, implicit)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:  # YAML would keep the later one without a word.
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
            if key.value in _TEXT_KEYS and isinstance(value, yaml.ScalarNode) and value.tag != f"{_TAG}null":
                value.tag = f"{_TAG}str"
        return node


# YAML 1.1 takes 5e-4, 2.5e5 and None for text.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), "+-.0123456789")
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), "N")


def read_options(path: Path, overrides: Iterable[str] = ()) -> Options:
    """The options in a file, over those of the file that its `base` names and under `overrides` (`a:b=value`)."""
    opt = _read(path, ())
    for override in overrides:
        _override(opt, override)
    return opt


def _read(path: Path, heirs: tuple[Path, ...]) -> Options:
    if not path.is_file():
        cure = f"Correct `base` in {heirs[-1]}." if heirs else "`python -m mat_arch.prepare options OUT` writes ours."
        raise InputError(f"{path}: no such option file. {cure}")
    if any(path.samefile(heir) for heir in heirs):
        raise InputError(f"{heirs[-1]}: its `base` leads back to itself. Name another file.")
    opt = _parse(path.read_bytes(), str(path))
    if not isinstance(opt, dict):
        raise InputError(f"{path}: holds no `key: value` lines. Give an option file, such as those under options/.")
    base = opt.pop("base", None)
    return opt if base is None else _merged(_read(path.parent / Path(str(base)).expanduser(), (*heirs, path)), opt)


def _parse(text: bytes | str, source: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        cure = "Write plain YAML, with ordinary spaces and no tabs or non-breaking ones."
        raise InputError(f"{source}{line}: {error.problem}. {cure}") from None
    except yaml.YAMLError:
        raise InputError(f"{source}: is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, RecursionError) as error:
        raise InputError(f"{source}: a value does not fit its tag or holds itself ({error}). Correct it.") from None


def _unshared(value: Any) -> Any:
    """A copy in which YAML's aliases are objects of their own, so that changing one leaves the others."""
    if isinstance(value, dict):
        return {str(key): _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _merged(base: Options, opt: Options) -> Options:
    merged = dict(base)
    for key, value in opt.items():
        old = base.get(key)
        inherits = isinstance(old, dict) and isinstance(value, dict)
        if inherits and key in ("optim_g", "scheduler", "pixel_opt"):  # Another type has other keys.
            inherits = value.get("type", base[key].get("type")) == base[key].get("type")
        merged[key] = _merged(base[key], value) if inherits else value
    return merged


def _override(opt: Options, override: str) -> None:
    source = f"--force_yml {override}"
    keys, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise InputError(f"{source}: has no `=`. Write it like train:total_iter=1000, in quotes if it has spaces.")
    *sections, key = re.split("[:.]", keys)
    for section in sections:
        if opt.get(section) is None:
            opt[section] = {}
        opt = opt[section]
        if not isinstance(opt, dict):
            raise InputError(f"{source}: `{section}` is a value, with no keys below it. Give it a whole new value.")
    if text.lower() in ("none", "null", "~", "") and (key, text) != ("reduction", "none"):
        opt[key] = None
    elif key not in _TEXT_KEYS and re.fullmatch(r"[\['\"!].*|\{.+\}|[-+.\w]+", text) and text != "-":
        opt[key] = _parse(text, source)
    else:  # Such as a path, in which # and : mean nothing.
        opt[key] = text
