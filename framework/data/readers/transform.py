"""`data.transform`: the user's function that reshapes or filters rows."""

from collections.abc import Mapping
from typing import Any

from framework.errors import InputError
from framework.user_code import UserCode, their_traceback


class Transform:
    def __init__(self, setting: str) -> None:
        code = UserCode("data.transform", setting)
        self._key, self.file, self._function = code.key, code.file, code.value

    def apply(self, values: dict[str, Any], place: str) -> list[dict[str, Any]]:
        """Return the rows that take this one's place."""
        try:
            result = self._function(values)
        except (Exception, SystemExit) as error:
            raise InputError(f"{place}: {self._key} failed.\n{their_traceback(error)}") from None
        if result is None or isinstance(result, bool):
            return [values] if result else []
        rows = result if isinstance(result, list) else [result]
        if not all(isinstance(row, Mapping) and all(isinstance(key, str) for key in row) for row in rows):
            raise InputError(
                f"{place}: {self._key} returned {repr(result)[:80]}, not a dict, a list of dicts, True, False or None."
            )
        return [dict(row) for row in rows]
