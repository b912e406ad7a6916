"""Sending the actor's weights to the sampler."""

from functools import partial

from framework.models.buckets import bucketed
from framework.sampling import Backend
from workers.pool import Leg, Pool, broadcast
from workers.process.model_worker import ModelWorker
from workers.process.worker import Worker
from workers.roles.model import ModelRole


def send_weights(actor: ModelRole, samplers: Pool, backend: Backend) -> None:
    """Copy the weights that training changes into every replica, a bucket at a time."""
    sizes = broadcast(actor.pool, ModelWorker.weight_bytes, backend.takes_whole_layers, role=actor.name)[0]
    buckets = bucketed(sizes)
    if actor.pool is samplers:
        broadcast(samplers, Worker.load_sampler_from, actor.name, buckets, actor.version)
        return
    senders = [partial(ModelWorker.host_weights, names=names) for names in buckets]
    receivers = [partial(Worker.load_sampler, version=actor.version, is_last=names is buckets[-1]) for names in buckets]
    actor.pool.relay(map(Leg, senders, receivers), samplers, role=actor.name)
