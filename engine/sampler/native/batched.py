"""Continuous batching: finished sequences leave the batch, and waiting ones take their slots."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.attention.interface import fast_inputs
from engine.devices import Device
from engine.sampler.native.cache import Cache, Prefill, SlotCache, States, filling_gaps
from engine.sampler.native.graphs import FixedSizeSteps, Step
from engine.sampler.native.prompt_cache import PromptCache
from engine.sampler.tokens import Response, choose
from framework.batch import sent_to
from framework.errors import InputError
from framework.packing import opening_tokens
from framework.sampling import LOGIT_COPIES, PREFILL_TOKENS, GroupRequest, SamplingParams


@dataclass(frozen=True)
class _Sequence:
    prompt_tokens: int
    seed: int
    response: Response


class _Prefilled(NamedTuple):
    number: int
    states: States
    logits_V: Tensor
    sequences: deque[_Sequence]  # those that have no slot yet


class BatchedDecoding:
    """One call's decoding. Each prompt is computed once, and kept until its last sample has a slot."""

    def __init__(
        self,
        model: Any,
        groups: Sequence[tuple[GroupRequest, list[Response]]],
        params: SamplingParams,
        budget_bytes: int,
        device: Device,
        before_pass: Callable[[], None],
    ) -> None:
        self._model, self._device, self._params = model, model.device, params
        self._record, self._before_pass, self._prompts = device, before_pass, len(groups)
        self._waiting = deque(
            (
                request,
                deque(_Sequence(len(request.prompt_ids), *pair) for pair in zip(request.seeds, group, strict=True)),
            )
            for request, group in groups
        )
        self._prefilled: deque[_Prefilled] = deque()
        self._running: list[_Sequence] = []  # by slot

        self._opening: States = ()  # of the tokens that all prompts begin with
        self._prefill(1)  # which also shows what the model caches per token
        _, states, logits, _ = self._prefilled[0]
        if shared := opening_tokens([request.prompt_ids for request, _ in groups]):
            self._opening = tuple(state[:, :shared].clone() for state in states)
        self._prompt_tokens = max(len(request.prompt_ids) for request, _ in groups)
        tokens, itemsize = (
            self._prompt_tokens + params.max_new_tokens,
            4 if device.decodes_by_prompt else states[0].itemsize,
        )
        slot_bytes = tokens * itemsize * sum(state[:, 0].numel() for state in states) + LOGIT_COPIES * 4 * len(logits)
        if slot_bytes > budget_bytes:
            raise InputError(
                f"One sequence of {tokens} tokens needs {slot_bytes / 2**30:.3g} GiB to decode, and rollout.cache_gib "
                f"allows {budget_bytes / 2**30:.3g}. Raise it, or lower rollout.max_new_tokens."
            )
        self._tokens, self.slot_bytes = tokens, slot_bytes
        self.slots = min(budget_bytes // slot_bytes, sum(len(group) for _, group in groups))

    def run(self) -> Iterator[None]:
        """Yields whenever responses have ended."""
        self._cache, step = self._new_cache()
        logits = self._admit()
        while self._running:
            before = len(self._running)
            last_tokens = self._retire(self._decode(torch.cat(logits) if len(logits) > 1 else logits[0], step))
            if len(self._running) < before:
                yield
            logits = []
            if self._running:
                positions = [sequence.prompt_tokens + len(sequence.response.ids) - 1 for sequence in self._running]
                self._before_pass()
                logits.append(step(last_tokens, self._longs(positions), max(positions) + 1))
            logits += self._admit()

    def _new_cache(self) -> tuple[Cache, Step]:
        like, record = self._prefilled[0].states, self._record
        cache: Cache
        if record.decodes_by_prompt:
            cache = PromptCache(like, self.slots, self._prompts, self._prompt_tokens, self._params.max_new_tokens)
            return cache, partial(_step, self._model, cache)
        cache = SlotCache(like, self.slots, self._tokens)
        step = partial(_step, self._model, cache)
        return cache, FixedSizeSteps(step, record.capture, self.slots, self._tokens, self._device)

    def _admit(self) -> list[Tensor]:
        """Fill the free slots. Returns the newcomers' first logits."""
        logits = []
        while (free := self.slots - len(self._running)) and (self._prefilled or self._waiting):
            if not self._prefilled:
                self._prefill(free)
            number, states, logits_V, sequences = self._prefilled[0]
            count = min(free, len(sequences))
            self._cache.place(number, states, range(len(self._running), len(self._running) + count))
            self._running += [sequences.popleft() for _ in range(count)]
            logits.append(logits_V.expand(count, -1))
            if not sequences:
                self._prefilled.popleft()
        return logits

    def _prefill(self, sequences_wanted: int) -> None:
        prompts: list[list[int]] = []
        groups, numbers = [], []
        while self._waiting and sequences_wanted > 0 and sum(map(len, prompts)) < PREFILL_TOKENS:
            request, sequences = self._waiting.popleft()
            prompts.append(request.prompt_ids)
            groups.append(sequences)
            numbers.append(len(self._waiting))
            sequences_wanted -= len(sequences)
        skipped = self._opening[0].shape[1] if self._opening else 0
        lengths = [len(prompt) - skipped for prompt in prompts]
        ids = self._longs([token for prompt in prompts for token in prompt[skipped:]])
        positions = self._longs([position for prompt in prompts for position in range(skipped, len(prompt))])
        prefill = Prefill(lengths, self._record.attention, self._opening)
        self._before_pass()
        ends = self._longs(lengths).cumsum(0) - 1
        logits = self._model(**fast_inputs(ids[None], positions[None], prefill), logits_to_keep=ends).logits[0]
        self._prefilled += map(_Prefilled, numbers, prefill.per_prompt(), logits, groups)

    def _decode(self, logits_BV: Tensor, step: Step) -> Tensor:
        """Draw a few tokens for every running sequence, and only then read them. Returns each one's last."""
        running, limit = self._running, self._params.max_new_tokens
        written = [len(sequence.response.ids) for sequence in running]
        seeds, prompt_tokens, index = self._longs(
            [[s.seed for s in running], [s.prompt_tokens for s in running], written]
        )
        longest = max(sequence.prompt_tokens + len(sequence.response.ids) for sequence in running)
        drawn = [choose(logits_BV, seeds, index, self._params)]
        for ahead in range(1, min(self._record.tokens_between_syncs, limit - min(written))):
            # A sequence that has reached the limit runs on in its last position until the host sees that.
            positions = prompt_tokens + (index + ahead - 1).clamp(max=limit - 1)
            self._before_pass()
            logits_BV = step(drawn[-1][0], positions, longest + ahead)
            drawn.append(choose(logits_BV, seeds, index + ahead, self._params))
        tokens, log_probs = (torch.stack(column, 1) for column in zip(*drawn, strict=True))
        for sequence, ids, values in zip(running, tokens.tolist(), log_probs.tolist(), strict=True):
            sequence.response.extend(ids, values)
        return tokens[:, -1]

    def _retire(self, last_tokens_B: Tensor) -> Tensor:
        """Drop finished sequences, moving the last live ones into the gaps. Returns the tokens in the new order."""
        live = [slot for slot, sequence in enumerate(self._running) if sequence.response.completion is None]
        if len(live) == len(self._running):
            return last_tokens_B
        order = filling_gaps(live)
        self._cache.keep(order, max(sequence.prompt_tokens + len(sequence.response.ids) for sequence in self._running))
        self._running = [self._running[slot] for slot in order]
        return last_tokens_B[self._longs(order)]

    def _longs(self, values: Sequence[Any]) -> Tensor:
        return sent_to(torch.tensor(values, dtype=torch.long), self._device)


def _step(model: Any, cache: Cache, tokens_B: Tensor, positions_B: Tensor, longest: int) -> Tensor:
    return model(**fast_inputs(tokens_B[:, None], positions_B[:, None], cache.step(positions_B, longest))).logits[:, 0]
