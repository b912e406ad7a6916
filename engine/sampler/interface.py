"""What every sampler back end does. tests/engine/sampler/test_sampler_contract.py holds them to it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from framework.sampling import Completion, Request

Bucket = list[tuple[str, Tensor]]  # whole layers, under transformers' names

ADVANCE_TOKENS = 16  # tokens per running response, in one call to `advance`


class Sampler(Protocol):
    """A sampler is always open: requests come and go, and weights change, between any two calls to `advance`.

    It adds the operations that it does to its world's `flops`.
    """

    notes: list[str]  # remarks for the log on how it computes

    def add(self, key: int, request: Request) -> None:
        """Queue a request. Whatever the cache already holds of its prompt is not computed again."""

    def abort(self, key: int) -> None:
        """Drop a request. An unknown or finished key is ignored."""

    def advance(self) -> list[tuple[int, Completion]]:
        """Admit waiting requests, decode a few tokens, and return the responses that have ended.

        Nothing in it depends on the clock, so the ranks of a replica stay in step, and a run can be repeated exactly.
        """

    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        """Load new weights. A transfer may take several calls, and nothing is sampled before the last one.

        Responses that have begun keep their KV cache and continue. No other response reuses what the old weights
        computed.
        """

    def weight_tensors(self) -> Iterable[Tensor]:
        """Return the tensors that the worker may move to the host while the sampler rests."""

    def rest(self) -> None:
        """Make room for another role on the device. Unfinished responses are kept, and later prefilled again."""


def complete(sampler: Sampler, requests: Sequence[Request]) -> list[Completion]:
    """Run these requests to completion, on a sampler that has no others."""
    for key, request in enumerate(requests):
        sampler.add(key, request)
    completions: dict[int, Completion] = {}
    while len(completions) < len(requests):
        completions.update(sampler.advance())
    return [completions[key] for key in range(len(requests))]
