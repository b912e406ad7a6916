"""vLLM as a sampler. Its engine runs in the worker's own process, on the ranks of the pool's process group."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.devices import HOST
from engine.devices.world import World
from engine.model.pretrained import Pretrained
from engine.progress import note_progress
from engine.sampler.interface import Abandoned, Bucket
from engine.sampler.tokens import Responses
from engine.sampler.vllm.weights import WeightLoader
from framework.errors import InputError, RunError, brief
from framework.sampling import PREFILL_TOKENS, Backend, CacheSize, Finished, GroupRequest, SamplingParams

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica lies within a node
}
_STEPS_BETWEEN_VOTES = 16


class VllmSampler:
    """One rank of a replica. Its ranks are neighbours in the pool, and all have to get the same calls."""

    def __init__(
        self, world: World, pretrained: Pretrained, dtype: torch.dtype, cache: CacheSize, backend: Backend
    ) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._world, self._ranks, self._sleeps = world, backend.tensor_parallel_size, backend.sleeps
        self._tokenizer = pretrained.source.tokenizer()  # only for stop strings
        self._asleep: list[str] = []
        self._sleep_level = 2 if backend.drops_weights else 1  # 1 copies the weights to the host and back
        self._temperature, self._is_tempered = 1.0, False
        self._request_ids = map(str, count())
        try:
            with _seated(world), warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._llm = _engine(world, pretrained, dtype, cache, backend)
            self._llm.apply_model(self._hook_head)
            self._weights = WeightLoader(self._llm, pretrained, dtype)
            self.load_weights(self._weights.buckets_of(pretrained), is_last=True)
            list(self.stream([GroupRequest([0], [0])], SamplingParams(1, 0.5), lambda: False))  # kernels refuse late
        except Exception as error:  # vLLM has no one kind of error for a model that it does not support
            raise InputError(
                f"vLLM cannot run {pretrained.source}. {brief(error)} rollout.backend=native samples without it, and "
                "VLLM_LOGGING_LEVEL=INFO shows its log."
            ) from None
        self.notes = [f"{world.size // self._ranks} replica(s) of {self._ranks} device(s)"]

    def _hook_head(self, model: Any) -> None:
        """vLLM's log-probs are either before the temperature or after top-k and top-p, and ours lie in between.

        So the logits get the temperature as they leave the model, and vLLM samples at 1 and reports "raw" ones.
        """
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        def temper(module: Any, inputs: Any, logits: Tensor | None) -> Tensor | None:
            self._is_tempered = True
            return logits if logits is None or self._temperature == 1 else logits.float() / self._temperature

        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.register_forward_hook(temper)

    def stream(
        self, requests: Sequence[GroupRequest], params: SamplingParams, is_abandoned: Callable[[], bool]
    ) -> Iterator[Finished]:
        self._wake("weights", "kv_cache")
        engine, responses, running = self._llm.llm_engine, Responses(requests, params, self._tokenizer), {}
        self._temperature, self._is_tempered = params.temperature or 1.0, False
        try:
            for request, group in responses.unfinished():
                for seed, response in zip(request.seeds, group, strict=True):
                    running[name := next(self._request_ids)] = response
                    engine.add_request(name, {"prompt_token_ids": request.prompt_ids}, _params_for(params, seed))
            for step in count(1):
                if not running:
                    return
                note_progress()
                if step % _STEPS_BETWEEN_VOTES == 0 and self._any_rank(is_abandoned()):
                    raise Abandoned
                if self._take(engine.step(), running):
                    yield from responses.newly_finished()
        finally:
            engine.abort_request(list(running))

    def _take(self, outputs: Sequence[Any], running: dict[str, Any]) -> bool:
        """Whether a response has ended. Our own rules say when, so that they are the native sampler's."""
        ended = []
        for output in outputs:
            if self._temperature != 1 and not self._is_tempered:
                raise RunError("vLLM's model did not apply the temperature. Use rollout.backend=native.")
            (new,), response = output.outputs, running[output.request_id]
            log_probs = [entry[token].logprob for token, entry in zip(new.token_ids, new.logprobs or (), strict=True)]
            response.extend(list(new.token_ids), log_probs)
            if response.completion is not None:
                ended.append(output.request_id)
                del running[output.request_id]
            elif output.finished:
                raise RunError(f"vLLM ended a response early, for the reason {new.finish_reason!r}.")
        if ended:
            self._llm.llm_engine.abort_request(ended)  # those that a stop string ended
        return bool(ended)

    def _any_rank(self, is_true: bool) -> bool:
        if self._ranks == 1:
            return is_true
        from vllm.distributed import get_tp_group

        votes = torch.tensor(int(is_true))
        dist.all_reduce(votes, group=get_tp_group().cpu_group)
        return bool(votes)

    def load_weights(self, buckets: Iterable[Bucket], is_last: bool) -> None:
        self._wake("weights")  # the cache sleeps on, and leaves its room to the actor's gathers
        for bucket in buckets:
            self._weights.load(bucket)
            note_progress()
        if is_last:
            self._weights.finish()
            if not self._llm.reset_prefix_cache():
                raise RunError("vLLM kept its prefix cache, which the old weights computed.")
        self._world.device.synchronize()

    def weight_tensors(self) -> Iterable[Tensor]:
        return ()  # vLLM moves them itself

    def rest(self) -> None:
        if self._sleeps and "weights" not in self._asleep:
            self._llm.sleep(level=self._sleep_level)
            self._asleep = ["weights", "kv_cache"]

    def _wake(self, *tags: str) -> None:
        for tag in tags:
            if tag in self._asleep:
                self._world.device.empty_cache()  # vLLM's allocator can't take from torch's
                self._llm.wake_up(tags=[tag])
                self._asleep.remove(tag)


