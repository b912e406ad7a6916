"""The cache in `data.cache_dir`.

Each entry is a folder that is built once, keyed by all its inputs, and then mapped.
"""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from framework.checksums import Checksum, checksum
from framework.data.cache import plain
from framework.errors import InputError, brief
from framework.locks import Held, Lock

log = logging.getLogger("windlass")

_MANIFEST, _FACTS = "manifest.json", "facts"
_SECONDS_BETWEEN_REPORTS = 5.0

Loaded = TypeVar("Loaded")
Facts = dict[str, Any]  # small plain values that go with an entry's files


class Entry(NamedTuple):
    folder: Path
    is_private: bool = False  # whether it belongs to this process, and is deleted once it is mapped


class Cache:
    """The cache's entries. The caller's `build` writes an entry's files and returns its facts, and `load` maps them."""

    def __init__(self, setting: str | None, *, is_required: bool = False) -> None:
        """Choose the cache's folder. If it cannot be written and is not required, a temporary one is used."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "windlass"
        chosen = setting or os.environ.get("WINDLASS_CACHE_DIR") or default
        self._root, self._is_required = Path(os.path.expanduser(chosen)).absolute(), is_required

    def open(self, name: str, build: Callable[[Entry], Facts], load: Callable[[Entry, Facts], Loaded]) -> Loaded:
        """Load the entry, after building it if it is missing or damaged. `build` may be called twice."""
        folder = self._root / name
        try:
            if not _is_whole(folder):
                self._root.mkdir(0o700, parents=True, exist_ok=True)
                with closing(_lock(folder)):
                    if not _is_whole(folder):
                        _build(folder, build)
            return load(Entry(folder), plain.loads((folder / _FACTS).read_bytes()))
        except plain.NotPlain as kind:
            log.warning("The rows are prepared again at every start, since the cache cannot hold a %s.", kind)
            return self.private(build, load)
        except OSError as error:
            if self._is_required:
                raise _no_room(self._root, error) from None
            advice = "so the next start will prepare the rows again. Set data.cache_dir to another folder."
            log.warning("The cache in %s cannot be used, %s %s", self._root, advice, brief(error))
            return _private(Path(tempfile.gettempdir()), build, load)

    def private(self, build: Callable[[Entry], Facts], load: Callable[[Entry, Facts], Loaded]) -> Loaded:
        """Build and load an entry that no other start can use."""
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._root, buffering=0) as trial:
                trial.write(b"0")
        except OSError:
            return _private(Path(tempfile.gettempdir()), build, load)
        return _private(self._root, build, load)


class Progress:
    """Logs a line about a long build every few seconds."""

    def __init__(self) -> None:
        self._reported = time.monotonic()

    def report(self, line: Callable[[], str]) -> None:
        if time.monotonic() - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            log.info("%s", line())


def _no_room(root: Path, error: OSError) -> InputError:
    return InputError(f"Cannot keep the rows in {root}. Set data.cache_dir to a folder with room. {brief(error)}")


def _private(root: Path, build: Callable[[Entry], Facts], load: Callable[[Entry, Facts], Loaded]) -> Loaded:
    try:
        with tempfile.TemporaryDirectory(".partial", "windlass-", root, ignore_cleanup_errors=True) as name:
            entry = Entry(Path(name), is_private=True)
            return load(entry, build(entry))
    except OSError as error:
        raise _no_room(root, error) from None


def _checksums(folder: Path) -> dict[str, Checksum]:
    return {file.name: checksum(file) for file in folder.glob("[!.]*") if file.name != _MANIFEST}


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / _MANIFEST).read_bytes()) == (found := _checksums(folder)) and _FACTS in found
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _lock(folder: Path) -> Lock:
    has_said = False
    while True:
        try:
            return Lock(folder.with_suffix(".lock"))
        except Held as holder:
            if not has_said:
                log.info("Waiting for another run that is preparing the same data: %s.", holder)
            has_said = True
            time.sleep(1)


def _build(folder: Path, build: Callable[[Entry], Facts]) -> None:
    """Build an entry under a temporary name, and rename it. A file left incomplete by a crash fails its checksum."""
    partial = folder.with_suffix(".partial")
    if folder.exists():
        log.warning("%s is damaged, and is built again.", folder)
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    try:
        (partial / _FACTS).write_bytes(plain.dumps(build(Entry(partial))))
        (partial / _MANIFEST).write_text(json.dumps(_checksums(partial)))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
