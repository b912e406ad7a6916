"""`run.profile_steps`: torch's profiler on every worker."""

import logging
from collections.abc import Mapping

from trainer.callbacks import Callback, Event
from trainer.store.write_errors import explaining_write_errors
from workers.pool import Pool
from workers.roles.devices import Devices

log = logging.getLogger("windlass")


class Tracing(Callback):
    def __init__(self, pools: Mapping[str, Pool]) -> None:
        """Take each role's pool. A pool's traces are named after the first of its roles."""
        self._pools = {pool: role for role, pool in reversed(list(pools.items()))}

    def on_run_start(self, event: Event) -> None:
        if absent := [step for step in event.settings["run"]["profile_steps"] if not 1 <= step <= event.total_steps]:
            log.warning("run.profile_steps has %s, but the steps are 1 to %d.", absent, event.total_steps)

    def on_step_start(self, event: Event) -> None:
        for pool in self._pools if event.step in event.settings["run"]["profile_steps"] else ():
            Devices(pool).begin_trace()

    def on_step_end(self, event: Event) -> None:
        if event.step in event.settings["run"]["profile_steps"]:
            with explaining_write_errors(event.directory):
                (folder := event.directory / "traces").mkdir(exist_ok=True)
            for pool, role in self._pools.items():
                Devices(pool).end_trace(folder, f"step_{event.step}_{role}")
            log.info("The traces of step %d are in %s", event.step, folder)
