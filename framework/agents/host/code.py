"""Importing the code that the agent's settings name."""

import importlib
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from . import programs, tools
from .calling import require_only
from .errors import Unusable, explained


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Turn any failure into one that names the setting."""
    try:
        yield
    except BaseException as error:
        raise Unusable(f"{key} cannot be loaded: {explained(error)}") from None


class Code:
    """The user's tools, environments and program. Each entry is a dict from `_entry` in hosts.py."""

    def __init__(self, entries: list[dict[str, Any]], importing: str) -> None:
        """Import the entries. `importing` is the variable that names the setting meanwhile."""
        self.tools: list[tuple[str, str, Any]] = []  # each with its setting and its name
        self.verl_tools: list[tuple[str, Any]] = []  # each with its setting
        self.environments: dict[str, Callable[..., Any]] = {}
        self.environment_key = ""
        self.program: Any = None
        self._files: dict[str, ModuleType] = {}
        for entry in entries:
            if "verl" in entry:  # the user's other files may import verl's names too
                with blaming(entry["key"]):
                    from .verl_stand_ins import provide_verl

                    provide_verl()
        for entry in entries:
            os.environ[importing] = entry["key"]
            with blaming(entry["key"]):
                sys.path[:] = dict.fromkeys([*entry["first_folders"], *sys.path, *entry["last_folders"], os.getcwd()])
                if "verl" in entry:
                    self.verl_tools += [(entry["key"], tool) for tool in tools.verl_tools_of(entry["verl"])]
                else:
                    self._add(entry)
        os.environ.pop(importing, None)

    def _add(self, entry: dict[str, Any]) -> None:
        key, value = entry["key"], self._value(entry)
        is_several = entry["role"] == "environment" and isinstance(value, Mapping) and bool(value)
        values = {str(name): one for name, one in value.items()} if is_several else {"": value}
        for one in values.values():
            if not callable(one):
                raise Unusable(f"it has to be a function or a class, and is of the type {type(one).__name__}.")
        if entry["role"] == "environment":
            self.environment_key, self.environments = key, values
        elif entry["role"] == "program":
            require_only(value, programs.ARGUMENTS)
            self.program = value
        else:
            self.tools.append((key, entry["name"], value))

    def _value(self, entry: dict[str, Any]) -> Any:
        if "sandbox" in entry:
            return tools.sandboxed_python(entry["sandbox"])
        if "pickle" in entry:
            return pickle.loads(entry["pickle"])
        module = self._file(entry["file"], entry["text"]) if "file" in entry else None
        module = module or importlib.import_module(entry["module"])
        if not hasattr(module, entry["name"]):
            own = [name for name, one in vars(module).items() if getattr(one, "__module__", "") == module.__name__]
            raise Unusable(f"there is no {entry['name']} in it; it has {getattr(module, '__all__', own)}.")
        return getattr(module, entry["name"])

    def _file(self, file: str, text: str) -> ModuleType:
        """Import a file once. It comes as text, so other nodes need no copy and later edits do not reach the run."""
        name = Path(file).stem
        if file in self._files:
            return self._files[file]
        if getattr(sys.modules.get(name), "__file__", None) == file:  # another of the user's files has imported it
            return sys.modules[name]
        while name in sys.modules:
            name = f"agent_{name}"
        module = self._files[file] = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        return module
