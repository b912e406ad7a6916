"""Laying a batch out as a model's input: packed with shared prompts, or padded.

Token j of a response is scored from the position before it. So a response's last token is never an input, and its
prompt's last position scores the first token of all its responses.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engine.attention import LayerAttention, causal_attention, fast_inputs
from framework.batch import Batch, ranges


@dataclass(frozen=True)
class Layout:
    """Suffix N: the batch's trained tokens, in order."""

    inputs: dict[str, Any]
    positions_N: Tensor  # the input position that scores each, with the input's rows laid end to end
    targets_N: Tensor
    pairs: int  # of a query and a key, in one layer

    def scored(self, per_position: Tensor) -> Tensor:
        return per_position.flatten(0, 1).index_select(0, self.positions_N)


class Segment(NamedTuple):
    """A run of the packed input. One that starts with a prompt says so; any other continues the latest prompt."""

    tokens: int
    prompt_tokens: int = 0


class PackedAttention:
    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        # `split` costs one concatenation in backward, where each slice would cost a tensor of zeros.
        sizes = [segment.tokens for segment in self._segments]
        parts = zip(self._segments, query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
        outputs = []
        for segment, queries, keys, values in parts:
            if segment.prompt_tokens:
                prompt_keys, prompt_values = keys[:, :, : segment.prompt_tokens], values[:, :, : segment.prompt_tokens]
            else:
                keys, values = torch.cat([prompt_keys, keys], 2), torch.cat([prompt_values, values], 2)
            outputs.append(causal_attention(queries, keys, values, layer).transpose(1, 2))
        return torch.cat(outputs, 1)


def packed_layout(batch: Batch, device: torch.device) -> Layout:
    """One row: each prompt once, followed by all its responses."""
    responses = batch.responses()
    ids, positions, segments = [], [], []
    scoring = [torch.empty(0)] * len(batch)
    used = pairs = 0
    for prompt, group in zip(batch.prompts(), batch.groups(), strict=True):
        ids.append(prompt)
        positions.append(torch.arange(len(prompt)))
        used += len(prompt)
        prompt_end = torch.tensor([used - 1])
        for sequence in group:
            tokens = len(responses[sequence]) - 1
            ids.append(responses[sequence][:-1])
            positions.append(torch.arange(tokens) + len(prompt))
            scoring[sequence] = torch.cat([prompt_end, torch.arange(tokens) + used])
            used += tokens
            pairs += (tokens + len(prompt) * (sequence == group[0])) * (len(prompt) + tokens)
            if sequence == group[0]:
                segments.append(Segment(len(prompt) + tokens, len(prompt)))
            elif tokens:
                segments.append(Segment(tokens))
    inputs = fast_inputs(
        torch.cat(ids)[None].to(device), torch.cat(positions)[None].to(device), PackedAttention(segments)
    )
    return _layout(batch, inputs, torch.cat(scoring), pairs, device)


def padded_layout(batch: Batch, device: torch.device, pad_id: int = 0) -> Layout:
    """One row per sequence. The padding is on the right, where a causal layer of any kind cannot see it."""
    prompts = batch.prompts()
    rows = [
        torch.cat([prompts[prompt], response[:-1]])
        for prompt, response in zip(batch.prompt_of_S.tolist(), batch.responses(), strict=True)
    ]
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    prompt_ends = torch.arange(len(rows)) * ids.shape[1] + batch.prompt_lengths_P[batch.prompt_of_S] - 1
    inputs = {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
    return _layout(batch, inputs, ranges(prompt_ends, batch.response_lengths_S), ids.numel() * ids.shape[1], device)


def _layout(batch: Batch, inputs: dict[str, Any], positions_T: Tensor, pairs: int, device: torch.device) -> Layout:
    return Layout(
        inputs, positions_T[batch.trained_T].to(device), batch.response_ids_T[batch.trained_T].to(device), pairs
    )
