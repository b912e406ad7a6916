"""The fast path: prefill passes and decoding steps over a cache in blocks, as the scheduler plans them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from engine.devices import Device
from engine.progress import note_progress
from engine.sampler.interface import ADVANCE_TOKENS
from engine.sampler.native.cache import KvCache, Layers, longs
from engine.sampler.native.prefill import prefill
from engine.sampler.native.scheduler import Running, Scheduler
from engine.sampler.native.steps import Steps
from engine.sampler.tokens import Response, choose_for
from framework.sampling import PREFILL_TOKENS


class Room(NamedTuple):
    """What decoding may hold on the device."""

    blocks: int
    sequences: int
    first_blocks: int  # allocated up front; beyond these, the cache doubles whenever it is full


class BatchedDecoding:
    """Holds the fast path's state on the device. The responses outlive it, and a new instance can continue them."""

    def __init__(
        self, model: Any, layers: Layers, device: Device, room: Room, count: Callable[[Response, range, bool], None]
    ) -> None:
        """Set up decoding. `count` is told which positions of a response were computed, and whether by decoding."""
        self._model, self._device, self._count, self._first_blocks = model, device, count, room.first_blocks
        self.scheduler = Scheduler(room.blocks, device.cache_block_tokens, room.sequences)
        self._cache = KvCache(layers, device.cache_block_tokens, cache_dtype(model, device), model.device)
        self._steps = Steps(model, self._cache, device)

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    def add(self, key: int, response: Response) -> None:
        self.scheduler.waiting[key] = response

    def remove(self, key: int) -> None:
        self.scheduler.remove(key)

    def note_new_weights(self) -> None:
        self.scheduler.forget()
        if self._device.pack_linear:  # graphs would go on reading the packed copy of the old weights
            self._steps = Steps(self._model, self._cache, self._device)

    def advance(self, version: int) -> list[int]:
        """Decode a few tokens, and return the keys of the responses that have ended."""
        ended, prefill_tokens, between_syncs = (
            [],
            2 * self._device.micro_batch_tokens,
            self._device.tokens_between_syncs,
        )
        for _ in range(max(ADVANCE_TOKENS // between_syncs, 1)):
            prefill_tokens = self._prefill(prefill_tokens)
            if not (sequences := self.scheduler.plan_decoding(between_syncs)):
                break
            self._decode(sequences, version)
            for key in [key for key, sequence in self.scheduler.running.items() if sequence.response.completion]:
                self.scheduler.remove(key)
                ended.append(key)
        return ended

    def _prefill(self, most_tokens: int) -> int:
        """Admit and prefill waiting responses, and return how much of this budget of tokens is left."""
        while (plan := self.scheduler.plan_prefill(min(most_tokens, PREFILL_TOKENS))).pieces or plan.copies:
            self._grow_cache()
            prefill(self._model, self._cache, plan, self._device.attention)
            self.scheduler.finish_prefill(plan)
            note_progress()
            for sequence, positions in plan.pieces:
                self._count(sequence.response, positions, False)
                most_tokens -= len(positions)
        return most_tokens

    def _grow_cache(self) -> None:
        pool = self.scheduler.pool
        if len(pool.blocks) >= self._cache.slots:
            self._steps = Steps(self._model, self._cache, self._device)
            blocks = self._first_blocks if len(pool.blocks) <= self._first_blocks else 2 * len(pool.blocks)
            self._cache.grow(min(blocks, pool.capacity) + 1)

    def _decode(self, sequences: list[Running], version: int) -> None:
        """Sample a few tokens for each of these sequences, and only then copy them to the host."""
        self._grow_cache()
        sequences.sort(key=lambda sequence: sequence.response.way_of_drawing)
        responses = [sequence.response for sequence in sequences]
        step = self._steps.over([sequence.blocks for sequence in sequences], self.scheduler.pool)
        rows = [(r.last_token, r.length - 1, r.length_limit - 1, r.request.seed, len(r.ids)) for r in responses]
        tokens_B, positions_B, last_positions_B, seeds_B, index_B = longs(rows, self._cache.device).T
        drawn = []
        for ahead in range(min(self._device.tokens_between_syncs, max(r.length_limit - r.length for r in responses))):
            # A sequence that has reached its limit runs on in its last position until the host sees that.
            logits_BV = step(tokens_B, torch.minimum(positions_B + ahead, last_positions_B))
            drawn.append(choose_for(responses, logits_BV, seeds_B, index_B + ahead))
            tokens_B = drawn[-1][0]
            note_progress()
        tokens, log_probs = (torch.stack(column, 1).tolist() for column in zip(*drawn, strict=True))
        for sequence, response, ids, values in zip(sequences, responses, tokens, log_probs, strict=True):
            response.extend(ids, values, version)
            self._count(response, range(sequence.cached, response.length - 1), True)
            sequence.cached = response.length - 1


def cache_dtype(model: Any, device: Device) -> torch.dtype:
    return torch.float32 if device.decodes_by_prompt else model.dtype
