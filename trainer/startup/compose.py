"""Turning Hydra overrides into checked settings."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from framework.errors import InputError, suggest
from framework.masking import MASK, masked_keys, remember_secrets
from framework.settings.checks import parse_settings
from framework.settings.deprecated import CURRENT, DEPRECATED, respell
from framework.settings.hints import not_a_single_setting, unknown_key
from framework.settings.schema import FREE_FORM, Settings, is_group, is_setting
from trainer.monitor.display import shown
from trainer.overrides import masked_override, remember_secrets_of
from trainer.verl.translate import translate

_TRAINER = Path(__file__).resolve().parents[1]
# A wheel has the folder inside the package, and a clone has it at the top.
CONFIG_DIR = _TRAINER / "config" if (_TRAINER / "config").is_dir() else _TRAINER.parent / "config"


def _x10_with_lora(lr: float, *, _root_: DictConfig) -> float:
    """Return the learning rate, multiplied by ten with LoRA, since adapters learn best at about ten times the rate."""
    is_on = any(OmegaConf.select(_root_, f"model.lora.{name}") for name in ("rank", "path"))
    return float(f"{10 * lr:.12g}") if is_on else lr


OmegaConf.register_new_resolver("x10_with_lora", _x10_with_lora, replace=True)
OmegaConf.register_new_resolver("fifth_of", lambda count: count // 5 if isinstance(count, int) else 0, replace=True)


def checked_override(text: str) -> str:
    """Return an override after checking that it names a setting. A key that the user chooses gets Hydra's `++`."""
    if "=" not in text and not text.startswith("~"):
        raise InputError(f"{text!r} is not key=value. See --help.")
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException:
        key = text.partition("=")[0]
        raise InputError(
            f"Hydra cannot parse {text!r}. Text with punctuation needs two pairs of quotes: \"{key}='some, text'\"."
        ) from None
    key = override.key_or_group
    value = text.partition("=")[2]
    if key == "recipe" and value.endswith((".yaml", ".yml")) and Path(value).expanduser().is_file():
        raise InputError(f"recipe= takes a name. To read a file of settings, give --config {value}.")
    if is_group(key) and value and not (override.is_add() or "{" in value):
        raise InputError(not_a_single_setting(key))
    if override.is_delete() and key in (*DEPRECATED, "reward.functions"):  # Hydra cannot delete a key that is null
        return f"++{key}=null"
    if f"{key}.".startswith(FREE_FORM) or key in DEPRECATED:
        return text if text.startswith(("+", "~")) else f"++{text}"
    may_be_a_config_group = "." not in key and override.is_add()  # the group may be in a --config-dir
    if not (is_setting(key) or may_be_a_config_group):
        raise InputError(unknown_key(key))
    return text


def _refuse_keys_in_a_list(overrides: Sequence[str]) -> None:
    bare = [text.lstrip("+") for text in overrides]
    if all(any(text.startswith(start) for text in bare) for start in ("reward.functions=[", "reward.functions.")):
        raise InputError(
            "reward.functions is a list, so its entries have no keys yet. Give a weight inside it: "
            "[math,{function:format,weight:0.2}]."
        )


def in_our_words(overrides: Sequence[str], *, shows_them: bool = False) -> tuple[list[str], bool]:
    """Translate verl's keys and print notes on that. Return the checked overrides, and whether they only validate."""
    remember_secrets_of(overrides)
    translation = translate(overrides)
    checked = [checked_override(text) for text in translation.overrides]
    _refuse_keys_in_a_list(checked)
    if shows_them and translation.overrides != list(overrides):
        translation.notes.append(f"In Windlass's words: {shlex.join(map(masked_override, translation.overrides))}")
    if not shows_them:
        translation.require_no_run_of_verls()
    for note in translation.notes:
        print(shown(note), file=sys.stderr)
    return checked, translation.only_validates


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        name, options = (error.missing_cfg_file or "").rpartition("/")[2], error.options or []
        choices = f" The choices are {', '.join(options)}.{suggest(name, options)}" if options else ""
        hint = choices or " To read a plain file of settings, give --config FILE."
        raise InputError(f"There is no config called {error.missing_cfg_file}.{hint}") from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise InputError(f"{error}\n{error.__cause__ or ''}".strip()) from None


