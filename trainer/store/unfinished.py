"""A save that is under way. Its folder holds all that is needed to finalise it without the workers or the driver."""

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
        """Describe a save in `path`. `ranks` gives each role's number of ranks."""
        self.path, self.state, self._ranks = path, state, ranks

    @classmethod
    def begin(cls, parent: Path, state: State, ranks: Mapping[str, int]) -> "UnfinishedSave":
        # The name is unique, since the workers of a driver that died may still be writing an earlier attempt.
        path = parent / f"step_{state.step}.{uuid.uuid4().hex[:8]}.partial"
        parent.mkdir(exist_ok=True)  # without parents, so as not to recreate a run directory that was moved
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
        """Turn the save into a checkpoint. It counts as one once its state file exists, even if the rename fails."""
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
    """Flush the folder, so that a rename reaches the disk before older checkpoints are removed.

    Errors are ignored, since not every file system supports this.
    """
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
