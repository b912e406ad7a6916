"""A step's metrics, under verl's names."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from framework.batch import Batch, given

Metrics = dict[str, float]


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"timing_s/{phase}"] = metrics.get(f"timing_s/{phase}", 0.0) + time.perf_counter() - start


def describe(name: str, values: Tensor) -> Metrics:
    if not len(values):
        return {}
    values = values.double()
    return {
        f"{name}/mean": values.mean().item(),
        f"{name}/max": values.max().item(),
        f"{name}/min": values.min().item(),
    }


def experience_metrics(batch: Batch, rewards_T: Tensor) -> Metrics:
    """Of a batch that has its advantages."""
    returns = given(batch.returns_T)[batch.trained_T]
    metrics = describe("critic/rewards", batch.totals(rewards_T))
    metrics |= describe("critic/advantages", given(batch.advantages_T)[batch.trained_T])
    metrics |= describe("critic/returns", returns)
    if batch.values_T is not None:
        values = batch.values_T[batch.trained_T]
        metrics |= describe("critic/values", values)
        if len(values) > 1:
            metrics["critic/vf_explained_var"] = 1 - ((returns - values).var() / (returns.var() + 1e-5)).item()
    return metrics
