"""The actor's weights reach the samplers of another pool."""

import copy
import os
import pickle
import random

import numpy as np
import pytest
import tiny
import torch
from harness import random_batch, role_on, sampler_on, settings_of

from engine.training.rows import Rows
from framework.algorithms.losses import Loss
from framework.errors import RunError
from framework.models.adapters import find_adapter
from framework.models.buckets import BUCKETS_IN_FLIGHT
from framework.sampling import Request, SamplingParams
from workers.pool import Leg, broadcast
from workers.process.shared_memory import SharedMemory
from workers.process.weights import BucketLayout, Delivery, Routes
from workers.roles import transfer
from workers.roles.transfer import plan_routes


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("framework.models.buckets.BUCKET_BYTES", 5_000)


def as_another_pool(pool):
    """Return the same workers under another handle, to which weights go as they would to a pool of its own."""
    return copy.copy(pool)


def train(actor, seed):
    actor.update(random_batch(seed), lambda output, _: Loss(-output[0].sum(), {}, {}), 1e-2)


def assert_samplers_have_the_gathered_weights(pool):
    def compare(worker):
        sampled = dict(worker.rollout.sampler.model.named_parameters())
        gathered = worker.models["actor"].engine.model_weights(sampled)
        return [name for name, weight in gathered if not weight.equal(sampled[name])]

    assert broadcast(pool, compare) == [[]] * pool.size


def spy_on_deliveries(pool, monkeypatch):
    deliveries, relay = [], pool.relay

    def noted(legs):
        for leg in legs:
            deliveries.append(leg.send.keywords["delivery"])
            yield leg

    monkeypatch.setattr(pool, "relay", lambda legs, target: relay(noted(legs), target))
    return deliveries


@pytest.mark.parametrize("lora_rank", [0, 3])
def test_weights_arrive_bit_for_bit_by_every_route(ranks, model, monkeypatch, lora_rank):
    """The odd size gives the ranks unequal shards."""
    folder = model(dtype=torch.bfloat16, intermediate_size=45)
    adapter = find_adapter(settings_of(f"model.lora.rank={lora_rank}").model.lora, 0) if lora_rank else None
    actor = role_on(ranks, folder, dtype="bf16", training=settings_of().actor, adapter=adapter)
    sampler = sampler_on(ranks, folder, dtype="bf16")
    train(actor, 0)
    sampler.load_weights(actor)
    assert_samplers_have_the_gathered_weights(ranks)

    sampler.pool, deliveries = as_another_pool(ranks), spy_on_deliveries(ranks, monkeypatch)
    everyone = set(range(ranks.size))
    for seed, elsewhere in enumerate([set(), {ranks.size - 1}, everyone], start=1):

        def routes(memories, *rest, elsewhere=elsewhere):
            return plan_routes([None if rank in elsewhere else own for rank, own in enumerate(memories)], *rest)

        monkeypatch.setattr(transfer, "plan_routes", routes)
        deliveries.clear()
        train(actor, seed)
        sampler.load_weights(actor)
        assert_samplers_have_the_gathered_weights(ranks)
        assert deliveries[0].routes[:2] == (everyone - elsewhere, elsewhere)
        assert len({delivery.slot_offset for delivery in deliveries}) <= BUCKETS_IN_FLIGHT <= len(deliveries)


@pytest.mark.slow
def test_ranks_that_share_no_memory_both_write_and_send(two_ranks, model, monkeypatch):
    """Each worker stands for a node with one of the actor's ranks and one sampler."""

    def hostname_by_rank(worker, size):
        return worker.memory.offer(size)._replace(hostname=f"node{worker.world.rank}")

    monkeypatch.setattr("workers.process.worker.Worker.offer_memory", hostname_by_rank)
    broadcast(two_ranks, lambda worker: worker.memory.close())
    actor = role_on(two_ranks, model(), training=settings_of().actor)
    sampler, deliveries = sampler_on(as_another_pool(two_ranks), model()), spy_on_deliveries(two_ranks, monkeypatch)
    train(actor, 0)
    sampler.load_weights(actor)
    assert_samplers_have_the_gathered_weights(two_ranks)
    assert deliveries[0].routes == Routes(writers={0, 1}, senders={0, 1}, fetched_by=[[1], [0]])


