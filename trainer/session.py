"""What training and evaluation both start with: checked inputs, a run directory, workers and the recipe on them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from framework.rewards.processes import RewardFunction
from framework.schedules import RowOrder
from framework.settings import Settings
from framework.sources import quiet_transformers
from trainer.experience import Experience
from trainer.inputs import Inputs, read_inputs
from trainer.offline import OfflineRecipe
from trainer.online import OnlineRecipe, OnlineValidation
from trainer.roles import Roles
from trainer.rundir import RunDirectory
from workers.launch import check_request, open_site
from workers.pool import Pool, Site
from workers.visibility import require_shared

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class Session:
    settings: Settings
    inputs: Inputs
    directory: RunDirectory
    roles: Roles
    reward_function: RewardFunction | None

    def recipe(self, total_steps: int) -> OnlineRecipe | OfflineRecipe:
        if self.settings.algorithm.is_online:
            return OnlineRecipe(self.settings, self._experience(), total_steps)
        return OfflineRecipe(self.settings, self.inputs, self.roles, total_steps)

    def validation(self) -> OnlineValidation | OfflineRecipe:
        if self.settings.algorithm.is_online:
            return OnlineValidation(self.settings, self._experience())
        return OfflineRecipe(self.settings, self.inputs, self.roles, 0)

    def _experience(self) -> Experience:
        return Experience(self.roles, self.inputs, self.reward_function, self.settings.run.seed)


def row_order(settings: Settings, inputs: Inputs) -> RowOrder:
    return RowOrder(len(inputs.train), settings.data.rows_per_step, settings.data.shuffle, settings.run.seed)


@contextmanager
def open_session(settings: Settings, *, trains: bool) -> Iterator[Session]:
    quiet_transformers()
    names = settings.roles if trains else settings.roles_to_evaluate
    for key in sorted(settings.cluster.cache_choices.keys() - {"cluster.optimize_device_cache"}):
        log.warning("%s is deprecated. Use cluster.optimize_device_cache.", key)
    check_request(settings.cluster, names)
    with ExitStack() as stack:
        reward_function = None
        if settings.reward.function is not None:
            reward_function = stack.enter_context(closing(RewardFunction(settings.reward.function, settings.reward)))
        inputs = read_inputs(settings, trains=trains)
        directory = RunDirectory(settings.run.dir)
        if trains:
            steps = row_order(settings, inputs).total_steps(settings.run)
            log.info("%d training and %d validation rows, %d steps.", len(inputs.train), len(inputs.val), steps)
        else:
            log.info("%d validation rows.", len(inputs.val))
        log.info("Run directory: %s", directory.path)
        pools = _start_pools(stack.enter_context(open_site(settings.cluster, names)), settings, directory)
        yield Session(settings, inputs, directory, Roles(pools, settings, inputs, trains=trains), reward_function)


def _start_pools(site: Site, settings: Settings, directory: RunDirectory) -> dict[str, Pool]:
    """For each role, its pool."""
    plan = site.plan()
    log.info("Starting %s.", plan)
    pools = site.start(plan)
    seated = [entry for pool in pools.values() for entry in pool.seated]
    for note in dict.fromkeys(note for entry in seated for note in entry.notes):
        log.info("%s", note)
    require_shared(pools.values(), directory.path)
    directory.write_settings(settings, plan, sorted({entry.device_model for entry in seated}))
    return {role: pools[shape.name] for shape in plan.pools for role in shape.roles}
