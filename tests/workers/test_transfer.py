"""The actor's weights reach the samplers of another pool."""

import copy
import pickle

import numpy as np
import pytest
import tiny
import torch
from harness import recipe_on, tiny_run, weights_of

from workers.process.weights import HostWeight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_travel_beside_their_pickle_and_are_not_copied_out_of_it(dtype):
    """Ray maps such out-of-band buffers from its object store."""
    weight, buffers = torch.randn(300, 200).to(dtype).T, []
    pickled = pickle.dumps(HostWeight.of("name", weight), protocol=5, buffer_callback=buffers.append)
    stored = np.frombuffer(bytes(buffers[0]), np.uint8)  # read-only, like the store
    arrived = pickle.loads(pickled, buffers=[stored]).tensor()
    assert len(pickled) < 1000 and torch.equal(arrived, weight) and arrived.data_ptr() == stored.ctypes.data


def test_weights_reach_another_pool_whole_in_several_buckets(pool, model, tmp_path, monkeypatch):
    monkeypatch.setattr("framework.models.buckets.BUCKET_BYTES", 10_000)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two two"}])
    with recipe_on(pool, tiny_run(model(), rows, "actor.lr=1e-2")) as (recipe, roles, _):
        roles.rollout.pool, buckets, relay = copy.copy(pool), [], pool.relay
        pool.relay = lambda legs, to, role: relay(
            [buckets.append(leg.send.keywords["names"]) or leg for leg in legs], to, role=role
        )
        recipe.step(1, [0, 1])
        roles.rollout.follow(roles.actor)
    sampler = {f"model.{name}": weight.cpu() for name, weight in pool.worker.rollout.sampler.model.named_parameters()}
    assert all(weight.equal(sampler[name]) for name, weight in weights_of(pool, "actor").items())
    assert len(buckets) > 3 and sum(map(len, buckets)) == len(sampler)
