"""The driver's handle on a pool's devices, whatever roles they hold."""

from dataclasses import dataclass
from pathlib import Path

from engine.model.spec import ModelSpec
from framework.models.sources import ModelSource
from framework.planning.memory import Footprint, Hardware
from framework.sampling import Backend
from framework.settings.schema import Settings
from workers.pool import Pool, broadcast
from workers.process.worker import Worker


@dataclass(frozen=True)
class Devices:
    pool: Pool

    def prepare(self, source: ModelSource, seed: int) -> None:
        """Make sure that every node has the model's files, and seed the devices."""
        broadcast(self.pool, Worker.prepare, source, seed)

    def have_bf16(self) -> bool:
        return all(broadcast(self.pool, Worker.has_bf16))

    def vllm_versions(self) -> list[str | None]:
        return broadcast(self.pool, Worker.vllm_version)

    def smallest(self, settings: Settings, backend: Backend | None) -> Hardware:
        """Set up the allocators for a pool with this sampler, and describe the device that has the least memory."""
        return min(broadcast(self.pool, Worker.hardware, settings, backend), key=lambda device: device.memory_bytes)

    def footprint(self, spec: ModelSpec) -> Footprint:
        return broadcast(self.pool, Worker.footprint, spec)[0]

    def set_offload(self, is_on: bool) -> None:
        broadcast(self.pool, Worker.set_offload, is_on)

    def peak_tflops(self, dtype_setting: str) -> float | None:
        return broadcast(self.pool, Worker.peak_tflops, dtype_setting)[0]

    def begin_trace(self) -> None:
        broadcast(self.pool, Worker.begin_trace)

    def end_trace(self, folder: Path, name: str) -> None:
        broadcast(self.pool, Worker.end_trace, folder, name)
