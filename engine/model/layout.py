"""Laying a batch out as a model's input: packed as a prefix tree, or padded.

Token j of a response is scored from the position before it. So a response's last token is never an input, and the
position before a fork scores the first token of every branch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engine.attention.interface import fast_inputs
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from framework.batch import Batch, joined, ranges, sent_to
from framework.prefix_tree import Node, PrefixTree


@dataclass(frozen=True)
class Layout:
    """A model's inputs, and where its head is applied.

    The suffix N is for the head's rows. Trained tokens that have the same position and the same id share a row.
    """

    inputs: dict[str, Any]
    positions_N: Tensor  # the input position that each row reads, with a padded input's sequences laid end to end
    targets_N: Tensor
    rows_T: Tensor  # the row of each response token, or N if the token is not trained
    pairs: int  # query-key pairs in one layer

    def scored(self, per_position: Tensor) -> Tensor:
        return per_position.flatten(0, 1).index_select(0, self.positions_N)

    def per_token(self, values_N: Tensor) -> Tensor:
        """Give each response token the value of its row, or 0 if it is not trained."""
        return torch.cat([values_N, values_N.new_zeros(1, *values_N.shape[1:])]).index_select(0, self.rows_T)


def packed_layout(batch: Batch, device: torch.device, kernel: str = "segments") -> Layout:
    """Lay the nodes of the batch's prefix tree end to end in one row."""
    nodes = PrefixTree.of(batch).nodes
    paths = _paths(nodes)
    stored = [prompt.numpy() for prompt in batch.prompts()]
    prompts = [stored[prompt] for prompt in batch.prompt_of_S.tolist()]
    responses = [response.numpy() for response in batch.responses()]
    ids, scoring = [], {}
    for node, path in zip(nodes, paths, strict=True):
        prompt = prompts[node.sequence]
        in_response = slice(max(node.start - len(prompt), 0), max(node.stop - len(prompt), 0))
        ids += [prompt[node.start : node.stop], responses[node.sequence][in_response]]
        for sequence in node.ending:
            places = np.concatenate([np.arange(run.start, run.stop) for run in path])
            scoring[sequence] = places[len(prompts[sequence]) - 1 :]
    # A first child extends its parent's run, so attention has a segment per leaf and not per node.
    parents = {node.parent for node in nodes}
    attention = KERNELS[kernel]([Segment(path[-1], path[:-1]) for i, path in enumerate(paths) if i not in parents])
    positions = joined([np.arange(node.start, node.stop) for node in nodes], np.int64)
    inputs = fast_inputs(sent_to(joined(ids, np.int64)[None], device), sent_to(positions[None], device), attention)
    positions_T = joined([scoring[sequence] for sequence in range(len(batch))], np.int64)
    return _layout(batch, inputs, positions_T, attention.pairs, device)


def _paths(nodes: list[Node]) -> list[tuple[range, ...]]:
    """Return for each node the runs of the packed row that lead from its root to its last token."""
    paths: list[tuple[range, ...]] = []
    used = 0
    for node in nodes:
        own = range(used, used := used + node.stop - node.start)
        above = () if node.parent is None else paths[node.parent]
        if above and above[-1].stop == own.start:
            above, own = above[:-1], range(above[-1].start, own.stop)
        paths.append((*above, own))
    return paths


def padded_layout(batch: Batch, device: torch.device, pad_id: int = 0) -> Layout:
    """Give each sequence a row. The padding is on the right, where a causal layer of any kind cannot see it."""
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
    trained_T = batch.trained_T.numpy()
    positions, targets = positions_T.numpy()[trained_T], batch.response_ids_T.numpy()[trained_T]
    keys = positions * (targets.max(initial=0) + 1) + targets
    _, firsts, rows = np.unique(keys, return_index=True, return_inverse=True)
    rows_T = np.full(len(trained_T), len(firsts))
    rows_T[trained_T] = rows

    def sent(index: np.ndarray) -> Tensor:
        return sent_to(torch.from_numpy(index), device)

    return Layout(
        inputs, positions_N=sent(positions[firsts]), targets_N=sent(targets[firsts]), rows_T=sent(rows_T), pairs=pairs
    )
