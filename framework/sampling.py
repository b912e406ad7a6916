"""What a sampler is asked and what it answers, whatever its back end."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

FinishReason = Literal["eos", "stop", "length"]

PREFILL_TOKENS = 4096  # the most tokens that a sampler prefills in one pass
LOGIT_COPIES = 6  # the rows of fp32 logits that exist per sequence while its token is chosen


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
    """A request for one response. The tokens that it gets depend on nothing but these fields and the weights."""

    prompt_ids: list[int]
    seed: int
    params: SamplingParams
    continues_text: bool = False  # whether the prompt is plain text, or ends inside the assistant's turn


class Completion:
    """A finished response, with the token that ended it. Log-probs are at the temperature, before top-k and top-p.

    Ids and log-probs are kept as arrays: a step may have 10^8 tokens, and as lists they take ten times the memory.
    """

    def __init__(
        self,
        ids: ArrayLike,
        log_probs: ArrayLike,
        finish_reason: FinishReason,
        text: str = "",
        versions: tuple[tuple[int, int], ...] = ((0, 0),),
    ) -> None:
        """Store a response. `versions` has the first index and the weights' version of each run of tokens."""
        self.tokens, self.token_log_probs = np.asarray(ids, np.int32), np.asarray(log_probs, np.float32)
        self.finish_reason, self.text, self.versions = finish_reason, text, versions
        self.text_with_special_tokens = text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Completion) and all(np.array_equal(v, vars(other)[k]) for k, v in vars(self).items())

    @property
    def ids(self) -> list[int]:
        return self.tokens.tolist()

    @property
    def log_probs(self) -> list[float]:
        return self.token_log_probs.tolist()

    def token_versions(self) -> np.ndarray:
        """Return the version of the weights that wrote each token. If there is only one, it is stored once."""
        firsts, versions = zip(*self.versions, strict=True)
        if len(versions) == 1:
            return np.broadcast_to(np.int32(versions[0]), len(self.tokens))
        return np.array(versions, np.int32).repeat(np.diff([*firsts, len(self.tokens)]))


@dataclass(frozen=True)
class Backend:
    name: Literal["native", "vllm"]
    tensor_parallel_size: int = 1
    sleeps: bool = False  # whether it releases its device memory while other roles run
    options: Mapping[str, Any] = field(default_factory=dict)  # for vLLM's engine
    drops_weights: bool = False  # whether it discards its weights then, since an actor in its pool can resend them all

    @property
    def has_own_model_code(self) -> bool:
        """Return whether it has its own model implementation, so that its log-probs need a check and a correction."""
        return self.name == "vllm"

    @property
    def takes_whole_layers(self) -> bool:
        """Return whether it fuses a layer's weights, and so has to be sent all of them when one changes."""
        return self.name == "vllm"

    @property
    def needs_plain_allocator(self) -> bool:
        """Return whether its own allocator and all-reduce fail with torch's expandable segments."""
        return self.name == "vllm"


@dataclass(frozen=True)
class CacheSize:
    """What a sampler may use on each device, beside its weights."""

    total_bytes: int
    # The plan divides the total as follows. vLLM needs all of these, and the native sampler takes 0 as no further
    # limit.
    kv_bytes: int = 0  # for keys and values, which all sequences share by their lengths
    sequences: int = 0  # the most that run at a time, since each needs room for its logits
    sequence_tokens: int = 0


def response_text(tokenizer: Any, request: Request, completion: Completion, *, special_tokens: bool = False) -> str:
    """Return a response as rewards and people read it. End and pad tokens are left out even with `special_tokens`."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    # An end token need not be a special token, and is never part of the text.
    ids = completion.ids[:-1] if completion.finish_reason == "eos" else completion.ids
    if special_tokens:
        hidden = {tokenizer.eos_token_id, tokenizer.pad_token_id}
        ids = [token for token in ids if token not in hidden]
    if request.continues_text:
        # Some tokenizers drop a leading space, which a continuation needs.
        before, whole = decode(request.prompt_ids[-4:]), decode(request.prompt_ids[-4:] + ids)
        if whole.startswith(before):
            return whole[len(before) :]
    return decode(ids)


def add_texts(tokenizer: Any, request: Request, completion: Completion) -> None:
    """Give a completion its text, with and without special tokens. Equal texts are stored and sent once."""
    completion.text = plain = response_text(tokenizer, request, completion)
    special = response_text(tokenizer, request, completion, special_tokens=True)
    completion.text_with_special_tokens = plain if special == plain else special


def sample_seed(run_seed: int, step: int, row: int, sample: int, turn: int = 0) -> int:
    """Return a 63-bit seed that does not depend on the rank or the batch in which the sample is drawn."""
    name = f"{run_seed},{step},{row},{sample}" + (f",{turn}" if turn else "")
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
