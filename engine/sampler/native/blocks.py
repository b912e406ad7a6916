"""The host's bookkeeping for the KV cache: which blocks are in use, and which prefix each one holds."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

_TOKEN_BYTES = array("i").itemsize
_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    slot: int  # its place in the cache's tensors
    users: int = 0
    prefix: bytes | None = None  # the digest of all tokens before the block, while it is in the prefix cache
    tokens: bytes = b""


def digest(prefix: bytes, tokens: Sequence[int]) -> bytes:
    """Return the digest of a prefix extended by one more block of tokens. The empty prefix has an empty digest."""
    return hashlib.blake2b(prefix + _packed(tokens), digest_size=16).digest()


def _packed(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def _common_tokens(first: bytes, second: bytes) -> int:
    if first.startswith(second):
        return len(second) // _TOKEN_BYTES
    count = min(len(first), len(second))
    unequal = np.flatnonzero(np.frombuffer(first, np.uint8, count) != np.frombuffer(second, np.uint8, count))
    return int(unequal[0] if len(unequal) else count) // _TOKEN_BYTES


class BlockPool:
    """Allocates blocks. A released block stays in the prefix cache until its slot is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks: list[Block] = []  # all blocks created so far, by slot
        self._empty: list[Block] = []
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the least recently used comes first
        self._after: dict[bytes, list[Block]] = {}  # by prefix, in the order of their tokens

    @property
    def available(self) -> int:
        return self.capacity - len(self.blocks) + len(self._empty) + len(self._idle)

    def allocate(self) -> Block:
        if self._empty:
            block = self._empty.pop()
        elif len(self.blocks) < self.capacity:
            self.blocks.append(block := Block(len(self.blocks)))
        else:
            self._unlist(block := self._idle.popitem(last=False)[0])
        block.users = 1
        return block

    def hold(self, block: Block) -> None:
        self._idle.pop(block, None)
        block.users += 1

    def release(self, blocks: Sequence[Block]) -> None:
        """Release a sequence's blocks. Its last ones will be evicted first, since they are useless without the rest."""
        for block in reversed(blocks):
            block.users -= 1
            if not block.users and block.prefix is None:
                self._empty.append(block)
            elif not block.users:
                self._idle[block] = None

    def publish(self, block: Block, prefix: bytes, tokens: Sequence[int]) -> None:
        """Add a block, with these first tokens, to the prefix cache."""
        self._unlist(block)
        block.prefix, block.tokens = prefix, _packed(tokens)
        insort(self._after.setdefault(prefix, []), block, key=_by_tokens)

    def find(self, prefix: bytes, tokens: Sequence[int]) -> tuple[Block | None, int]:
        """Return the block after this prefix that begins with the most of these tokens, and how many those are."""
        blocks, wanted = self._after.get(prefix, []), _packed(tokens)
        place = bisect_left(blocks, wanted, key=_by_tokens)  # in sorted order, the best match is a neighbour
        matches = [(block, _common_tokens(block.tokens, wanted)) for block in blocks[max(place - 1, 0) : place + 1]]
        return max([(None, 0), *matches], key=lambda match: match[1])

    def forget(self) -> None:
        """Empty the prefix cache, because the weights have changed. Running sequences keep their blocks."""
        for block in self.blocks:
            block.prefix = None
        self._empty += self._idle
        self._idle.clear()
        self._after.clear()

    def arrange(self, runs: Iterable[Sequence[Block]]) -> list[tuple[int, int]]:
        """Give the first slots to the blocks of the first run, the next to the second, and so on, moving few blocks.

        Return the old and the new slot of each block whose content has to move.
        """
        targets, span = dict[Block, int](), range(0)
        for run in runs:
            span, taken = range(span.stop, span.stop + len(run)), {block.slot for block in run}
            outsiders = (block for block in run if block.slot not in span)
            targets.update(zip(outsiders, (slot for slot in span if slot not in taken), strict=True))
        displaced = [self.blocks[slot] for slot in targets.values() if self.blocks[slot] not in targets]
        targets.update(zip(displaced, [block.slot for block in targets if block.slot >= span.stop], strict=True))
        moves = [(block.slot, slot) for block, slot in targets.items() if block.users or block.prefix is not None]
        for block, slot in targets.items():
            block.slot, self.blocks[slot] = slot, block
        return moves

    def _unlist(self, block: Block) -> None:
        if block.prefix is not None:
            blocks = self._after[block.prefix]
            del blocks[blocks.index(block, bisect_left(blocks, block.tokens, key=_by_tokens))]
            if not blocks:
                del self._after[block.prefix]
            block.prefix = None
