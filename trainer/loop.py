"""A run from start to end: check the inputs, start the workers, loop over steps, export the model."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from framework.metrics import Metrics, timed
from framework.rewards.processes import RewardFunction
from framework.schedules import RowOrder
from framework.settings import RunSettings, Settings
from framework.sources import quiet_transformers
from trainer.display import Display
from trainer.experience import Experience, Sample
from trainer.inputs import read_inputs
from trainer.online import OnlineRecipe
from trainer.roles import build_roles
from trainer.rundir import RunDirectory
from workers.launch import check_request, open_site
from workers.pool import Pool, Site
from workers.visibility import require_shared

log = logging.getLogger("windlass")


def run(settings: Settings) -> Path:
    quiet_transformers()
    with ExitStack() as stack:
        display = stack.enter_context(Display().open())
        for key in sorted(settings.cluster.cache_choices.keys() - {"cluster.optimize_device_cache"}):
            log.warning("%s is deprecated. Use cluster.optimize_device_cache.", key)
        check_request(settings.cluster, settings.roles)
        reward_function = None
        if settings.reward.function is not None:
            reward_function = stack.enter_context(closing(RewardFunction(settings.reward.function, settings.reward)))
        inputs = read_inputs(settings)
        order = RowOrder(len(inputs.train), settings.data.rows_per_step, settings.data.shuffle, settings.run.seed)
        total_steps = order.total_steps(settings.run)
        directory = RunDirectory(settings.run.dir)
        display.line(f"{len(inputs.train)} training and {len(inputs.val)} validation rows, {total_steps} steps.")
        display.line(f"Run directory: {directory.path}")

        pools = _start_pools(stack.enter_context(open_site(settings.cluster, settings.roles)), settings, directory)
        roles = build_roles(pools, settings, inputs)
        recipe = OnlineRecipe(settings, Experience(roles, inputs, reward_function, settings.run.seed), total_steps)
        _loop(recipe, order, settings.run, bool(inputs.val), directory, display)

        with directory.model_folder() as folder:
            roles.actor.export(folder, as_fp32=settings.model.export_dtype == "fp32")
            inputs.tokenizer.save_pretrained(folder)
        display.line(f"\nThe trained model is in {directory.path / 'model'}")
    return directory.path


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


def _loop(
    recipe: OnlineRecipe, order: RowOrder, run: RunSettings, validates: bool, directory: RunDirectory, display: Display
) -> None:
    """Step 0 is only the validation before training."""
    last_step = order.total_steps(run)
    before: list[Sample] = []
    after: list[Sample] = []
    display.begin(last_step)
    for step in range(0 if validates else 1, last_step + 1):
        metrics: Metrics = {}
        if step:
            with timed(metrics, "step"):
                samples, step_metrics = recipe.step(step, order.rows_of(step))
            metrics |= step_metrics | {"training/epoch": order.epoch(step)}
            if run.dump_rollouts:
                directory.dump("rollouts", step, samples)
        if validates and (step in (0, last_step) or (run.val_every and step % run.val_every == 0)):
            after, val_metrics = recipe.validate()
            before = before or after
            metrics |= val_metrics
            if run.dump_rollouts:
                directory.dump("validation", step, after)
        directory.append_metrics(step, metrics)
        display.step(step, metrics)
    display.before_and_after(before, after)
