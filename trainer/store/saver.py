"""Saving a run's checkpoints, one at a time, and pruning them."""

import json
import logging
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from engine.progress import slow_work
from framework.checksums import Checksum
from framework.errors import Failure, InputError, RunError, brief
from framework.settings.schema import RunSettings
from trainer.callbacks import Hooks
from trainer.stopping import Stop
from trainer.store.checkpoints import STATE_FILE, Checkpoint, State, checkpoint_paths, remove_checkpoint
from trainer.store.rundir import RunDirectory, write_atomically
from trainer.store.unfinished import UnfinishedSave
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")

_AUTO_INTERVAL_S = 600.0
_PATIENCE_S = 300.0
_SECONDS_BETWEEN_LOOKS = 0.5


class Saver:
    def __init__(
        self,
        directory: RunDirectory,
        roles: Sequence[ModelRole],
        settings: RunSettings,
        step: int,
        hooks: Hooks,
        stop: Stop,
    ) -> None:
        """Set up saving for a run that is at `step`, which counts as saved already."""
        self._directory, self._roles, self._settings = directory, roles, settings
        self._hooks, self._stop = hooks, stop
        self._folder = directory.path / "checkpoints"
        self._pending: UnfinishedSave | None = None
        self._watcher: threading.Thread | None = None
        self._stops_watching = threading.Event()
        self.saved_step, self._begun_at = step, time.monotonic()
        self.longest_s = 0.0  # the longest time from the start of a save until it was seen to be complete

    def is_due(self, step: int, merit: float | None, is_last: bool) -> bool:
        every = self._settings.save_every
        if self._settings.keep_best and merit is not None:
            self.finish()  # the comparison reads finished checkpoints only
            if all(merit > other for other in self._merits().values()):
                return True
        if every == "auto":
            return is_last or time.monotonic() - self._begun_at > _AUTO_INTERVAL_S
        return every > 0 and (is_last or step % every == 0)

    def begin(self, state: State) -> None:
        """Start a save.

        The workers write in the background, and a thread finalises the checkpoint when they are done.
        """
        self.finish()
        if state.step <= self.saved_step:
            return
        self._begun_at = time.monotonic()
        self._hooks.fire("save_start", step=state.step)
        try:
            with slow_work():
                self._directory.sync_metrics()
                save = UnfinishedSave.begin(self._folder, state, {role.name: role.pool.size for role in self._roles})
        except OSError as error:
            log.warning("Step %d is not saved: %s", state.step, brief(error))
            return
        for role in self._roles:
            role.begin_save(save.path / role.name)
        self._stops_watching.clear()
        self._watcher = threading.Thread(target=self._watch, args=(save,), daemon=True)
        self._watcher.start()
        self._pending = save

    def close(self) -> None:
        """Stop the thread that watches the save. If the workers still finish it, the next start of the run finds it."""
        self._stops_watching.set()
        if self._watcher is not None:
            self._watcher.join()

    def set_merit(self, checkpoint: Checkpoint, merit: float | None) -> None:
        """Record the validation result in a checkpoint that was saved before its step was validated."""
        checkpoint.state.merit = merit
        write_atomically(checkpoint.path / STATE_FILE, json.dumps(checkpoint.state.sealed(), indent=1))

    def finish_after_error(self) -> None:
        """Finish the pending save with a timeout, since the error may have left ranks waiting in a collective."""
        for role in self._roles if self._pending else ():
            role.saved_files(timeout_s=_PATIENCE_S + 2 * self.longest_s)
        self.finish()

    def finish(self, *, wait: bool = True) -> None:
        """Finish the pending save and prune old checkpoints. Without `wait`, do so only if the workers are done.

        A failed save is logged and removed, and the earlier checkpoints stay as they were.
        """
        if (save := self._pending) is None:
            return
        if not wait and not all(role.is_saved() for role in self._roles):
            return
        self._pending, step = None, save.state.step
        outcomes = {role.name: role.saved_files() for role in self._roles}
        with slow_work():
            self.close()
            try:
                # NFS may show the receipts late, so use the lists that the workers returned.
                if self.saved_step < step:
                    self._complete(save, _files_of(outcomes))
            except (RunError, OSError) as error:
                log.warning("Step %d is not saved: %s", step, error if isinstance(error, RunError) else brief(error))
                shutil.rmtree(save.path, ignore_errors=True)
                return
            self._prune()
        self._hooks.fire("save_end", step=step)

    def _watch(self, save: UnfinishedSave) -> None:
        """Complete the save once every rank's receipt exists, even if the workers or the main thread are stuck."""
        while not self._stops_watching.wait(_SECONDS_BETWEEN_LOOKS):
            if (files := save.written_files()) is not None:
                with suppress(OSError):  # `finish` tries again, and reports it
                    self._complete(save, files)
                return

    def _complete(self, save: UnfinishedSave, files: dict[str, Checksum]) -> None:
        save.complete(files)
        self.saved_step, self.longest_s = save.state.step, max(self.longest_s, time.monotonic() - self._begun_at)
        self._stop.has_saved = True

    def _merits(self) -> dict[Path, float]:
        merits = {}
        for path in checkpoint_paths(self._directory.path) if self._settings.keep_best else ():
            with suppress(InputError):  # a damaged checkpoint cannot be the best
                if (merit := Checkpoint(path).state.merit) is not None:
                    merits[path] = merit
        return merits

    def _prune(self) -> None:
        merits = self._merits()
        best = max(merits, key=merits.__getitem__, default=None)
        for path in checkpoint_paths(self._directory.path)[self._settings.keep_checkpoints or sys.maxsize :]:
            if path != best:
                remove_checkpoint(path)


def _files_of(outcomes: dict[str, dict[str, Checksum] | Failure]) -> dict[str, Checksum]:
    files: dict[str, Checksum] = {}
    for role, outcome in outcomes.items():
        if isinstance(outcome, Failure):
            raise RunError(outcome.message)
        files |= {f"{role}/{name}": checksum for name, checksum in outcome.items()}
    return files
