"""Laying a batch out as a model's input: packed with shared prompts, or padded.

Token j of a response is scored from the position before it. So a response's last token is never an input, and its
prompt's last position scores the first token of all its responses.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engine.attention.interface import fast_inputs
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from framework.batch import Batch, ranges, sent_to
from framework.packing import opening_tokens


@dataclass(frozen=True)
class Layout:
    """Suffix N: the batch's trained tokens, in order."""

    inputs: dict[str, Any]
    positions_N: Tensor  # the input position that scores each, with the input's rows laid end to end
    targets_N: Tensor
    pairs: int  # of a query and a key, in one layer

    def scored(self, per_position: Tensor) -> Tensor:
        return per_position.flatten(0, 1).index_select(0, self.positions_N)


def packed_layout(batch: Batch, device: torch.device, kernel: str = "segments") -> Layout:
    """One row: each prompt once, followed by all its responses. An opening that all prompts have is there once."""
    prompts, responses = batch.prompts(), batch.responses()
    ids, positions, segments = [], [], list[Segment]()
    scoring = [torch.empty(0)] * len(batch)
    used, opening = 0, range(opening_tokens(prompts))
    for prompt, group in zip(prompts, batch.groups(), strict=True):
        skipped, before = (len(opening), (opening,)) if opening and segments else (0, ())
        ids.append(prompt[skipped:])
        positions.append(torch.arange(skipped, len(prompt)))
        shared = range(used, used := used + len(prompt) - skipped)
        for sequence in group:
            own = range(used, used := used + len(responses[sequence]) - 1)
            ids.append(responses[sequence][:-1])
            positions.append(torch.arange(len(own)) + len(prompt))
            scoring[sequence] = torch.cat([torch.tensor([shared[-1]]), torch.arange(own.start, own.stop)])
            if sequence == group[0]:
                segments.append(Segment(range(shared.start, own.stop), before))
            elif own:
                segments.append(Segment(own, (*before, shared)))
    attention = KERNELS[kernel](segments)
    inputs = fast_inputs(sent_to(torch.cat(ids)[None], device), sent_to(torch.cat(positions)[None], device), attention)
    return _layout(batch, inputs, torch.cat(scoring), attention.pairs, device)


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
    inputs = {"input_ids": sent_to(ids, device), "attention_mask": sent_to(mask, device)}
    return _layout(batch, inputs, ranges(prompt_ends, batch.response_lengths_S), ids.numel() * ids.shape[1], device)


def _layout(batch: Batch, inputs: dict[str, Any], positions_T: Tensor, pairs: int, device: torch.device) -> Layout:
    positions_N, targets_N = positions_T[batch.trained_T], batch.response_ids_T[batch.trained_T]
    return Layout(inputs, sent_to(positions_N, device), sent_to(targets_N, device), pairs)