def close_vllm() -> None:
    """vLLM keeps its groups in globals, where a later run in this process would find them."""
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        state.destroy_model_parallel()
        state.destroy_distributed_environment()


def _engine(world: World, pretrained: Pretrained, dtype: torch.dtype, cache: CacheSize, backend: Backend) -> Any:
    import vllm

    if world.torch_device == HOST:
        _forgo_shared_memory()
    context = getattr(pretrained.stored.config.get_text_config(), "max_position_embeddings", None)
    options = {
        "dtype": dtype,
        "trust_remote_code": pretrained.source.trust_remote_code,
        # The first weights come the way that all later ones do, so one that it misses shows at once.
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": backend.tensor_parallel_size,
        "max_model_len": min(cache.sequence_tokens, context or cache.sequence_tokens),
        "max_num_seqs": cache.sequences,
        "max_num_batched_tokens": max(cache.sequences, PREFILL_TOKENS),
        "kv_cache_memory_bytes": cache.kv_bytes,
        "gpu_memory_utilization": 0.01,  # with the cache's size given, this only has to be free
        "enable_prefix_caching": True,
        "enable_sleep_mode": backend.sleeps,
        "enforce_eager": not world.device.vllm_compiles,
    }
    if pretrained.source.max_position_embeddings is not None:  # vLLM reads the config from its file
        config, change = pretrained.source.config(), {"max_position_embeddings": context}
        options["hf_overrides"] = change if config.get_text_config() is config else {"text_config": change}
    return vllm.LLM(str(pretrained.source.folder), **options | dict(backend.options))


def _forgo_shared_memory() -> None:
    """The CPU's ranks then talk through gloo. Under an external launcher vLLM gives its files in /dev/shm the same name
    in every run, so two runs would collide, and one that was killed would block all later ones."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def _params_for(params: SamplingParams, seed: int) -> Any:
    from vllm.sampling_params import RequestOutputKind
    from vllm.sampling_params import SamplingParams as VllmParams

    return VllmParams(
        max_tokens=params.max_new_tokens,
        temperature=float(params.temperature > 0),
        top_p=params.top_p,
        top_k=max(params.top_k, 0),
        seed=seed,
        ignore_eos=True,
        stop_token_ids=sorted(params.end_ids),
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if params.stop else RequestOutputKind.FINAL_ONLY,
    )


@contextmanager
def _seated(world: World) -> Iterator[None]:
    """vLLM reads its place from the variables of `torchrun`. It also sets some that are meant for its own children."""
    before = {name: os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD")}
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.torch_device.index or 0))
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    try:
        yield
    finally:
        set_threads(threads)
        torch.set_num_threads = set_threads
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
