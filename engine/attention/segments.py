"""Attention over a packed prefix tree, with one call per leaf. It supports windows, soft caps and sinks."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from engine.attention.interface import LayerAttention, causal_attention


class Segment(NamedTuple):
    """A run of the packed input. Each of its tokens sees its context, and then those before it in the run."""

    own: range
    context: tuple[range, ...] = ()  # each is the first tokens of an earlier segment

    @property
    def context_tokens(self) -> int:
        return sum(map(len, self.context))

    @property
    def keys(self) -> int:
        return self.context_tokens + len(self.own)


class SegmentAttention:
    """This kernel joins each segment to its context, and calls SDPA. The segments follow each other without gaps."""

    copies_context: ClassVar[bool] = True  # whether backward keeps a context's keys and values once per segment
    most_padding: ClassVar[float] = 0.0  # as a share of the tokens

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        # For attention in blocks, these count the pairs computed and those that a window left out, over all layers.
        self.block_pairs = self.skipped_pairs = 0

    @property
    def pairs(self) -> int:
        """Count the pairs of a query and a key that one layer computes, masked or not."""
        return sum(len(segment.own) * segment.keys for segment in self.segments)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        # `split` costs one concatenation in backward, where each slice would cost a tensor of zeros.
        sizes = [len(segment.own) for segment in self.segments]
        by_segment = (states.transpose(1, 2).split(sizes, 1) for states in (query, key, value))
        outputs, earlier = [], {}
        self._count_blocks(layer)
        for (own, context), queries, *states in zip(self.segments, *by_segment, strict=True):
            earlier[own.start] = states
            seen = [[state[:, : len(run)] for state in earlier[run.start]] for run in context]
            keys, values = (torch.cat(runs, 1) for runs in zip(*seen, states, strict=True)) if seen else states
            output = causal_attention(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), layer)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _count_blocks(self, layer: LayerAttention) -> None:
        for segment in self.segments:
            if not layer.is_plain_within(keys := segment.keys):
                seen = min(keys, len(segment.own) + (layer.window or keys) - 1)
                self.block_pairs += len(segment.own) * seen
                self.skipped_pairs += len(segment.own) * (keys - seen)

    def is_plain(self, layer: LayerAttention) -> bool:
        """Return whether no segment meets a window, a soft cap or sinks in this layer."""
        return layer.is_plain_within(max(segment.keys for segment in self.segments))
