"""The native sampler: token ids in, token ids and log-probs out, on any device."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.attention.interface import use_fast_attention
from engine.devices import Device, is_out_of_memory
from engine.devices.world import World
from engine.model.pretrained import Pretrained, plain_attention
from engine.model.probe import objection, probe_tokens, require_close
from engine.progress import note_progress
from engine.sampler.interface import Abandoned, Bucket
from engine.sampler.native.batched import BatchedDecoding
from engine.sampler.native.linears import linear_groups, packed_linears
from engine.sampler.native.plain import decode_plainly
from engine.sampler.tokens import Response, Responses
from framework.errors import InputError
from framework.packing import SHORTEST_OPENING
from framework.sampling import Finished, GroupRequest, SamplingParams

log = logging.getLogger("windlass")

_SHARE_OF_FREE = 0.8
# The fields of a device's record that the probe may give up, each with its plain value and a note for the user.
_TUNINGS = {
    "attention": ("segments", "an attention call per prompt"),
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
        cache_bytes: int,
        fast_path: bool,
    ) -> None:
        self._world, self._ceiling_bytes = world, math.inf
        self._cache_bytes = world.free_bytes()  # for the probe
        self._tokenizer = tokenizer  # only for stop strings
        self.model = model = pretrained.skeleton(dtype).requires_grad_(False)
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
        model.to(world.torch_device)
        self.load_weights([list(pretrained.stored.named_parameters())], is_last=True)

        self._plain_attention, self._linears = plain_attention(model), list[list[str]]()
        self._given_up: dict[str, Any] = {}  # changes to the device's record
        self.batched, self.notes = fast_path, list[str]()
        if fast_path and objection(world, lambda: self._probe(dtype)):
            self._find_what_works(dtype)
        self._cache_bytes = cache_bytes
        if not self.batched:
            model.set_attn_implementation(self._plain_attention)

    def _find_what_works(self, dtype: torch.dtype) -> None:
        """Start without any of the device's own ways of decoding, and add those that pass, one at a time."""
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

    @torch.no_grad()
    def load_weights(self, buckets: Iterable[Bucket], is_last: bool) -> None:
        """No cache outlives a call to `stream`, so there is none to reset."""
        for bucket in buckets:
            for name, weight in bucket:
                self.model.get_parameter(name).copy_(weight)
            note_progress()
        self._world.device.synchronize()

    def weight_tensors(self) -> Iterable[Tensor]:
        return self.model.parameters()

    def rest(self) -> None:
        """It holds nothing but its weights."""

    @torch.inference_mode()
    def stream(
        self, requests: Sequence[GroupRequest], params: SamplingParams, is_abandoned: Callable[[], bool]
    ) -> Iterator[Finished]:
        def look(*_: object) -> None:
            note_progress()
            if is_abandoned():
                raise Abandoned

        responses = Responses(requests, params, self._tokenizer)
        device = replace(self._world.device, **self._given_up)
        pack = device.pack_linear
        with packed_linears(self.model, self._linears, pack) if pack and self.batched else nullcontext():
            while groups := responses.unfinished():
                for _ in self._decode(groups, params, device, look):
                    yield from responses.newly_finished()

    def _decode(
        self,
        groups: list[tuple[GroupRequest, list[Response]]],
        params: SamplingParams,
        device: Device,
        look: Callable[..., None],
    ) -> Iterator[None]:
        """Out of memory, it gives up and leaves a ceiling of half as many sequences at a time."""
        if not self.batched:
            for request, group in groups:
                with self.model.register_forward_pre_hook(look):
                    decode_plainly(self.model, request, group, params)
                yield
            return
        decoding = BatchedDecoding(self.model, groups, params, self._cache_bytes, device, look)
        room = min(self._ceiling_bytes, _SHARE_OF_FREE * self._world.free_bytes())  # other programs may have some
        decoding.slots = max(min(decoding.slots, int(room // decoding.slot_bytes)), 1)
        try:
            yield from decoding.run()
        except Exception as error:
            if not is_out_of_memory(error) or decoding.slots == 1:
                raise
            self._ceiling_bytes = decoding.slots // 2 * decoding.slot_bytes
            log.warning("Out of memory in sampling, which is redone with %d sequences at a time.", decoding.slots // 2)

    @torch.inference_mode()
    def _probe(self, dtype: torch.dtype) -> None:
        """Decode on the fast path, and compare the log-probs with the plain forward pass of each sequence alone."""
        opening, *rests = probe_tokens(self.model.config, [SHORTEST_OPENING, 3, 12, 11])  # every kernel takes these
        prompts = [opening + rest for rest in rests]
        requests = [GroupRequest(prompt, [seed]) for seed, prompt in enumerate(prompts)]
        self.model.set_attn_implementation(self._plain_attention)
        if self._world.device.pack_linear and "pack_linear" not in self._given_up:
            ids = torch.tensor(prompts[:1], device=self.model.device)
            self._linears = linear_groups(self.model, lambda: self.model(ids, use_cache=False))
        use_fast_attention(self.model)
        groups = [group for _, group in sorted(self.stream(requests, SamplingParams(5), lambda: False))]
        self.model.set_attn_implementation(self._plain_attention)
        expected = []
        for prompt, (completion,) in zip(prompts, groups, strict=True):
            ids = torch.tensor(prompt + completion.ids, device=self.model.device)
            logits = self.model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
            expected.append(logits.float().log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].cpu())
        found = torch.tensor([log_prob for (completion,) in groups for log_prob in completion.log_probs])
        require_close(found, torch.cat(expected), dtype)
        use_fast_attention(self.model)
