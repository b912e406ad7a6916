"""Attention over packed tokens with one call per layer, for accelerators, on which each call has a price."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.attention import LayerAttention
from engine.kernels.segments import Segment, SegmentAttention

_MOST_PADDED_PER_TOKEN = 2


def _key_positions(segment: Segment) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in (*segment.context, segment.own)])


class _OneCall(SegmentAttention):
    _indices: tuple[Tensor, ...] = ()

    @property
    def pairs(self) -> int:
        """Flash kernels skip what is masked, and padding is no useful work."""
        return sum(len(s.own) * s.context_tokens + len(s.own) * (len(s.own) + 1) // 2 for s in self.segments)


class VarlenAttention(_OneCall):
    """Flash attention for sequences of any lengths. Each segment gets a copy of its context's keys and values."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if query.dtype == torch.float32 or layer.softcap is not None or layer.sinks is not None:
            return super().attend(query, key, value, layer)
        from torch.nn.attention.varlen import varlen_attn  # older versions of torch lack it, which the probe reports

        queries, keys = [len(segment.own) for segment in self.segments], [segment.keys for segment in self.segments]
        if not self._indices:
            bounds = [torch.tensor([0, *accumulate(sizes)], dtype=torch.int32) for sizes in (queries, keys)]
            positions = torch.cat([_key_positions(segment) for segment in self.segments])
            self._indices = tuple(index.to(query.device) for index in (positions, *bounds))
        positions, query_bounds, key_bounds = self._indices
        key, value = (states[0].transpose(0, 1).index_select(0, positions) for states in (key, value))
        # The kernel aligns each sequence's last query with its last key.
        output: Any = varlen_attn(
            *(query[0].transpose(0, 1), key, value, query_bounds, key_bounds, max(queries), max(keys)),
            scale=layer.scale,
            window_size=((layer.window or 0) - 1, 0),
            enable_gqa=query.shape[1] != key.shape[1],
        )
        return output[None]


class PaddedAttention(_OneCall):
    """For a flash kernel that takes neither lengths nor a mask: whole sequences, padded on the right.

    Only attention sees the padding and the repeated prompts. Where they would be most of its work, it goes by segments.
    """

    @cached_property
    def _width(self) -> int:
        return max(segment.keys for segment in self.segments)

    @cached_property
    def _is_worthwhile(self) -> bool:
        return len(self.segments) * self._width <= _MOST_PADDED_PER_TOKEN * self.segments[-1].own.stop

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        if not (self._is_worthwhile and self.is_plain(layer)):
            return super().attend(query, key, value, layer)
        if not self._indices:
            rows = torch.nn.utils.rnn.pad_sequence([_key_positions(s) for s in self.segments], batch_first=True)
            own = [torch.arange(s.context_tokens, s.keys) + row * self._width for row, s in enumerate(self.segments)]
            self._indices = rows.flatten().to(query.device), torch.cat(own).to(query.device)
        sources, results = self._indices
        query, key, value = (
            states[0].transpose(0, 1).index_select(0, sources).unflatten(0, (-1, self._width)).transpose(1, 2)
            for states in (query, key, value)
        )
        output = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=layer.scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, results)[None]
