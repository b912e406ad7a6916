"""What training and evaluation both start with: checked inputs, reward functions, a run directory and workers."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from engine.progress import bounded_wait
from framework.agents.agent import Agent, open_agent
from framework.models.sources import quiet_transformers
from framework.planning.memory import MicroBatchPlan
from framework.rewards.builtin import function_for
from framework.rewards.scoring import RewardFunctions
from framework.roles import roles_of
from framework.settings.schema import Settings
from trainer.startup.inputs import Inputs, read_inputs
from trainer.startup.revisions import as_begun
from trainer.startup.roles import Roles
from trainer.stopping import Stop
from trainer.store.rundir import RunDirectory
from trainer.store.write_errors import explaining_write_errors
from workers.launch import check_request, open_site
from workers.placement import Placement
from workers.pool import Pool, Site
from workers.roles.devices import Devices
from workers.shared_dir import require_shared

log = logging.getLogger("windlass")


@dataclass(frozen=True, kw_only=True)
class Session:
    """All of a run that outlasts its workers, which may be lost and replaced."""

    settings: Settings
    inputs: Inputs
    directory: RunDirectory
    rewards: RewardFunctions
    stop: Stop
    agent: Agent | None = None
    trains: bool = True

    @contextmanager
    def workers(
        self, leaner: Mapping[str, MicroBatchPlan], identity: dict[str, Any] | None = None, *, is_restart: bool = False
    ) -> Iterator[Roles]:
        """Start workers and build the roles on them. `leaner` has the plans of roles that ran out of memory before."""
        settings, directory = self.settings, self.directory
        with open_site(settings.cluster, roles_of(settings, trains=self.trains)) as site, ExitStack() as stack:
            with bounded_wait():  # cluster.start_timeout_s bounds the wait
                placement = site.plan(may_shrink=is_restart)
            pools = self._start_pools(site, placement)
            require_shared(pools.values(), directory.path)
            device_models = sorted({entry.device_model for pool in pools.values() for entry in pool.seated})
            directory.write_settings(settings, placement, device_models, identity)
            if self.agent and settings.agent.spread:
                with bounded_wait():  # the limit on importing the user's code bounds the wait
                    stack.enter_context(self.agent.using(site.spread_hosts(self.agent.local_hosts)))
            by_role = {role: pools[shape.name] for shape in placement.pools for role in shape.roles}
            yield Roles(by_role, settings, self.inputs, trains=self.trains, leaner=leaner)

    def _start_pools(self, site: Site, placement: Placement) -> dict[str, Pool]:
        log.info("Starting %s.", placement)
        if self.settings.cluster.device == "auto" and not placement.device.ray_resources:
            for why in dict.fromkeys(why for node in placement.nodes for why in node.unusable):
                log.warning("The run uses the CPU. %s", why)
        pools = site.start(placement)
        seated = [entry for pool in pools.values() for entry in pool.seated]
        for note in dict.fromkeys(note for entry in seated for note in entry.notes):
            log.info("%s", note)
        for warning in dict.fromkeys(warning for entry in seated for warning in entry.warnings):
            log.warning("%s", warning)
        if self.settings.model.dtype == "bf16" and not all(Devices(pool).have_bf16() for pool in pools.values()):
            log.warning(
                "model.dtype=bf16 is emulated on a %s device that lacks it, which can be many times slower than "
                "fp32. model.dtype=auto avoids that.",
                placement.device.name,
            )
        return pools


@contextmanager
def open_session(settings: Settings, stop: Stop, *, trains: bool) -> Iterator[Session]:
    """Check all of a run's inputs, start its reward functions and its agent, and take its directory."""
    quiet_transformers()
    check_request(settings, roles_of(settings, trains=trains))
    with ExitStack() as stack:
        rewards = stack.enter_context(RewardFunctions(settings.reward))
        if not settings.reward.is_by_source:
            rewards.start(settings.reward.terms)
        agent = stack.enter_context(open_agent(settings, rewards))
        pinned, data_commits = as_begun(settings) if trains else (settings, None)
        inputs = read_inputs(pinned, trains=trains, data_commits=data_commits, agent=agent)
        is_by_source = settings.algorithm.is_online and settings.scores_by_source
        if is_by_source and all(function_for(prompt.row.data_source) for prompt in inputs.val):
            log.info("No reward is given, so each row's data_source picks a built-in one.")
            rewards.start(settings.reward.terms)
        rewards.require_columns(inputs.columns | ({"environments"} if settings.agent.environment else set()))
        directory = stack.enter_context(closing(RunDirectory(settings.run.dir)))
        log.info("Run directory: %s", directory.path)
        with explaining_write_errors(directory.path):
            yield Session(
                settings=settings,
                inputs=inputs,
                directory=directory,
                rewards=rewards,
                stop=stop,
                agent=agent,
                trains=trains,
            )
