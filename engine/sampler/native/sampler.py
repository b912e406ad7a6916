"""The native sampler: token ids in, token ids and log-probs out, on any device."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.attention.interface import use_fast_attention
from engine.devices import Device, is_out_of_memory
from engine.devices.world import World
from engine.model.pretrained import Pretrained, plain_attention
from engine.model.probe import objection, probe_tokens, require_close
from engine.model.shape import shape_of
from engine.progress import note_progress
from engine.sampler.counting import count_flops
from engine.sampler.interface import Bucket, complete
from engine.sampler.native.batched import BatchedDecoding, Room, cache_dtype
from engine.sampler.native.cache import Layers
from engine.sampler.native.linears import linear_groups, pack_linears
from engine.sampler.native.plain import PlainDecoding
from engine.sampler.native.tables import flash_takes
from engine.sampler.tokens import Response
from framework.errors import InputError
from framework.planning.memory import GIB, MOST_SEQUENCES, SPARE_BLOCKS
from framework.sampling import CacheSize, Completion, Request, SamplingParams

log = logging.getLogger("windlass")

_SHARE_OF_FREE = 0.8
# The fields of a device's record that the probe may give up, each with its plain value and a note for the user.
_TUNINGS = {
    "attention": ("segments", "an attention call per prompt"),
    "reads_block_tables": (False, "no flash attention in decoding"),
    "pack_linear": (None, "no packed weights"),
    "capture": (None, "no captured graphs"),
}


class NativeSampler:
    """Holds a whole copy of the model in the compute dtype. Only its construction involves other ranks."""

    def __init__(
        self,
        world: World,
        pretrained: Pretrained,
        tokenizer: Any,
        dtype: torch.dtype,
        cache: CacheSize,
        fast_path: bool,
    ) -> None:
        self._world, self._tokenizer = world, tokenizer
        self.model = model = _empty_model(world, pretrained, dtype)
        self._count = partial(count_flops, world, shape_of(pretrained.stored))
        self._responses: dict[int, Response] = {}  # those not yet returned, the oldest first
        self._ended: list[int] = []
        self._decoding: BatchedDecoding | PlainDecoding | None = None  # None while the sampler rests
        self._packing: ExitStack | None = None
        self.load_weights([list(pretrained.stored.named_parameters())], version=0, is_last=True)

        self._plain_attention, self._linears, self._layers = plain_attention(model), list[list[str]](), Layers()
        self._given_up: dict[str, Any] = {}  # changes to the device's record
        self.batched, self.notes = fast_path, list[str]()
        self._allow(CacheSize(world.free_bytes()))
        if fast_path and objection(world, lambda: self._probe(dtype)):
            self._find_what_works(dtype)
        self._allow(cache)
        if self.batched:
            use_fast_attention(model)
        else:
            model.set_attn_implementation(self._plain_attention)

    def _allow(self, cache: CacheSize) -> None:
        self._kv_bytes, self._most_running = cache.kv_bytes or cache.total_bytes, cache.sequences or MOST_SEQUENCES
        self._ceiling_bytes, self._longest, self._last_blocks = math.inf, 0, 0

    def add(self, key: int, request: Request) -> None:
        response = Response(request, self._tokenizer)
        if self.batched and (needed := response.length_limit * self._token_bytes) > self._kv_bytes:
            raise InputError(
                f"One sequence of {response.length_limit} tokens needs {needed / GIB:.3g} GiB to decode, and "
                f"rollout.cache_gib leaves it {self._kv_bytes / GIB:.3g}. Raise that, or lower rollout.max_new_tokens."
            )
        self._responses[key], self._longest = response, max(self._longest, response.length_limit)
        if isinstance(self._decoding, BatchedDecoding):
            pool = self._decoding.scheduler.pool
            pool.capacity = max(pool.capacity, self._fewest_blocks)
        if self._decoding:
            self._decoding.add(key, response)

    def abort(self, key: int) -> None:
        self._responses.pop(key, None)
        if self._decoding:
            self._decoding.remove(key)

    @torch.inference_mode()
    def advance(self) -> list[tuple[int, Completion]]:
        try:
            if self._responses:
                decoding = self._awake()
                self._ended += decoding.advance(self._version)
        except BaseException as error:
            running = self._decoding.running if self._decoding else 0
            self.rest()
            if not is_out_of_memory(error) or running <= 1:
                raise
            self._most_running, self._ceiling_bytes = running // 2, self._room_bytes / 2
            log.warning("Out of memory in sampling, which goes on with %d sequences at a time.", self._most_running)
        ended, self._ended = self._ended, []
        responses = ((key, self._responses.pop(key, None)) for key in ended)
        return [(key, response.completion) for key, response in responses if response and response.completion]

    @torch.no_grad()
    def load_weights(self, buckets: Iterable[Bucket], version: int, is_last: bool) -> None:
        self._unpack()
        if self._decoding:
            self._decoding.note_new_weights()
        for bucket in buckets:
            for name, weight in bucket:
                self.model.get_parameter(name).copy_(weight)
            note_progress()
        self._version = version
        self._world.device.synchronize()

    def weight_tensors(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def rest(self) -> None:
        if isinstance(self._decoding, BatchedDecoding):
            self._last_blocks = len(self._decoding.scheduler.pool.blocks)
        self._decoding = None
        self._unpack()

    def _unpack(self) -> None:
        if self._packing:
            self._packing.close()
            self._packing = None

    def _awake(self) -> BatchedDecoding | PlainDecoding:
        """Return the decoding state.

        After a rest it is rebuilt from the responses, whatever the last one was left as.
        """
        if self.batched and not self._packing and (pack := self._device.pack_linear):
            self._packing = pack_linears(self.model, self._linears, pack)
        if self._decoding is None:
            # Other programs may have taken some of the memory that the plan counted on.
            self._room_bytes = min(self._kv_bytes, self._ceiling_bytes, _SHARE_OF_FREE * self._world.free_bytes())
            self._decoding, self._ended = self._new_decoding(), []
            for key, response in self._responses.items():
                response.mend()
                if response.completion:
                    self._ended.append(key)
                else:
                    self._decoding.add(key, response)
        return self._decoding

    def _new_decoding(self) -> BatchedDecoding | PlainDecoding:
        if not self.batched:
            return PlainDecoding(self.model, self._most_running, self._count)
        device = self._device
        if device.reads_block_tables and not flash_takes(self._layers, cache_dtype(self.model, device)):
            device = replace(device, reads_block_tables=False)
        blocks = int(self._room_bytes // (self._token_bytes * device.cache_block_tokens)) - 1  # one is for padding
        room = Room(max(blocks, self._fewest_blocks), self._most_running, first_blocks=self._last_blocks * 5 // 4)
        return BatchedDecoding(self.model, self._layers, device, room, self._count)

    @property
    def _device(self) -> Device:
        return replace(self._world.device, **self._given_up)

    @property
    def _token_bytes(self) -> int:
        return self._layers.numbers_per_token * cache_dtype(self.model, self._world.device).itemsize

    @property
    def _fewest_blocks(self) -> int:
        """Return the number of blocks with which any request so far can run alone."""
        return -(-self._longest // self._world.device.cache_block_tokens) + SPARE_BLOCKS - 1

    def _find_what_works(self, dtype: torch.dtype) -> None:
        """Turn off all of the device's decoding optimisations, and turn those that pass back on, one at a time."""
        world = self._world
        self._given_up = {name: plain for name, (plain, _) in _TUNINGS.items() if getattr(world.device, name) != plain}
        if reason := objection(world, lambda: self._probe(dtype)):
            self.batched, self.notes = False, [f"plain decoding, because {reason}"]
            return
        for name, plain in list(self._given_up.items()):
            del self._given_up[name]
            if reason := objection(world, lambda: self._probe(dtype)):
                self._given_up[name] = plain
                self.notes.append(f"{_TUNINGS[name][1]}, because {reason}")

    @torch.inference_mode()
    def _probe(self, dtype: torch.dtype) -> None:
        """Decode on the fast path, and compare the log-probs with the plain forward pass of each sequence alone."""
        model, prompts = self.model, _probe_prompts(self.model.config, self._world.device.cache_block_tokens)
        model.set_attn_implementation(self._plain_attention)
        if self._device.pack_linear:
            self._linears = linear_groups(model, lambda: model(self._tensor(prompts[0][:8]), use_cache=False))
        use_fast_attention(model)
        self._layers = Layers.of(model)
        try:
            completions = complete(self, [Request(ids, seed, SamplingParams(5)) for seed, ids in enumerate(prompts)])
        finally:
            self._responses.clear()
            self.rest()
        model.set_attn_implementation(self._plain_attention)
        expected = []
        for prompt, completion in zip(prompts, completions, strict=True):
            ids = self._tensor(prompt + completion.ids)
            logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
            expected.append(logits.float().log_softmax(-1).gather(1, ids.T[len(prompt) :])[:, 0].cpu())
        found = torch.tensor([log_prob for completion in completions for log_prob in completion.log_probs])
        require_close(found, torch.cat(expected), dtype)

    def _tensor(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor([ids], device=self.model.device)


def _probe_prompts(config: Any, block_tokens: int) -> list[list[int]]:
    """Return prompts that share a whole block and a part of the next, if the model's context is that long."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    opening, *rests, other = probe_tokens(config, [int(max(min(block_tokens + 2, context - 20), 1)), 3, 12, 11])
    return [*(opening + rest for rest in rests), other]


def _empty_model(world: World, pretrained: Pretrained, dtype: torch.dtype) -> Any:
    """Return the model on the device, with weights that have yet to be loaded."""
    model = pretrained.skeleton(dtype).requires_grad_(False)
    needed = sum(p.numel() * dtype.itemsize for p in model.parameters())
    free = min(world.gather(world.free_bytes()))
    if needed > free:
        raise InputError(
            f"The native sampler needs a whole copy of {pretrained.source} on each device: "
            f"{needed / 2**30:.1f} GiB, with {free / 2**30:.1f} free. A model of this size needs tensor-parallel "
            "sampling with vLLM: set rollout.tensor_parallel_size."
        )
    for parameter in model.parameters():  # in place, which keeps tied weights tied
        empty = torch.empty_like(parameter, dtype=dtype, device=world.torch_device)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(empty, requires_grad=False))
    return model.to(world.torch_device)
