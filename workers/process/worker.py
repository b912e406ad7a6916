"""What runs in a pool's process: this rank's part of every role that lives there."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from engine.devices import cap_memory, configure_allocator, is_out_of_memory
from engine.devices.meter import Usage, matmul_tflops, metered
from engine.devices.offload import Offload
from engine.devices.world import World, describe_hardware
from engine.model.export import Destination, write_model
from engine.model.footprint import measure
from engine.model.networks import Classifier, Network, Policy, RewardHead, Value
from engine.model.pretrained import Pretrained
from engine.model.shape import shape_of
from engine.sampler.backend import vllm_version
from engine.sampler.interface import Abandoned, Sampler
from engine.sampler.native.sampler import NativeSampler
from engine.sampler.vllm.sampler import VllmSampler, close_vllm
from engine.training.fsdp import FsdpEngine, LossFunction, UpdateResult
from engine.training.shards import Shards
from framework.batch import Batch
from framework.checksums import Checksum
from framework.errors import OUT_OF_MEMORY_ADVICE, OutOfMemory, RunError, brief
from framework.models.adapters import AdapterSpec
from framework.models.sources import ModelSource, quiet_transformers
from framework.packing import opening_tokens
from framework.planning.flops import Flops, sampling_extent
from framework.planning.memory import Footprint, Hardware, MicroBatchPlan
from framework.rewards.classifier import ScoreScale
from framework.sampling import Backend, CacheSize, Finished, Request, SamplingParams, add_texts
from framework.settings.schema import Settings, TrainingSettings
from workers.process.weights import HostWeight

T = TypeVar("T")

_SECONDS_BETWEEN_LOOKS = 0.5
_UNFITTED = MicroBatchPlan(budget_tokens=1)


@dataclass(frozen=True)
class ModelSpec:
    """All that a worker needs to build a role's model."""

    source: ModelSource
    head: Literal["policy", "value", "score", "classifier"]
    dtype: str
    fast_path: bool
    choice: MicroBatchPlan = _UNFITTED
    training: TrainingSettings | None = None  # None: frozen
    temperature: float = 1.0
    adapter: AdapterSpec | None = None
    score_scale: ScoreScale | None = None  # for a value head that starts as a reward model's
    compiles: bool = False
    tuning_tokens: int = 0  # the size of the micro-batch for which the compiler tunes its kernels


