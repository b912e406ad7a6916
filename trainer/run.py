"""A training run from start to end: its session, its workers and their replacements, the loop and the export."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from framework.errors import RunError, WorkerLost
from framework.planning.memory import MicroBatchPlan
from framework.settings.schema import Settings
from trainer.callbacks import Callback, CallbackFailed, Event, Hooks, users_callbacks
from trainer.exports import export_run, set_aside_exports_after
from trainer.loop import Loop
from trainer.monitor.advice import Advice
from trainer.monitor.before_after import show_before_and_after
from trainer.monitor.display import Display
from trainer.monitor.report import Reporter
from trainer.monitor.throughput import Throughput
from trainer.monitor.tracing import Tracing
from trainer.monitor.trackers import Tracker
from trainer.session import Session, open_session
from trainer.startup.resume import Start, find_start, rewind
from trainer.startup.roles import Roles
from trainer.stopping import Stop
from trainer.watchdog import watching_the_driver
from workers.roles.model import NeedsLeanerWorkers

log = logging.getLogger("windlass")


def run(settings: Settings, callbacks: Sequence[Callback] = ()) -> Path:
    """Train, and return the run directory. These callbacks come after those that the settings name."""
    stop = Stop(settings.run.time_limit_s)
    added = [*users_callbacks(settings.run.callbacks), *callbacks, *map(Tracker, settings.run.trackers)]
    with Display().open() as display, open_session(settings, stop, trains=True) as session:
        inputs, directory = session.inputs, session.directory
        start = find_start(settings, inputs, directory)
        display.also_write(directory.path / "log.txt")
        last_step = start.order.total_steps(settings.run)
        log.info("%d training and %d validation rows, %d steps.", len(inputs.train), len(inputs.val), last_step)
        if last_step == directory.exported_step() and (directory.path / "model").exists():
            log.info("The run is finished. Its model is in %s", directory.path / "model")
            return directory.path
        if settings.run.dir is None:
            log.info("To resume it, run the same command or call with run.dir=%s", directory.path)
        with watching_the_driver(stop, settings.cluster.stall_timeout_s, directory.path / "log.txt"):
            _train_with_restarts(session, start, display, added)
        return directory.path


def _train_with_restarts(session: Session, start: Start, display: Display, added: list[Callback]) -> None:
    """Train, and whenever workers are lost, replace them and continue from the newest checkpoint."""
    settings, stop = session.settings, session.stop
    restarts, is_restart, leaner = 0, False, dict[str, MicroBatchPlan]()
    while True:
        try:
            with session.workers(leaner, start.identity, is_restart=is_restart) as roles:
                try:
                    return _train(session, roles, start, display, added)
                finally:
                    leaner |= roles.leaner_plans()
        except WorkerLost as error:
            if stop.signal is not None:
                raise
            log.warning("%s", error)
            earlier, start, is_restart = start, find_start(settings, session.inputs, session.directory), True
            if start.step > earlier.step:  # only restarts without a new checkpoint count towards the limit
                stop.has_saved, restarts = True, 0
            # each of those has a leaner plan, so they cannot go on for ever
            restarts += not isinstance(error, NeedsLeanerWorkers)
            if restarts > settings.run.max_restarts:
                raise RunError(f"{error} run.max_restarts={settings.run.max_restarts} is used up.") from None
            if stop.is_overtime:
                raise stop.overtime_error(str(error)) from None
            log.info("Starting new workers, to go on after step %d.", start.step)


def _train(session: Session, roles: Roles, start: Start, display: Display, added: list[Callback]) -> None:
    settings, path = session.settings, session.directory.path
    rewind(session.directory, start)
    set_aside_exports_after(path, start.step if start.is_own else 0)
    throughput = Throughput(roles.actor.pool, settings.cluster.peak_tflops, settings.model.dtype)
    hooks = Hooks(
        [Tracing(roles.pools), throughput, *added, display, Advice(), Reporter()],
        Event(0, start.order.total_steps(settings.run), path, settings.model_dump(mode="json")),
    )
    loop, is_trained = Loop(session, roles, start, hooks, throughput), False
    try:
        with closing(loop), session.stop.handling_signals():
            try:
                hooks.fire("run_start", step=start.step)
                loop.run()
                show_before_and_after(display, path, loop.step, loop.validated)
                is_trained = True
            finally:
                hooks.fire("run_end", step=loop.step)
    except CallbackFailed:
        if is_trained:
            export_run(session, roles.actor, loop.recipe, loop.step)
        raise
    export_run(session, roles.actor, loop.recipe, start.order.total_steps(settings.run))
