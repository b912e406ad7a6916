"""One rank's part of the actor, the critic, the reference or the reward model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from engine.devices.meter import Usage, metered
from engine.devices.world import World
from engine.model.export import Destination, write_model
from engine.model.spec import ModelSpec
from engine.registry import find_engine
from engine.training.fsdp import LossFunction, UpdateResult
from engine.training.rows import changing_shapes
from engine.training.shards import Shards
from framework.batch import Batch
from framework.checksums import Checksum
from framework.errors import OUT_OF_MEMORY_ADVICE, Failure, OutOfMemory, RunError
from framework.planning.memory import MicroBatchPlan
from workers.process.residency import Residency


class ModelWorker:
    """One rank's part of a model. All ranks of the pool have to call each method together."""

    def __init__(self, role: str, spec: ModelSpec, world: World, residency: Residency) -> None:
        self.role, self.world, self._spec, self._residency = role, world, spec, residency
        self._optimizer = f"{role} optimizer"
        with residency.holding():
            self.engine = engine = find_engine("fsdp2", world.device)(world, spec.pretrained(), spec)
        residency.offload.add(role, engine.weight_tensors, "always" if engine.trains else "once")
        residency.offload.add(self._optimizer, engine.optimizer_tensors)
        self.summary = spec.summary(engine.dtype, engine.notes)

    def infer(self, batch: Batch, at_start: bool) -> tuple[Tensor, Usage]:
        """Return the model's result for each response token. `at_start` uses the adapter that training began with."""
        with self._phase() as usage:
            return self.engine.infer_at_start(batch) if at_start else self.engine.infer(batch), usage

    def update(self, batch: Batch, loss: LossFunction, lr: float) -> tuple[UpdateResult, Usage]:
        with self._phase() as usage:
            return self.engine.update(batch, loss, lr, self._optimizer_step()), usage

    @contextmanager
    def _phase(self) -> Iterator[Usage]:
        with metered(self.world) as usage:
            with self._residency.holding(self.role):
                yield usage
            self._residency.end_phase()

    @contextmanager
    def _optimizer_step(self) -> Iterator[None]:
        try:
            with self._residency.holding(self.role, self._optimizer):
                yield
        except OutOfMemory as error:  # smaller micro-batches would not help, and some weights may have changed
            raise RunError(f"The {self.role}'s optimizer does not fit. {OUT_OF_MEMORY_ADVICE} {error}") from None

    def renew(self, micro_batch: MicroBatchPlan) -> None:
        """Recover from running out of memory, and go on with leaner micro-batches."""
        with self._residency.holding(self.role):
            self.engine.renew(micro_batch)
        self.world.device.empty_cache()

    def changing_weights(self, whole_layers: bool) -> tuple[dict[str, tuple[int, ...]], torch.dtype]:
        """Return the shape of each weight that a sampler has to be sent after an update, and the dtype to send."""
        return changing_shapes(self.engine, whole_layers), self.engine.dtype

    def export(self, destination: Destination) -> None:
        engine, weights = self.engine, self.engine.trained_weights()
        with self._residency.holding(self.role):
            if self.world.rank == 0:
                pretrained = self._spec.pretrained(to_save=True)
                adapter, device = engine.network.adapter, self.world.torch_device
                write_model(pretrained, weights, adapter, engine.dtype, destination, device)
            else:
                for _ in weights:  # every rank takes part in each gather
                    pass

    def compute_dtype(self) -> str:
        return str(self.engine.dtype).removeprefix("torch.")

    def begin_save(self, folder: Path) -> None:
        with self._residency.holding(self.role, self._optimizer):
            self._shards.begin_save(folder)

    def saved_files(self, wait: bool) -> dict[str, Checksum] | Failure | None:
        """Return the files that this rank saved, or the failure, or None while the save goes on."""
        try:
            return self._shards.saved_files(wait)
        except RunError as error:
            return Failure(str(error))

    def load(self, folder: Path, with_optimizer: bool) -> None:
        with self._residency.holding(self.role, self._optimizer):
            self._shards.load(folder, with_optimizer)

    @cached_property
    def _shards(self) -> Shards:
        return Shards(self.engine, self.world)
