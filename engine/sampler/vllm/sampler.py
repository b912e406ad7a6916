"""vLLM as a sampler."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.devices.world import World
from engine.model.pretrained import Pretrained
from engine.model.shape import shape_of
from engine.progress import note_progress
from engine.sampler.counting import count_flops
from engine.sampler.interface import ADVANCE_TOKENS, Bucket, complete
from engine.sampler.tokens import Response
from engine.sampler.vllm.startup import start_engine
from engine.sampler.vllm.temperatures import Temperatures
from engine.sampler.vllm.weights import WeightLoader
from framework.errors import InputError, RunError, brief
from framework.sampling import Backend, CacheSize, Completion, Request, SamplingParams


class _Submitted(NamedTuple):
    response: Response
    name: str  # the id under which vLLM reports the request
    internal_id: str  # the id that vLLM's batches use


class VllmSampler:
    """One rank of a replica. Its ranks are neighbours in the pool, and all have to get the same calls."""

    def __init__(
        self, world: World, pretrained: Pretrained, dtype: torch.dtype, cache: CacheSize, backend: Backend
    ) -> None:
        ranks = backend.tensor_parallel_size
        self._world, self._sleeps, self._asleep = world, backend.sleeps, list[str]()
        self._sleep_level = 2 if backend.drops_weights else 1  # level 1 copies the weights to the host and back
        self._tokenizer = pretrained.source.tokenizer()
        self._count = partial(count_flops, world, shape_of(pretrained.stored))
        self._counts_flops = world.rank % ranks == 0  # one rank counts for the whole replica
        self._waiting: OrderedDict[int, Response] = OrderedDict()
        self._submitted: dict[int, _Submitted] = {}
        self._ended: dict[int, Completion] = {}
        self._serials = count()
        self._version = self._salt = 0
        # the versions of the steps that were under way when the weights changed
        self._late_versions: deque[int] = deque()
        try:
            self._llm = start_engine(world, pretrained, dtype, cache, backend)
            self._engine, self._temperatures = self._llm.llm_engine, Temperatures(self._llm)
            self._most_submitted = 2 * self._engine.vllm_config.scheduler_config.max_num_seqs
            self._weights = WeightLoader(self._llm, pretrained, dtype)
            self.load_weights(self._weights.buckets_of(pretrained), version=0, is_last=True)
            # Sample once now, since an unsupported kernel fails only when it is first used.
            complete(self, [Request([0], 0, SamplingParams(1, 0.5))])
        except Exception as error:  # vLLM has no one kind of error for a model that it does not support
            raise InputError(
                f"vLLM cannot run {pretrained.source}. {brief(error)} rollout.backend=native samples without it, and "
                "VLLM_LOGGING_LEVEL=INFO shows its log."
            ) from None
        self.notes = [f"{world.size // ranks} replica(s) of {ranks} device(s)"]

    def add(self, key: int, request: Request) -> None:
        self._waiting[key] = Response(request, self._tokenizer)

    def abort(self, key: int) -> None:
        self._waiting.pop(key, None)
        self._ended.pop(key, None)
        if key in self._submitted:
            self._withdraw(key)

    def advance(self) -> list[tuple[int, Completion]]:
        try:
            for _ in range(ADVANCE_TOKENS):
                if self._waiting or self._submitted:
                    self._step()
        except BaseException:  # vLLM may have drawn tokens that never arrived here
            self._requeue(list(self._submitted))
            raise
        ended, self._ended = self._ended, {}
        return list(ended.items())

    def _step(self) -> None:
        self._wake("weights", "kv_cache")
        while self._waiting and len(self._submitted) < self._most_submitted:
            self._submit(next(iter(self._waiting)))
        version = self._late_versions.popleft() if self._late_versions else self._version
        for output in self._engine.step():
            self._take(output, version)
        note_progress()

    def _submit(self, key: int) -> None:
        """Submit a response to vLLM. The cache salt keeps it from reusing prefixes that older weights computed."""
        response, name = self._waiting[key], f"{key}/{next(self._serials)}"
        prompt = {"prompt_token_ids": response.tokens(), "cache_salt": str(self._salt)}
        internal_id = self._engine.add_request(name, prompt, _params_for(response))
        self._temperatures.add(internal_id, response.request.params.temperature)
        self._submitted[key] = _Submitted(response, name, internal_id)
        del self._waiting[key]

    def _take(self, output: Any, version: int) -> None:
        """Add a step's tokens to their response. Our own rules say when it ends, as in the native sampler."""
        key, (new,) = int(output.request_id.partition("/")[0]), output.outputs
        response = self._submitted[key].response
        if response.request.params.temperature not in (0, 1) and not self._temperatures.was_applied:
            raise RunError("vLLM's model did not apply the temperature. Use rollout.backend=native.")
        log_probs = [entry[token].logprob for token, entry in zip(new.token_ids, new.logprobs or (), strict=True)]
        first = response.length - 1
        response.extend(new.token_ids, log_probs, version)
        if self._counts_flops:
            if not response.computed:
                self._count(response, range(output.num_cached_tokens or 0, first), False)
            self._count(response, range(first, response.length - 1), True)
        if response.completion is not None:
            self._ended[key] = response.completion
            self._withdraw(key)  # vLLM does not know of stop strings
        elif output.finished:
            raise RunError(f"vLLM ended a response early, for the reason {new.finish_reason!r}.")

    def _withdraw(self, key: int) -> Response:
        response, name, internal_id = self._submitted.pop(key)
        self._engine.abort_request([name])
        self._temperatures.remove(internal_id)
        return response

    def _requeue(self, keys: list[int]) -> None:
        for key in reversed(keys):
            (response := self._withdraw(key)).mend()
            if response.completion is not None:
                self._ended[key] = response.completion
            else:
                self._waiting[key] = response
                self._waiting.move_to_end(key, last=False)

    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        self._wake("weights")  # the KV cache stays asleep, which leaves room for the actor's all-gathers
        for bucket in buckets:
            self._weights.load(bucket)
            note_progress()
        if is_last:
            self._weights.finish()
            self._requeue([key for key, submitted in self._submitted.items() if not submitted.response.ids])
            # On an accelerator, vLLM begins a step before it has returned the previous one.
            under_way = len(self._engine.engine_core.engine_core.batch_queue or ())
            self._late_versions += [self._version] * (under_way - len(self._late_versions))
            self._version, self._salt = version, self._salt + 1
        self._world.device.synchronize()

    def weight_tensors(self) -> Iterable[Tensor]:
        return ()  # vLLM moves them itself

    def rest(self) -> None:
        """Put vLLM to sleep if the device can release its memory. Elsewhere, the memory plan allows for its cache."""
        if self._sleeps and "weights" not in self._asleep:
            self._llm.sleep(level=self._sleep_level, mode="keep")
            self._asleep = ["weights", "kv_cache"]

    def _wake(self, *tags: str) -> None:
        for tag in tags:
            if tag in self._asleep:
                self._world.device.empty_cache()  # vLLM's allocator can't use memory that torch has cached
                self._llm.wake_up(tags=[tag])
                self._asleep.remove(tag)


def _params_for(response: Response) -> Any:
    from vllm.sampling_params import RequestOutputKind
    from vllm.sampling_params import SamplingParams as VllmParams

    params = response.request.params
    return VllmParams(
        max_tokens=response.length_limit - response.length,
        temperature=float(params.temperature > 0),
        top_p=params.top_p,
        top_k=max(params.top_k, 0),
        seed=response.request.seed ^ len(response.ids) << 32,  # a resumed response must not repeat its draws
        ignore_eos=True,
        stop_token_ids=sorted(params.end_ids),
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
