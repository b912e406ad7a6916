"""A run from start to end: the one loop over steps, for every recipe."""

import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from framework.errors import OutOfTime, RunError, WorkerLost
from framework.masking import masked
from framework.metrics import Metrics, timed
from framework.settings.schema import Settings
from trainer.callbacks import Callback, CallbackFailed, Event, users_callbacks
from trainer.monitor.advice import Advice
from trainer.monitor.before_after import keep_if_first, show_before_and_after
from trainer.monitor.display import Display
from trainer.monitor.report import Reporter
from trainer.monitor.throughput import Throughput
from trainer.monitor.tracing import Tracing
from trainer.monitor.trackers import Tracker
from trainer.recipes.online import OnlineRecipe
from trainer.session import Prepared, Session, prepared_session
from trainer.startup.resume import Start, find_start, rewind
from trainer.stopping import Stop
from trainer.store.checkpoints import State
from trainer.store.export import export_run
from trainer.store.periodic_exports import export_if_due, set_aside_exports_after
from trainer.store.rundir import Records
from trainer.store.saver import Saver
from trainer.watchdog import watching_the_driver
from workers.roles.model import NeedsLeanerWorkers

log = logging.getLogger("windlass")


def run(settings: Settings) -> Path:
    stop = Stop(settings.run.time_limit_s)
    callbacks = [*users_callbacks(settings.run.callbacks), *map(Tracker, settings.run.trackers)]
    with Display().open() as display, prepared_session(settings, trains=True) as prepared:
        inputs, directory = prepared.inputs, prepared.directory
        start = find_start(settings, inputs, directory)
        display.also_write(directory.path / "log.txt")
        last_step = start.order.total_steps(settings.run)
        log.info("%d training and %d validation rows, %d steps.", len(inputs.train), len(inputs.val), last_step)
        if last_step == directory.exported_step() and (directory.path / "model").exists():
            log.info("The run is finished. Its model is in %s", directory.path / "model")
            return directory.path
        if settings.run.dir is None:
            log.info("To resume it, run the same command with run.dir=%s", directory.path)
        with watching_the_driver(stop, settings.cluster.stall_timeout_s, directory.path / "log.txt"):
            _train_with_restarts(prepared, start, stop, display, callbacks)
        return directory.path


def _train_with_restarts(prepared: Prepared, start: Start, stop: Stop, display: Display, added: list[Callback]) -> None:
    settings, directory = prepared.settings, prepared.directory
    restarts, is_restart = 0, False
    while True:
        try:
            with prepared.with_workers(stop, start.identity, is_restart=is_restart) as session:
                return _train(session, start, display, added)
        except WorkerLost as error:
            if stop.signal is not None:
                raise
            log.warning("%s", error)
            earlier, start, is_restart = start, find_start(settings, prepared.inputs, directory), True
            stop.has_saved |= start.step > earlier.step
            restarts *= start.step <= earlier.step
            restarts += not isinstance(error, NeedsLeanerWorkers)  # each is leaner, so those end by themselves
            if restarts > settings.run.max_restarts:
                raise RunError(f"{error} run.max_restarts={settings.run.max_restarts} is used up.") from None
            if stop.is_overtime:
                raise stop.overtime_error(str(error)) from None
            log.info("Starting new workers, to go on after step %d.", start.step)


def _train(session: Session, start: Start, display: Display, added: list[Callback]) -> None:
    rewind(session.directory, start)
    set_aside_exports_after(session.directory.path, start.step if start.is_own else 0)
    settings, roles, hooks = session.settings, session.roles, session.hooks
    throughput = Throughput(roles, settings.cluster.peak_tflops, settings.model.dtype)
    hooks.callbacks += [Tracing(roles.pools), throughput, *added, display, Advice(), Reporter()]
    hooks.event = Event(
        0, start.order.total_steps(settings.run), session.directory.path, settings.model_dump(mode="json")
    )
    loop, is_trained = _Loop(session, start, display), False
    try:
        with closing(loop), session.stop.handling_signals():
            try:
                hooks.fire("run_start", step=start.step)
                loop.run()
                is_trained = True
            finally:
                hooks.fire("run_end", step=loop.step)
    except CallbackFailed:
        if is_trained:
            export_run(session, loop.recipe, loop.step)
        raise
    export_run(session, loop.recipe, start.order.total_steps(settings.run))


