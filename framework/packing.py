"""Dividing a batch among ranks and into micro-batches. The parts are lists of sequence indices.

Both divisions follow the batch's prefix tree, since every part has to compute the prefixes of its own sequences.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from framework.batch import Batch
from framework.prefix_tree import SHORTEST_SHARED_PREFIX, PrefixTree

# Attention's share of a token's cost matches that of the weights at about this context length.
_BREAK_EVEN_TOKENS = 16384
_CLOSE_ENOUGH = 1.002  # a ratio of two ranks' costs below this is not worth cutting a subtree for


class _Units(NamedTuple):
    """A unit is what can't be divided: a sequence, or a whole group. Units with a common prefix are adjacent."""

    tree: PrefixTree
    places: np.ndarray  # positions in the tree's order, rearranged so that a whole group's sequences are adjacent
    shared: np.ndarray  # the tokens that each of those sequences shares with the one before it
    bounds: np.ndarray  # unit i has `places[bounds[i] : bounds[i + 1]]`
    joints: np.ndarray  # the tokens that all of a unit's sequences share with all of the previous unit's

    @classmethod
    def of(cls, batch: Batch) -> Self:
        tree = PrefixTree.of(batch)
        if not batch.whole_groups or not len(batch):
            return cls(tree, np.arange(len(batch)), tree.shared, np.arange(len(batch) + 1), tree.shared)
        _, earliest, groups = np.unique(batch.prompt_of_S.numpy()[tree.order], return_index=True, return_inverse=True)
        places = np.argsort(earliest[groups], kind="stable")
        shared, firsts = tree.shared_along(places), np.flatnonzero(np.diff(groups[places], prepend=-1))
        within = shared.copy()
        within[firsts] = tree.lengths[places[firsts]]
        stems = np.minimum.reduceat(within, firsts)
        joints = np.minimum(shared[firsts], np.minimum(stems, np.roll(stems, 1)))
        return cls(tree, places, shared, np.append(firsts, len(batch)), joints)

    def places_of(self, units: range) -> np.ndarray:
        return self.places[self.bounds[units.start] : self.bounds[units.stop]]