def test_a_slot_is_not_written_again_while_the_sampler_holds_a_weight_of_it(pool, model, monkeypatch):
    actor, sampler = role_on(pool, model(), training=settings_of().actor), sampler_on(as_another_pool(pool), model())
    load, kept, deliveries = pool.worker.rollout.load_weights, [], spy_on_deliveries(pool, monkeypatch)

    def load_the_first_bucket_last(buckets, version, is_last):
        if kept:
            load([*buckets, kept] if is_last else buckets, version, is_last)
        else:
            kept.extend((name, weight[:]) for name, weight in buckets[0])

    monkeypatch.setattr(pool.worker.rollout, "load_weights", load_the_first_bucket_last)
    train(actor, 0)
    sampler.load_weights(actor)
    assert_samplers_have_the_gathered_weights(pool)
    assert len({delivery.slot_offset for delivery in deliveries}) == 2 < len(deliveries)


@pytest.mark.vllm
def test_vllm_samples_alike_after_either_transfer_and_gives_back_the_layers_slots(pool, model, monkeypatch):
    def log_probs():
        return sampler.generate([Request([5, 9, 3], 0, SamplingParams(8, 1.0))])[0].log_probs

    folder = model(**tiny.WIDE | {"num_hidden_layers": 4})
    actor = role_on(pool, folder, training=settings_of().actor)
    sampler, deliveries = (
        sampler_on(as_another_pool(pool), folder, backend="vllm"),
        spy_on_deliveries(pool, monkeypatch),
    )
    before = log_probs()
    train(actor, 0)
    sampler.load_weights(actor)
    after, sampler.pool = log_probs(), pool
    sampler.load_weights(actor)
    assert before != after == log_probs()
    assert len({delivery.slot_offset for delivery in deliveries}) <= 2 < len(deliveries)


@pytest.mark.slow
def test_a_rank_that_fails_to_send_ends_the_transfer_while_another_is_busy(two_ranks, tmp_path):
    def send(worker):
        if worker.world.rank == 1:
            raise RunError("rank 1 failed")
        (tmp_path / "pipe").read_text()

    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RunError, match="rank 1 failed"):
        two_ranks.relay([Leg(send, lambda worker, *sent: None)], two_ranks)
    (tmp_path / "pipe").write_text("")


@pytest.mark.parametrize("seed", range(20))
def test_every_samplers_memory_gets_each_shard_and_fetches_only_what_it_lacks(seed):
    rng = random.Random(seed)
    shards = list(range(rng.randint(1, 8))) * rng.randint(1, 3)
    samplers = rng.choices("abc", k=rng.randint(1, 8))
    actors = rng.choices([None, *samplers], k=len(shards))
    routes = plan_routes(actors, shards, samplers)
    for memory in set(samplers):
        written = {shards[rank] for rank in routes.writers if actors[rank] == memory}
        shares = [ranks for ranks, own in zip(routes.fetched_by, samplers, strict=True) if own == memory]
        assert sorted([*written, *(shards[rank] for ranks in shares for rank in ranks)]) == sorted(set(shards))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert len(routes.senders) == len({shards[rank] for rank in routes.senders})


def test_memory_is_shared_only_with_an_owner_that_can_be_reached():
    owner, other = SharedMemory(), SharedMemory()
    address = owner.offer(100)
    unreachable = [{"hostname": "elsewhere"}, {"name": "another file"}, {"path": f"{address.path}000"}]
    strangers = [address._replace(**change) for change in unreachable]
    assert other.join(strangers, 100) is None
    for size in (100, 10_000):
        assert owner.join([owner.offer(size)], size) == other.join([*strangers, address], size) == address.name
        owner.view(size - 3, 3)[:] = [1, 2, 3]
        assert other.view(size - 4, 4).tolist() == [0, 1, 2, 3]
    assert os.stat(address.path).st_nlink == 0  # no file is left behind
    owner.close()
    other.close()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_for_another_node_travel_beside_their_pickle_and_are_not_copied_out_of_it(pool, dtype):
    """Ray maps such out-of-band buffers from its object store."""
    weight, buffers, arrived = torch.randn(300, 200).T, [], []
    memory, world, layout = pool.worker.memory, pool.worker.world, BucketLayout.of({"name": (200, 300)}, dtype)
    memory.join([memory.offer(layout.size)], layout.size)
    delivery = Delivery(layout, 0, plan_routes([None], [0], ["elsewhere"]))
    sent = delivery.write([Rows("name", 0, weight)], memory, world)
    pickled = pickle.dumps(sent, protocol=5, buffer_callback=buffers.append)
    stored = np.frombuffer(bytes(buffers[0]), np.uint8)  # read-only, like the store
    delivery.read([pickle.loads(pickled, buffers=[stored])], memory, world, load=arrived.extend)
    ((_, tensor),) = arrived
    assert len(pickled) < 1000 and tensor.equal(weight.to(dtype)) and tensor.data_ptr() == stored.ctypes.data
