"""`--config run.yaml`: a plain file of settings, which counts as overrides that come before the command line's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.errors import InputError
from framework.settings.checks import refuse_url
from trainer.overrides import as_overrides, key_of
from trainer.startup.compose import checked_override
from trainer.verl.translate import STOCK_CONFIGS, translate


class ConfigFile:
    def __init__(self, name: str) -> None:
        refuse_url("--config", name)
        self.name, self._path = name, Path(name).expanduser()
        # A run stores its settings resolved, so `${` in them is only text.
        self._is_stored = self._path.name == "config.yaml" and self._path.with_name("environment.yaml").exists()
        self._tree, self._used = self._read(), list[str]()
        stock = [[name, *own] for name in STOCK_CONFIGS for own in ([], ["_self_"])]
        self.extends_verls = self._tree.get("defaults") in stock
        if self.extends_verls:  # verl's keys bring its defaults anyway, and `hydra` only says where to find them
            self._tree = {key: value for key, value in self._tree.items() if key not in ("defaults", "hydra")}

    @property
    def has_defaults_list(self) -> bool:
        return "defaults" in self._tree

    def below(self, overrides: Sequence[str]) -> list[str]:
        """Return the file's settings as overrides, followed by these overrides, which replace any that they repeat."""
        if self.has_defaults_list:
            raise InputError(
                f"{self.name} has Hydra's defaults list. In a plain file, name a recipe as in `recipe: ppo`. "
                "To have Hydra compose the file, give --config-dir FOLDER --config-name NAME."
            )
        replaced = tuple(f"{key_of(text)}." for text in overrides)
        try:
            own = as_overrides(self._tree, interpolates=not self._is_stored)
            self._used = [text for text in own if not f"{key_of(text)}.".startswith(replaced)]
            for text in (translated := translate(self._recipe_of(overrides) + own).overrides):
                checked_override(text)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        joined = [*self._used, *overrides]
        if translated == self._recipe_of(overrides) + own and translate(joined).overrides != joined:
            raise InputError(f"{self.name} has Windlass's keys, which would win over verl's. Use Windlass's for both.")
        return joined

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the file's name before each line of an error that is about one of its settings."""
        try:
            yield
        except InputError as error:
            keys = "|".join(re.escape(key_of(text)) for text in self._used) or "(?!)"
            about_ours = rf"(?m)^(?=.*(?<![\w.])(?:{keys})(?!\w))"
            raise InputError(re.sub(about_ours, lambda _: f"{self.name}: ", str(error))) from None

    @staticmethod
    def _recipe_of(overrides: Sequence[str]) -> list[str]:
        """Return the command line's recipe, on which the meaning of verl's keys depends."""
        return [text for text in overrides if key_of(text) == "recipe"]

    def _read(self) -> dict[str, Any]:
        try:
            with self._path.open("rb") as file:  # OmegaConf's loader reads 1e-6 as a number, and refuses repeated keys.
                tree: Any = yaml.safe_load(file) if self._is_stored else OmegaConf.to_container(OmegaConf.load(file))
        except OSError as error:
            if error.strerror:
                raise InputError(f"{self.name} cannot be read: {error.strerror} ({self._path.absolute()}).") from None
            tree = None  # OmegaConf raises OSError for a file that holds only a number
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{self.name} is not a valid YAML file of settings: {error}") from None
        if not isinstance(tree, dict) or any("=" in str(key) for key in tree):
            raise InputError(f"{self.name} has to hold lines of the form `key: value`, such as `actor.lr: 1e-6`.")
        return tree
