"""What runs in a pool's process: this rank's part of every role that lives there."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from engine.devices import Device
from engine.fsdp import FsdpEngine, LossFunction, UpdateResult
from engine.networks import Classifier, Network, Policy, Value
from engine.pretrained import Pretrained
from engine.sampler.native import NativeSampler
from engine.world import World
from framework.batch import Batch
from framework.sampling import Completion, Request, SamplingParams
from framework.settings import TrainingSettings
from framework.sources import ModelSource, quiet_transformers


@dataclass(frozen=True)
class Seat:
    """A worker's place in its pool."""

    device: Device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    workers_on_node: int = 1
    device_index: int = 0
    store: tuple[str, int] | Path | None = None  # where the ranks meet: rank 0's address, or a file; None for one rank


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to build a role's model."""

    source: ModelSource
    head: Literal["policy", "value", "classifier"]
    dtype: str
    fast_path: bool
    budget_tokens: int
    training: TrainingSettings | None = None  # None: frozen
    temperature: float = 1.0


class Worker:
    def __init__(self) -> None:
        quiet_transformers()
        self.engines: dict[str, FsdpEngine] = {}
        self._store: dist.Store | None = None

    def open_store(self, host: str) -> tuple[str, int]:
        """Start the server at which the ranks meet. Given a port instead of a socket, it listens on all interfaces."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, seat: Seat) -> None:
        store: dist.Store = dist.HashStore()
        if isinstance(seat.store, Path):
            store = dist.FileStore(str(seat.store), seat.size)
        elif seat.store is not None:
            store = self._store or dist.TCPStore(*seat.store)
        if seat.size > 1:  # outside MPI, oneCCL learns its place from these
            os.environ.update(LOCAL_RANK=str(seat.local_rank), LOCAL_WORLD_SIZE=str(seat.workers_on_node))
        self.world = World(seat.device, seat.device_index, store, seat.rank, seat.size, seat.workers_on_node)

    def seed(self, seed: int) -> None:
        self.world.device.seed(seed)

    def build_model(self, role: str, engine: type[FsdpEngine], spec: ModelSpec) -> str:
        """Returns a line that says how the role will compute."""
        chunk_logits = self.world.device.head_chunk_logits
        networks: dict[str, Callable[[Pretrained, torch.dtype], Network]] = {
            "policy": partial(Policy, temperature=spec.temperature, chunk_logits=chunk_logits),
            "value": Value,
            "classifier": Classifier,
        }
        pretrained = Pretrained(spec.source, classifier=spec.head != "policy" and spec.source.is_classifier())
        dtype = self.world.compute_dtype(spec.dtype)
        self.engines[role] = engine(
            self.world, pretrained, networks[spec.head], dtype, spec.budget_tokens, spec.training, spec.fast_path
        )
        return _summary(dtype, spec.fast_path, self.engines[role].notes)

    def build_sampler(self, spec: ModelSpec, cache_bytes: int | None) -> str:
        dtype = self.world.compute_dtype(spec.dtype)
        self.sampler = NativeSampler(self.world, Pretrained(spec.source), dtype, cache_bytes, spec.fast_path)
        return _summary(dtype, spec.fast_path, self.sampler.notes)

    def infer(self, role: str, batch: Batch) -> Tensor:
        return self.engines[role].infer(batch)

    def update(self, role: str, batch: Batch, loss: LossFunction, lr: float) -> UpdateResult:
        return self.engines[role].update(batch, loss, lr)

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        return self.sampler.generate(requests, params)

    def load_sampler_from(self, role: str) -> None:
        self.sampler.load_weights(self.engines[role].model_weights())

    def export(self, role: str, source: ModelSource, folder: Path) -> None:
        weights = self.engines[role].model_weights()
        if self.world.rank == 0:
            Pretrained(source).save_with(weights, folder)
        else:
            for _ in weights:  # take part in each gather
                pass


def _summary(dtype: torch.dtype, fast_path: bool, notes: list[str]) -> str:
    path = "; ".join(notes) or ("fast path" if fast_path else "plain path")
    return f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, {path}"
