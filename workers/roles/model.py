"""The driver's handle on a model's role. It takes a whole batch, sends every rank its share and joins the answers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.devices.meter import Usage
from engine.model.export import Destination
from engine.model.spec import ModelSpec
from engine.training.fsdp import LossFunction
from framework.batch import Batch
from framework.checksums import Checksum
from framework.errors import OUT_OF_MEMORY_ADVICE, Failure, OutOfMemory, RunError, WorkerLost
from framework.packing import halved_budget, split_for_ranks
from framework.planning.memory import MicroBatchPlan
from framework.roles import ROLES
from workers.pool import Pool, broadcast
from workers.process.model_worker import ModelWorker
from workers.process.worker import Worker
from workers.roles.cost import Cost

log = logging.getLogger("windlass")

T = TypeVar("T")


@dataclass(frozen=True)
class Update:
    grad_norm: float  # if it is not finite, the update was skipped
    metrics: dict[str, float]
    peak_bytes: int  # the highest on any of the role's devices so far
    cost: Cost


class NeedsLeanerWorkers(WorkerLost):
    """One of several ranks ran out of memory, and the others are stuck in a collective."""


class ModelRole:
    """The actor, the critic, the reference or the reward model."""

    def __init__(self, name: str, pool: Pool, spec: ModelSpec) -> None:
        self.name, self.spec, self.pool = name, spec, pool
        self.version = 0  # how many times the weights have changed on these workers
        self.has_run_out_of_memory = False  # if so, the spec has leaner micro-batches than were planned
        summary = broadcast(pool, Worker.build_model, name, spec)[0]
        log.info("%s: %s, %s", name, spec.source.name, summary)

    def infer(self, batch: Batch) -> Tensor:
        """Return a policy's log-probs, a critic's values or a classifier's logits, with a row per response token."""
        return self.infer_with_cost(batch)[0]

    def infer_with_cost(self, batch: Batch, *, at_start: bool = False) -> tuple[Tensor, Cost]:
        shares = split_for_ranks(batch, self.pool.size)
        parts, cost = self._within_memory(ModelWorker.infer, batch.without_columns(), shares, at_start)
        pieces: dict[int, Tensor] = {}
        for share, part in zip(shares, parts, strict=True):
            pieces |= zip(share, part.split(batch.response_lengths_S[share].tolist()), strict=True) if share else {}
        return torch.from_numpy(np.concatenate([parts[0][:0], *(pieces[index] for index in range(len(batch)))])), cost

    def update(self, batch: Batch, loss: LossFunction, lr: float) -> Update:
        """Take one optimizer step on the gradient of the loss over the whole batch."""
        shares = split_for_ranks(batch, self.pool.size)
        self.version += 1
        results, cost = self._within_memory(ModelWorker.update, batch, shares, loss, lr)
        tokens = max(sum(result.tokens for result in results), 1)
        metrics: Counter[str] = Counter()
        for result in results:
            metrics.update(result.terms | {name: total / tokens for name, total in result.token_sums.items()})
        return Update(results[0].grad_norm, dict(metrics), max(result.peak_bytes for result in results), cost)

    def _within_memory(
        self, method: Callable[..., tuple[T, Usage]], batch: Batch, shares: list[list[int]], *arguments: Any
    ) -> tuple[list[T], Cost]:
        """Call all ranks. If one runs out of memory, make the whole call again with leaner micro-batches."""
        while True:
            try:
                # Shares are made one at a time, since together they are a second copy of the batch.
                answers = self.pool.map(method, ((batch.select(share), *arguments) for share in shares), role=self.name)
                return [result for result, _ in answers], Cost(self.pool, [usage for _, usage in answers])
            except OutOfMemory as error:
                cause = str(error)
            self._go_leaner(map(batch.select, shares), cause)

    def _go_leaner(self, shares: Iterable[Batch], cause: str) -> None:
        plan = self._leaner_plan(shares)
        if plan is None:
            raise RunError(f"The {self.name} cannot compute in smaller pieces. {OUT_OF_MEMORY_ADVICE} {cause}")
        self.spec, self.has_run_out_of_memory = replace(self.spec, micro_batch=plan), True
        message = (
            f"The {self.name} ran out of memory, and goes on with {ROLES[self.name].budget_key}={plan.budget_tokens}"
            f"{' and activation checkpointing' * plan.checkpointing}. {cause}"
        )
        if self.pool.size > 1:
            raise NeedsLeanerWorkers(message)
        log.warning("%s", message)
        self._broadcast(ModelWorker.renew, plan)

    def _leaner_plan(self, shares: Iterable[Batch]) -> MicroBatchPlan | None:
        plan, training = self.spec.micro_batch, self.spec.training
        if budgets := [b for share in shares if len(share) and (b := halved_budget(share, plan.budget_tokens))]:
            return replace(plan, budget_tokens=max(budgets))
        may_checkpoint = training is not None and training.activation_checkpointing == "auto"
        return replace(plan, checkpointing=True) if may_checkpoint and not plan.checkpointing else None

    def export(self, destination: Destination) -> None:
        self._broadcast(ModelWorker.export, destination)

    def compute_dtype(self) -> str:
        return self._broadcast(ModelWorker.compute_dtype)[0]

    def begin_save(self, folder: Path) -> None:
        self._broadcast(ModelWorker.begin_save, folder)

    def is_saved(self) -> bool:
        """Return whether every rank's save has ended, successfully or not."""
        return None not in self._broadcast(ModelWorker.saved_files, False)

    def saved_files(self, timeout_s: float | None = None) -> dict[str, Checksum] | Failure:
        """Wait for the save to end, and return its files or its failure."""
        files: dict[str, Checksum] = {}
        for outcome in self._broadcast(ModelWorker.saved_files, True, timeout_s=timeout_s):
            if isinstance(outcome, Failure):
                return outcome
            files |= outcome or {}
        return files

    def load(self, folder: Path, *, with_optimizer: bool) -> None:
        self.version += 1
        self._broadcast(ModelWorker.load, folder, with_optimizer)

    def _broadcast(self, method: Callable[..., T], *arguments: Any, timeout_s: float | None = None) -> list[T]:
        return broadcast(self.pool, method, *arguments, role=self.name, timeout_s=timeout_s)


@dataclass(frozen=True)
class StartingAdapter:
    """The reference model of a LoRA run, which is the actor with its initial adapter."""

    actor: ModelRole

    def infer(self, batch: Batch) -> Tensor:
        return self.infer_with_cost(batch)[0]

    def infer_with_cost(self, batch: Batch) -> tuple[Tensor, Cost]:
        return self.actor.infer_with_cost(batch, at_start=True)
