"""Decoding attention for any device, which brings the queries to the blocks and copies no key.

Each sequence that reads a block has a seat at it. Blocks with about as many readers lie side by side in the cache, as
a tier, so that one batched product reads each of them once for all its seats. The scores then go back to their
sequences for the softmax, and the weights to the seats for the product with the values.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from engine.attention.interface import LayerAttention, attention_weights, visible
from engine.sampler.native.blocks import Block
from engine.sampler.native.cache import KvCache, Places

_READERS_WORTH_A_PRODUCT = 4


class Tier(NamedTuple):
    slots: range
    seats: int  # the number of seats at each of its blocks


def by_readers(tables: Sequence[Sequence[Block]]) -> dict[int, list[Block]]:
    """Group blocks by whether they have 1 reader, up to 8, up to 64 and so on. Each key is its group's most readers."""
    readers, groups = Counter(block for table in tables for block in table), defaultdict(list)
    for block, count in readers.items():
        groups[-(-(count - 1).bit_length() // 3)].append(block)
    return {max(map(readers.__getitem__, groups[power])): groups[power] for power in sorted(groups, reverse=True)}


def seating(
    slots_BW: np.ndarray, groups: dict[int, list[Block]], cache_slots: int, unit_of: Callable[[int], int]
) -> tuple[tuple[Tier, ...], np.ndarray]:
    """Return the tiers of blocks that have been arranged, and each sequence's seat at each of its blocks.

    Seats are numbered through all tiers, and an entry that only pads the table gets the number after the last.
    A tier's sizes are rounded to the unit for them, so it may take in blocks at which nobody sits.
    """
    tiers, firsts, start, seats = [], np.zeros(cache_slots, int), 0, 0
    for readers, blocks in groups.items():
        stop, unit = start + len(blocks), unit_of(start + len(blocks))
        slots = range(start - start % unit, min(stop + -stop % unit, cache_slots))
        tiers.append(tier := Tier(slots, readers + -readers % min(unit_of(readers), 1 << (readers - 1).bit_length())))
        firsts[start:stop] = seats + (np.arange(start, stop) - slots.start) * tier.seats
        start, seats = stop, seats + len(slots) * tier.seats
    order = np.argsort(slots_BW, axis=None, kind="stable")
    in_order, earlier_readers = slots_BW.ravel()[order], np.empty(slots_BW.size, int)
    earlier_readers[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return tuple(tiers), np.where(slots_BW < start, firsts[slots_BW] + earlier_readers.reshape(slots_BW.shape), seats)


class TierAttention:
    """Attention for one new token of each sequence. W counts the blocks of the longest one."""

    def __init__(
        self,
        cache: KvCache,
        new: Places,
        positions_B: Tensor,
        tiers: Sequence[Tier],
        slots_BW: Tensor,
        seats_BW: Tensor,
    ) -> None:
        self._states, self._new, self._positions_B = iter(cache.states), new, positions_B
        self._tiers, self._slots_BW, self._seats_BW = tiers, slots_BW, seats_BW
        self._keys = slots_BW.shape[1] * cache.block_tokens
        self._routes: dict[tuple[torch.Size, ...], _Routes] = {}
        self._masks: dict[int | None, Tensor] = {}
        is_little_shared = slots_BW.numel() < _READERS_WORTH_A_PRODUCT * sum(len(tier.slots) for tier in tiers)
        self._sums_by_token = is_little_shared and cache.states[0].is_cpu and cache.states[0].dtype == torch.float32

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        keys, values = next(self._states), next(self._states)
        self._new.write(keys, key)
        self._new.write(values, value)
        if (shapes := (query.shape, value.shape)) not in self._routes:
            self._routes[shapes] = _Routes(self._tiers, self._slots_BW, self._seats_BW, query, values)
        routes = self._routes[shapes]
        scores = routes.scores(query.to(keys.dtype), keys, layer.scale).view(*key.shape[:2], -1, self._keys)
        weights = attention_weights(scores, self._mask(layer.window), layer).to(values.dtype)
        if self._sums_by_token:
            output = routes.sums_by_token(weights, values, self._positions_B)
        else:
            output = routes.sums_by_block(weights, values)
        return output.view(len(query), 1, query.shape[1], -1).to(query.dtype)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = torch.where(visible(self._positions_B[:, None], self._keys, window), 0.0, -torch.inf)
        return self._masks[window]


class _Buffer(NamedTuple):
    """Numbers for each seat, ordered by block, key head, seat and query head."""

    rows: Tensor  # to select from. The last seat is zeros, for the entries that pad the table
    by_tier: list[Tensor]  # each is (blocks * key heads, seats * queries per key head, size)


class _Routes:
    """Moves numbers between sequences and seats. All layers with these head shapes share its indices and buffers.

    H counts key heads, G the query heads that share one, and K the tokens of the longest sequence's blocks.
    """

    def __init__(self, tiers: Sequence[Tier], slots_BW: Tensor, seats_BW: Tensor, query: Tensor, values: Tensor):
        self._tiers, self._slots_BW, self._device, self._dtype = tiers, slots_BW, values.device, values.dtype
        _, self._heads, self._block_tokens, self._value_size = values.shape
        heads, self._group = self._heads, query.shape[1] // self._heads
        self._counts = [*(len(tier.slots) * heads * tier.seats for tier in tiers), heads]
        self._queries = self._buffer(query.shape[3], self._group, values.dtype)
        self._scores = self._buffer(self._block_tokens, 1, torch.float32)

        *parts, padding = self._arange(sum(self._counts)).split(self._counts)
        by_seat = [part.view(-1, heads, tier.seats).mT.flatten() for part, tier in zip(parts, tiers, strict=True)]
        self._rows_BHW = torch.cat([*by_seat, padding]).view(-1, heads)[seats_BW].mT.contiguous()
        self._rows_BHGW = (self._rows_BHW[:, :, None] * self._group + self._arange(self._group)[:, None]).flatten()
        self._query_sources = self._inverse(self._rows_BHW.flatten(), self._queries) // seats_BW.shape[1]
        self._value_rows: Tensor | None = None

    def scores(self, query: Tensor, keys: Tensor, scale: float) -> Tensor:
        """Return the scaled scores in fp32, in the order BHGK."""
        rows = self._queries.rows
        torch.index_select(query.reshape(-1, rows.shape[1]), 0, self._query_sources, out=rows)
        for tier, queries, scores in zip(self._tiers, self._queries.by_tier, self._scores.by_tier, strict=True):
            _product_in_fp32(queries, _blocks_of(keys, tier).mT, scale, scores)
        return self._scores.rows.index_select(0, self._rows_BHGW)

    def sums_by_block(self, weights_BHGK: Tensor, values: Tensor) -> Tensor:
        """Weigh the values by a product at each seat, and add up each sequence's seats."""
        sources, weights, outputs = self._for_sums_by_block
        torch.index_select(weights_BHGK.reshape(-1, self._block_tokens), 0, sources, out=weights.rows)
        for tier, own, output in zip(self._tiers, weights.by_tier, outputs.by_tier, strict=True):
            torch.bmm(own, _blocks_of(values, tier), out=output)
        return embedding_bag(self._rows_BHW.flatten(0, 1), outputs.rows, mode="sum")

    def sums_by_token(self, weights_BHGK: Tensor, values: Tensor, positions_B: Tensor) -> Tensor:
        """Weigh the values where they lie. On a CPU that takes half the time of many products with few rows each."""
        if self._value_rows is None:
            firsts_BHW = (
                self._slots_BW[:, None] * self._heads + self._arange(self._heads)[:, None]
            ) * self._block_tokens
            rows_BHK = (firsts_BHW[..., None] + self._arange(self._block_tokens)).flatten(2)
            rows_BHK *= self._arange(rows_BHK.shape[2]) <= positions_B[:, None, None]  # all padding reads one row
            self._value_rows = rows_BHK[:, :, None].expand(-1, -1, self._group, -1).flatten(0, 2)
        rows, weights = self._value_rows, weights_BHGK.reshape(self._value_rows.shape)
        return embedding_bag(rows, values.view(-1, self._value_size), mode="sum", per_sample_weights=weights)

    @cached_property
    def _for_sums_by_block(self) -> tuple[Tensor, _Buffer, _Buffer]:
        weights = self._buffer(self._block_tokens, 1, self._dtype)
        outputs = self._buffer(self._value_size, self._group, self._dtype)
        return self._inverse(self._rows_BHGW, weights), weights, outputs

    def _buffer(self, size: int, heads_per_row: int, dtype: torch.dtype) -> _Buffer:
        whole = torch.empty(sum(self._counts), self._group * size, dtype=dtype, device=self._device)
        *parts, padding = whole.split(self._counts)
        padding.zero_()
        by_tier = [part.view(-1, tier.seats * self._group, size) for part, tier in zip(parts, self._tiers, strict=True)]
        return _Buffer(whole.view(-1, heads_per_row * size), by_tier)

    def _inverse(self, rows: Tensor, buffer: _Buffer) -> Tensor:
        """Return where in `rows` each row of the buffer is. An empty seat gets the first, and nobody reads it."""
        return rows.new_zeros(len(buffer.rows)).scatter_(0, rows, self._arange(len(rows)))

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)


def _blocks_of(cached: Tensor, tier: Tier) -> Tensor:
    """Return a tier's blocks as a (blocks * heads, tokens, size) view, in one call, since overhead dominates."""
    _, heads, tokens, size = cached.shape
    shape, first = (len(tier.slots) * heads, tokens, size), tier.slots.start * heads * tokens * size
    return cached.as_strided(shape, (tokens * size, size, 1), first)


def _product_in_fp32(left: Tensor, right: Tensor, scale: float, out: Tensor) -> None:
    """Multiply without rounding the result to bf16, which the large scores of models like Qwen2-7B don't survive."""
    if left.dtype == torch.float32:
        torch.baddbmm(out, left, right, beta=0, alpha=scale, out=out)
    elif _has_fp32_results(left.device):
        torch.bmm(left, right, torch.float32, out=out).mul_(scale)
    else:  # The second product subtracts before it rounds, and so recovers what the first has lost.
        rounded = left.bmm(right)
        out.copy_(rounded).add_(torch.baddbmm(rounded, left, right, beta=-1)).mul_(scale)


@cache
def _has_fp32_results(device: torch.device) -> bool:
    ones = torch.ones(1, 8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.bmm(ones, ones, torch.float32, out=ones.float())
    except RuntimeError:  # torch has this kernel only for some devices
        return False
    return True
