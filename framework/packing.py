"""Dividing a batch among ranks and into micro-batches. The parts are lists of sequence indices."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from framework.batch import Batch

# Attention's share of a token's cost matches that of the weights at about this context length.
_BREAK_EVEN_TOKENS = 16384
SHORTEST_OPENING = 8  # sharing fewer tokens costs more in calls than it saves


@dataclass
class _Piece:
    """Some sequences of one prompt. Every piece pays for the prompt."""

    tokens: int
    sequences: list[int] = field(default_factory=list)


def _pieces(batch: Batch, max_tokens: float, prompts_per_piece: int = 0) -> Iterator[_Piece]:
    """Whole groups, except that one over `max_tokens` may be cut into runs that fit or hold a single sequence.

    A run may always be `prompts_per_piece` times as long as its prompt.
    """
    lengths = batch.response_lengths_S.tolist()
    for prompt_tokens, group in zip(batch.prompt_lengths_P.tolist(), batch.groups(), strict=True):
        piece, limit = _Piece(prompt_tokens), max(max_tokens, prompts_per_piece * prompt_tokens)
        for sequence in group:
            if piece.sequences and piece.tokens + lengths[sequence] > limit and not batch.whole_groups:
                yield piece
                piece = _Piece(prompt_tokens)
            piece.tokens += lengths[sequence]
            piece.sequences.append(sequence)
        yield piece


def balance(costs: list[float], ranks: int) -> list[list[int]]:
    """Deal out item indices, dearest first, each to the rank that has the least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, rank = heapq.heappop(loads)
        shares[rank].append(item)
        heapq.heappush(loads, (load + costs[item], rank))
    return [sorted(share) for share in shares]


def split_for_ranks(batch: Batch, ranks: int) -> list[list[int]]:
    """Shares of about equal cost. A group is cut only if it is well over what one rank should get.

    Every piece repeats the prompt, so a group that is mostly prompt is cut only for a rank that would sit idle.
    """
    fair_share = (len(batch.prompt_ids) + len(batch.response_ids_T)) / ranks
    pieces = list(_pieces(batch, 1.25 * fair_share, prompts_per_piece=2))
    while len(pieces) < min(ranks, len(batch)) and not batch.whole_groups:
        piece = max(pieces, key=lambda piece: len(piece.sequences))
        half = len(piece.sequences) // 2
        pieces.append(_Piece(0, piece.sequences[half:]))
        del piece.sequences[half:]
    prompts = batch.prompt_lengths_P[batch.prompt_of_S].tolist()
    responses = batch.response_lengths_S.tolist()
    costs = [
        _cost(0, prompts[piece.sequences[0]]) + sum(_cost(prompts[s], responses[s]) for s in piece.sequences)
        for piece in pieces
    ]
    return [sorted(s for item in share for s in pieces[item].sequences) for share in balance(costs, ranks)]


def _cost(context_tokens: int, new_tokens: int) -> float:
    return new_tokens * (1 + (context_tokens + new_tokens / 2) / _BREAK_EVEN_TOKENS)


def opening_tokens(prompts: Sequence[Tensor | list[int]]) -> int:
    """How many tokens all these prompts begin with, such as a system prompt's. Each keeps its last one to itself."""
    shared = min(map(len, prompts)) - 1 if len(prompts) > 1 else 0
    for prompt in prompts[1:]:
        if len(unequal := np.flatnonzero(np.not_equal(np.asarray(prompt[:shared]), np.asarray(prompts[0][:shared])))):
            shared = int(unequal[0])
    return shared if shared >= SHORTEST_OPENING else 0


def pack(batch: Batch, budget_tokens: int, free_tokens: int = 0) -> list[list[int]]:
    """Micro-batches whose prompts and responses fit the budget. A sequence over the budget goes alone.

    Of a micro-batch's prompts, only one pays for the first `free_tokens`.
    """
    bins: list[_Piece] = []
    for piece in sorted(_pieces(batch, budget_tokens), key=lambda piece: -piece.tokens):
        added = piece.tokens - free_tokens
        target = next((found for found in bins if found.tokens + added <= budget_tokens), None)
        if target is None:
            bins.append(piece)
        else:
            target.tokens += added
            target.sequences += piece.sequences
    return [sorted(found.sequences) for found in bins]


def halved_budget(batch: Batch, budget_tokens: int) -> int | None:
    """One that makes the largest micro-batch smaller. None if that holds only what can't be divided."""
    unpacked_tokens = int(batch.sequence_lengths().sum())
    largest, indivisible = min(budget_tokens, unpacked_tokens), max(piece.tokens for piece in _pieces(batch, 0))
    return max(largest // 2, indivisible) if largest > indivisible else None


def pack_padded(batch: Batch, budget_tokens: int) -> list[list[int]]:
    """Like `pack`, for the plain path: every sequence has its own prompt and is padded to the longest."""
    lengths = batch.sequence_lengths().tolist()
    pieces = [(max(lengths[s] for s in piece.sequences), piece.sequences) for piece in _pieces(batch, 0)]
    bins: list[_Piece] = []  # whose tokens are those of the longest sequence
    for width, sequences in sorted(pieces, key=lambda piece: -piece[0]):
        if bins and bins[-1].tokens * (len(bins[-1].sequences) + len(sequences)) <= budget_tokens:
            bins[-1].sequences += sequences
        else:
            bins.append(_Piece(width, sequences))
    return [found.sequences for found in bins]
