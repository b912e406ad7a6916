"""Attention over packed tokens as plain matrix products, a tile of queries at a time.

On a CPU this is about twice as fast as torch's flash kernel. Like that, it keeps no scores for backward.
Tensors are (key heads, tokens, ...), with the query heads that share a key head side by side.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.attention.interface import LayerAttention
from engine.attention.segments import SegmentAttention

_TILE_TOKENS = 128
# In bf16, oneDNN takes milliseconds to generate code for each new shape, so sizes are rounded up.
# A tile then runs on into the tokens that follow it: as keys they are masked, and as queries ignored.
_ROW_MULTIPLE, _COLUMN_MULTIPLE = 16, 32


class _Tile(NamedTuple):
    queries: range
    context: tuple[range, ...]
    own: range  # the other keys, which end with the queries' own
    keys: int
    rows: int  # queries, after rounding
    columns: int  # keys, after rounding

    def padded_queries(self, per_token: Tensor) -> Tensor:
        return per_token[:, self.queries.start : self.queries.start + self.rows].flatten(1, 2)

    def padded_keys(self, states: Tensor) -> Tensor:
        own = states[:, self.own.start : self.own.stop + self.columns - self.keys]
        return torch.cat([*(states[:, run.start : run.stop] for run in self.context), own], 1)

    def put(self, per_token: Tensor, result: Tensor) -> None:
        """Store the tile's result. Later tiles overwrite what this one writes beyond its queries."""
        self.padded_queries(per_token).copy_(result)

    def add(self, sums: Tensor, per_key: Tensor) -> None:
        runs = (*self.context, self.own)
        for run, part in zip(runs, per_key[:, : self.keys].split([len(run) for run in runs], 1), strict=True):
            sums[:, run.start : run.stop].add_(part)


class TiledAttention(SegmentAttention):
    """This kernel gathers a tile's keys when it needs them, so backward keeps one copy of a shared prefix's."""

    copies_context = False

    def _tiles(self, row_multiple: int, column_multiple: int) -> Iterator[_Tile]:
        for segment in self.segments:
            for first in range(0, len(own := segment.own), _TILE_TOKENS):
                queries, seen = own[first : first + _TILE_TOKENS], own[: first + _TILE_TOKENS]
                rows, keys = len(queries), segment.context_tokens + len(seen)
                rounded = rows + -rows % row_multiple, keys + -keys % column_multiple
                yield _Tile(queries, segment.context, seen, keys, *rounded)

    @cached_property
    def _exact(self) -> list[_Tile]:
        return list(self._tiles(1, 1))

    @cached_property
    def _rounded(self) -> list[_Tile]:
        return list(self._tiles(_ROW_MULTIPLE, _COLUMN_MULTIPLE))

    @property
    def pairs(self) -> int:
        return sum(tile.rows * tile.columns for tile in self._exact)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if not self.is_plain(layer):
            return super().attend(query, key, value, layer)
        tiles = self._rounded if query.dtype == torch.bfloat16 else self._exact
        folded = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
        return _Tiled.apply(folded, key[0], value[0], tiles, layer.scale).flatten(1, 2)[None]


def _with_room(per_token: Tensor) -> Tensor:
    """Return a contiguous copy, followed by zeros for the last tile to run into."""
    heads, tokens, *rest = per_token.shape
    roomy = per_token.new_empty(heads, tokens + _COLUMN_MULTIPLE, *rest)
    roomy[:, :tokens], roomy[:, tokens:] = per_token, 0
    return roomy


def _future(query: Tensor) -> Tensor:
    """Return the additive causal mask for the keys from a tile's first query on."""
    mask = query.new_full((_TILE_TOKENS, _TILE_TOKENS + _COLUMN_MULTIPLE), -torch.inf).triu_(1)
    return mask.repeat_interleave(query.shape[2], 0)


def _masked(tile: _Tile, scores: Tensor, future: Tensor) -> Tensor:
    last = scores[..., tile.keys - len(tile.queries) :]
    last += future[: last.shape[1], : last.shape[2]]
    return scores


def _weights(tile: _Tile, queries: Tensor, keys: Tensor, scale: float, future: Tensor, offset: Tensor) -> Tensor:
    """Return the tile's attention weights. The offset is added to the scores before they are rounded."""
    return _masked(tile, torch.baddbmm(offset, queries, keys.mT, alpha=scale), future).softmax(-1)


class _Tiled(torch.autograd.Function):
    """Tiled attention with its own backward pass.

    A score of 50 has an error of 0.1 in bf16. So a first product finds each row's largest score, and a second gives the
    differences from that, which are precise where the weights are large.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scale: float) -> Tensor:
        inputs, tokens, future = (query, key, value), query.shape[1], _future(query)
        query, key, value = map(_with_room, inputs)
        output, offsets = query.new_empty(*query.shape[:3], value.shape[2]), query.new_zeros(*query.shape[:3], 1)
        for tile in tiles:
            queries, keys, offset = tile.padded_queries(query).contiguous(), tile.padded_keys(key), query.new_zeros(())
            if query.dtype == torch.bfloat16:
                offset = _masked(tile, queries.bmm(keys.mT), future).amax(-1, keepdim=True).mul_(-scale)
                tile.put(offsets, offset)
            weights = _weights(tile, queries, keys, scale, future, offset)
            tile.put(output, weights @ tile.padded_keys(value))
        output = output[:, :tokens].transpose(0, 1).contiguous()
        ctx.save_for_backward(*inputs, offsets, output)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, offsets, output = ctx.saved_tensors
        query, key, value = map(_with_room, inputs)
        tokens, future, scale = len(output), _future(query), ctx.scale
        # A score's gradient is its weight times (d_output . its value - d_output . output).
        centres = -(grads[0].float() * output).sum(-1, keepdim=True).to(output.dtype)
        d_output, centres = _with_room(grads[0].transpose(0, 1)), _with_room(centres.transpose(0, 1))
        # A row's score gradients sum to 0, so the keys' mean would only magnify their rounding error in d_query.
        common = inputs[1].mean(1, keepdim=True) if key.dtype == torch.bfloat16 else 0
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        for tile in ctx.tiles:
            queries, keys = tile.padded_queries(query).contiguous(), tile.padded_keys(key)
            d_outputs = tile.padded_queries(d_output).contiguous()
            weights = _weights(tile, queries, keys, scale, future, tile.padded_queries(offsets))
            weights[:, len(tile.queries) * query.shape[2] :] = 0
            d_scores = torch.baddbmm(tile.padded_queries(centres), d_outputs, tile.padded_keys(value).mT).mul_(weights)
            tile.put(d_query, d_scores @ keys.sub_(common))
            tile.add(d_key, d_scores.mT @ queries)
            tile.add(d_value, weights.mT @ d_outputs)
        return d_query[:, :tokens].mul_(scale), d_key[:, :tokens].mul_(scale), d_value[:, :tokens], None, None
