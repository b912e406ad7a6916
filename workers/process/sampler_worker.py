"""One rank of a sampler's replica."""

from collections.abc import Iterable, Mapping, Sequence

from engine.devices.meter import Usage, metered
from engine.devices.world import World
from engine.model.spec import ModelSpec
from engine.sampler.interface import Bucket, Sampler
from engine.sampler.native.sampler import NativeSampler
from engine.sampler.vllm.sampler import VllmSampler
from framework.errors import OUT_OF_MEMORY_ADVICE, OutOfMemory, RunError
from framework.sampling import Backend, CacheSize, Completion, Request, add_texts
from workers.process.residency import Residency


class SamplerWorker:
    """One rank of a replica. All ranks of a replica have to get the same calls."""

    def __init__(self, spec: ModelSpec, cache: CacheSize, backend: Backend, world: World, residency: Residency) -> None:
        self.world, self._residency = world, residency
        self._answers = world.rank % backend.tensor_parallel_size == 0  # only one rank returns the replica's results
        self._requests: dict[int, Request] = {}  # the unfinished requests
        dtype, pretrained = world.compute_dtype(spec.dtype), spec.pretrained()
        self._tokenizer = pretrained.source.tokenizer()
        self.sampler: Sampler
        with residency.holding():
            if backend.name == "vllm":
                world.device.empty_cache()
                self.sampler = VllmSampler(world, pretrained, dtype, cache, backend)
            else:
                self.sampler = NativeSampler(world, pretrained, self._tokenizer, dtype, cache, spec.fast_path)
        residency.offload.add("rollout", self.sampler.weight_tensors, "never" if backend.drops_weights else "always")
        residency.rest_sampler = self.rest
        self._drops_weights = backend.drops_weights and (backend.sleeps or residency.offload.is_on)
        self._is_empty = False
        # so that the check before training also covers waking up
        if backend.has_own_model_code and self._drops_weights:
            self.rest()
        self.summary = spec.summary(dtype, self.sampler.notes)

    def advance(self, added: Mapping[int, Request], aborted: Sequence[int]) -> tuple[dict[int, Completion], Usage]:
        """Add and abort requests, decode a few tokens, and return the responses that have ended."""
        assert not self._is_empty
        try:
            with metered(self.world) as usage, self._residency.holding("rollout"):
                for key, request in added.items():
                    self._requests[key] = request
                    self.sampler.add(key, request)
                for key in aborted:
                    self._requests.pop(key, None)
                    self.sampler.abort(key)
                ended = dict(self.sampler.advance())
        except OutOfMemory as error:  # no rank of the actor waits for this one, so the run can still save
            raise RunError(f"Sampling does not fit. {OUT_OF_MEMORY_ADVICE} {error}") from None
        for key, completion in ended.items():
            request = self._requests.pop(key)
            if self._answers:  # decode the texts here, since the driver would take minutes for all of them
                add_texts(self._tokenizer, request, completion)
        if not self._requests:
            self._residency.end_phase()
        return (ended, usage) if self._answers else ({}, Usage(usage.seconds, peak_bytes=usage.peak_bytes))

    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        """Load some or all of a transfer's buckets. The caller has to hold the sampler on the device."""
        self.sampler.load_weights(buckets, version, is_last)
        self._is_empty &= not is_last

    def is_empty(self) -> bool:
        """Return whether the sampler has dropped its weights to make room for another role."""
        return self._is_empty

    def rest(self) -> None:
        self._is_empty = self._drops_weights
        self.sampler.rest()
