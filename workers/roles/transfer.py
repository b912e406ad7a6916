"""Sending the actor's weights to the sampler."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from framework.models.buckets import bucketed
from framework.sampling import Backend
from workers.pool import Leg, Pool, broadcast
from workers.process.model_worker import ModelWorker
from workers.process.weights import BucketLayout, Delivery, Routes
from workers.process.worker import Worker
from workers.roles.model import ModelRole


def send_weights(actor: ModelRole, samplers: Pool, backend: Backend) -> None:
    """Copy the weights that training changes into every replica, a bucket at a time."""
    shapes, dtype = broadcast(actor.pool, ModelWorker.changing_weights, backend.takes_whole_layers, role=actor.name)[0]
    buckets = bucketed({name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()})
    if actor.pool is samplers:
        broadcast(samplers, Worker.load_sampler_from, actor.name, buckets, actor.version)
        return
    layouts = [BucketLayout.of({name: shapes[name] for name in names}, dtype) for names in buckets]
    slot_bytes = max(layout.size for layout in layouts)
    # There is room for every bucket, but a slot takes memory only once it is written, and free slots are reused first.
    free_offsets = {number * slot_bytes for number in range(len(layouts))}
    routes = _connect(actor.pool, samplers, len(layouts) * slot_bytes)

    def release(offset: int, is_free_by_sampler: list[bool]) -> None:
        if all(is_free_by_sampler):
            free_offsets.add(offset)

    def legs() -> Iterator[Leg]:
        for layout in layouts:
            free_offsets.remove(offset := min(free_offsets))
            delivery = Delivery(layout, offset, routes)
            yield Leg(
                send=partial(Worker.write_bucket, role=actor.name, delivery=delivery),
                receive=partial(
                    Worker.read_bucket, delivery=delivery, version=actor.version, is_last=layout is layouts[-1]
                ),
                finish=partial(release, offset),
            )

    actor.pool.relay(legs(), samplers)


def _connect(actor: Pool, samplers: Pool, size: int) -> Routes:
    """Have all workers map the memory of the first sampler that they can reach."""
    offers = broadcast(samplers, Worker.offer_memory, size)
    actor_memories, shards = zip(*broadcast(actor, Worker.join_memory, offers, size), strict=True)
    sampler_memories, _ = zip(*broadcast(samplers, Worker.join_memory, offers, size), strict=True)
    return plan_routes(actor_memories, shards, sampler_memories)


def plan_routes(actor_memories: Sequence[str | None], shards: Sequence[int], sampler_memories: Sequence[str]) -> Routes:
    """Plan how every shard reaches each sampler's memory, given each rank's shared memory and shard index."""
    fetched_by: list[list[int]] = [[] for _ in sampler_memories]
    for memory in set(sampler_memories):
        readers = [rank for rank, own in enumerate(sampler_memories) if own == memory]
        written = {shard for shard, own in zip(shards, actor_memories, strict=True) if own == memory}
        for number, shard in enumerate(sorted(set(shards) - written)):
            fetched_by[readers[number % len(readers)]].append(shards.index(shard))
    return Routes(
        writers={rank for rank, memory in enumerate(actor_memories) if memory in sampler_memories},
        senders={rank for ranks in fetched_by for rank in ranks},
        fetched_by=fetched_by,
    )
