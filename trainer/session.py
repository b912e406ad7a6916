"""What training and evaluation both start with: checked inputs, a run directory, workers and the recipe on them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from engine.progress import bounded_wait
from framework.models.sources import quiet_transformers
from framework.planning.memory import MicroBatchPlan
from framework.rewards.builtin import function_for
from framework.rewards.scoring import RewardFunctions
from framework.settings.schema import Settings
from trainer.callbacks import Hooks
from trainer.recipes.experience import Experience
from trainer.recipes.offline import OfflineRecipe
from trainer.recipes.online import OnlineRecipe
from trainer.recipes.validation import OnlineValidation
from trainer.startup.inputs import Inputs, read_inputs
from trainer.startup.revisions import as_begun
from trainer.startup.roles import Roles
from trainer.stopping import Stop
from trainer.store.rundir import RunDirectory
from trainer.store.write_errors import explaining_write_errors
from workers.launch import check_request, open_site
from workers.pool import broadcast
from workers.process.worker import Worker
from workers.shared_dir import require_shared

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class Session:
    settings: Settings
    inputs: Inputs
    directory: RunDirectory
    roles: Roles
    rewards: RewardFunctions
    stop: Stop = field(default_factory=Stop)
    hooks: Hooks = field(default_factory=Hooks)

    def recipe(self, total_steps: int) -> OnlineRecipe | OfflineRecipe:
        if self.settings.algorithm.is_online:
            return OnlineRecipe(self.settings, self._experience(), total_steps, self.hooks)
        return OfflineRecipe(self.settings, self.inputs, self.roles, total_steps, self.hooks)

    def validation(self) -> OnlineValidation | OfflineRecipe:
        if self.settings.algorithm.is_online:
            return OnlineValidation(self._experience())
        return OfflineRecipe(self.settings, self.inputs, self.roles, 0, self.hooks)

    def _experience(self) -> Experience:
        return Experience(self.roles, self.inputs, self.rewards, self.settings, self.stop)


@dataclass(frozen=True)
class Prepared:
    """A session before its workers start."""

    settings: Settings
    inputs: Inputs
    directory: RunDirectory
    rewards: RewardFunctions
    trains: bool
    leaner: dict[str, MicroBatchPlan] = field(default_factory=dict)  # for roles that ran out of memory

    @contextmanager
    def with_workers(
        self, stop: Stop, identity: dict[str, Any] | None = None, *, is_restart: bool = False
    ) -> Iterator[Session]:
        settings, directory = self.settings, self.directory
        with open_site(settings.cluster, _role_names(settings, self.trains)) as site:
            with bounded_wait():  # by cluster.start_timeout_s
                plan = site.plan(may_shrink=is_restart)
            log.info("Starting %s.", plan)
            if settings.cluster.device == "auto" and not plan.device.ray_resources:
                for why in dict.fromkeys(why for node in plan.nodes for why in node.unusable):
                    log.warning("The run uses the CPU. %s", why)
            pools = site.start(plan)
            seated = [entry for pool in pools.values() for entry in pool.seated]
            for note in dict.fromkeys(note for entry in seated for note in entry.notes):
                log.info("%s", note)
            for warning in dict.fromkeys(warning for entry in seated for warning in entry.warnings):
                log.warning("%s", warning)
            if settings.model.dtype == "bf16" and not all(all(broadcast(p, Worker.has_bf16)) for p in pools.values()):
                log.warning(
                    "model.dtype=bf16 is emulated on a %s device that lacks it, which can be many times slower than "
                    "fp32. model.dtype=auto avoids that.",
                    plan.device.name,
                )
            require_shared(pools.values(), directory.path)
            directory.write_settings(settings, plan, sorted({entry.device_model for entry in seated}), identity)
            by_role = {role: pools[shape.name] for shape in plan.pools for role in shape.roles}
            roles = Roles(by_role, settings, self.inputs, trains=self.trains, leaner=self.leaner)
            yield Session(settings, self.inputs, directory, roles, self.rewards, stop)


def _role_names(settings: Settings, trains: bool) -> list[str]:
    return settings.roles if trains else settings.roles_to_evaluate


@contextmanager
def prepared_session(settings: Settings, *, trains: bool) -> Iterator[Prepared]:
    quiet_transformers()
    for key in sorted(settings.cluster.cache_choices.keys() - {"cluster.optimize_device_cache"}):
        log.warning("%s is deprecated. Use cluster.optimize_device_cache.", key)
    check_request(settings, _role_names(settings, trains))
    with ExitStack() as stack:
        rewards, is_by_source = stack.enter_context(RewardFunctions(settings.reward)), settings.reward.is_by_source
        if not is_by_source:
            rewards.start(settings.reward.terms)
        pinned, data_commits = as_begun(settings) if trains else (settings, None)
        inputs = read_inputs(pinned, trains=trains, data_commits=data_commits)
        is_online = settings.algorithm.is_online
        if is_online and is_by_source and all(function_for(prompt.row.data_source) for prompt in inputs.val):
            log.info("No reward is given, so each row's data_source picks a built-in one.")
            rewards.start(settings.reward.terms)
        rewards.require_columns(inputs.columns)
        directory = stack.enter_context(closing(RunDirectory(settings.run.dir)))
        log.info("Run directory: %s", directory.path)
        with explaining_write_errors(directory.path):
            yield Prepared(settings, inputs, directory, rewards, trains)
