"""What every sampler back end does. tests/engine/sampler/test_sampler_contract.py holds them to it."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from framework.sampling import Completion, Request

Bucket = list[tuple[str, Tensor]]  # whole layers, under transformers' names


class Abandoned(Exception):
    pass


class Sampler(Protocol):
    notes: list[str]  # on how it computes

    def add(self, key: int, request: Request) -> None: ...

    def abort(self, key: int) -> None:
        """Drop a request. An unknown or finished key is ignored."""

    def advance(self) -> list[tuple[int, Completion]]:
        """Admit waiting requests, decode a few tokens, and return the responses that have ended."""

    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        """Load new weights. A transfer may take several calls, and nothing is sampled before its last."""

    def weight_tensors(self) -> Iterable[Tensor]:
        """Those that the worker may move to the host while the sampler is idle."""

    def rest(self) -> None:
        """Another role is about to use the device."""