def resolved_tree(config: DictConfig, command: str | None) -> dict[str, Any]:
    """Return the composed settings as plain values, which are not yet checked."""
    with config_errors():
        tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    remember_secrets(tree)
    if keys := list(masked_keys(tree)):
        raise InputError(f"{', '.join(keys)}: {MASK} stands for a secret that was not stored. Give the real value.")
    if isinstance(tree.get("recipe"), dict):
        raise InputError("The recipe's file has to begin with the line `# @package _global_`. Or pass it as --config.")
    for key in respell(tree):
        stream = sys.stdout if command in (None, "train") else sys.stderr  # the other commands may print JSON
        print(f"Warning: {key} is deprecated. Use {CURRENT}.", file=stream)
    return tree


def settings_from(config: DictConfig, command: str | None = None) -> Settings:
    return parse_settings(resolved_tree(config, command), command)


@contextmanager
def _our_hydra() -> Iterator[None]:
    """Initialise Hydra with our configs. Hydra's state is global, so the caller's is saved and then restored."""
    theirs, base, name = (
        GlobalHydra.instance().hydra,
        VersionBase.instance().version_base,
        JobRuntime().conf.get("name"),
    )
    GlobalHydra.instance().clear()
    # Hydra would use a stored entry with the name of one of our config files as that file's schema.
    store = ConfigStore.instance().repo
    schemas: dict[str, Any] = {key: store.pop(key) for key in ("config.yaml", "recipe") if key in store}
    try:
        with config_errors(), hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra, VersionBase.instance().version_base = theirs, base
        JobRuntime().set("name", name)
        store.update(schemas)


def composed_tree(overrides: Sequence[str], command: str | None, *, cleared: Sequence[str] = ()) -> dict[str, Any]:
    """Compose the settings without checking their values. The `cleared` keys are null unless the overrides set them."""
    checked, only_validates = in_our_words(overrides)
    if only_validates and command != "eval":
        raise InputError("trainer.val_only=True is the `eval` command, or windlass.evaluate.")
    with _our_hydra():
        return resolved_tree(hydra.compose("config", [*(f"{key}=null" for key in cleared), *checked]), command)


def compose(overrides: Sequence[str], command: str | None = None) -> Settings:
    return parse_settings(composed_tree(overrides, command), command)


def restored(stored: dict[str, Any], overrides: Sequence[str]) -> Settings:
    """Return a run's stored settings with changes to `model.*`. Missing and masked ones get their defaults."""
    for text in overrides:
        if not checked_override(text).startswith(("model.path=", "model.revision=", "model.export_dtype=")):
            raise InputError(
                f"{text}: export takes only model.path, model.revision, model.export_dtype and "
                "model.trust_remote_code=true."
            )
    with _our_hydra():
        defaults: Any = OmegaConf.to_container(hydra.compose("config"), resolve=True)
        given = hydra.compose("config", list(overrides)).model
        changes = {name: given[name] for text in overrides for name in [text.partition("=")[0].removeprefix("model.")]}
    if "path" in changes:
        changes.setdefault("revision", None)  # the stored revision belongs to the stored path
    respell(tree := _overlaid(_overlaid(defaults, _without_masks(stored)), {"model": changes}))
    return parse_settings(tree, "export")


def _without_masks(tree: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in tree.items() if isinstance(value, dict) or MASK not in str(value)}
    return {key: _without_masks(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Merge two trees. OmegaConf's merge would take `${` in a stored text for an interpolation."""
    both = {key for key, value in above.items() if isinstance(value, dict) and isinstance(below.get(key), dict)}
    return below | above | {key: _overlaid(below[key], above[key]) for key in both}
