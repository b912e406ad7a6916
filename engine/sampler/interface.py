"""What every sampler back end does. tests/engine/sampler/test_sampler_contract.py holds them to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from framework.sampling import Finished, Request, SamplingParams

Bucket = list[tuple[str, Tensor]]  # whole layers, under transformers' names


class Abandoned(Exception):
    pass


class Sampler(Protocol):
    notes: list[str]  # on how it computes

    def stream(
        self, requests: Sequence[Request], params: SamplingParams, is_abandoned: Callable[[], bool]
    ) -> Iterator[Finished]:
        """Each request's completions, as soon as all of them have ended. May raise `Abandoned`."""

    def load_weights(self, buckets: Iterable[Bucket], is_last: bool) -> None:
        """A transfer may take several calls. Nothing is sampled before its last."""

    def weight_tensors(self) -> Iterable[Tensor]:
        """Those that the worker may move to the host while the sampler is idle."""

    def rest(self) -> None:
        """Another role is about to use the device."""
