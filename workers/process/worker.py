"""A pool's worker: one device, and this rank's part of every role that lives on it."""

from pathlib import Path

import torch

from engine.devices import cap_memory, configure_allocator
from engine.devices.meter import matmul_tflops
from engine.devices.world import World, describe_hardware
from engine.model.footprint import measure
from engine.model.spec import ModelSpec
from engine.registry import register_device
from engine.sampler.backend import vllm_version
from engine.sampler.interface import Bucket
from engine.sampler.vllm.startup import close_vllm
from engine.training.rows import own_rows
from framework.models.sources import ModelSource, quiet_transformers
from framework.planning.memory import Footprint, Hardware
from framework.sampling import Backend, CacheSize
from framework.settings.schema import Settings
from workers.process.model_worker import ModelWorker
from workers.process.residency import Residency
from workers.process.sampler_worker import SamplerWorker
from workers.process.shared_memory import Address, SharedMemory
from workers.process.weights import Delivery, Piece


class Worker:
    def __init__(self, world: World, *, frees_cache: bool) -> None:
        quiet_transformers()
        register_device(world.device)  # plug-ins run only in the driver
        self.world, self.residency = world, Residency(world, frees_cache=frees_cache)
        self.models: dict[str, ModelWorker] = {}
        self.rollout: SamplerWorker | None = None
        self.memory = SharedMemory()  # for weights in transit between pools

    def part(self, role: str | None) -> "Worker | ModelWorker | SamplerWorker | None":
        """Return the object that takes a role's calls. Calls without a role are for the worker itself."""
        return self if role is None else self.rollout if role == "rollout" else self.models[role]

    def close(self) -> None:
        self.memory.close()
        self.world.close(close_vllm)

    def build_model(self, role: str, spec: ModelSpec) -> str:
        """Build the role's model, and return a line that says how it will compute."""
        self.models[role] = ModelWorker(role, spec, self.world, self.residency)
        return self.models[role].summary

    def build_sampler(self, spec: ModelSpec, cache: CacheSize, backend: Backend) -> str:
        """Build the sampler, and return a line that says how it will compute."""
        self.rollout = SamplerWorker(spec, cache, backend, self.world, self.residency)
        return self.rollout.summary

    def load_sampler_from(self, role: str, buckets: list[list[str]], version: int) -> None:
        """Gather a role's weights and copy them into the sampler on the same device."""
        assert self.rollout is not None
        engine = self.models[role].engine

        def gather(names: list[str]) -> Bucket:
            if self.world.shards == 1:  # the sampler casts as it copies
                return [(rows.name, rows.values) for rows in own_rows(engine, self.world, names)]
            return list(engine.model_weights(names))

        with self.residency.holding(role, "rollout"):
            self.rollout.load_weights(map(gather, buckets), version, is_last=True)
        self.residency.end_phase()

    def offer_memory(self, size: int) -> Address:
        return self.memory.offer(size)

    def join_memory(self, offers: list[Address], size: int) -> tuple[str | None, int]:
        """Map one of the offered memory files. Return its name or None, and the index of this rank's FSDP shard."""
        return self.memory.join(offers, size), self.world.rank % self.world.shards

    def write_bucket(self, *, role: str, delivery: Delivery) -> dict[str, Piece]:
        """Send this rank's rows of a bucket to another pool, by way of the host, since XPU has no IPC handles."""
        with self.residency.holding(role):
            rows = own_rows(self.models[role].engine, self.world, list(delivery.layout.shapes))
            return delivery.write(rows, self.memory, self.world)

    def read_bucket(self, *sent: dict[str, Piece], delivery: Delivery, version: int, is_last: bool) -> bool:
        """Copy a bucket of another pool's weights into the sampler, and return whether its slot is free again."""
        rollout = self.rollout
        assert rollout is not None
        with self.residency.holding("rollout"):
            return delivery.read(
                sent, self.memory, self.world, load=lambda bucket: rollout.load_weights([bucket], version, is_last)
            )

    def prepare(self, source: ModelSource, seed: int) -> None:
        """Make sure that this node has the model's files, and seed the device."""
        source.on_this_node()
        self.world.device.seed(seed)

    def vllm_version(self) -> str | None:
        return vllm_version()

    def has_bf16(self) -> bool:
        return self.world.device.has_bf16()

    def hardware(self, settings: Settings, backend: Backend | None) -> Hardware:
        """Describe the device, and set up its allocator for a pool with this sampler, or with none."""
        world, share = self.world, self.world.device.allocator_share
        hardware = describe_hardware(world.seat, settings, world.compute_dtype(settings.model.dtype).itemsize)
        if not (backend and backend.needs_plain_allocator):
            configure_allocator(world.torch_device, world.device.allocator_options)
        has_limit = share is not None or settings.cluster.device_memory_gib is not None
        if has_limit and not (backend and backend.sleeps):  # torch counts a sleeping sampler's memory as in use
            cap_memory(world.torch_device, int((share or 1) * hardware.memory_bytes) - hardware.runtime_bytes)
        return hardware

    def footprint(self, spec: ModelSpec) -> Footprint:
        dtype = self.world.compute_dtype(spec.dtype)
        return measure(spec.source.on_this_node(), spec.head, dtype, spec.adapter, spec.fast_path)

    def set_offload(self, is_on: bool) -> None:
        self.residency.offload.is_on = is_on

    def peak_tflops(self, dtype_setting: str) -> float | None:
        """Return a CPU's measured peak, or an accelerator's published one if that is known."""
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
