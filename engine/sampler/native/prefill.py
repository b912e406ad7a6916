"""Prefill: one pass over pieces of several sequences, laid end to end, which fills their blocks."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.attention.interface import LayerAttention, causal_attention, fast_inputs
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from engine.sampler.native.blocks import Block
from engine.sampler.native.cache import KvCache, Places, longs
from engine.sampler.native.scheduler import Copy, Piece, PrefillPlan


def prefill(model: Any, cache: KvCache, plan: PrefillPlan, kernel: str) -> None:
    copying = _Copying(plan.copies, cache)
    if not plan.pieces:
        for cached in cache.states:
            copying.apply(cached)
        return
    pieces = sorted(plan.pieces, key=_has_long_context)
    ids = np.concatenate([sequence.response.tokens()[span.start : span.stop] for sequence, span in pieces])
    inputs = longs([[ids], [np.concatenate([piece.positions for piece in pieces])]], cache.device)
    model(**fast_inputs(inputs[0], inputs[1], _PrefillAttention(cache, pieces, copying, kernel)), logits_to_keep=1)


def _has_long_context(piece: Piece) -> bool:
    return piece.positions.start > len(piece.positions)


def _places(blocks: Sequence[Block], block_tokens: int) -> np.ndarray:
    return (np.array([block.slot for block in blocks])[:, None] * block_tokens + np.arange(block_tokens)).ravel()


class _Copying:
    """Makes all copies at once. A token that is a copy of a copy is read from the original."""

    def __init__(self, copies: Sequence[Copy], cache: KvCache) -> None:
        size, origins = cache.block_tokens, dict[Block, np.ndarray]()
        for source, target, tokens in copies:
            earlier = origins.get(source, np.empty(0, int))
            origins[target] = np.concatenate([earlier, _places([source], size)[len(earlier) :]])[:tokens]
        pairs = [np.stack([places, _places([target], size)[: len(places)]]) for target, places in origins.items()]
        self._ends = [Places(end, size) for end in longs(np.hstack(pairs), cache.device)] if pairs else []

    def apply(self, cached: Tensor) -> None:
        if self._ends:
            sources, targets = self._ends
            targets.write(cached, sources.read(cached))


class _PrefillAttention:
    """Stores a layer's new keys and values before it reads any, so a piece can build on another of the same pass.

    Pieces with little context go to the device's kernel together, as whole sequences whose first queries are zeros.
    Each of the others, which come last, takes a call of its own.
    """

    def __init__(self, cache: KvCache, pieces: Sequence[Piece], copying: _Copying, kernel: str) -> None:
        def on_device(places: Sequence[np.ndarray]) -> Places:
            return Places(longs(np.concatenate(places), cache.device), cache.block_tokens)

        self._states, self._copying = iter(cache.states), copying
        spans = [piece.positions for piece in pieces]
        seen = [_places(sequence.blocks, cache.block_tokens)[: span.stop] for sequence, span in pieces]
        self._new = on_device([places[span.start :] for places, span in zip(seen, spans, strict=True)])
        together = len(pieces) - sum(map(_has_long_context, pieces))
        self._alone = [on_device([places]) for places in seen[together:]]
        self._query_counts = [sum(map(len, spans[:together])), *map(len, spans[together:])]
        if together:
            wholes = [range(*ends) for ends in pairwise(accumulate(map(len, seen[:together]), initial=0))]
            rows = [whole[span.start :] for whole, span in zip(wholes, spans, strict=False)]
            self._together, self._query_rows = on_device(seen[:together]), longs(np.concatenate(rows), cache.device)
            self._kernel = KERNELS[kernel]([Segment(whole) for whole in wholes])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        def read(places: Places) -> list[Tensor]:
            return [places.read(cached).to(query.dtype).transpose(0, 1)[None] for cached in stored]

        stored, outputs = [self._store(key), self._store(value)], []
        first, *others = query.split(self._query_counts, 2)
        if first.shape[2]:
            keys, values = read(self._together)
            queries = first.new_zeros(1, keys.shape[2], first.shape[1], first.shape[3])
            queries.index_copy_(1, self._query_rows, first.transpose(1, 2))
            output = self._kernel.attend(queries.transpose(1, 2), keys, values, layer)
            outputs.append(output.index_select(1, self._query_rows))
        for queries, places in zip(others, self._alone, strict=True):
            keys, values = read(places)
            outputs.append(causal_attention(queries, keys, values, layer).transpose(1, 2))
        return torch.cat(outputs, 1)

    def _store(self, new: Tensor) -> Tensor:
        self._new.write(cached := next(self._states), new.transpose(1, 2))
        self._copying.apply(cached)
        return cached
