"""A step's metrics, under verl's names."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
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
    array = values.numpy()
    return {
        f"{name}/mean": float(array.mean(dtype=np.float64)),
        f"{name}/max": float(array.max()),
        f"{name}/min": float(array.min()),
    }


def advantage_metrics(batch: Batch, rewards_T: Tensor) -> Metrics:
    """Describe the rewards, advantages, returns and values of a batch that has its advantages."""
    returns = batch.trained_only(given(batch.returns_T))
    metrics = describe("critic/rewards", batch.totals(rewards_T))
    metrics |= describe("critic/advantages", batch.trained_only(given(batch.advantages_T)))
    metrics |= describe("critic/returns", returns)
    if batch.values_T is not None:
        values = batch.trained_only(batch.values_T)
        metrics |= describe("critic/values", values)
        if len(values) > 1:
            metrics["critic/vf_explained_var"] = 1 - ((returns - values).var() / (returns.var() + 1e-5)).item()
    return metrics
