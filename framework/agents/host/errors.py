"""Describing a failure of the user's code. No text is cut short here, since only the driver can take secrets out."""

import asyncio
import importlib
import os
import traceback

_OURS = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    os.path.dirname(asyncio.__file__) + os.sep,
    importlib.__file__,
    "<frozen importlib",
)


class Unusable(Exception):
    """The user's code is not what it has to be. The message says why, and needs no traceback."""


def explained(error: BaseException) -> str:
    if isinstance(error, Unusable):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
    return "it raised an error.\n" + "".join(report.format()).rstrip()
