"""Keys and values for decoding. Layers are told apart by the order in which they call attention."""

from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.attention.interface import Attender, LayerAttention, masked_attention, visible
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from framework.batch import sent_to

States = tuple[Tensor, ...]  # a prompt's keys and values, layer by layer, as (heads, tokens, size)


class Prefill:
    """Attention over prompts laid end to end, which keeps their keys and values.

    If the states of an opening that they all have are given, the prompts come without it.
    """

    def __init__(self, lengths: list[int], kernel: str, opening: States) -> None:
        self._lengths, self._opening, self._skipped = lengths, opening, opening[0].shape[1] if opening else 0
        context = (range(self._skipped),) if opening else ()
        own = [Segment(range(*ends), context) for ends in pairwise(accumulate(lengths, initial=self._skipped))]
        self._attention = KERNELS[kernel]([*map(Segment, context), *own])
        self._states: list[list[Tensor]] = []  # in the order of `States`, each by prompt

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        key, value = self._kept(key), self._kept(value)
        query = pad(query, (0, 0, self._skipped, 0)) if self._opening else query  # a kernel wants a query per key
        return self._attention.attend(query, key, value, layer)[:, self._skipped :]

    def _kept(self, new: Tensor) -> Tensor:
        """Keeps copies, since views could keep the queries alive. Returns the new states after the opening's."""
        before = [self._opening[len(self._states)]] if self._opening else []
        self._states.append([torch.cat([*before, own], 1) for own in new[0].split(self._lengths, 1)])
        return torch.cat([*before, new[0]], 1)[None] if before else new

    def per_prompt(self) -> list[States]:
        return list(zip(*self._states, strict=True))


class Cache(Protocol):
    """A slot per running sequence. Those in use are always the first ones, so a decoding step gathers nothing."""

    def place(self, prompt: int, states: States, slots: range) -> None:
        """Start sequences of the prompt with this number in the next free slots."""

    def keep(self, slots: list[int], longest: int) -> None:
        """These become the first slots, in this order. Most stay where they are."""

    def step(self, positions_B: Tensor, longest: int) -> Attender:
        """Attention for one new token in each of the first B slots."""


def new_rows(like: States, rows: int, tokens: int, dtype: torch.dtype) -> list[Tensor]:
    """Zeros, because a NaN survives being masked."""
    return [state.new_zeros(rows, state.shape[0], tokens, state.shape[2], dtype=dtype) for state in like]


def move_rows(states: list[Tensor], order: list[int], tokens: int) -> None:
    if moves := [(source, target) for target, source in enumerate(order) if source != target]:
        sources, targets = sent_to(torch.tensor(moves), states[0].device).T
        for cached in states:
            cached[targets, :, :tokens] = cached[sources, :, :tokens]


class SlotCache:
    """Each slot has a copy of its prompt. A step's operations then depend on sizes alone, so it can be captured."""

    def __init__(self, like: States, slots: int, tokens: int) -> None:
        self._states, self._tokens = new_rows(like, slots, tokens, like[0].dtype), tokens

    def place(self, prompt: int, states: States, slots: range) -> None:
        for cached, state in zip(self._states, states, strict=True):
            cached[slots.start : slots.stop, :, : state.shape[1]] = state

    def keep(self, slots: list[int], longest: int) -> None:
        move_rows(self._states, slots, longest)

    def step(self, positions_B: Tensor, longest: int) -> Attender:
        return _Step(self._states, positions_B, min(longest, self._tokens))


class _Step:
    def __init__(self, states: list[Tensor], positions_B: Tensor, longest: int) -> None:
        self._states = iter(states)
        self._positions_B, self._longest = positions_B, longest
        self._slots_B = torch.arange(len(positions_B), device=positions_B.device)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = visible(self._positions_B[:, None], self._longest, layer.window)
        keys, values = self._append(key), self._append(value)
        return masked_attention(query, keys, values, self._masks[layer.window], layer).transpose(1, 2)

    def _append(self, new: Tensor) -> Tensor:
        cached = next(self._states)
        cached[self._slots_B, :, self._positions_B] = new[:, :, 0]
        return cached[: len(new), :, : self._longest]


def filling_gaps(live: list[int]) -> list[int]:
    """An order of these rows in which the last ones take the places of those that are missing."""
    kept, movers = set(live), [row for row in live if row >= len(live)]
    return [row if row in kept else movers.pop(0) for row in range(len(live))]
