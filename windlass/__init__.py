"""Windlass's public Python interface. Every other module is private and may move."""

import windlass._clashes  # noqa: F401 (first, to name a file that would break the next imports)

# isort: split
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from engine.devices import Device
from engine.registry import find_device, register_device
from framework.errors import InputError, RunError
from trainer.callbacks import Callback, given_callbacks

__all__ = ["Callback", "Device", "InputError", "RunError", "evaluate", "find_device", "register_device", "train"]

_Overrides = Sequence[str] | Mapping[str, Any]
_Data = Iterable[Any] | str | PathLike[str]
_Code = Callable[..., Any] | str
_Callbacks = Sequence[Callback | type[Callback]]


def train(
    overrides: _Overrides = (),
    *,
    data: _Data | None = None,
    val_data: _Data | None = None,
    reward: _Code | Sequence[_Code] | None = None,
    tools: Sequence[_Code] | None = None,
    environment: _Code | Mapping[str, Callable[..., Any]] | None = None,
    program: _Code | None = None,
    callbacks: _Callbacks = (),
) -> Path:
    """Train a model, and return the run directory. The trained model is in its folder `model`.

    The keyword arguments replace what the recipe sets. Setting the same thing in `overrides` is an error.
    To resume a run, make the same call with `run.dir` set to its directory.

    Args:
        overrides: The settings, as a list such as `["actor.lr=1e-5"]` or as a mapping, nested or with dotted keys.
            `windlass --help` leads to all of them.
        data: The training rows: dicts in a list or another finite iterable, a `datasets.Dataset`, a data frame, or
            whatever `data.train_files` takes.
        val_data: The validation rows, in the same forms.
        reward: A function of verl's or TRL's kind, a built-in's name, or a list of these, whose scores are added.
            A function runs in other processes, on a copy of the variables that it uses.
        tools: Functions with type hints that the model may call, or whatever `agent.tools` takes.
        environment: A class of TRL's or Gymnasium's kind, or a mapping of several by the column `environment`.
        program: Your own agent, a function that calls chat completions at the `base_url` that it is given.
        callbacks: Subclasses of `Callback`, or instances of them. They run in this process, after `run.callbacks`.

    Raises:
        InputError: A setting, row, function or model is wrong.
        RunError: Training cannot go on.
    """
    # These are imported here so that a plug-in, which every node imports, does not wait for transformers.
    from trainer.startup.arguments import called_with

    agent = {"tools": tools, "environment": environment, "program": program}
    with called_with(overrides, None, data=data, val_data=val_data, reward=reward, **agent) as settings:
        from trainer.run import run

        return run(settings, given_callbacks(callbacks))


def evaluate(
    overrides: _Overrides = (),
    *,
    data: _Data | None = None,
    val_data: _Data | None = None,
    reward: _Code | Sequence[_Code] | None = None,
    tools: Sequence[_Code] | None = None,
    environment: _Code | Mapping[str, Callable[..., Any]] | None = None,
    program: _Code | None = None,
    callbacks: _Callbacks = (),
) -> dict[str, float]:
    """Run the recipe's validation on `model.path` without training, and return the metrics.

    The arguments are those of `train`. The rows are `val_data`, or else the part of `data` that `data.val_share` holds
    out, or else all of `data`. Callbacks get `on_validation_start`, and `on_validation_end` with the samples.
    """
    from trainer.startup.arguments import called_with

    agent = {"tools": tools, "environment": environment, "program": program}
    with called_with(overrides, "eval", data=data, val_data=val_data, reward=reward, **agent) as settings:
        from trainer.commands import evaluate as command

        return command.evaluate(settings, callbacks=given_callbacks(callbacks))
