"""The open sampler's interface on top of a back end that samples in one call."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from engine.model.shape import shape_of
from engine.sampler.interface import Bucket
from framework.packing import opening_tokens
from framework.planning.flops import Flops, sampling_extent
from framework.sampling import Completion, GroupRequest, Request


class Opened:
    def __init__(self, inner: Any, world: Any, pretrained: Any) -> None:
        self._inner, self._world, self._shape, self._version = inner, world, shape_of(pretrained.stored), 0
        self._aborted: set[int] = set()
        self._waiting: dict[int, Request] = {}
        self._running: Iterator[list[tuple[int, Completion]]] = iter(())
        self.notes, self.weight_tensors, self.rest = inner.notes, inner.weight_tensors, inner.rest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def add(self, key: int, request: Request) -> None:
        self._waiting[key] = request

    def abort(self, key: int) -> None:
        self._waiting.pop(key, None)
        self._aborted.add(key)

    def advance(self) -> list[tuple[int, Completion]]:
        if (ended := next(self._running, None)) is not None:
            return ended
        self._running = self._stream()
        return next(self._running, [])

    def _stream(self) -> Iterator[list[tuple[int, Completion]]]:
        if not self._waiting:
            return
        params = next(iter(self._waiting.values())).params
        taken = {key: self._waiting.pop(key) for key, one in list(self._waiting.items()) if one.params == params}
        keys = [list(run) for _, run in groupby(taken, key=lambda key: taken[key].prompt_ids)]
        groups = [GroupRequest(taken[run[0]].prompt_ids, [taken[key].seed for key in run]) for run in keys]
        opening, left = opening_tokens([group.prompt_ids for group in groups]), len(groups)
        stream = self._inner.stream(groups, params, lambda: False)
        for index, completions in stream:
            extent = sampling_extent(len(groups[index].prompt_ids), completions, opening if index else 0)
            self._world.flops = self._world.flops.plus(Flops(self._shape.forward(extent)))
            for completion in completions:
                completion.versions = ((0, self._version),)
            if not (left := left - 1):
                list(stream)
            yield [pair for pair in zip(keys[index], completions, strict=True) if pair[0] not in self._aborted]

    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        self._inner.load_weights(buckets, is_last)
        self._version = version
