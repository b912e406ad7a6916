"""Which of a worker's roles have their tensors on the device."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.devices import is_out_of_memory
from engine.devices.offload import Offload
from engine.devices.world import World
from framework.errors import OutOfMemory, brief


class Residency:
    """Lets the roles of one pool take turns on its devices. With offload, idle roles are kept on the host."""

    def __init__(self, world: World, *, frees_cache: bool) -> None:
        self._world, self._frees_cache = world, frees_cache
        self.offload = Offload(world.device.synchronize)
        self.rest_sampler: Callable[[], None] | None = None  # set once the worker has a sampler

    @contextmanager
    def holding(self, *names: str) -> Iterator[None]:
        """Keep these roles or optimizers on the device, and turn any out-of-memory error into OutOfMemory."""
        try:
            if self.rest_sampler is not None and "rollout" not in names:
                self.rest_sampler()
            self.offload.keep_only(names)
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # the frames hold the activations
            raise OutOfMemory(f"Rank {self._world.rank} is out of memory. {brief(error)}") from None

    def end_phase(self) -> None:
        """Return the allocator's cached memory to the device, if `cluster.optimize_device_cache` asks for that."""
        if self._frees_cache:
            self._world.device.empty_cache()
