"""What a call cost on one device: time, operations and memory."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from engine.devices import restart_peak
from engine.devices.world import World
from framework.planning.flops import Flops


@dataclass
class Usage:
    seconds: float = 0.0  # excluding waits for the other ranks to be ready
    flops: Flops = field(default_factory=Flops)
    peak_bytes: int = 0

    def add(self, later: "Usage") -> None:
        self.seconds, self.flops = self.seconds + later.seconds, self.flops.plus(later.flops)
        self.peak_bytes = max(self.peak_bytes, later.peak_bytes)


@contextmanager
def metered(world: World) -> Iterator[Usage]:
    usage, began, flops, waited_s = Usage(), time.perf_counter(), world.flops, world.waited_s
    restart_peak(world.torch_device)
    yield usage
    world.device.synchronize()
    usage.seconds = time.perf_counter() - began - (world.waited_s - waited_s)
    usage.flops = Flops(world.flops.useful - flops.useful, world.flops.recomputed - flops.recomputed)
    usage.peak_bytes = restart_peak(world.torch_device)


def mean_seconds(world: World, work: Callable[[], object], repeats: int = 5) -> float:
    work()
    world.device.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    world.device.synchronize()
    return (time.perf_counter() - start) / repeats


def matmul_tflops(world: World, dtype_setting: str) -> float:
    """Measure the device's matmul rate, at the first matrix size that takes long enough to time."""
    dtype = world.compute_dtype(dtype_setting)
    for size in (512, 1024, 2048, 4096, 8192):
        matrix = torch.full((size, size), 0.01, device=world.torch_device, dtype=dtype)
        if (seconds := mean_seconds(world, partial(torch.mm, matrix, matrix))) > 0.01:
            break
    return 2 * size**3 / seconds / 1e12
