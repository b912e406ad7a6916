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
from engine.networks import Classifier, Network, Policy, Scorer, Value
from engine.pretrained import Pretrained
from engine.sampler.native import NativeSampler
from engine.world import World
from framework.adapters import AdapterSpec
from framework.batch import Batch
from framework.rewards.classifier import ScoreScale
from framework.sampling import Completion, Request, SamplingParams
from framework.settings import TrainingSettings
from framework.sources import ModelSource, quiet_transformers


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to build a role's model."""

    source: ModelSource
    head: Literal["policy", "value", "score", "classifier"]
    dtype: str
    fast_path: bool
    budget_tokens: int
    training: TrainingSettings | None = None  # None: frozen
    temperature: float = 1.0
    adapter: AdapterSpec | None = None
    score_scale: ScoreScale | None = None  # for a value head that starts as a reward model's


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
            "value": partial(Value, score_scale=spec.score_scale),
            "score": Scorer,
            "classifier": Classifier,
        }
        dtype = self.world.compute_dtype(spec.dtype)
        options = (spec.budget_tokens, spec.training, spec.fast_path, spec.adapter)
        self.engines[role] = engine(self.world, _pretrained(spec), networks[spec.head], dtype, *options)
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

    def infer_at_start(self, role: str, batch: Batch) -> Tensor:
        with self._phase():
            return self.engines[role].infer_at_start(batch)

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
        return {name: size * engine.dtype.itemsize for name, size in engine.changing_weights().items()}

    def host_weights(self, role: str, names: set[str]) -> list[tuple[str, Tensor]]:
        """On rank 0, in the compute dtype. Between pools they go by way of the host: XPU has no IPC handles."""
        engine = self.engines[role]
        return [(n, w.to("cpu", engine.dtype)) for n, w in engine.model_weights(names) if self.world.rank == 0]

    def load_sampler(self, weights: list[tuple[str, Tensor]]) -> None:
        self.sampler.load_weights(weights)

    def export(self, role: str, spec: ModelSpec, folder: Path, adapter_folder: Path | None, as_fp32: bool) -> None:
        engine = self.engines[role]
        weights, adapter = engine.trained_weights(), engine.network.adapter
        if self.world.rank != 0:
            for _ in weights:  # take part in each gather
                pass
            return
        pretrained = _pretrained(spec)
        if adapter is None or adapter_folder is None:
            pretrained.save_with(weights, folder, engine.dtype, as_fp32=as_fp32)
            return
        trained = {name: weight.cpu() for name, weight in weights}
        adapter.save(trained, adapter_folder, spec.source.name if spec.source.revision else str(spec.source.folder))
        bases = ((name, trained.get(name, base.detach())) for name, base in pretrained.stored.named_parameters())
        merged = ((name, adapter.merged(name, base, trained.__getitem__)) for name, base in bases)
        pretrained.save_with(merged, folder, torch.float32, as_fp32=as_fp32)  # the run never rounded these sums

    @contextmanager
    def _phase(self) -> Iterator[None]:
        yield
        if self._frees_cache:
            self.world.device.empty_cache()


def _pretrained(spec: ModelSpec) -> Pretrained:
    source = spec.source.on_this_node()
    return Pretrained(source, classifier=spec.head == "score" or (spec.head != "policy" and source.is_classifier()))


def _summary(dtype: torch.dtype, fast_path: bool, notes: list[str]) -> str:
    path = "; ".join(notes) or ("fast path" if fast_path else "plain path")
    return f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, {path}"