class Worker:
    def __init__(self, world: World, frees_cache: bool, is_interrupted: Callable[[], bool]) -> None:
        quiet_transformers()
        self.world, self._frees_cache = world, frees_cache
        self.engines: dict[str, FsdpEngine] = {}
        self._shards: dict[str, Shards] = {}
        self._offload = Offload(world.device.synchronize)
        self._is_interrupted = is_interrupted
        self._sampler: Sampler | None = None
        self._drops_sampler = self._sampler_is_empty = False

    @property
    def sampler(self) -> Sampler:
        assert self._sampler is not None
        return self._sampler

    def close(self) -> None:
        self.world.close(close_vllm)

    def seed(self, seed: int) -> None:
        self.world.device.seed(seed)

    def require_model(self, source: ModelSource) -> None:
        source.on_this_node()

    def vllm_version(self) -> str | None:
        return vllm_version()

    def has_bf16(self) -> bool:
        return self.world.device.has_bf16()

    def hardware(self, settings: Settings, backend: Backend | None) -> Hardware:
        """Describe the device, and set up its allocator for a pool with this sampler, or with none."""
        world, share = self.world, self.world.device.allocator_share
        hardware = describe_hardware(world.seat, settings, world.compute_dtype(settings.model.dtype).itemsize)
        if not (backend and backend.name == "vllm"):  # vLLM's own allocator and all-reduce need plain segments
            configure_allocator(world.torch_device, world.device.allocator_options)
        has_limit = share is not None or settings.cluster.device_memory_gib is not None
        if has_limit and not (backend and backend.sleeps):  # torch counts a sleeping vLLM's memory as in use
            cap_memory(world.torch_device, int((share or 1) * hardware.memory_bytes) - hardware.runtime_bytes)
        return hardware

    def footprint(self, spec: ModelSpec) -> Footprint:
        dtype = self.world.compute_dtype(spec.dtype)
        return measure(spec.source.on_this_node(), spec.head, dtype, spec.adapter, spec.fast_path)

    def set_offload(self, is_on: bool) -> None:
        self._offload.is_on = is_on

    def build_model(self, role: str, engine: type[FsdpEngine], spec: ModelSpec) -> str:
        """Returns a line that says how the role will compute."""
        chunk_logits = self.world.device.head_chunk_logits
        networks: dict[str, Callable[[Pretrained, torch.dtype], Network]] = {
            "policy": partial(Policy, temperature=spec.temperature, chunk_logits=chunk_logits),
            "value": partial(Value, score_scale=spec.score_scale),
            "score": RewardHead,
            "classifier": Classifier,
        }
        dtype = self.world.compute_dtype(spec.dtype)
        options = (spec.choice, spec.training, spec.fast_path, spec.adapter, spec.compiles, spec.tuning_tokens)
        with self._holding():
            built = self.engines[role] = engine(self.world, _pretrained(spec), networks[spec.head], dtype, *options)
        self._offload.add(role, built.weight_tensors, "always" if built.trains else "once")
        self._offload.add(f"{role} optimizer", built.optimizer_tensors)
        self._shards.pop(role, None)
        return _summary(dtype, spec.fast_path, built.notes)

    def renew_model(self, role: str, choice: MicroBatchPlan) -> None:
        with self._holding(role):
            self.engines[role].renew(choice)
        self.world.device.empty_cache()

    def build_sampler(self, spec: ModelSpec, cache: CacheSize, backend: Backend) -> str:
        dtype = self.world.compute_dtype(spec.dtype)
        pretrained = Pretrained(spec.source.on_this_node())
        self._tokenizer = pretrained.source.tokenizer()
        with self._holding():
            if backend.name == "vllm":
                self.world.device.empty_cache()
                self._sampler = VllmSampler(self.world, pretrained, dtype, cache, backend)
            else:
                self._sampler = NativeSampler(
                    self.world, pretrained, self._tokenizer, dtype, cache.total_bytes, spec.fast_path
                )
        self._sampler_shape = shape_of(pretrained.stored)
        self._offload.add("rollout", self.sampler.weight_tensors, "never" if backend.drops_weights else "always")
        self._drops_sampler = backend.drops_weights and (backend.sleeps or self._offload.is_on)
        self._sampler_is_empty = False
        if backend.name == "vllm" and self._drops_sampler:  # so that the trial before training covers a wake
            self._rest_sampler()
        return _summary(dtype, spec.fast_path, self.sampler.notes)

    def measured(self, method: Callable[..., T], *arguments: Any) -> tuple[T, Usage]:
        with metered(self.world) as usage:
            result = method(self, *arguments)
        return result, usage

    def peak_tflops(self, dtype_setting: str) -> float | None:
        world = self.world
        if not world.device.ray_resources:
            return matmul_tflops(world, dtype_setting)
        is_bf16 = world.compute_dtype(dtype_setting) == torch.bfloat16
        return world.device.known_peak_tflops(world.torch_device.index or 0) if is_bf16 else None

    def begin_trace(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def end_trace(self, folder: Path, name: str) -> None:
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(folder / f"{name}_rank_{self.world.rank}.json"))
        del self._profiler

    def infer(self, role: str, batch: Batch) -> Tensor:
        with self._phase(role):
            return self.engines[role].infer(batch)

    def infer_at_start(self, role: str, batch: Batch) -> Tensor:
        with self._phase(role):
            return self.engines[role].infer_at_start(batch)

    def update(self, role: str, batch: Batch, loss: LossFunction, lr: float) -> UpdateResult:
        with self._phase(role):
            return self.engines[role].update(batch, loss, lr, self._optimizer_step(role))

    @contextmanager
    def _optimizer_step(self, role: str) -> Iterator[None]:
        try:
            with self._holding(role, f"{role} optimizer"):
                yield
        except OutOfMemory as error:  # smaller micro-batches would not help, and some weights may have changed
            raise RunError(f"The {role}'s optimizer does not fit. {OUT_OF_MEMORY_ADVICE} {error}") from None

    def generate(
        self, requests: Sequence[Request], params: SamplingParams, answers: bool
    ) -> Iterator[Finished | Usage]:
        """The last item is what it cost. An interrupted pool gives up, since a save may be waiting behind this call."""
        assert not self._sampler_is_empty
        looked_at = time.monotonic()

        def is_abandoned() -> bool:
            nonlocal looked_at
            if time.monotonic() - looked_at < _SECONDS_BETWEEN_LOOKS:
                return False
            looked_at = time.monotonic()
            return self._is_interrupted()

        opening = opening_tokens([request.prompt_ids for request in requests])
        try:
            with suppress(Abandoned):
                with metered(self.world) as usage, self._phase("rollout"):
                    for group in self.sampler.stream(requests, params, is_abandoned):
                        if answers:
                            request = requests[group.request]
                            for completion in group.completions:  # here, since the driver would take minutes for all
                                add_texts(self._tokenizer, request, completion)
                            known = opening if group.request else 0
                            extent = sampling_extent(len(request.prompt_ids), group.completions, known)
                            self.world.flops = self.world.flops.plus(Flops(self._sampler_shape.forward(extent)))
                            yield group
                yield usage
        except OutOfMemory as error:  # no rank of the actor waits for this one, so the run can still save
            raise RunError(f"Sampling does not fit. {OUT_OF_MEMORY_ADVICE} {error}") from None

    def load_sampler_from(self, role: str, buckets: list[list[str]]) -> None:
        with self._phase(role, "rollout"):
            gathered = (list(self.engines[role].model_weights(names)) for names in buckets)
            self.sampler.load_weights(gathered, is_last=True)
        self._sampler_is_empty = False

    def sampler_is_empty(self) -> bool:
        """Return whether the sampler has dropped its weights to make room for another role."""
        return self._sampler_is_empty

    def _rest_sampler(self) -> None:
        self._sampler_is_empty = self._drops_sampler
        self.sampler.rest()

    def weight_bytes(self, role: str, whole_layers: bool) -> dict[str, int]:
        engine = self.engines[role]
        return {name: size * engine.dtype.itemsize for name, size in engine.changing_weights(whole_layers).items()}

    def host_weights(self, role: str, names: list[str]) -> list[HostWeight]:
        """Only rank 0 returns the weights. Between pools they go by way of the host, since XPU has no IPC handles."""
        with self._holding(role):
            weights = self.engines[role].model_weights(names)
            bucket = [HostWeight.of(name, weight) for name, weight in weights if self.world.rank == 0]
            self.world.device.synchronize()
            return bucket

    def load_sampler(self, bucket: list[HostWeight], is_last: bool) -> None:
        with self._holding("rollout"):
            self.sampler.load_weights([[(weight.name, weight.tensor()) for weight in bucket]], is_last)

    def export(self, role: str, spec: ModelSpec, destination: Destination) -> None:
        engine = self.engines[role]
        weights = engine.trained_weights()
        with self._holding(role):
            if self.world.rank == 0:
                adapter, device = engine.network.adapter, self.world.torch_device
                write_model(_pretrained(spec, to_save=True), weights, adapter, engine.dtype, destination, device)
            else:
                for _ in weights:  # take part in each gather
                    pass

    def compute_dtype(self, role: str) -> str:
        return str(self.engines[role].dtype).removeprefix("torch.")

    def begin_save(self, role: str, folder: Path) -> None:
        with self._holding(role, f"{role} optimizer"):
            self._shards_of(role).begin_save(folder)

    def saved_files(self, role: str, wait: bool) -> dict[str, Checksum] | str | None:
        """Or why the save failed, or None if it goes on."""
        try:
            return self._shards[role].saved_files(wait)
        except RunError as error:
            return str(error)

    def load(self, role: str, folder: Path, with_optimizer: bool) -> None:
        with self._holding(role, f"{role} optimizer"):
            self._shards_of(role).load(folder, with_optimizer)

    def _shards_of(self, role: str) -> Shards:
        if role not in self._shards:
            self._shards[role] = Shards(self.engines[role], self.world)
        return self._shards[role]

    @contextmanager
    def _phase(self, *roles: str) -> Iterator[None]:
        with self._holding(*roles):
            yield
        if self._frees_cache:
            self.world.device.empty_cache()

    @contextmanager
    def _holding(self, *roles: str) -> Iterator[None]:
        """With these roles, or roles' optimizers, on the device. With offload, the others leave it first."""
        try:
            if self._sampler is not None and "rollout" not in roles:
                self._rest_sampler()
            self._offload.keep_only(roles)
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            raise OutOfMemory(f"Rank {self.world.rank} is out of memory. {brief(error)}") from None


def _pretrained(spec: ModelSpec, *, to_save: bool = False) -> Pretrained:
    source = spec.source.on_this_node()
    classifier = spec.head == "score" or (spec.head != "policy" and source.is_classifier())
    return Pretrained(source, classifier=classifier, to_save=to_save)


def _summary(dtype: torch.dtype, fast_path: bool, notes: list[str]) -> str:
    path = "; ".join(notes) or ("fast path" if fast_path else "plain path")
    return f"{'bf16' if dtype == torch.bfloat16 else 'fp32'}, {path}"
