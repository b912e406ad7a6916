"""Hydra's overrides: writing a mapping of settings as a command line would have them, and masking their secrets."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from framework.errors import InputError
from framework.masking import MASK, masked, remember_secrets
from framework.settings.hints import unknown_key
from framework.settings.schema import holds_a_value, is_group

# This matches text that Hydra parses without quotes.
_WORD = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[a-zA-Z_/][\w/.:+-]*", re.ASCII)
_KEY = re.compile(r"[+~]*[\w./@-]+", re.ASCII)

OmegaConf.register_new_resolver("literal", lambda text: yaml.safe_load(unquote(text)), replace=True)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_overrides(settings: Mapping[str, Any], *, interpolates: bool = False) -> list[str]:
    """Return an override for each setting of a mapping, which may be nested, have dotted keys, or both.

    `${...}` in a text is left for OmegaConf to resolve only if `interpolates` is set.
    """
    overrides: dict[str, str] = {}
    for key, value in _leaves(settings, ""):
        if not _KEY.fullmatch(key):
            raise InputError(unknown_key(key))
        if key in overrides:
            raise InputError(f"{key} is given twice.")
        remember_secrets(value := _plain(value, key), key)
        overrides[key] = f"{key}={written(value, interpolates=interpolates)}"
    # a dict has to come before its entries
    return [overrides[key] for key in sorted(overrides, key=lambda key: key.count("."))]


def written(value: Any, *, interpolates: bool = True) -> str:
    """Return a value in Hydra's syntax."""
    if isinstance(value, list):
        return f"[{','.join(written(item, interpolates=interpolates) for item in value)}]"
    if isinstance(value, dict):
        if not all(isinstance(key, str) and _WORD.fullmatch(key) and ":" not in key for key in value):
            return _literal(value)  # Hydra cannot quote keys
        return f"{{{','.join(f'{key}:{written(item, interpolates=interpolates)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if not interpolates and ("${" in value or value.lstrip("\\") == "???"):
        return _literal(value)
    mark = Quote.double if "'" in value and '"' not in value else Quote.single
    return value if _WORD.fullmatch(value) else QuotedString(value, mark).with_quotes()


def _literal(value: Any) -> str:
    """Return an interpolation that resolves to exactly this value, whatever characters it holds."""
    text = yaml.safe_dump(value, default_style='"', default_flow_style=True, sort_keys=False, width=math.inf)
    return written(f"${{literal:{quote(text.strip(), safe='').replace('~', '%7E')}}}")


def _leaves(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not holds_a_value(key):
            yield from _leaves(value, f"{key}.") if value or is_group(key) else [(key, value)]
        elif not (value is None and is_group(key)):  # in YAML, a heading with nothing below it
            yield key, value


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(item, key) for name, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _plain(value.tolist(), key)
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))
    if isinstance(value, Sequence):
        return [_plain(item, key) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    hint = " Pass a reward as reward=, a callback in callbacks=, and name other code as file.py:name." * callable(value)
    raise InputError(
        f"{key} holds a value of type {type(value).__name__}. Settings are text, numbers, lists and dicts.{hint}"
    )


def _key_and_values(override: str) -> tuple[str, list[Any]]:
    """Return an override's key and values, of which a sweep has several. An unparsable value is returned as text."""
    parse = OverridesParser.create().parse_override
    key, _, text = override.partition("=")
    try:
        parsed = parse(override)
        choices = parsed.sweep_string_iterator() if parsed.is_sweep_override() else [text]
        return parsed.key_or_group, [parse(f"key={choice}").value() for choice in choices]
    except HydraException:
        return key.lstrip("+~"), [text]


def remember_secrets_of(overrides: Iterable[str]) -> None:
    for key, values in map(_key_and_values, overrides):
        remember_secrets(values, key)


def masked_override(text: str) -> str:
    """Return the override, with its whole value replaced by MASK if that holds a secret."""
    key, values = _key_and_values(text)
    return text if masked(values, key) == values else f"{text.partition('=')[0]}={MASK}"
