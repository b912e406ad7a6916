"""Starting vLLM's engine in the worker's own process, on the ranks of the pool's process group."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.devices import HOST
from engine.devices.world import World
from engine.model.pretrained import Pretrained
from framework.sampling import PREFILL_TOKENS, Backend, CacheSize

_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",  # a replica lies within a node
}


def close_vllm() -> None:
    """Destroy the groups that vLLM keeps in globals, where a later run in this process would find them."""
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        state.destroy_model_parallel()
        state.destroy_distributed_environment()


def start_engine(world: World, pretrained: Pretrained, dtype: torch.dtype, cache: CacheSize, backend: Backend) -> Any:
    """Start vLLM with weights that have yet to be loaded."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    context = getattr(pretrained.stored.config.get_text_config(), "max_position_embeddings", None)
    options = {
        "dtype": dtype,
        "trust_remote_code": pretrained.source.trust_remote_code,
        # The initial weights are loaded the same way as later ones, so any that the loader misses shows at once.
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
        "gpu_memory_utilization": 0.01,  # with the cache's size given, this share only has to be free
        "enable_prefix_caching": True,
        "enable_sleep_mode": backend.sleeps,
        "enforce_eager": not world.device.vllm_compiles,
    }
    if pretrained.source.max_position_embeddings is not None:  # vLLM reads the config from its file
        config, change = pretrained.source.config(), {"max_position_embeddings": context}
        options["hf_overrides"] = change if config.get_text_config() is config else {"text_config": change}
    if world.torch_device == HOST:
        options["worker_cls"] = "engine.sampler.vllm.cpu_worker.GlooWorker"
    with _seated(world), warnings.catch_warnings(action="ignore", category=FutureWarning):
        import vllm

        return vllm.LLM(str(pretrained.source.folder), **options | dict(backend.options))


@contextmanager
def _seated(world: World) -> Iterator[None]:
    """Give vLLM its rank through `torchrun`'s variables, and afterwards undo what it sets for its own children."""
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
