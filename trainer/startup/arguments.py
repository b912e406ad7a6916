"""Turning the arguments of `windlass.train` and `windlass.evaluate` into checked settings and the objects they name.

An argument replaces what the recipe sets. If the overrides set the same thing, the call is refused.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from framework.data.readers.objects import as_rows
from framework.errors import InputError, RunError
from framework.given import GIVEN, giving, is_given, name_of
from framework.settings.checks import parse_settings
from framework.settings.schema import Settings, named_terms
from framework.settings.types import as_list
from framework.user_code import refuse_run_within_import
from trainer.monitor.display import shown
from trainer.overrides import as_overrides, written
from trainer.startup.compose import composed_tree, config_errors
from trainer.startup.plugins import load_plugins

_FILES = {"data": "train_files", "val_data": "val_files"}


@contextmanager
def called_with(
    overrides: Any, command: str | None, *, data: Any, val_data: Any, reward: Any, **agent: Any
) -> Iterator[Settings]:
    """Yield the settings of a call. Within the context, their `python:` names resolve to the call's objects."""
    refuse_run_within_import()
    try:
        texts, objects = _as_texts(overrides), dict[str, Any]()
        given = {name: value for name, value in (("data", data), ("val_data", val_data)) if value is not None}
        files = {name: _name_data(name, value, objects) for name, value in given.items()}
        replaced = [] if reward is None else ["reward.function", "reward.functions", "reward.model.path"]
        agent = {name: value for name, value in agent.items() if value is not None}
        replaced += [f"agent.{name}" for name in agent]
        if evaluates_data := command == "eval" and files.keys() == {"data"}:
            replaced.append("data.val_files")
        # The translation of verl's keys has to see that there is validation data.
        first = [f"data.{_FILES[name]}={written(names, interpolates=False)}" for name, names in files.items()]
        tree = composed_tree([*first, *texts], command, cleared=replaced)
        for name, names in files.items():
            _put(tree["data"], _FILES[name], names, f"{name}= and data.{_FILES[name]}")
        if evaluates_data and not tree["data"]["val_share"]:
            _put(tree["data"], "val_files", files["data"], "data= and data.val_files")
        if reward is not None:
            _put_reward(tree["reward"], reward, objects)
        for name, value in agent.items():
            _put(tree["agent"], name, _name_code(name, value, objects), f"{name}= and agent.{name}")
        settings = parse_settings(tree, command)
        load_plugins(settings.run.plugins)
        with giving(objects):
            yield settings
    except (InputError, RunError) as error:
        error.args = (shown(str(error)),)
        raise


def _as_texts(overrides: Any) -> list[str]:
    if isinstance(overrides, Mapping):
        with config_errors():  # reading a DictConfig resolves it
            return as_overrides(overrides)
    texts: list[Any] = list(overrides) if isinstance(overrides, Iterable) and not isinstance(overrides, str) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(
            'The settings are a list such as ["actor.lr=1e-5"] or a mapping such as {"actor.lr": 1e-5}. '
            "Pass rows as data=."
        )
    return texts


def _name_data(argument: str, data: Any, objects: dict[str, Any]) -> list[str]:
    """Return the paths that the argument gives, or else add its rows to `objects` and return their name."""
    rows = [data] if isinstance(data, str | os.PathLike) else as_rows(argument, data)
    if isinstance(rows, list) and rows and all(isinstance(row, str | os.PathLike) for row in rows):
        return list(map(os.fspath, rows))
    objects[GIVEN + argument] = rows
    return [GIVEN + argument]


def _name_code(argument: str, code: Any, objects: dict[str, Any]) -> str | list[str]:
    """Return the setting for `tools`, `environment` or `program`, and add the objects that it names to `objects`."""
    names = []
    for one in as_list(code) if argument == "tools" else [code]:
        if isinstance(one, str):
            names.append(one)
        elif callable(one) or (argument == "environment" and isinstance(one, Mapping)):
            name = GIVEN + (name_of(one) if callable(one) else argument)
            while name in objects:
                name += "_"
            names.append(name)
            objects[name] = one
        else:
            kind = {"tools": "a list of functions", "environment": "a class, not an instance"}.get(argument)
            raise InputError(
                f"{argument}={one!r:.80}: it takes {kind or 'a function'}, or what agent.{argument} takes."
            )
    return names if argument == "tools" else names[0]


def _put(group: dict[str, Any], name: str, value: Any, both: str) -> None:
    """Set a value, or raise an error if the overrides gave another.

    A `python:` name from a stored config.yaml is replaced without an error.
    """
    found = as_list(group.get(name))
    if found != as_list(value) and not all(map(is_given, found)):
        raise InputError(f"{both} are both given. Leave one of them out.")
    group[name] = value


def _put_reward(group: dict[str, Any], reward: Any, objects: dict[str, Any]) -> None:
    """Store a single function as `reward.function`, and a list of functions as entries of `reward.functions`."""
    is_list = isinstance(reward, list | tuple)
    functions = as_list(reward)
    if not functions or not all(callable(one) or isinstance(one, str) for one in functions):
        raise InputError(f"reward={reward!r:.80}: it takes a function, a built-in's name, or a list of these.")
    names = [one if isinstance(one, str) else GIVEN + name_of(one) for one in functions]
    _put(group, "function", None if is_list else names[0], "reward= and reward.function")
    if not is_list:
        objects[names[0]] = reward
        return
    if group["weight"] != 1 or group["kwargs"]:
        raise InputError(
            "reward.weight and reward.kwargs are for a single function, and reward= is a list. "
            "Set reward.functions.NAME.weight or .kwargs, where NAME is the function's name."
        )
    terms = group["functions"] = named_terms(group["functions"])
    for name, function in zip(named_terms(names), functions, strict=True):
        if not isinstance(term := terms.setdefault(name, {}), dict):
            raise InputError(f"reward.functions.{name}={term!r}: to weight it, set reward.functions.{name}.weight.")
        setting = function if isinstance(function, str) else GIVEN + name
        _put(term, "function", setting, f"reward= and reward.functions.{name}.function")
        objects[setting] = function
