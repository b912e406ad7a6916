"""Dividing the arguments of a command that takes settings into overrides, a config file and Hydra's flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from framework.errors import InputError
from framework.settings.hints import hint_for
from framework.settings.schema import is_setting
from trainer.startup.compose import CONFIG_DIR
from trainer.startup.config_file import ConfigFile
from trainer.verl.translate import STOCK_CONFIGS

# Hydra's flags have to be known here, to tell their values from overrides. Hydra checks the values.
_SWITCHES = ("--multirun -m", "--run -r", "--resolve", "--hydra-help", "--shell-completion -sc")
_WITH_A_VALUE = ("--cfg -c", "--package -p", "--config-path -cp", "--config-name -cn", "--config-dir -cd")
_ENDINGS = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Flags:
    overrides: list[str]  # including those from the config file
    file: ConfigFile | None
    of_hydra: dict[str, str | bool]  # Hydra's flags, by their long names

    def for_hydra(self) -> list[str]:
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in self.of_hydra.items()]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def parse_flags(arguments: Sequence[str]) -> Flags:
    parser = _Parser(add_help=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--config", action="append", default=[])
    parser.add_argument("--info", "-i", nargs="?", const="all")
    for names in _SWITCHES:
        parser.add_argument(*names.split(), action="store_true")
    for names in (*_WITH_A_VALUE, "--experimental-rerun"):
        parser.add_argument(*names.split())
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        key = flag.lstrip("-").replace("-", "_")
        hint = f" Write {key}=VALUE." if is_setting(key) else hint_for(key)
        raise InputError(f"{flag} is not a flag. Settings are key=value; see --help.{hint}")
    flags = {name.replace("_", "-"): value for name, value in vars(parsed).items() if value}
    words = flags.pop("words", [])
    names = flags.pop("config", []) + [word for word in words if "=" not in word and word.endswith(_ENDINGS)]
    overrides = [word for word in words if word not in names]
    files = [*map(ConfigFile, names), *_take_plain_config(flags, overrides)]
    if len(files) > 1:
        raise InputError(f"{files[0].name} and {files[1].name} are both given. Give one file of settings.")
    return Flags(files[0].below(overrides), files[0], flags) if files else Flags(overrides, None, flags)


def _take_plain_config(flags: dict[str, str], overrides: Sequence[str]) -> list[ConfigFile]:
    """Return the plain file that --config-name names, if any, and remove that flag.

    A config with a defaults list is left for Hydra to compose.
    """
    name, folder = flags.get("config-name", "config"), flags.get("config-path")
    if name.removesuffix(".yaml") in STOCK_CONFIGS:  # verl's scripts often name its default config
        del flags["config-name"]
        flags.pop("config-path", None)
        return []
    path = Path(folder or flags.get("config-dir", "."), name if name.endswith(_ENDINGS) else f"{name}.yaml")
    is_verls = "config-name" in flags and any(text.lstrip("+").startswith("actor_rollout_ref.") for text in overrides)
    if is_verls and not path.is_file():
        raise InputError(f"--config-name={name}: there is no file {path.absolute()}. Give its keys here.")
    if is_verls and not ConfigFile(str(path)).extends_verls:
        raise InputError(
            f"--config-name={name}: verl's config files are read only if their defaults are ppo_trainer and _self_. "
            "Give its keys here."
        )
    if folder is None and (name.removesuffix(".yaml") == "config" or (CONFIG_DIR / f"{name}.yaml").exists()):
        return []
    if not path.is_file():  # it may be in a package, or on hydra.searchpath
        return []
    if (file := ConfigFile(str(path))).has_defaults_list:
        if folder:  # Hydra would look for a relative folder within our package
            flags["config-path"] = str(Path(folder).absolute())
        flags.setdefault("config-dir", str(CONFIG_DIR if folder else Path.cwd()))
        return []
    flags.pop("config-name", None)
    flags.pop("config-path", None)
    return [file]
