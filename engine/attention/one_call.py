"""Attention over packed tokens with few calls per layer, since each launch on an accelerator has a fixed cost."""

import inspect
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from engine.attention.interface import LayerAttention, causal_attention
from engine.attention.segments import Segment, SegmentAttention
from framework.batch import sent_to

_MOST_PADDED_PER_TOKEN = 1.5
_TOKENS_WORTH_A_CALL = 128


def _key_positions(segment: Segment) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in (*segment.context, segment.own)])


class _OneCall(SegmentAttention):
    _indices: tuple[Tensor, ...] = ()

    @property
    def pairs(self) -> int:
        """Count only the pairs that are seen, since flash kernels skip masked ones and padding is no useful work."""
        return sum(len(s.own) * s.context_tokens + len(s.own) * (len(s.own) + 1) // 2 for s in self.segments)


class VarlenAttention(_OneCall):
    """This kernel is one call of flash attention, in which each segment has a copy of its context's keys and values."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if query.dtype == torch.float32 or layer.softcap is not None or layer.sinks is not None:
            return super().attend(query, key, value, layer)
        from torch.nn.attention.varlen import varlen_attn  # older versions of torch lack it, which the probe reports

        queries, keys = [len(segment.own) for segment in self.segments], [segment.keys for segment in self.segments]
        if not self._indices:
            bounds = [torch.tensor([0, *accumulate(sizes)], dtype=torch.int32) for sizes in (queries, keys)]
            positions = torch.cat([_key_positions(segment) for segment in self.segments])
            self._indices = tuple(sent_to(index, query.device) for index in (positions, *bounds))
        positions, query_bounds, key_bounds = self._indices
        flags: Any = {"enable_gqa": query.shape[1] != key.shape[1]} if _takes_gqa_flag(varlen_attn) else {}
        key, value = (states[0].transpose(0, 1).index_select(0, positions) for states in (key, value))
        # The kernel aligns each sequence's last query with its last key.
        output: Any = varlen_attn(
            *(query[0].transpose(0, 1), key, value, query_bounds, key_bounds, max(queries), max(keys)),
            scale=layer.scale,
            window_size=((layer.window or 0) - 1, 0),
            **flags,
        )
        return output[None]


@cache
def _takes_gqa_flag(varlen_attn: Any) -> bool:
    """Return whether grouped-query attention has to be asked for, as it has after torch 2.11."""
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@dataclass
class _Bucket:
    """Segments that are computed together. Each has a row, with its keys from position 0 and padding on the right."""

    first: int  # the position of the first query in every row
    width: int
    segments: list[Segment] = field(default_factory=list)
    queries: int = 0  # this and `keys` exclude padding
    keys: int = 0

    def takes(self, segment: Segment) -> bool:
        rows, first = len(self.segments) + 1, min(self.first, segment.context_tokens)
        sizes = (self.width - first, self.queries + len(segment.own)), (self.width, self.keys + segment.keys)
        return all(rows * row <= _MOST_PADDED_PER_TOKEN * real + _TOKENS_WORTH_A_CALL for row, real in sizes)

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.first = min(self.first, segment.context_tokens)
        self.queries, self.keys = self.queries + len(segment.own), self.keys + segment.keys


class PaddedAttention(_OneCall):
    """This kernel pads segments of about one length into a batch, for flash attention without lengths or a mask.

    Only attention sees the padding.
    """

    most_padding = _MOST_PADDED_PER_TOKEN - 1

    @cached_property
    def _buckets(self) -> list[_Bucket]:
        buckets: list[_Bucket] = []
        for segment in sorted(self.segments, key=lambda segment: -segment.keys):
            if (bucket := next((bucket for bucket in buckets if bucket.takes(segment)), None)) is None:
                buckets.append(bucket := _Bucket(segment.context_tokens, segment.keys))
            bucket.add(segment)
        return buckets

    def _make_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the packed token of each padded query and key, and the padded query of each packed token."""
        queries, keys, results, used = [], [], torch.empty(self.segments[-1].own.stop, dtype=torch.long), 0
        for bucket in self._buckets:
            rows = torch.nn.utils.rnn.pad_sequence(list(map(_key_positions, bucket.segments)), batch_first=True)
            queries.append(rows[:, bucket.first :].flatten())
            keys.append(rows.flatten())
            for segment in bucket.segments:
                own = torch.arange(segment.context_tokens, segment.keys) - bucket.first
                results[segment.own.start : segment.own.stop] = used + own
                used += bucket.width - bucket.first
        return torch.cat(queries), torch.cat(keys), results

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if not self._indices:
            self._indices = tuple(sent_to(index, query.device) for index in self._make_indices())
        query_sources, key_sources, results = self._indices

        def by_bucket(states: Tensor, sources: Tensor, widths: list[int]) -> list[Tensor]:
            sizes = [len(bucket.segments) * width for bucket, width in zip(self._buckets, widths, strict=True)]
            parts = states[0].transpose(0, 1).index_select(0, sources).split(sizes)
            return [part.unflatten(0, (-1, width)).transpose(1, 2) for part, width in zip(parts, widths, strict=True)]

        queries = by_bucket(query, query_sources, [bucket.width - bucket.first for bucket in self._buckets])
        keys, values = (by_bucket(states, key_sources, [b.width for b in self._buckets]) for states in (key, value))
        outputs = [causal_attention(*own, layer) for own in zip(queries, keys, values, strict=True)]
        return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs]).index_select(0, results)[None]