def balance(costs: list[float], ranks: int) -> list[list[int]]:
    """Deal out item indices, the most costly first, each to the rank that has the least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, rank = heapq.heappop(loads)
        shares[rank].append(item)
        heapq.heappush(loads, (load + costs[item], rank))
    return [sorted(share) for share in shares]


def split_for_ranks(batch: Batch, ranks: int) -> list[list[int]]:
    """Return shares of about equal cost. A subtree is cut only if that lets the slowest rank finish sooner.

    No rank is left idle while there are sequences, or whole groups, to give it.
    """
    if ranks == 1 or not len(batch):
        return [list(range(len(batch))), *([] for _ in range(ranks - 1))]
    units, least = _Units.of(batch), np.inf
    tree = units.tree
    for pieces, costs in _ever_finer(units, ranks):
        dealt = ([units.places_of(pieces[item]) for item in items] for items in balance(costs, ranks))
        shares = [np.sort(np.concatenate([units.places[:0], *parts])) for parts in dealt]
        loads = [(_cost(tree.lengths[share]) - _cost(tree.shared_along(share))).sum() for share in shares]
        if _CLOSE_ENOUGH * max(loads) < least:
            best, least = shares, max(loads)
        if least <= _CLOSE_ENOUGH * np.mean(loads):
            break
    return [np.sort(tree.order[share]).tolist() for share in best]


def _ever_finer(units: _Units, ranks: int) -> Iterator[tuple[list[range], list[float]]]:
    """Yield the units as runs, with their costs: first enough runs for all ranks, and then twice as many each time.

    The run with the most work beyond its common prefix is cut next, at its earliest fork.
    """
    added = _cost(units.tree.lengths[units.places]) - _cost(units.shared)
    totals = np.append(0, added.cumsum())[units.bounds].tolist()
    contexts, joints = _cost(units.shared[units.bounds[:-1]]).tolist(), units.joints
    on_every_rank = _cost(joints[1:].min() if len(joints) > 1 else 0)

    def cost(first: int, stop: int) -> float:
        return contexts[first] + totals[stop] - totals[first]

    def entry(first: int, stop: int) -> tuple[float, int, int]:
        if stop - first == 1:
            return np.inf, first, stop
        return _cost(int(joints[first + 1 : stop].min())) - cost(first, stop), first, stop

    heap = sorted(entry(*ends) for ends in pairwise([*np.flatnonzero(joints == 0).tolist(), len(joints)]))
    wanted = max(ranks, len(heap))
    while True:
        while len(heap) < min(wanted, len(joints)):
            _, first, stop = heapq.heappop(heap)
            inner = joints[first + 1 : stop]
            forks = np.flatnonzero(inner == inner.min())
            cut = first + 1 + int(forks[len(forks) // 2])
            heapq.heappush(heap, entry(first, cut))
            heapq.heappush(heap, entry(cut, stop))
        runs = [range(first, stop) for _, first, stop in heap]
        yield runs, [1 + cost(run.start, run.stop) - on_every_rank for run in runs]  # every run has a positive cost
        if len(heap) == len(joints):
            return
        wanted *= 2


def _cost(tokens: Any) -> Any:
    """Estimate the work for the first tokens of a sequence, given their number or an array of such numbers."""
    return tokens * (1 + tokens / 2 / _BREAK_EVEN_TOKENS)


@dataclass
class _Piece:
    """These sequences go into one micro-batch. The counts are upper bounds of what they take there."""

    sequences: list[int]
    tokens: int  # the inputs that are computed, and each sequence's last token
    copied_tokens: int  # tokens whose keys and values are held again by a kernel that copies contexts
    planned_tokens: int  # as the memory plan counts them, with only a group's prompt shared
    prompts: dict[int, int]  # the tokens that each prompt's sequences share

    def counts_with(self, other: "_Piece", shared: int) -> tuple[int, int, int]:
        """Return the three counts for both pieces together, given how many tokens they share."""
        forks = all(piece.tokens - len(piece.sequences) > shared for piece in (self, other))
        repeated = sum(self.prompts[prompt] for prompt in self.prompts.keys() & other.prompts.keys())
        return (
            self.tokens + other.tokens - shared,
            self.copied_tokens + other.copied_tokens + shared * forks,
            self.planned_tokens + other.planned_tokens - repeated,
        )

    def add(self, other: "_Piece", shared: int) -> None:
        self.tokens, self.copied_tokens, self.planned_tokens = self.counts_with(other, shared)
        self.sequences += other.sequences
        self.prompts |= other.prompts


def _indivisible_pieces(batch: Batch, units: _Units) -> Iterator[_Piece]:
    lengths, prompts = batch.sequence_lengths().tolist(), batch.prompt_of_S.tolist()
    shareable = [tokens * (tokens >= SHORTEST_SHARED_PREFIX) for tokens in batch.prompt_lengths_P.tolist()]
    singles = [
        _Piece([s], lengths[s], copied_tokens=0, planned_tokens=lengths[s], prompts={prompts[s]: shareable[prompts[s]]})
        for s in units.tree.order[units.places].tolist()
    ]
    for first, stop in pairwise(units.bounds.tolist()):
        for place in range(first + 1, stop):
            singles[first].add(singles[place], int(units.shared[place]))
        yield singles[first]


def pack(batch: Batch, budget_tokens: int, copy_cost: float = 1.0) -> list[list[int]]:
    """Return micro-batches whose prefix trees fit the budget. A sequence or whole group over the budget goes alone.

    Some kernels keep a copy of a shared prefix's keys and values for each branch. `copy_cost` is the memory of one
    token's copy, as a share of that of a computed token. The memory plan already allows for the copies of a group's
    prompt, so a micro-batch also fits if its prompts and responses do.
    """

    def fits(tokens: int, copied_tokens: int, planned_tokens: int) -> bool:
        return min(tokens + copy_cost * copied_tokens, planned_tokens) <= budget_tokens

    def first_fit(pieces: list[_Piece], shared: int) -> list[_Piece]:
        bins: list[_Piece] = []
        for piece in sorted(pieces, key=lambda piece: -piece.tokens):
            room = budget_tokens - piece.tokens + shared
            roomy = (found for found in bins if found.tokens <= room and fits(*found.counts_with(piece, shared)))
            if (target := next(roomy, None)) is None:
                bins.append(piece)
            else:
                target.add(piece, shared)
        return bins

    # Pieces are joined from the leaves towards the root, so those with the longest common prefix meet first.
    units = _Units.of(batch)
    forks: list[tuple[int, list[_Piece]]] = [
        (0, [])
    ]  # each fork on the path to the current unit: its depth, and the pieces below it
    for piece, next_joint in zip(_indivisible_pieces(batch, units), np.roll(units.joints, -1).tolist(), strict=True):
        pieces = [piece]
        while forks[-1][0] > next_joint:
            depth, earlier = forks.pop()
            pieces = first_fit(earlier + pieces, depth)
        if forks[-1][0] < next_joint:
            forks.append((next_joint, []))
        forks[-1][1].extend(pieces)
    return [sorted(found.sequences) for found in first_fit(forks[0][1], 0)]


def halved_budget(batch: Batch, budget_tokens: int) -> int | None:
    """Return a budget that makes the largest micro-batch smaller, or None if that one can't be divided."""
    units = _Units.of(batch)
    indivisible = max(piece.tokens for piece in _indivisible_pieces(batch, units))
    if min(budget_tokens, int(batch.sequence_lengths().sum())) <= indivisible:
        return None
    return max(min(budget_tokens, units.tree.tokens + len(batch)) // 2, indivisible)


def pack_padded(batch: Batch, budget_tokens: int) -> list[list[int]]:
    """Return micro-batches for the plain path, on which nothing is shared and all are padded to the longest."""
    lengths = batch.sequence_lengths().tolist()
    units = batch.groups() if batch.whole_groups else [[sequence] for sequence in range(len(batch))]
    bins: list[list[int]] = []
    width = 0  # the longest sequence in the last bin
    for longest, unit in sorted(((max(lengths[s] for s in unit), unit) for unit in units), key=lambda pair: -pair[0]):
        if bins and width * (len(bins[-1]) + len(unit)) <= budget_tokens:
            bins[-1] += unit
        else:
            bins.append(unit)
            width = longest
    return bins
