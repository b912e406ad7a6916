"""Choosing the next token, and knowing when a response has ended."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.errors import RunError
from framework.sampling import Completion, Finished, FinishReason, GroupRequest, SamplingParams


def choose(logits_BV: Tensor, seeds_B: Tensor, index_B: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Token number `index` of each response, and its log-prob. A row's draw depends on no other row."""
    rows, vocabulary = logits_BV.shape
    side = math.isqrt(vocabulary - 1) + 1
    logits = logits_BV.new_empty(rows, side * side, dtype=torch.float32)
    logits[:, :vocabulary], logits[:, vocabulary:] = logits_BV, -torch.inf
    if params.temperature not in (0, 1):
        logits /= params.temperature
    blocks = logits.view(rows, side, side)
    masses = all_masses = blocks.logsumexp(-1)
    if not params.temperature:
        tokens = logits.argmax(-1)
    else:
        if params.top_k > 0 or params.top_p < 1:
            blocks = _truncated(logits, params).view_as(blocks)
            masses = blocks.logsumexp(-1)
        tokens = _draw(blocks, masses, seeds_B, index_B).clamp(max=vocabulary - 1)  # NaN may point at the padding
    return tokens, logits.gather(1, tokens[:, None])[:, 0] - all_masses.logsumexp(-1)


def _truncated(logits: Tensor, params: SamplingParams) -> Tensor:
    """Top-k, then top-p of what is left. Tokens that tie with the last one kept are kept too."""
    vocabulary = logits.shape[1]
    best = logits.topk(min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary).values
    if params.top_p < 1:
        probs = best.softmax(-1)
        best = best.masked_fill(probs.cumsum(-1) - probs >= params.top_p, torch.inf)
    return logits.masked_fill(logits < best.amin(-1, keepdim=True), -torch.inf)


def _draw(blocks: Tensor, masses: Tensor, seeds_B: Tensor, index_B: Tensor) -> Tensor:
    """The Gumbel-max trick twice: for a block of the vocabulary by its log mass, then for a token in it.

    That needs 2 sqrt(V) random numbers instead of V. Unlike a search in cumulative sums, it all but never lets a
    rounding difference in the logits change the token, so another batch size gives the same text.
    """
    rows, side = masses.shape
    counters = index_B[:, None] * (2 * side) + torch.arange(2 * side, device=index_B.device)
    noise = -(-_uniform(seeds_B[:, None], counters).log()).log()
    block = (masses + noise[:, :side]).argmax(-1)
    within = (blocks[torch.arange(rows, device=block.device), block] + noise[:, side:]).argmax(-1)
    return block * side + within


def _uniform(seeds: Tensor, counters: Tensor) -> Tensor:
    """Number `counter` of the SplitMix64 stream `seed` (Steele et al. 2014), in (0, 1). The same on every device."""
    bits = seeds + (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return (_shifted(bits, 41).float() + 0.5) / 2**23


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A right shift that fills with zeros; torch's copies the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)


class Response:
    """A response being written, on the host."""

    def __init__(self, params: SamplingParams, tokenizer: Any) -> None:
        self._params, self._tokenizer = params, tokenizer
        # Enough tokens for the longest stop string at a byte each, and for a character or space cut in two before it.
        self._tail_tokens = max((len(stop.encode()) for stop in params.stop), default=0) + 4
        self.ids: list[int] = []
        self._log_probs: list[float] = []
        self.completion: Completion | None = None

    def extend(self, ids: list[int], log_probs: list[float]) -> None:
        """Add tokens up to the one that ends the response. Any after it were decoded in vain."""
        for token, log_prob in zip(ids, log_probs, strict=True):
            if self.completion is not None:
                return
            if not math.isfinite(log_prob):
                raise RunError("The model's logits are not finite, so training has diverged. Lower actor.lr.")
            self.ids.append(token)
            self._log_probs.append(log_prob)
            if reason := self._finish_reason():
                self.completion = Completion(self.ids, self._log_probs, reason)

    def finished(self) -> Completion:
        assert self.completion is not None
        return self.completion

    def _finish_reason(self) -> FinishReason | None:
        if self.ids[-1] in self._params.end_ids:
            return "eos"
        if self._params.stop:
            tail = self._tokenizer.decode(self.ids[-self._tail_tokens :], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in self._params.stop):
                return "stop"
        return "length" if len(self.ids) == self._params.max_new_tokens else None


class Responses:
    """Those of one call's requests, until each request's have been handed over."""

    def __init__(self, requests: Sequence[GroupRequest], params: SamplingParams, tokenizer: Any) -> None:
        self._requests, self._params, self._tokenizer = requests, params, tokenizer
        self._groups: dict[int, list[Response]] = {index: [] for index in range(len(requests))}

    def unfinished(self) -> list[tuple[GroupRequest, list[Response]]]:
        """The requests that are left, each with empty responses."""
        for index in self._groups:
            self._groups[index] = [Response(self._params, self._tokenizer) for _ in self._requests[index].seeds]
        return [(self._requests[index], group) for index, group in self._groups.items()]

    def newly_finished(self) -> Iterator[Finished]:
        for index, group in list(self._groups.items()):
            if all(response.completion for response in group):
                del self._groups[index]
                yield Finished(index, [response.finished() for response in group])
