"""What a sampler is asked and what it answers, whatever its back end."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["eos", "stop", "length"]

PREFILL_TOKENS = 4096  # a sampler adds prompts to a pass until it has this many
LOGIT_COPIES = 6  # rows of fp32 logits that a sequence has alive while its token is chosen


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    end_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """One prompt, and a seed for each response wanted."""

    prompt_ids: list[int]
    seeds: list[int]


@dataclass(frozen=True)
class Completion:
    """The ids include the token that ended the response. Log-probs are at the temperature, before top-k and top-p."""

    ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason


class Finished(NamedTuple):
    request: int  # its index
    completions: list[Completion]


@dataclass(frozen=True)
class Backend:
    name: Literal["native", "vllm"]
    tensor_parallel_size: int = 1
    sleeps: bool = False  # it leaves the device while other roles use it
    options: Mapping[str, Any] = field(default_factory=dict)  # for vLLM's engine


@dataclass(frozen=True)
class CacheSize:
    """What a sampler may use on each device, beside its weights."""

    total_bytes: int
    # vLLM has to be told these at its start.
    kv_bytes: int = 0
    sequences: int = 0  # at a time
    sequence_tokens: int = 0


def sample_seed(run_seed: int, step: int, row: int, sample: int) -> int:
    """A 63-bit seed that owes nothing to the rank or the batch in which the sample is drawn."""
    digest = hashlib.blake2b(f"{run_seed},{step},{row},{sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
