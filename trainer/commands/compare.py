"""`compare`: whether a run's reward and KL curves agree with those of baselines. docs/watching.md has the rule."""

from collections.abc import Sequence

import numpy as np

from framework.errors import InputError
from trainer.monitor.display import printable
from trainer.store.history import History

# How far a curve may lie outside the baselines' band, as a share of the range of their mean curve.
TOLERANCES = {"critic/score/mean": 1 / 3, "actor/reward_kl_penalty": 1 / 2, "actor/kl_loss": 1 / 2}
_WINDOWS = 3  # the smoothing window is the curve's length divided by this


def compare(arguments: Sequence[str]) -> bool:
    if len(arguments) < 2 or any(text.startswith("-") for text in arguments):
        raise InputError("Usage: compare RUN BASELINE...")
    run, *baselines = map(History.read, arguments)
    if same := [baseline.name for baseline in baselines if baseline.file.samefile(run.file)]:
        raise InputError(f"{same[0]} is the run itself, and so cannot be one of its baselines.")
    metrics = [metric for metric in TOLERANCES if any(baseline.curve(metric) for baseline in baselines)]
    if not metrics:
        raise InputError(f"The baselines have none of {', '.join(TOLERANCES)}. They have to be online runs.")
    verdicts = [_verdict(metric, run, baselines) for metric in metrics]
    for metric, (agrees, why) in zip(metrics, verdicts, strict=True):
        print(printable(f"{metric} {'agrees' if agrees else 'DIFFERS'}: {why}"))
    return all(agrees for agrees, _ in verdicts)


def _verdict(metric: str, run: History, baselines: Sequence[History]) -> tuple[bool, str]:
    ours, theirs = run.curve(metric), [baseline.curve(metric) for baseline in baselines]
    steps = sorted(set().union(*theirs))
    for baseline, curve in zip(baselines, theirs, strict=True):
        if len(curve) < len(steps):
            raise InputError(f"{baseline.name} has {metric} at only {len(curve)} of the baselines' {len(steps)} steps.")
    if len(steps) < 2 or not np.isfinite([curve[step] for curve in theirs for step in steps]).all():
        raise InputError(f"The baselines need at least two steps, with a finite {metric} in each.")
    if lacking := [step for step in steps if not np.isfinite(ours.get(step, np.nan))]:
        return (
            False,
            f"{run.name} has no finite value at {len(lacking)} of the {len(steps)} steps, from step {lacking[0]}.",
        )
    window = max(len(steps) // _WINDOWS, 1)
    smoothed, *band = (
        np.convolve([curve[step] for step in steps], np.full(window, 1 / window), "valid") for curve in (ours, *theirs)
    )
    low, high = np.min(band, 0), np.max(band, 0)
    allowed = TOLERANCES[metric] * np.ptp(np.mean(band, 0))
    outside = np.maximum(low - smoothed, smoothed - high)
    worst = int(outside.argmax())
    return bool(outside[worst] <= allowed), (
        f"at its furthest, over steps {steps[worst]} to {steps[worst + window - 1]}, it is {smoothed[worst]:.3g} "
        f"and the baselines are {low[worst]:.3g} to {high[worst]:.3g}. The tolerance is {allowed:.3g}."
    )
