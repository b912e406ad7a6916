"""A save that is under way. Its folder has all that it takes to make it a checkpoint, without workers or its driver."""

import json
import logging
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from engine.training.shards import receipt_file
from framework.checksums import Checksum
from framework.errors import brief
from trainer.store.checkpoints import STATE_FILE, State
from trainer.store.rundir import write_atomically

log = logging.getLogger("windlass")

_PENDING_FILE = "pending.json"


class UnfinishedSave:
    def __init__(self, path: Path, state: State, ranks: Mapping[str, int]) -> None:
        """`ranks` says how many ranks each role has."""
        self.path, self.state, self._ranks = path, state, ranks

    @classmethod
    def begin(cls, parent: Path, state: State, ranks: Mapping[str, int]) -> "UnfinishedSave":
        # A name of its own, since the workers of a driver that died may still be writing.
        path = parent / f"step_{state.step}.{uuid.uuid4().hex[:8]}.partial"
        parent.mkdir(exist_ok=True)  # but not a run directory that was moved away
        path.mkdir()
        write_atomically(path / _PENDING_FILE, json.dumps({"state": state.sealed(), "ranks": ranks}))
        return cls(path, state, ranks)

    def written_files(self) -> dict[str, Checksum] | None:
        """Return the files that the ranks' receipts list, or None while a receipt is missing or incomplete."""
        try:
            return {
                f"{role}/{name}": checksum
                for role, file in self._receipts()
                for name, checksum in json.loads(file.read_bytes()).items()
            }
        except (OSError, ValueError):
            return None

    def complete(self, files: Mapping[str, Checksum]) -> None:
        """Make it a checkpoint. It is one as soon as it has its state file, whether or not it can be renamed."""
        self.state.files = {name: dict(checksum) for name, checksum in files.items()}  # type: ignore[arg-type]
        write_atomically(self.path / STATE_FILE, json.dumps(self.state.sealed(), indent=1))
        for file in [self.path / _PENDING_FILE, *(file for _, file in self._receipts())]:
            with suppress(OSError):
                file.unlink()
        try:
            self.path = self.path.rename(self.path.with_name(f"step_{self.state.step}"))
        except OSError as error:
            log.warning("Step %d is saved, but keeps the name %s. %s", self.state.step, self.path.name, brief(error))
        _sync_folder(self.path.parent)

    def _receipts(self) -> list[tuple[str, Path]]:
        ranks = self._ranks.items()
        return [(role, receipt_file(self.path / role, rank)) for role, count in ranks for rank in range(count)]


def complete_whole_saves(run: Path) -> None:
    """Make checkpoints of the saves that the workers finished after their driver had hung or died."""
    for file in list(run.glob(f"checkpoints/*.partial/{_PENDING_FILE}")):
        try:
            pending = json.loads(file.read_bytes())
            save = UnfinishedSave(file.parent, State.unsealed(pending["state"]), pending["ranks"])
            if (files := save.written_files()) is not None:
                save.complete(files)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("%s cannot be made a checkpoint. %s", file.parent, brief(error))


def _sync_folder(folder: Path) -> None:
    """So that the new name is on the disk before older checkpoints leave it. Not every file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
