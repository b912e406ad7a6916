"""`data.transform`: the user's function that reshapes or filters rows."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.errors import InputError


class Transform:
    def __init__(self, setting: str) -> None:
        self._key = f"data.transform={setting}"
        file, _, name = setting.rpartition(":")
        self.file = Path(file).expanduser().absolute()
        spec = importlib.util.spec_from_file_location("windlass_transform", self.file)
        if spec is None or spec.loader is None or not self.file.is_file():
            raise InputError(f"{self._key} is not FILE.py:NAME with a file that exists.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(self.file.parent))  # last, so that it hides nothing, and not for long: Ray passes it on
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._key} cannot be loaded.\n{_their_traceback(error)}") from None
        finally:
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(str(self.file.parent)))
        if not callable(function := getattr(module, name, None)):
            raise InputError(f"{self._key}: the file has no function {name}.")
        self._function = function

    def apply(self, values: dict[str, Any], place: str) -> list[dict[str, Any]]:
        """The rows that take this one's place."""
        try:
            result = self._function(values)
        except (Exception, SystemExit) as error:
            raise InputError(f"{place}: {self._key} failed.\n{_their_traceback(error)}") from None
        if result is None or isinstance(result, bool):
            return [values] if result else []
        rows = result if isinstance(result, list) else [result]
        if not all(isinstance(row, Mapping) and all(isinstance(key, str) for key in row) for row in rows):
            raise InputError(
                f"{place}: {self._key} returned {repr(result)[:80]}, not a dict, a list of dicts, True, False or None."
            )
        return [dict(row) for row in rows]


def _their_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith((__file__, "<frozen import"))]
    return "".join(report.format()).removeprefix("Traceback (most recent call last):\n").rstrip()
