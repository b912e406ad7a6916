"""The one loop over steps, for every recipe: train, validate, record, save and export."""

import logging
import time
from contextlib import suppress

from framework.episodes import Episode
from framework.errors import OutOfTime, RunError
from framework.masking import masked
from framework.metrics import Metrics, timed
from trainer.callbacks import CallbackFailed, Hooks
from trainer.exports import export_if_due
from trainer.monitor.before_after import keep_if_first
from trainer.monitor.throughput import Throughput
from trainer.recipes.choose import recipe_for
from trainer.session import Session
from trainer.startup.resume import Start
from trainer.startup.roles import Roles
from trainer.store.checkpoints import State
from trainer.store.records import Records
from trainer.store.saver import Saver

log = logging.getLogger("windlass")


class Loop:
    def __init__(self, session: Session, roles: Roles, start: Start, hooks: Hooks, throughput: Throughput) -> None:
        self._session, self._roles, self._start, self._hooks, self._throughput = (
            session,
            roles,
            start,
            hooks,
            throughput,
        )
        self._run, self._stop, self._directory = session.settings.run, session.stop, session.directory
        self._last_step = start.order.total_steps(self._run)
        self.recipe = recipe_for(session, roles, hooks, self._last_step)
        if start.checkpoint is not None:
            roles.load(start.checkpoint, whole=start.continues)
            if start.continues:
                self.recipe.restore(start.checkpoint.state.recipe)
        self.recipe.begin()
        saved_step = start.step if start.is_own else 0
        self._saver = Saver(self._directory, roles.trained, self._run, saved_step, self._hooks, self._stop)
        self.step = start.step  # the last step that finished
        self._merit: float | None = None  # the result of that step's validation
        self._is_in_step = False
        self.validated: list[Episode] = []  # the episodes of the latest validation

    def close(self) -> None:
        self._saver.close()
        self.recipe.close()

    def run(self) -> None:
        """Run the steps. However they end, the last finished one is saved if no weight has changed since."""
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
            with suppress(RunError, OSError):  # a worker may be gone, and the first error is the one to report
                self._saver.finish_after_error()
                if is_between_updates:
                    self._save_now()
            raise
        if self._stop.signal is None:
            self._saver.finish()
        if self._stop.signal is not None:
            self._save_now()
            raise KeyboardInterrupt

    def _steps(self) -> None:
        self._catch_up()
        while self.step < self._last_step and self._stop.signal is None:
            if self._stop.would_overrun(self._saver.longest_s):
                self._save_now()
                raise OutOfTime(f"Step {self.step + 1} would overrun run.time_limit_s.")
            began = time.monotonic()
            self._train_step(self.step + 1)
            step_s = time.monotonic() - began
            self._saver.finish(wait=False)
            if self._saver.is_due(self.step, self._merit, self.step == self._last_step):
                self._saver.begin(self._state())
            self._stop.longest_step_s = max(self._stop.longest_step_s, step_s + self._export())

    def _train_step(self, step: int) -> None:
        order, metrics = self._start.order, Metrics()
        self._hooks.fire("step_start", step=step, metrics=metrics)
        self._is_in_step = True
        with timed(metrics, "step"):
            next_rows = order.rows_of(step + 1) if step < self._last_step else None
            result = self.recipe.step(step, order.rows_of(step), next_rows)
        self.step, self._merit, self._is_in_step = step, None, False
        if self._run.dump_rollouts and result.episodes:
            self._directory.dump("rollouts", step, result.episodes)
        metrics = metrics | result.metrics | {"training/epoch": order.epoch(step)}
        try:  # the step is recorded even if a callback fails or its validation is cut short
            metrics |= self._throughput.measure(metrics, result.costs)
            self._hooks.fire("step_end", step=step, metrics=metrics, samples=Records(result.episodes))
            metrics = metrics | self._validate_if_due()
        finally:
            self._directory.append_metrics(step, metrics)

    def _catch_up(self) -> None:
        """Validate and export the step that the run starts from, if that is outstanding. A new run starts from 0."""
        metrics = self._directory.metrics_of(self.step)
        if not self._directory.has_validation(self.step) and (found := self._validate_if_due()):
            self._directory.replace_metrics(self.step, metrics | found)
            if self._start.is_own and self._start.checkpoint is not None:
                self._saver.set_merit(self._start.checkpoint, self._merit)
        self._export()

    def _validate_if_due(self) -> Metrics:
        step, every = self.step, self._run.val_every
        is_due = self._run.val_before_train if step == 0 else step == self._last_step or (every and step % every == 0)
        if not (is_due and self._session.inputs.val) or self._stop.signal is not None:
            return {}
        self._hooks.fire("validation_start", step=step)
        results, metrics = self.recipe.validate(step)
        self.validated = [result for result in results if isinstance(result, Episode)]
        keep_if_first(self._directory.path, step, self.validated)
        self._hooks.fire("validation_end", step=step, metrics=metrics, samples=Records(results))
        self._merit = -metrics["val/loss"] if "val/loss" in metrics else metrics.get("val/score")
        if self._run.dump_rollouts:
            self._directory.dump("validation", step, results)
        return metrics

    def _export(self) -> float:
        """Export if that is due, and return the seconds it took. After a signal, it is left to the resumed run."""
        began = time.monotonic()
        if self._stop.signal is None:
            export_if_due(self._session, self._roles.actor, self.recipe, self.step)
        return time.monotonic() - began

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
            compute_dtype=self._roles.actor.compute_dtype(),
        )

    def _save_now(self) -> None:
        self._stop.is_abandonable = False
        if self.step == 0:
            return
        log.info("Saving step %d.", self.step)
        self._saver.begin(self._state())
        self._saver.finish()
        if self._saver.saved_step < self.step:
            raise RunError(f"The run stopped at step {self.step}, which could not be saved.")
        log.info("To resume, run the same command or call with run.dir=%s", self._directory.path)
