"""Loading the code that a setting names as `file.py:name` or `package.module:name`.

Reward functions do not use this loader, since they load in processes of their own.
"""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.errors import InputError, RunError, brief

IMPORTING = "WINDLASS_IMPORTING"  # this variable holds the setting whose code is being imported


def refuse_run_within_import() -> None:
    """Stop a script that names its own file in a setting from starting itself again and again."""
    if key := os.environ.get(IMPORTING):
        raise InputError(
            f"Importing {key} starts another run. Put the code that starts the run under "
            '`if __name__ == "__main__":`, or move what the setting names to a file of its own.'
        )


def locate(key: str, setting: str) -> tuple[Path | str, str]:
    """Return the file, or the name of the module, and the name within it."""
    source, colon, name = setting.rpartition(":")
    if not colon:
        raise InputError(f"{key} is neither file.py:name nor package.module:name.")
    if not source.endswith(".py") and all(part.isidentifier() for part in source.split(".")):
        return source, name
    file = Path(source).expanduser().absolute()
    if not file.is_file():
        raise InputError(f"{key}: there is no file {file}.")
    return file, name


class UserCode:
    """A function or class of the user's. A file is sent to the workers as text, and a module is imported there."""

    def __init__(self, key: str, setting: str) -> None:
        refuse_run_within_import()
        self.key, self._text = f"{key}={setting}", None
        source, self._name = locate(self.key, setting)
        if isinstance(source, str):
            self._module_name, self._folder = source, os.getcwd()
        elif source.suffix != ".py":
            raise InputError(f"{self.key}: the file's name has to end in .py.")
        else:
            self.file, self._folder = source, str(source.parent)
            self._module_name = f"windlass_{key.replace('.', '_')}_{source.stem}"
            try:
                self._text = source.read_bytes()
            except OSError as error:
                raise InputError(f"{self.key} cannot be read. {brief(error)}") from None
        if not callable(self.value):
            raise InputError(
                f"{self.key}: the {'module' if self._text is None else 'file'} has no function {self._name}."
            )
        if self._text is None:  # a package may only re-export the name
            modules = (inspect.getmodule(self.value), sys.modules[self._module_name])
            files = [file for module in modules if (file := getattr(module, "__file__", None))]
            self.file = Path(files[0] if files else os.devnull)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "value"}

    @cached_property
    def value(self) -> Any:
        with self._importing():
            if self._text is None:
                return getattr(importlib.import_module(self._module_name), self._name, None)
            module = sys.modules.get(self._module_name)
            if getattr(module, "__windlass_source__", None) != (self.file, self._text):
                module = sys.modules[self._module_name] = ModuleType(self._module_name)
                module.__file__ = str(self.file)
                exec(compile(self._text, self.file, "exec", dont_inherit=True), vars(module))
                vars(module)["__windlass_source__"] = (self.file, self._text)
            return getattr(module, self._name, None)

    @contextmanager
    def _importing(self) -> Iterator[None]:
        # The folder goes last, so that it shadows nothing. It is removed again because Ray passes sys.path to workers.
        sys.path.append(self._folder)
        os.environ[IMPORTING] = self.key
        try:
            yield
        except (Exception, SystemExit) as error:
            raise InputError(f"{self.key} cannot be loaded.\n{their_traceback(error)}") from None
        finally:
            os.environ.pop(IMPORTING, None)
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(self._folder))

    def required_parameters(self) -> list[str]:
        parameters = inspect.signature(self.value).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def call(self, *, on_request: Mapping[str, Callable[[], Any]] | None = None, **offered: Any) -> Any:
        """Call the function with those of these arguments that its signature names.

        An argument in `on_request` is computed and passed only if the function has it without a default.
        """
        on_request, required = on_request or {}, self.required_parameters()
        if unknown := [name for name in required if name not in offered and name not in on_request]:
            raise InputError(f"{self.key} takes {unknown[0]}. It can have any of {', '.join([*offered, *on_request])}.")
        parameters = inspect.signature(self.value).parameters.values()
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            offered = {p.name: offered[p.name] for p in parameters if p.name in offered}
        offered |= {name: make() for name, make in on_request.items() if name in required}
        try:
            return self.value(**offered)
        except Exception as error:
            if "out of memory" in str(error):
                raise
            raise RunError(f"{self.key} failed.\n{their_traceback(error)}") from None


def their_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen import", importlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
