"""Attention over packed tokens with one call per sequence. It can do whatever a layer asks for."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.attention import LayerAttention, causal_attention


class Segment(NamedTuple):
    """A run of the packed input. Each of its tokens sees those before it in the run, and an earlier prompt."""

    own: range
    prompt: range = range(0)  # the first tokens of an earlier segment

    @property
    def keys(self) -> int:
        return len(self.prompt) + len(self.own)


class SegmentAttention:
    """The segments follow each other without gaps."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments

    @property
    def pairs(self) -> int:
        """Of a query and a key that are computed, masked or not."""
        return sum(len(segment.own) * segment.keys for segment in self.segments)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        # `split` costs one concatenation in backward, where each slice would cost a tensor of zeros.
        sizes = [len(segment.own) for segment in self.segments]
        parts = zip(self.segments, query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
        outputs, earlier = [], {}
        for (own, prompt), queries, keys, values in parts:
            earlier[own.start] = keys, values
            if prompt:
                prompt_keys, prompt_values = (states[:, :, : len(prompt)] for states in earlier[prompt.start])
                keys, values = torch.cat([prompt_keys, keys], 2), torch.cat([prompt_values, values], 2)
            outputs.append(causal_attention(queries, keys, values, layer).transpose(1, 2))
        return torch.cat(outputs, 1)

    def is_plain(self, layer: LayerAttention) -> bool:
        """Whether this layer's attention is only causal here."""
        return layer.is_plain_within(max(segment.keys for segment in self.segments))
