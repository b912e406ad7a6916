"""Keys and values for decoding. Layers are told apart by the order in which they call attention."""

import torch
from torch import Tensor

from engine.attention import LayerAttention, masked_attention, visible
from engine.layout import PackedAttention, Segment


class Prefill(PackedAttention):
    """Attention over prompts laid end to end, which keeps their keys and values."""

    def __init__(self, lengths: list[int]) -> None:
        super().__init__([Segment(length, length) for length in lengths])
        self._lengths = lengths
        self._states: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        self._states += [key[0].contiguous(), value[0].contiguous()]  # as views they could keep the queries alive
        return super().attend(query, key, value, layer)

    def per_prompt(self) -> list[tuple[Tensor, ...]]:
        """Each prompt's keys and values, layer by layer, as (heads, tokens, size)."""
        return list(zip(*(state.split(self._lengths, 1) for state in self._states), strict=True))


class SlotCache:
    """A slot per running sequence. Those in use are always the first ones, so a decoding step gathers nothing."""

    def __init__(self, like: tuple[Tensor, ...], slots: int, tokens: int) -> None:
        # Zeros, because a NaN survives being masked.
        self._states = [state.new_zeros(slots, state.shape[0], tokens, state.shape[2]) for state in like]
        self.tokens = tokens

    def place(self, prompt_states: tuple[Tensor, ...], slots: slice) -> None:
        for cached, state in zip(self._states, prompt_states, strict=True):
            cached[slots, :, : state.shape[1]] = state

    def move(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        for cached in self._states:
            cached[targets, :, :tokens] = cached[sources, :, :tokens]

    def step(self, positions_B: Tensor, longest: int) -> "DecodeStep":
        return DecodeStep(self._states, positions_B, min(longest, self.tokens))


class DecodeStep:
    """Attention for one new token in each of the first B slots."""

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
