"""Naming what has happened to a run directory that can no longer be written."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from framework.errors import RunError, brief, is_out_of_space

_OF_A_FILE_SYSTEM = (errno.EROFS, errno.ESTALE)  # these errors may come without a file name


@contextmanager
def explaining_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_out_of_space(error):
            raise RunError(f"{directory} is out of space. Free some, and resume. {brief(error)}") from None
        if not (Path(str(error.filename)).is_relative_to(directory) or error.errno in _OF_A_FILE_SYSTEM):
            raise
        if not directory.exists():
            raise RunError(
                f"The run directory {directory} was moved or deleted during the run. To resume from its last "
                "checkpoint, give its new place as run.dir."
            ) from None
        raise RunError(
            f"The run directory {directory} can no longer be written. Make it writable, or copy it and give the copy "
            f"as run.dir, and resume. {brief(error)}"
        ) from None
