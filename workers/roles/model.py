"""The driver's handles on the roles. Each takes a whole batch, sends every rank its share and joins the answers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.devices.meter import Usage
from engine.model.export import Destination
from engine.registry import find_engine
from engine.training.fsdp import LossFunction
from framework.batch import Batch
from framework.checksums import Checksum
from framework.errors import OUT_OF_MEMORY_ADVICE, OutOfMemory, RunError, WorkerLost
from framework.packing import halved_budget, split_for_ranks
from framework.planning.fitting import budget_key
from framework.planning.memory import MicroBatchPlan
from workers.pool import Pool, broadcast
from workers.process.worker import ModelSpec, Worker

log = logging.getLogger("windlass")

T = TypeVar("T")


@dataclass(frozen=True)
class Update:
    grad_norm: float  # if it is not finite, the update was skipped
    metrics: dict[str, float]
    peak_bytes: int  # on any of the role's devices so far


class Cost(NamedTuple):
    """Of one call."""

    phase: str  # as in timing_s/
    pool: Pool
    usages: list[Usage]  # by rank


class NeedsLeanerWorkers(WorkerLost):
    """One of several ranks ran out of memory, and the others are left in a collective."""


class ModelRole:
    """The actor, the critic, the reference or the reward model."""

    def __init__(
        self,
        name: str,
        pool: Pool,
        spec: ModelSpec,
        leaner: dict[str, MicroBatchPlan] | None = None,
        costs: list[Cost] | None = None,
    ) -> None:
        self._costs = [] if costs is None else costs
        self._learned = {} if leaner is None else leaner
        spec = replace(spec, choice=self._learned.get(name, spec.choice))
        self.name, self.spec, self.pool = name, spec, pool
        self.updates = 0  # how often its weights have changed here
        summary = broadcast(pool, Worker.build_model, name, find_engine("fsdp2", pool.device), spec)[0]
        log.info("%s: %s, %s", name, spec.source.name, summary)

    def infer(self, batch: Batch, method: Callable[..., Tensor] = Worker.infer) -> Tensor:
        """A policy's log-probs, a critic's values or a classifier's logits, with a row per response token."""
        shares = split_for_ranks(batch, self.pool.size)
        parts = self._within_memory(method, batch.without_columns(), shares)
        pieces: dict[int, Tensor] = {}
        for share, part in zip(shares, parts, strict=True):
            pieces |= zip(share, part.split(batch.response_lengths_S[share].tolist()), strict=True) if share else {}
        return torch.from_numpy(np.concatenate([parts[0][:0], *(pieces[index] for index in range(len(batch)))]))

    def update(self, batch: Batch, loss: LossFunction, lr: float) -> Update:
        shares = split_for_ranks(batch, self.pool.size)
        self.updates += 1
        results = self._within_memory(Worker.update, batch, shares, loss, lr)
        tokens = max(sum(result.tokens for result in results), 1)
        metrics: Counter[str] = Counter()
        for result in results:
            metrics.update(result.terms | {name: total / tokens for name, total in result.token_sums.items()})
        return Update(results[0].grad_norm, dict(metrics), max(result.peak_bytes for result in results))

    def _within_memory(
        self, method: Callable[..., T], batch: Batch, shares: list[list[int]], *arguments: Any
    ) -> list[T]:
        """Out of memory, the whole call is made again with a leaner choice, which stays."""
        while True:
            try:
                # One share at a time: together they are a second copy of the batch, in pages that are slow to get.
                calls = ((method, self.name, batch.select(share), *arguments) for share in shares)
                results, usages = zip(*self.pool.map(Worker.measured, calls), strict=True)
                self._costs.append(Cost(self._phase_of(method), self.pool, list(usages)))
                return list(results)
            except OutOfMemory as error:
                cause = str(error)
            choice = self._leaner(map(batch.select, shares))
            if choice is None:
                raise RunError(f"The {self.name} cannot compute in smaller pieces. {OUT_OF_MEMORY_ADVICE} {cause}")
            message = (
                f"The {self.name} ran out of memory, and goes on with {budget_key(self.name)}={choice.budget_tokens}"
                f"{' and activation checkpointing' * choice.checkpointing}. {cause}"
            )
            self._learned[self.name] = choice
            if self.pool.size > 1:
                raise NeedsLeanerWorkers(message)
            log.warning("%s", message)
            self.spec = replace(self.spec, choice=choice)
            broadcast(self.pool, Worker.renew_model, self.name, choice)

    def _phase_of(self, method: Callable[..., Any]) -> str:
        if method is Worker.update:
            return f"update_{self.name}"
        role = "reference" if method is Worker.infer_at_start else self.name
        return {"actor": "old_log_prob", "reference": "ref", "critic": "values"}.get(role, role)

    def _leaner(self, shares: Iterable[Batch]) -> MicroBatchPlan | None:
        choice, training = self.spec.choice, self.spec.training
        if budgets := [b for share in shares if len(share) and (b := halved_budget(share, choice.budget_tokens))]:
            return replace(choice, budget_tokens=max(budgets))
        may_checkpoint = training is not None and training.activation_checkpointing == "auto"
        return replace(choice, checkpointing=True) if may_checkpoint and not choice.checkpointing else None

    def export(self, destination: Destination) -> None:
        spec = replace(self.spec, adapter=None)  # the workers have its weights already
        broadcast(self.pool, Worker.export, self.name, spec, destination)

    def compute_dtype(self) -> str:
        return broadcast(self.pool, Worker.compute_dtype, self.name)[0]

    def begin_save(self, folder: Path) -> None:
        broadcast(self.pool, Worker.begin_save, self.name, folder)

    def is_saved(self) -> bool:
        """Or has failed to be."""
        return None not in broadcast(self.pool, Worker.saved_files, self.name, False)

    def saved_files(self, timeout_s: float | None = None) -> dict[str, Checksum] | str:
        """Waits for the save to end. If it failed, returns why."""
        files: dict[str, Checksum] = {}
        for outcome in broadcast(self.pool, Worker.saved_files, self.name, True, timeout_s=timeout_s):
            if isinstance(outcome, str):
                return outcome
            files |= outcome or {}
        return files

    def load(self, folder: Path, *, with_optimizer: bool) -> None:
        self.updates += 1
        broadcast(self.pool, Worker.load, self.name, folder, with_optimizer)


@dataclass(frozen=True)
class StartingAdapter:
    """The reference of a LoRA run: the actor itself, with the adapter that it began with."""

    actor: ModelRole

    def infer(self, batch: Batch) -> Tensor:
        return self.actor.infer(batch, Worker.infer_at_start)
