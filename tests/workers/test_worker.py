"""A pool's worker."""

import copy
from dataclasses import replace

from harness import spec_of

from engine import registry
from workers.process.worker import Worker


def test_a_model_is_built_on_a_device_that_only_the_driver_has_registered(pool, model, monkeypatch):
    for table in ("_DEVICES", "_ENGINES"):
        monkeypatch.setattr(registry, table, {})
    world = copy.copy(pool.worker.world)
    world.device = replace(world.device, name="plugged")
    worker = Worker(world, frees_cache=False)
    worker.build_model("actor", spec_of(model(), fast_path=False))
    assert list(worker.models) == ["actor"]
