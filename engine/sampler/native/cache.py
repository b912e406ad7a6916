"""The keys and values of all sequences, in blocks. Layers are told apart by the order in which they call attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.attention.interface import LayerAttention, fast_inputs
from framework.batch import sent_to


def longs(values: ArrayLike, device: torch.device) -> Tensor:
    return sent_to(torch.from_numpy(np.ascontiguousarray(values, np.int64)), device)


@dataclass
class Layers:
    """What a model's layers hand to attention."""

    shapes: list[tuple[int, int]] = field(default_factory=list)  # (heads, size) of each layer's keys, then its values
    kinds: list[LayerAttention] = field(default_factory=list)
    numbers_per_token: int = 0

    @classmethod
    def of(cls, model: Any) -> "Layers":
        """Record the layers' shapes and kinds in a forward pass over one token."""
        layers, token = cls(), torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model(**fast_inputs(token, token, layers))
        return layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        self.shapes += [(states.shape[1], states.shape[3]) for states in (key, value)]
        self.kinds.append(layer)
        self.numbers_per_token += key.numel() + value.numel()
        return query.new_zeros(1, 1, query.shape[1], value.shape[3])


class KvCache:
    """Has a tensor of (slots, heads, block_tokens, size) for each layer's keys, and one for its values.

    The last slot belongs to no block: the rows that only pad a batch write there.
    """

    def __init__(self, layers: Layers, block_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.block_tokens, self.device, self.slots = block_tokens, device, 1
        self.states = [
            torch.zeros(1, heads, block_tokens, size, dtype=dtype, device=device) for heads, size in layers.shapes
        ]

    def grow(self, slots: int) -> None:
        """Enlarge one tensor at a time. New slots hold zeros, because a NaN survives being masked."""
        for index, old in enumerate(self.states):
            new = self.states[index] = old.new_empty(slots, *old.shape[1:])
            new[: len(old)], new[len(old) :] = old, 0
        self.slots = slots

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy whole blocks, given the old and the new slot of each."""
        if moves:
            sources, targets = longs(np.transpose(moves), self.device)
            for cached in self.states:
                cached.index_copy_(0, targets, cached.index_select(0, sources))


class Places:
    """Tokens of the cache, each given as its slot times the block size plus its offset in the block."""

    def __init__(self, places_T: Tensor, block_tokens: int) -> None:
        self._places_T, self._block_tokens = places_T, block_tokens
        self._rows: dict[int, Tensor] = {}  # by the number of heads

    def read(self, cached: Tensor) -> Tensor:
        """Return the tokens as (tokens, heads, size)."""
        _, heads, _, size = cached.shape
        return cached.view(-1, size).index_select(0, self._rows_of(heads)).view(-1, heads, size)

    def write(self, cached: Tensor, states: Tensor) -> None:
        """Store states that are ordered by token and then by head."""
        _, heads, _, size = cached.shape
        cached.view(-1, size).index_copy_(0, self._rows_of(heads), states.to(cached.dtype).reshape(-1, size))

    def _rows_of(self, heads: int) -> Tensor:
        if heads not in self._rows:
            places, size = self._places_T[:, None], self._block_tokens
            head = torch.arange(heads, device=places.device)
            self._rows[heads] = ((places // size * heads + head) * size + places % size).flatten()
        return self._rows[heads]
