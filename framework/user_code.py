"""What a setting names as `file.py:name`. Reward functions are loaded elsewhere, in processes of their own."""

import inspect
import sys
import traceback
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.errors import InputError, RunError, brief


class UserCode:
    """It travels to workers as its file's text, so their nodes need not have the file."""

    def __init__(self, key: str, setting: str) -> None:
        self.key, (file, _, self._name) = f"{key}={setting}", setting.rpartition(":")
        self.file = Path(file).expanduser().absolute()
        if self.file.suffix != ".py" or not self.file.is_file():
            raise InputError(f"{self.key} is not FILE.py:NAME with a file that exists.")
        try:
            self._source = self.file.read_bytes()
        except OSError as error:
            raise InputError(f"{self.key} cannot be read. {brief(error)}") from None
        self._module_name = f"windlass_{key.replace('.', '_')}_{self.file.stem}"
        if not callable(self.value):
            raise InputError(f"{self.key}: the file has no function {self._name}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "value"}

    @cached_property
    def value(self) -> Any:
        module = sys.modules.get(self._module_name)
        if getattr(module, "__windlass_source__", None) != (self.file, self._source):
            module = sys.modules[self._module_name] = ModuleType(self._module_name)
            module.__file__, folder = str(self.file), str(self.file.parent)
            sys.path.append(folder)  # last, so that it hides nothing, and not for long: Ray passes it on
            try:
                exec(compile(self._source, self.file, "exec", dont_inherit=True), vars(module))
            except (Exception, SystemExit) as error:
                raise InputError(f"{self.key} cannot be loaded.\n{their_traceback(error)}") from None
            finally:
                sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(folder))
            vars(module)["__windlass_source__"] = (self.file, self._source)
        return getattr(module, self._name, None)

    def call(self, **offered: Any) -> Any:
        """With those of these arguments that the function names."""
        parameters = inspect.signature(self.value).parameters.values()
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            if unknown := [p.name for p in parameters if p.name not in offered and p.default is p.empty]:
                raise InputError(f"{self.key} takes {unknown[0]}. It can have any of {', '.join(offered)}.")
            offered = {p.name: offered[p.name] for p in parameters if p.name in offered}
        try:
            return self.value(**offered)
        except Exception as error:
            if "out of memory" in str(error):
                raise
            raise RunError(f"{self.key} failed.\n{their_traceback(error)}") from None


def their_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen import")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
