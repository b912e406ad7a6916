"""Choosing the next token, and knowing when a response has ended."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from framework.errors import RunError
from framework.sampling import Completion, FinishReason, Request, SamplingParams


def choose(logits_BV: Tensor, seeds_B: Tensor, index_B: Tensor, params: SamplingParams) -> tuple[Tensor, Tensor]:
    """Return token number `index` of each response, and its log-prob. A row's draw depends on no other row."""
    rows, vocabulary = logits_BV.shape
    side = math.isqrt(vocabulary - 1) + 1
    logits = logits_BV.new_empty(rows, side * side, dtype=torch.float32)
    logits[:, :vocabulary], logits[:, vocabulary:] = logits_BV, -torch.inf
    if params.temperature not in (0, 1):
        logits /= params.temperature
    blocks = logits.view(rows, side, side)
    masses = all_masses = _log_masses(blocks)
    if not params.temperature:
        tokens = logits.argmax(-1)
    else:
        if params.top_k > 0 or params.top_p < 1:
            blocks = _truncated(logits, params).view_as(blocks)
            masses = _log_masses(blocks)
        tokens = _draw(blocks, masses, seeds_B, index_B).clamp(max=vocabulary - 1)  # NaN may point at the padding
    return tokens, logits.gather(1, tokens[:, None])[:, 0] - all_masses.logsumexp(-1)


def _log_masses(blocks: Tensor) -> Tensor:
    """Return the log-sum-exp of each block. It uses powers of 2, which a CPU computes faster than those of e."""
    largest = blocks.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return (blocks - largest).mul_(math.log2(math.e)).exp2_().sum(-1).log_() + largest[..., 0]


def _truncated(logits: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, and then top-p to what is left. Tokens that tie with the last one kept are kept too."""
    vocabulary = logits.shape[1]
    best = logits.topk(min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary).values
    if params.top_p < 1:
        probs = best.softmax(-1)
        best = best.masked_fill(probs.cumsum(-1) - probs >= params.top_p, torch.inf)
    return logits.masked_fill(logits < best.amin(-1, keepdim=True), -torch.inf)


def _draw(blocks: Tensor, masses: Tensor, seeds_B: Tensor, index_B: Tensor) -> Tensor:
    """Use the Gumbel-max trick twice: for a block of the vocabulary by its log mass, then for a token in it.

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
    """Return number `counter` of the SplitMix64 stream `seed` (Steele et al. 2014), in (0, 1), on any device."""
    bits = seeds + (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return (_shifted(bits, 41).float() + 0.5) / 2**23


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shift right and fill with zeros. torch's own shift copies the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)


class Response:
    """A response being written, on the host. It is all that a sampler needs to go on after losing its cache."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.request, self._tokenizer = request, tokenizer  # the tokenizer is only for stop strings
        self.ids: list[int] = []
        self._log_probs: list[float] = []
        self._versions: list[tuple[int, int]] = []
        self.completion: Completion | None = None
        self.computed = 0  # the positions before this one have been counted as useful work
        self.length_limit = len(request.prompt_ids) + request.params.max_new_tokens

    @property
    def length(self) -> int:
        """Return the number of tokens so far. Like `length_limit`, it includes the prompt."""
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def last_token(self) -> int:
        return (self.ids or self.request.prompt_ids)[-1]

    @property
    def way_of_drawing(self) -> tuple[float, int, float]:
        params = self.request.params
        return params.temperature, params.top_k, params.top_p

    def tokens(self) -> list[int]:
        return [*self.request.prompt_ids, *self.ids]

    def extend(self, ids: Sequence[int], log_probs: Sequence[float], version: int) -> None:
        """Append tokens up to the one that ends the response, and discard any after it."""
        for token, log_prob in zip(ids, log_probs, strict=True):
            if self.completion is not None:
                return
            if not math.isfinite(log_prob):
                raise RunError("The model's logits are not finite, so training has diverged. Lower actor.lr.")
            if not self._versions or self._versions[-1][1] != version:
                self._versions.append((len(self.ids), version))
            self._log_probs.append(log_prob)
            self.ids.append(token)
            self._end_if_due()

    def mend(self) -> None:
        """Complete or undo the last token, in case `extend` was interrupted."""
        del self._log_probs[len(self.ids) :]
        self._versions = [run for run in self._versions if run[0] < len(self.ids)]
        if self.ids:
            self._end_if_due()

    def _end_if_due(self) -> None:
        if reason := self._finish_reason():
            self.completion = Completion(self.ids, self._log_probs, reason, versions=tuple(self._versions))

    def _finish_reason(self) -> FinishReason | None:
        params = self.request.params
        if self.ids[-1] in params.end_ids:
            return "eos"
        if params.stop:
            # Enough tokens for the longest stop string at a byte each, and for a character or space cut in two.
            tail = self.ids[-max(len(stop.encode()) for stop in params.stop) - 4 :]
            text = self._tokenizer.decode(tail, clean_up_tokenization_spaces=False)
            if any(stop in text for stop in params.stop):
                return "stop"
        return "length" if len(self.ids) == params.max_new_tokens else None


def choose_for(
    responses: Sequence[Response], logits_BV: Tensor, seeds_B: Tensor, index_B: Tensor
) -> tuple[Tensor, Tensor]:
    """Choose a token for each response by its own settings. Adjacent responses with equal settings share one call."""
    chosen, rows = [], slice(0, 0)
    for _, (first, *others) in groupby(responses, key=lambda response: response.way_of_drawing):
        rows = slice(rows.stop, rows.stop + 1 + len(others))
        chosen.append(choose(logits_BV[rows], seeds_B[rows], index_B[rows], first.request.params))
    tokens, log_probs = zip(*chosen, strict=True)
    return torch.cat(tokens), torch.cat(log_probs)
