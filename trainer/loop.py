"""A run from start to end: the one loop over steps, for every recipe."""

from pathlib import Path
from typing import Any

from framework.metrics import Metrics, timed
from framework.settings import Settings
from trainer.display import Display
from trainer.export import export
from trainer.session import open_session, row_order


def run(settings: Settings) -> Path:
    """Step 0 is only the validation before training."""
    with Display().open() as display, open_session(settings, trains=True) as session:
        order, directory = row_order(settings, session.inputs), session.directory
        last_step, every, validates = order.total_steps(settings.run), settings.run.val_every, bool(session.inputs.val)
        recipe = session.recipe(last_step)
        before: list[Any] = []
        after: list[Any] = []
        display.begin(last_step)
        for step in range(0 if validates else 1, last_step + 1):
            metrics: Metrics = {}
            if step:
                with timed(metrics, "step"):
                    samples, step_metrics = recipe.step(step, order.rows_of(step))
                metrics |= step_metrics | {"training/epoch": order.epoch(step)}
                if settings.run.dump_rollouts and samples:
                    directory.dump("rollouts", step, samples)
            if validates and (step in (0, last_step) or (every and step % every == 0)):
                after, val_metrics = recipe.validate()
                before = before or after
                metrics |= val_metrics
                if settings.run.dump_rollouts:
                    directory.dump("validation", step, after)
            directory.append_metrics(step, metrics)
            display.step(step, metrics)
        if settings.algorithm.is_online:
            display.before_and_after(before, after)
        export(session, recipe)
    return directory.path
