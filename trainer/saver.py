"""Saving a run's checkpoints, one at a time, and pruning them."""

import logging
import os
import shutil
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from framework.errors import InputError, RunError, brief
from framework.settings import RunSettings
from trainer.callbacks import Hooks
from trainer.checkpoints import STATE_FILE, Checkpoint, State, checkpoint_paths
from trainer.rundir import RunDirectory, write_atomically
from workers.roles import ModelRole

log = logging.getLogger("windlass")

_AUTO_INTERVAL_S = 600.0
_PATIENCE_S = 300.0


class Saver:
    def __init__(
        self, directory: RunDirectory, roles: Sequence[ModelRole], settings: RunSettings, step: int, hooks: Hooks
    ) -> None:
        """`step` needs no saving."""
        self._directory, self._roles, self._settings = directory, roles, settings
        self._hooks = hooks
        self._folder = directory.path / "checkpoints"
        self._pending: tuple[Path, State] | None = None
        self.saved_step, self._begun_at = step, time.monotonic()
        self.longest_s = 0.0  # from the beginning of a save until it was seen to be done

    def is_due(self, step: int, merit: float | None, is_last: bool) -> bool:
        every = self._settings.save_every
        if self._settings.keep_best and merit is not None:
            self.finish()  # only what is stored counts
            if all(merit > other for other in self._merits().values()):
                return True
        if every == "auto":
            return is_last or time.monotonic() - self._begun_at > _AUTO_INTERVAL_S
        return every > 0 and (is_last or step % every == 0)

    def begin(self, state: State) -> None:
        """The workers write in the background. The checkpoint gets its name in `finish`."""
        self.finish()
        if state.step > self.saved_step:
            # A name of its own, since the workers of a driver that died may still be writing.
            partial = self._folder / f"step_{state.step}.{uuid.uuid4().hex[:8]}.partial"
            self._begun_at = time.monotonic()
            self._hooks.fire("save_start", step=state.step)
            for role in self._roles:
                role.begin_save(partial / role.name)
            self._pending = partial, state

    def set_merit(self, checkpoint: Checkpoint, merit: float | None) -> None:
        """Of a step that was saved before it was validated."""
        checkpoint.state.merit = merit
        write_atomically(checkpoint.path / STATE_FILE, checkpoint.state.model_dump_json(indent=1))

    def finish_after_error(self) -> None:
        """Within a time limit, since the error may have left ranks waiting in a collective."""
        for role in self._roles if self._pending else ():
            role.saved_files(timeout_s=_PATIENCE_S + 2 * self.longest_s)
        self.finish()

    def finish(self, *, wait: bool = True) -> None:
        """A save that failed is told and removed, and leaves the earlier ones as they were."""
        if self._pending is None:
            return
        partial, state = self._pending
        if not wait and not all(role.is_saved() for role in self._roles):
            return
        self._pending = None
        outcomes = {role.name: role.saved_files() for role in self._roles}
        try:
            for name, outcome in outcomes.items():
                if isinstance(outcome, str):
                    raise RunError(outcome)
                state.files |= {f"{name}/{file}": dict(sums) for file, sums in outcome.items()}  # type: ignore[arg-type]
            self._directory.sync_metrics()
            write_atomically(partial / STATE_FILE, state.model_dump_json(indent=1))
            partial.rename(self._folder / f"step_{state.step}")
            _sync_folder(self._folder)
        except (RunError, OSError) as error:
            log.warning("Step %d is not saved: %s", state.step, error if isinstance(error, RunError) else brief(error))
            shutil.rmtree(partial, ignore_errors=True)
            return
        self.saved_step, self.longest_s = state.step, max(self.longest_s, time.monotonic() - self._begun_at)
        self._prune()
        self._hooks.fire("save_end", step=state.step)

    def _merits(self) -> dict[Path, float]:
        merits = {}
        for path in checkpoint_paths(self._directory.path) if self._settings.keep_best else ():
            with suppress(InputError):  # a damaged one is not the best
                if (merit := Checkpoint(path).state.merit) is not None:
                    merits[path] = merit
        return merits

    def _prune(self) -> None:
        merits = self._merits()
        best = max(merits, key=merits.__getitem__, default=None)
        for path in checkpoint_paths(self._directory.path)[self._settings.keep_checkpoints or sys.maxsize :]:
            if path != best:  # renamed first, so that a kill can't leave half of it under its name
                shutil.rmtree(path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")), ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    """So that the new name is on the disk before older checkpoints leave it. Not every file system can."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)
