"""The driver's handle on the sampler's replicas."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from engine.devices.meter import Usage
from framework.models.buckets import bucketed
from framework.packing import balance
from framework.sampling import Backend, CacheSize, Completion, Finished, Request, SamplingParams
from workers.pool import Leg, Pool, broadcast
from workers.process.worker import ModelSpec, Worker
from workers.roles.model import ModelRole


class RolloutRole:
    """A replica is one device of the pool, or with tensor parallelism several neighbours."""

    def __init__(
        self, pool: Pool, spec: ModelSpec, cache: CacheSize, backend: Backend, actor: ModelRole | None = None
    ) -> None:
        """The actor is needed only by a sampler that drops its weights."""
        self.pool, self.backend, self._actor = pool, backend, actor
        self._updates = 0  # of the actor whose weights it has
        self.summary = broadcast(pool, Worker.build_sampler, spec, cache, backend)[0]

    def stream(
        self, requests: Sequence[Request], params: SamplingParams, usages: list[Usage] | None = None
    ) -> Iterator[Finished]:
        """Each request's completions as they come, while the others are still being sampled. Fills `usages`."""
        if self._actor is not None and self._is_empty():
            self.load_weights(self._actor)
        ranks = self.backend.tensor_parallel_size
        replicas = self.pool.size // ranks
        # The native sampler divides a prompt's samples where ranks would otherwise sit idle.
        cuts = -(-replicas // len(requests)) if self.backend.name == "native" else 1
        pieces, places = [], []
        for index, request in enumerate(requests):
            size = -(-len(request.seeds) // cuts)
            for first in range(0, len(request.seeds), size):
                pieces.append(replace(request, seeds=request.seeds[first : first + size]))
                places.append((index, first))
        shares = balance([float(len(p.prompt_ids) + len(p.seeds) * params.max_new_tokens) for p in pieces], replicas)
        arguments = [
            ([pieces[piece] for piece in shares[rank // ranks]], params, rank % ranks == 0)
            for rank in range(self.pool.size)
        ]
        parts: list[dict[int, list[Completion]]] = [{} for _ in requests]
        for rank, answer in self.pool.stream(Worker.generate, arguments):
            if isinstance(answer, Usage):
                if usages is not None:
                    usages.append(answer)
                continue
            item, completions = answer
            index, first = places[shares[rank // ranks][item]]
            parts[index][first] = completions
            if sum(map(len, parts[index].values())) == len(requests[index].seeds):
                yield Finished(index, [completion for _, part in sorted(parts[index].items()) for completion in part])

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        """The completions of each request."""
        groups = dict(self.stream(requests, params))
        return [groups[index] for index in range(len(requests))]

    def follow(self, actor: ModelRole) -> None:
        """Take the actor's weights, unless they are the ones that it has."""
        if self._updates != actor.updates or self._is_empty():
            self.load_weights(actor)

    def _is_empty(self) -> bool:
        return self.backend.drops_weights and any(broadcast(self.pool, Worker.sampler_is_empty))

    def load_weights(self, actor: ModelRole) -> None:
        sizes = broadcast(actor.pool, Worker.weight_bytes, actor.name, self.backend.name == "vllm")[0]
        buckets = bucketed(sizes)
        if actor.pool is self.pool:
            broadcast(self.pool, Worker.load_sampler_from, actor.name, buckets)
        else:
            senders = [partial(Worker.host_weights, role=actor.name, names=names) for names in buckets]
            receivers = [partial(Worker.load_sampler, is_last=names is buckets[-1]) for names in buckets]
            actor.pool.relay(map(Leg, senders, receivers), self.pool)
        self._updates = actor.updates
