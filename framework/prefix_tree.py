"""A batch as a prefix tree, in which the tokens that several sequences begin with appear once.

The tree holds each sequence's input: its prompt and response without the last token, which is only a target.
Equal ids count as equal inputs. Building it reads only the tokens that are shared, and copies none.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from framework.batch import Batch, starts

# Sequences share their whole common prefix if it has at least this many tokens, and otherwise nothing. A sequence
# that shares anything needs its keys joined to the prefix's in every layer, which a few tokens don't pay for.
# Further forks add no attention call, so they are shared however close together they are.
SHORTEST_SHARED_PREFIX = 8

_FIRST_COMPARED_TOKENS = 64  # most sequences with a common start diverge early
_END = -1  # stands for the token after a sequence's last


class Node(NamedTuple):
    """A node is a run of tokens in which no sequence forks or ends: `start:stop` of every sequence through it."""

    parent: int | None  # the index of the node that ends at `start`
    start: int
    stop: int
    sequence: int  # any one of the sequences that pass through the node
    ending: tuple[int, ...]  # the sequences that end at `stop`


@dataclass(frozen=True)
class PrefixTree:
    """The sequences in an order that keeps every subtree contiguous. The other arrays are in that order too."""

    order: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray  # the tokens that each sequence shares with the one before it

    @classmethod
    def of(cls, batch: Batch) -> Self:
        inputs = _Inputs(batch)
        order, common = np.array(_depth_first(_forks(inputs)), dtype=np.int64).reshape(-1, 2).T
        lengths = np.array(inputs.lengths, dtype=np.int64)[order]
        return cls(order, lengths, np.where(common >= SHORTEST_SHARED_PREFIX, common, 0))

    @property
    def tokens(self) -> int:
        return int((self.lengths - self.shared).sum())

    def shared_along(self, places: np.ndarray) -> np.ndarray:
        """Return what `shared` would be for the sequences at these distinct places of the order, taken in turn."""
        bounds = np.sort(np.stack([places[:-1], places[1:]], axis=1)).ravel() + 1
        between = np.minimum.reduceat(np.append(self.shared, 0), bounds)[::2]
        return np.append(0, between)[: len(places)]

    @cached_property
    def nodes(self) -> list[Node]:
        """List the nodes depth first, so that a parent precedes its children and its first child follows at once.

        That child is the one with the most sequences. So if the nodes' tokens are laid end to end, the path of any
        of n sequences lies in at most 1 + log2(n) stretches, however deep the tree is.
        """
        order, lengths, shared = self.order.tolist(), self.lengths.tolist(), self.shared.tolist()

        def subtrees(places: range, depth: int) -> list[range]:
            """Divide the sequences that go on beyond this depth by their next token, with the largest part last."""
            firsts = [place for place in places if place == places.start or shared[place] == depth]
            parts = [range(*ends) for ends in pairwise([*firsts, places.stop]) if lengths[ends[0]] > depth]
            return sorted(parts, key=lambda part: (len(part), -min(order[part.start : part.stop])))

        nodes: list[Node] = []
        waiting: list[tuple[int | None, int, range]] = [(None, 0, part) for part in subtrees(range(len(order)), 0)]
        while waiting:
            parent, start, places = waiting.pop()
            stop = min(shared[places.start + 1 : places.stop], default=lengths[places.start])
            ending = tuple(order[place] for place in places if lengths[place] == stop)
            waiting += [(len(nodes), stop, part) for part in subtrees(places, stop)]
            nodes.append(Node(parent, start, stop, order[places.start], ending))
        return nodes


class _Inputs:
    """This reads each sequence's input from where the batch stores its prompt and its response."""

    def __init__(self, batch: Batch) -> None:
        self.prompts: list[int] = batch.prompt_of_S.tolist()
        self.prompt_lengths: list[int] = batch.prompt_lengths_P[batch.prompt_of_S].tolist()
        self.lengths: list[int] = (batch.sequence_lengths() - 1).tolist()
        self._prompt_ids, self._response_ids = batch.prompt_ids.numpy(), batch.response_ids_T.numpy()
        self._prompt_starts: list[int] = starts(batch.prompt_lengths_P)[batch.prompt_of_S].tolist()
        self._response_starts: list[int] = starts(batch.response_lengths_S).tolist()

    def _locate(self, sequence: int, position: int) -> tuple[np.ndarray, int, int]:
        """Return the array that has this token, the token's index, and how many of the input's follow on from there."""
        if (beyond := position - self.prompt_lengths[sequence]) < 0:
            return self._prompt_ids, self._prompt_starts[sequence] + position, -beyond
        return self._response_ids, self._response_starts[sequence] + beyond, self.lengths[sequence] - position

    def token(self, sequence: int, position: int) -> int:
        if position == self.lengths[sequence]:
            return _END
        ids, index, _ = self._locate(sequence, position)
        return ids.item(index)

    def common(self, one: int, other: int, known: int) -> int:
        """Return the length of two inputs' common prefix, which has at least `known` tokens."""
        most, limit = _FIRST_COMPARED_TOKENS, min(self.lengths[one], self.lengths[other])
        while known < limit:
            (ours, here, our_run), (theirs, there, their_run) = self._locate(one, known), self._locate(other, known)
            if ours.item(here) != theirs.item(there):
                break
            count = min(our_run, their_run, most)
            differs = ours[here : here + count] != theirs[there : there + count]
            if first := int(differs.argmax()):
                return known + first
            known, most = known + count, 8 * most
        return min(known, limit)


_Forks = dict[int | None, list[tuple[int, int]]]  # for each sequence, those that fork from it, with the common length


def _forks(inputs: _Inputs) -> _Forks:
    """Follow each sequence along the longer ones until it leaves them all. Roots are listed under None."""
    forks: _Forks = defaultdict(list)
    # the first sequence to fork from another at a position with a token
    taken: dict[tuple[int | None, int, int], int] = {}
    prompt_ends: dict[int, tuple[int | None, int]] = {}  # where the other sequences of a prompt can start
    for sequence in sorted(range(len(inputs.lengths)), key=inputs.lengths.__getitem__, reverse=True):
        prompt, prompt_tokens = inputs.prompts[sequence], inputs.prompt_lengths[sequence]
        followed, known = prompt_ends.get(prompt, (None, 0))
        while True:
            common = 0 if followed is None else inputs.common(sequence, followed, known)
            token = inputs.token(sequence, common)
            onward = sequence if token == _END else taken.setdefault((followed, common, token), sequence)
            if common < prompt_tokens:
                prompt_ends[prompt] = onward, prompt_tokens
            if onward == sequence:
                break
            followed, known = onward, common + 1
        forks[followed].append((sequence, common))
    return forks


def _depth_first(forks: _Forks) -> list[tuple[int, int]]:
    """Put after each sequence those that leave it, the latest fork first, each with its common length."""
    order, waiting = [], forks[None][::-1]
    while waiting:
        order.append(fork := waiting.pop())
        if fork[0] in forks:
            waiting += sorted(forks[fork[0]], key=lambda later: later[1])
    return order
