"""The driver's handle on the sampler's replicas. Requests can be added, advanced and aborted at any time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NamedTuple

from engine.devices.meter import Usage
from engine.model.spec import ModelSpec
from framework.sampling import Backend, CacheSize, Completion, Request
from workers.pool import Pool, broadcast
from workers.process.sampler_worker import SamplerWorker
from workers.process.worker import Worker
from workers.roles.cost import Cost
from workers.roles.model import ModelRole
from workers.roles.transfer import send_weights


class Finished(NamedTuple):
    key: int
    completion: Completion
    replica: int  # the replica whose cache holds the sequence


@dataclass
class _Replica:
    ranks: range
    unfinished: dict[int, int] = field(default_factory=dict)  # the most tokens that each request can reach, by key
    tokens: int = 0  # the sum of those limits
    added: dict[int, Request] = field(default_factory=dict)  # requests to send with the next call
    aborted: list[int] = field(default_factory=list)  # keys to abort in the next call
    awaited: int = 0  # how many ranks have not answered the current call

    @property
    def is_decoding(self) -> bool:
        """Whether a call is working on unfinished requests. One may also be left over from requests that have ended."""
        return bool(self.awaited) and len(self.unfinished) > len(self.added)

    def take(self, key: int, request: Request) -> None:
        self.added[key], self.unfinished[key] = request, _most_tokens(request)
        self.tokens += self.unfinished[key]

    def drop(self, key: int) -> bool:
        """Forget a request, and return whether it was unfinished here."""
        tokens = self.unfinished.pop(key, None)
        self.tokens -= tokens or 0
        return tokens is not None


class RolloutRole:
    """The sampler's replicas. Each is one device of the pool or, with tensor parallelism, several adjacent ranks."""

    def __init__(
        self, pool: Pool, spec: ModelSpec, cache: CacheSize, backend: Backend, actor: ModelRole | None = None
    ) -> None:
        """Build the replicas. `actor` is needed only by a sampler that drops its weights, to reload them."""
        self.pool, self.backend, self._actor = pool, backend, actor
        self.version = 0  # the version of the actor's weights that the replicas have
        size = backend.tensor_parallel_size
        self._replicas = [_Replica(range(first, first + size)) for first in range(0, pool.size, size)]
        self._undealt: dict[int, Request] = {}
        self._keys = count()
        self.summary = broadcast(pool, Worker.build_sampler, spec, cache, backend)[0]

    def add(self, request: Request, *, replica: int | None = None) -> int:
        """Queue a request for the next `advance`, and return its key.

        A later turn of a conversation can pass the earlier turn's `replica`, to reuse its cache.
        """
        key = next(self._keys)
        if replica is None:
            self._undealt[key] = request
        else:
            self._replicas[replica].take(key, request)
        return key

    def abort(self, key: int) -> None:
        self._undealt.pop(key, None)
        for replica in self._replicas:
            if replica.drop(key) and replica.added.pop(key, None) is None:
                replica.aborted.append(key)

    @property
    def is_busy(self) -> bool:
        return bool(self._undealt) or any(one.unfinished or one.aborted or one.awaited for one in self._replicas)

    def new_cost(self) -> Cost:
        """Return a zero cost, for `advance` to add to."""
        return Cost(self.pool, [Usage() for _ in range(self.pool.size)])

    def advance(self, cost: Cost | None = None) -> list[Finished]:
        """Keep all replicas decoding, wait for the first that reports, and return the responses that it finished."""
        if not self.is_busy:
            return []
        if self._actor is not None and not any(replica.is_decoding for replica in self._replicas) and self._is_empty():
            self.load_weights(self._actor)
        self._deal()
        for replica in self._replicas:
            self._call(replica)
        rank, (ended, usage) = self.pool.receive()
        if cost is not None:
            cost.usages[rank].add(usage)
        number = rank // self.backend.tensor_parallel_size
        replica = self._replicas[number]
        finished = [Finished(key, completion, number) for key, completion in ended.items() if replica.drop(key)]
        replica.awaited -= 1
        self._call(replica)  # call again now, so that it decodes while the driver handles the responses
        return finished

    def generate(self, requests: Sequence[Request], cost: Cost | None = None) -> list[Completion]:
        """Sample these requests to completion. No other request may be in progress."""
        keys, completions = [self.add(request) for request in requests], dict[int, Completion]()
        while self.is_busy:
            completions |= {one.key: one.completion for one in self.advance(cost)}
        return [completions[key] for key in keys]

    def _call(self, replica: _Replica) -> None:
        if not replica.awaited and (replica.unfinished or replica.aborted):
            for rank in replica.ranks:
                self.pool.send(rank, SamplerWorker.advance, (replica.added, replica.aborted), role="rollout")
            replica.added, replica.aborted, replica.awaited = {}, [], len(replica.ranks)

    def _deal(self) -> None:
        """Assign the new requests to the least loaded replicas, starting with those that may take the most tokens."""
        requests, self._undealt = self._undealt, {}
        runs = sorted(self._runs(requests), key=lambda run: -sum(_most_tokens(requests[key]) for key in run))
        for run in runs:
            replica = min(self._replicas, key=lambda replica: replica.tokens)
            for key in run:
                replica.take(key, requests[key])
        for replica in self._replicas if runs else ():
            replica.added = dict(sorted(replica.added.items()))

    def _runs(self, requests: dict[int, Request]) -> Iterator[list[int]]:
        """Yield the keys of requests that share a prompt, divided only where replicas would otherwise sit idle."""
        runs = [list(run) for _, run in groupby(requests, key=lambda key: requests[key].prompt_ids)]
        for run in runs:
            cuts = -(-len(self._replicas) // len(runs))
            size = -(-len(run) // cuts)
            yield from (run[first : first + size] for first in range(0, len(run), size))

    def follow(self, actor: ModelRole) -> None:
        """Load the actor's weights, unless the replicas have them already."""
        if self.version != actor.version or self._is_empty():
            self.load_weights(actor)

    def load_weights(self, actor: ModelRole) -> None:
        send_weights(actor, self.pool, self.backend)
        self.version = actor.version

    def _is_empty(self) -> bool:
        return self.backend.drops_weights and any(broadcast(self.pool, SamplerWorker.is_empty, role="rollout"))


def _most_tokens(request: Request) -> int:
    return len(request.prompt_ids) + request.params.max_new_tokens