class _Loop:
    def __init__(self, session: Session, start: Start, display: Display) -> None:
        self._session, self._start, self._display = session, start, display
        self._run, self._stop, self._directory = session.settings.run, session.stop, session.directory
        self._hooks = session.hooks
        self._last_step = start.order.total_steps(self._run)
        self.recipe = session.recipe(self._last_step)
        if start.checkpoint is not None:
            session.roles.load(start.checkpoint, whole=start.continues)
            if start.continues:
                self.recipe.restore(start.checkpoint.state.recipe)
        self.recipe.begin()
        saved_step = start.step if start.is_own else 0
        self._saver = Saver(self._directory, session.roles.trained, self._run, saved_step, self._hooks, self._stop)
        self.step = start.step  # the last that finished
        self._merit: float | None = None  # of its validation
        self._is_in_step = False
        self._validated: list[Any] = []  # the results of the latest validation

    def close(self) -> None:
        self._saver.close()
        self.recipe.close()

    def run(self) -> None:
        try:
            self._steps()
        except KeyboardInterrupt:
            if self._stop.was_stuck and self._hooks.was_interrupted and not self._is_in_step:
                self._save_now()
            if not self._stop.is_abandonable:
                raise
        except Exception as error:
            is_between_updates, self._stop.is_abandonable = self._stop.is_abandonable, False
            is_between_updates |= isinstance(error, CallbackFailed) and not self._is_in_step
            with suppress(RunError, OSError):  # a worker may be gone, and it is the first error that explains
                self._saver.finish_after_error()
                if is_between_updates:
                    self._save_now()
            raise
        if self._stop.signal is None:
            self._saver.finish()
        if self._stop.signal is not None:
            self._save_now()
            raise KeyboardInterrupt
        if self._session.settings.algorithm.is_online:
            show_before_and_after(self._display, self._directory.path, self.step, self._validated)

    def _steps(self) -> None:
        """The start's step is only validated and exported, where that is outstanding. For a new run, it is step 0."""
        metrics = self._directory.metrics_of(self.step)
        if self._validates(self.step) and "timing_s/testing" not in metrics:
            self._finish_step(metrics, None)
            if self._start.is_own and self._start.checkpoint is not None:
                self._saver.set_merit(self._start.checkpoint, self._merit)
        self._export()
        while self.step < self._last_step and self._stop.signal is None:
            if self._stop.would_overrun(self._saver.longest_s):
                self._save_now()
                raise OutOfTime(f"Step {self.step + 1} would overrun run.time_limit_s.")
            began, step, metrics = time.monotonic(), self.step + 1, Metrics()
            rows_of = self._start.order.rows_of
            self._hooks.fire("step_start", step=step, metrics=metrics)
            self._is_in_step = True
            with timed(metrics, "step"):
                rows, next_rows = rows_of(step), rows_of(step + 1) if step < self._last_step else None
                samples, step_metrics = self.recipe.step(step, rows, next_rows)
            self.step, self._merit, self._is_in_step = step, None, False
            if self._run.dump_rollouts and samples:
                self._directory.dump("rollouts", step, samples)
            self._finish_step(metrics | step_metrics | {"training/epoch": self._start.order.epoch(step)}, samples)
            step_s = time.monotonic() - began
            self._saver.finish(wait=False)
            if self._saver.is_due(step, self._merit, step == self._last_step):
                self._saver.begin(self._state())
            self._stop.longest_step_s = max(self._stop.longest_step_s, step_s + self._export())

    def _export(self) -> float:
        """Return the seconds that it took. After a signal, the time is for the save, and the resumed run exports."""
        began = time.monotonic()
        if self._stop.signal is None:
            export_if_due(self._session, self.recipe, self.step)
        return time.monotonic() - began

    def _validates(self, step: int) -> bool:
        is_due = step in (0, self._last_step) or (self._run.val_every > 0 and step % self._run.val_every == 0)
        return is_due and (step > 0 or self._run.val_before_train) and bool(self._session.inputs.val)

    def _finish_step(self, metrics: Metrics, samples: list[Any] | None) -> None:
        """Without samples, the step is recorded already. A new one is, even if its validation is cut short."""
        try:
            if samples is not None:
                self._hooks.fire("step_end", step=self.step, metrics=metrics, samples=Records(samples))
            if self._validates(self.step) and self._stop.signal is None:
                self._hooks.fire("validation_start", step=self.step)
                if isinstance(self.recipe, OnlineRecipe):
                    self._validated, found = self.recipe.validate(self.step)
                    keep_if_first(self._directory.path, self.step, self._validated)
                else:
                    self._validated, found = self.recipe.validate()
                self._hooks.fire("validation_end", step=self.step, metrics=found, samples=Records(self._validated))
                metrics = metrics | found
                self._merit = -found["val/loss"] if "val/loss" in found else found.get("val/score")
                if self._run.dump_rollouts:
                    self._directory.dump("validation", self.step, self._validated)
        finally:
            if metrics:
                record = self._directory.replace_metrics if samples is None else self._directory.append_metrics
                record(self.step, metrics)

    def _state(self) -> State:
        session = self._session
        return State(
            step=self.step,
            rows_done=self._start.order.rows_done(self.step),
            recipe=self.recipe.state(),
            merit=self._merit,
            identity=self._start.identity,
            settings=masked(session.settings.model_dump(mode="json")),
            adapter=session.inputs.adapter.config if session.inputs.adapter else None,
            chat_template=session.inputs.tokenizer.chat_template,
            compute_dtype=session.roles.actor.compute_dtype(),
        )

    def _save_now(self) -> None:
        self._stop.is_abandonable = False
        if self.step == 0:
            return
        log.info("Saving step %d.", self.step)
        if sampling := self._session.roles.pools.get("rollout"):
            sampling.interrupt_sampling()
        self._saver.begin(self._state())
        self._saver.finish()
        if self._saver.saved_step < self.step:
            raise RunError(f"The run stopped at step {self.step}, which could not be saved.")
        log.info("To resume, run the same command with run.dir=%s", self._directory.path)
