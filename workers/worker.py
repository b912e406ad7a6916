"""What runs in a pool's process: this rank's part of every role that lives there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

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
    def __init__(self, world: World, frees_cache: bool) -> None:
        quiet_transformers()
        self.world, self._frees_cache = world, frees_cache
        self.engines: dict[str, FsdpEngine] = {}

    def seed(self, seed: int) -> None:
        self.world.device.seed(seed)

    def require_model(self, source: ModelSource) -> None:
        source.on_this_node()

    def build_model(self, role: str, engine: type[FsdpEngine], spec: ModelSpec) -> str:
        """Returns a line that says how the role will compute."""
        chunk_logits = self.world.device.head_chunk_logits
        networks: dict[str, Callable[[Pretrained, torch.dtype], Network]] = {
            "policy": partial(Policy, temperature=spec.temperature, chunk_logits=chunk_logits),
            "value": Value,
            "classifier": Classifier,
        }
        source = spec.source.on_this_node()
        pretrained = Pretrained(source, classifier=spec.head != "policy" and source.is_classifier())
        dtype = self.world.compute_dtype(spec.dtype)
        self.engines[role] = engine(
            self.world, pretrained, networks[spec.head], dtype, spec.budget_tokens, spec.training, spec.fast_path
        )
        return _summary(dtype, spec.fast_path, self.engines[role].notes)

    def build_sampler(self, spec: ModelSpec, cache_bytes: int | None) -> str:
        dtype = self.world.compute_dtype(spec.dtype)
        pretrained = Pretrained(spec.source.on_this_node())
        self.sampler = NativeSampler(
            self.world, pretrained, pretrained.source.tokenizer(), dtype, cache_bytes, spec.fast_path
        )
        return _summary(dtype, spec.fast_path, self.sampler.notes)

    def infer(self, role: str, batch: Batch) -> Tensor:
        with self._phase():
            return self.engines[role].infer(batch)

    def update(self, role: str, batch: Batch, loss: LossFunction, lr: float) -> UpdateResult:
        with self._phase():
            return self.engines[role].update(batch, loss, lr)

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        with self._phase():
            return self.sampler.generate(requests, params)

    def load_sampler_from(self, role: str) -> None:
        with self._phase():
            self.sampler.load_weights(self.engines[role].model_weights())

    def weight_bytes(self, role: str) -> dict[str, int]:
        engine = self.engines[role]
        return {name: p.numel() * engine.dtype.itemsize for name, p in engine.network.model.named_parameters()}

    def host_weights(self, role: str, names: set[str]) -> list[tuple[str, Tensor]]:
        """On rank 0, in the compute dtype. Between pools they go by way of the host: XPU has no IPC handles."""
        engine = self.engines[role]
        return [(n, w.to("cpu", engine.dtype)) for n, w in engine.model_weights(names) if self.world.rank == 0]

    def load_sampler(self, weights: list[tuple[str, Tensor]]) -> None:
        self.sampler.load_weights(weights)

    def export(self, role: str, source: ModelSource, folder: Path, as_fp32: bool) -> None:
        weights = self.engines[role].model_weights()
        if self.world.rank == 0:
            Pretrained(source.on_this_node()).save_with(weights, folder, self.engines[role].dtype, as_fp32=as_fp32)
        else:
            for _ in weights:  # take part in each gather
                pass

    @contextmanager
    def _phase(self) -> Iterator[None]:
        yield
        if self._frees_cache:
            self.world.device.empty_cache()


def _summary(dtype: torch.dtype, fast_path: bool, notes: list[str]) -> str:
    path = "; ".join(notes) or ("fast path" if fast_path else "plain path")
    return f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, {path}"
