"""Continuous batching: which responses run, and in which blocks. Nothing here touches the device."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.sampler.native.blocks import Block, BlockPool, digest
from engine.sampler.tokens import Response

# A response is admitted only if all running ones can then grow by this share of its length. So even when the cache is
# full, it decodes a good part of what a preemption would make it compute again.
_HEADROOM = 0.25


@dataclass(eq=False)
class Running:
    """A response that has blocks. Once all its tokens but the last are cached, a step decodes from that one."""

    response: Response
    blocks: list[Block]
    cached: int  # how many of its tokens are in the cache
    prefixes: list[bytes]  # the digest of what precedes each block, as far as they are published
    is_stale: bool = False  # whether older weights computed some of its blocks

    @property
    def uncached(self) -> int:
        return self.response.length - 1 - self.cached


class Piece(NamedTuple):
    """The positions of a sequence that one pass prefills."""

    sequence: Running
    positions: range


class Copy(NamedTuple):
    """The first tokens of a block, with which another sequence begins a block of its own."""

    source: Block
    target: Block
    tokens: int


@dataclass
class PrefillPlan:
    pieces: list[Piece] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)  # a source may be filled by the pieces, or by an earlier copy


class Scheduler:
    """Serves responses in order of arrival. When blocks run out, the newest are preempted and go back to waiting."""

    def __init__(self, blocks: int, block_tokens: int, most_running: int) -> None:
        self.pool, self._block_tokens, self._most_running = BlockPool(blocks), block_tokens, most_running
        self.waiting: OrderedDict[int, Response] = OrderedDict()
        self.running: dict[int, Running] = {}  # the oldest comes first

    def remove(self, key: int) -> None:
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._publish(sequence)
            self.pool.release(sequence.blocks)

    def forget(self) -> None:
        """Invalidate the prefix cache after a weight update, and preempt the responses that have no token yet."""
        self.pool.forget()
        for key, sequence in reversed(list(self.running.items())):
            sequence.is_stale = True
            if not sequence.response.ids:
                self._preempt(key)

    def plan_prefill(self, most_tokens: int) -> PrefillPlan:
        """Admit what fits, and count its planned tokens as cached. `finish_prefill` has to follow the pass."""
        plan = PrefillPlan()
        unfinished = [sequence for sequence in self.running.values() if sequence.uncached]
        while sequence := unfinished.pop(0) if unfinished else self._admit(plan):
            if tokens := min(sequence.uncached, most_tokens):
                plan.pieces.append(Piece(sequence, range(sequence.cached, sequence.cached + tokens)))
                sequence.cached, most_tokens = sequence.cached + tokens, most_tokens - tokens
                self._publish(sequence)
            if sequence.uncached:
                break
        return plan

    def finish_prefill(self, plan: PrefillPlan) -> None:
        self.pool.release([copy.source for copy in plan.copies])

    def plan_decoding(self, tokens: int) -> list[Running]:
        """Return the sequences that decode next, each with blocks for this many more tokens."""
        for key, sequence in list(self.running.items()):
            while key in self.running and len(sequence.blocks) < self._blocks_after(sequence.response, tokens):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt(next(reversed(self.running)))
        return [sequence for sequence in self.running.values() if not sequence.uncached]

    def _blocks_after(self, response: Response, tokens: int) -> int:
        """Count the blocks that a response has once it has decoded this many more tokens, or reached its limit."""
        return -(-min(response.length - 1 + tokens, response.length_limit) // self._block_tokens)

    def _preempt(self, key: int) -> None:
        response = self.running[key].response
        self.remove(key)
        self.waiting[key] = response
        self.waiting.move_to_end(key, last=False)

    def _admit(self, plan: PrefillPlan) -> Running | None:
        if not self.waiting or len(self.running) >= self._most_running:
            return None
        key, response = next(iter(self.waiting.items()))
        sequence = Running(response, [], 0, [b""])
        source, copied = self._find_prefix(sequence)
        held = [*sequence.blocks, source] if source else sequence.blocks
        if self.running and sum(self._wanted_blocks(sequence)) + sum(not b.users for b in held) > self.pool.available:
            return None
        for block in held:
            self.pool.hold(block)
        own = [self.pool.allocate() for _ in range(len(sequence.blocks), self._blocks_after(response, 1))]
        if source:
            plan.copies.append(Copy(source, own[0], copied))
        sequence.blocks, sequence.cached = sequence.blocks + own, sequence.cached + copied
        del self.waiting[key]
        self.running[key] = sequence
        return sequence

    def _find_prefix(self, sequence: Running) -> tuple[Block | None, int]:
        """Give a new sequence the full blocks that it can share. Return the block that has most of its next tokens."""
        tokens, size = sequence.response.tokens()[:-1], self._block_tokens
        while True:
            wanted = tokens[sequence.cached : sequence.cached + size]
            block, found = self.pool.find(sequence.prefixes[-1], wanted)
            if block is None or found < size:
                return block, found
            sequence.blocks.append(block)
            sequence.prefixes.append(digest(sequence.prefixes[-1], wanted))
            sequence.cached += size

    def _wanted_blocks(self, newcomer: Running) -> Iterator[int]:
        headroom = max(int(_HEADROOM * newcomer.response.length), self._block_tokens)
        for sequence in (*self.running.values(), newcomer):
            yield max(self._blocks_after(sequence.response, headroom) - len(sequence.blocks), 0)

    def _publish(self, sequence: Running) -> None:
        if sequence.is_stale:
            return
        tokens, size, prefixes = sequence.response.tokens()[: sequence.cached], self._block_tokens, sequence.prefixes
        for first in range((len(prefixes) - 1) * size, len(tokens), size):
            self.pool.publish(sequence.blocks[first // size], prefixes[-1], own := tokens[first : first + size])
            if len(own) == size:
                prefixes.append(digest(prefixes[-1], own))
