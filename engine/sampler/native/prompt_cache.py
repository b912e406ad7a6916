"""A cache with one copy of each prompt, whose keys and values a step reads once for all its samples.

It is in fp32, in which a CPU multiplies slices of any shape without first copying them or generating code.
"""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from engine.attention.interface import Attender, LayerAttention, attention_weights
from engine.sampler.native.cache import States, filling_gaps, move_rows, new_rows


class PromptCache:
    """Slots hold only responses. Prompts have rows of their own, of which those in use are also the first."""

    def __init__(self, like: States, slots: int, prompts: int, prompt_tokens: int, response_tokens: int) -> None:
        self._prompts = new_rows(like, min(prompts, slots), prompt_tokens, torch.float32)
        self._responses = new_rows(like, slots, response_tokens, torch.float32)
        self._lengths: dict[int, int] = {}  # by the number of a prompt, in the order of the rows
        self._prompt_of: list[int] = []  # by slot
        self._seating: _Seating | None = None

    def place(self, prompt: int, states: States, slots: range) -> None:
        if prompt not in self._lengths:
            for cached, state in zip(self._prompts, states, strict=True):
                cached[len(self._lengths), :, : state.shape[1]] = state
            self._lengths[prompt] = states[0].shape[1]
        self._prompt_of += [prompt] * len(slots)
        self._seating = None

    def keep(self, slots: list[int], longest: int) -> None:
        move_rows(self._responses, slots, longest - min(self._lengths.values()))
        self._prompt_of = [self._prompt_of[slot] for slot in slots]
        prompts, needed = list(self._lengths.items()), set(self._prompt_of)
        rows = filling_gaps([row for row, (prompt, _) in enumerate(prompts) if prompt in needed])
        self._lengths, self._seating = dict(prompts[row] for row in rows), None
        move_rows(self._prompts, rows, max(self._lengths.values(), default=0))

    def step(self, positions_B: Tensor, longest: int) -> Attender:
        self._seating = self._seating or _Seating(self._prompt_of, self._lengths, positions_B.device)
        return _Step(self._prompts, self._responses, self._seating, positions_B)


class _Seating:
    """Regroups (slots * heads, rows, size) as (prompts * heads, samples * rows, size), and back."""

    def __init__(self, prompt_of: list[int], lengths: dict[int, int], device: torch.device) -> None:
        self.prompts, self.longest = len(lengths), max(lengths.values())
        row_of, seated, seats = {prompt: row for row, prompt in enumerate(lengths)}, Counter[int](), []
        for prompt in prompt_of:
            seats.append((row_of[prompt], seated[prompt], lengths[prompt]))
            seated[prompt] += 1
        self._samples = max(seated.values())
        self._rows_B, self._seats_B, self.lengths_B = torch.tensor(seats, device=device).T
        self._indices: dict[int, tuple[Tensor, Tensor]] = {}

    def by_prompt(self, by_slot: Tensor, heads: int) -> Tensor:
        """An empty seat gets the first slot's numbers, and nobody reads its result."""
        return by_slot.index_select(0, self._orders(heads)[0]).view(self.prompts * heads, -1, by_slot.shape[2])

    def by_slot(self, by_prompt: Tensor, heads: int) -> Tensor:
        _, rows, size = by_prompt.shape
        return by_prompt.view(-1, rows // self._samples, size).index_select(0, self._orders(heads)[1])

    def _orders(self, heads: int) -> tuple[Tensor, Tensor]:
        if heads not in self._indices:
            head = torch.arange(heads, device=self._rows_B.device)
            back = ((self._rows_B[:, None] * heads + head) * self._samples + self._seats_B[:, None]).flatten()
            there = back.new_zeros(self.prompts * heads * self._samples)
            there[back] = torch.arange(len(back), device=back.device)
            self._indices[heads] = there, back
        return self._indices[heads]


class _Step:
    def __init__(self, prompts: list[Tensor], responses: list[Tensor], seating: _Seating, positions_B: Tensor) -> None:
        self._states, self._seating = zip(prompts, responses, strict=True), seating
        self._positions_B, self._written_B = positions_B, positions_B - seating.lengths_B
        self._places: dict[int, Tensor] = {}  # of the new keys, by the number of heads
        self._tokens = int(self._written_B.max()) + 1
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        seating, (slots, heads, _, size) = self._seating, key.shape
        (prompt_keys, keys), (prompt_values, values) = self._append(key), self._append(value)
        queries = query.reshape(slots * heads, -1, size).float() * layer.scale
        of_prompts = seating.by_slot(seating.by_prompt(queries, heads).bmm(prompt_keys.mT), heads)
        scores = torch.cat([of_prompts, queries.bmm(keys.mT)], 2)
        weights = attention_weights(scores.view(slots, heads, *scores.shape[1:]), self._mask(layer.window), layer)
        of_prompts, own = weights.flatten(0, 1).split_with_sizes([seating.longest, self._tokens], 2)
        output = seating.by_slot(seating.by_prompt(of_prompts, heads).bmm(prompt_values), heads).add_(own.bmm(values))
        return output.view(slots, 1, query.shape[1], -1).to(query.dtype)

    def _append(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what is in use. A step is mostly the cost of calls, so each part takes a single one."""
        (prompts, responses), (slots, heads, _, size) = next(self._states), new.shape
        if heads not in self._places:
            rows = torch.arange(slots * heads, device=new.device) * responses.shape[2]
            self._places[heads] = rows + self._written_B.repeat_interleave(heads)
        responses.view(-1, size).index_copy_(0, self._places[heads], new.float().reshape(-1, size))
        return (
            prompts.as_strided((self._seating.prompts * heads, self._seating.longest, size), prompts.stride()[1:]),
            responses.as_strided((slots * heads, self._tokens, size), responses.stride()[1:]),
        )

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            hidden = (self._distances < 0) | (self._distances >= (window or torch.inf))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[window]

    @cached_property
    def _distances(self) -> Tensor:
        """From each slot's new token back to each column's; negative where the column holds none of its tokens."""
        prompt, response = (
            torch.arange(n, device=self._written_B.device) for n in (self._seating.longest, self._tokens)
        )
        to_prompt = torch.where(prompt < self._seating.lengths_B[:, None], self._positions_B[:, None] - prompt, -1)
        return torch.cat([to_prompt, self._written_B[:, None] - response], 1)
