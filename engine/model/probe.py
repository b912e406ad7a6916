"""The start-up probe: a part of the fast path is used only if it gives what the model's plain forward pass gives.

The device's own attention kernel and compiled blocks then have to match the packed path's outputs and gradients. Eager
attention is the reference only for models that have no other. In bf16 it rounds the scores, and those of models like
Qwen2-7B are so large that it is then less accurate than any kernel.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.attention.heads import attention_heads
from engine.attention.interface import Declined, has_fused_kernel
from engine.devices import is_device_lost, is_out_of_memory
from engine.devices.world import World
from engine.model.networks import FastPaths, Network, blocks
from framework.batch import Batch
from framework.errors import InputError, brief
from framework.models.sources import ModelSource
from framework.prefix_tree import SHORTEST_SHARED_PREFIX

log = logging.getLogger("windlass")

# The mean difference allowed, as a share of how much the expected numbers vary from token to token.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_GRADIENTS_PER_WEIGHT = 4096
_TUNING_SEQUENCE_TOKENS = 64
_LONG_WAIT_S = 60.0


class Probed(Protocol):
    network: Network
    dtype: torch.dtype

    def outputs(self, batch: Batch) -> list[Tensor]:
        """Run the network without gradients, and return all its outputs on the host."""

    def renew(self) -> None:
        """Put the same weights into a new network, since FSDP2 does not recover from a pass that raised."""


def probe_tokens(config: Any, lengths: Sequence[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(config.get_text_config().vocab_size, 2000)  # low ids are common tokens, with tame activations
    return [torch.randint(vocabulary // 8, vocabulary, (n,), generator=generator).tolist() for n in lengths]


def require_close(found: Tensor, expected: Tensor, dtype: torch.dtype, *, strictness: float = 1.0) -> None:
    found, expected = found.float(), expected.float()
    spread = (expected - expected.mean(0)).abs().mean() + 0.01 * expected.abs().mean()
    difference = (found - expected).abs().mean()
    if not difference <= _TOLERANCE[dtype] / strictness * spread:  # written so that NaN fails
        raise Declined(f"it differs from the model's plain forward pass by {difference:.2g} on average")


def objection(world: World, trial: Callable[[], None]) -> str | None:
    """Run the trial on every rank. Return the first rank's reason for failing, so that all decide alike."""
    reason = None
    try:
        trial()
    except Declined as error:
        reason = str(error)
    except Exception as error:  # a model that can't take our inputs fails in its own way
        if is_out_of_memory(error) or is_device_lost(error):
            raise
        reason = f"it raised {brief(error)}"
    # If only this rank failed, the others may be left in a collective. The stall's report would not say why.
    notice = threading.Timer(_LONG_WAIT_S, log.warning, ["Rank %d failed a start-up trial: %s", world.rank, reason])
    notice.daemon = True
    if reason:
        notice.start()
    try:
        return next(filter(None, world.gather(reason)), None)
    finally:
        notice.cancel()


def probe(
    engine: Probed, source: ModelSource, world: World, fast_path: bool, compiles: bool, tuning_tokens: int
) -> list[str]:
    """Put the engine's network on the fastest path that passes. Return a note for each part that fell back.

    The compiler tunes its kernels for the first sizes that it sees, so it first sees `tuning_tokens` in one pass.
    """
    config, dtype, device = engine.network.model.config, engine.dtype, world.torch_device
    batch, is_causal = _probe_batch(config, engine.network.must_be_causal), engine.network.must_be_causal
    engine.network.take(path := FastPaths())
    expected = engine.outputs(batch)
    if not all(tensor.isfinite().all() for tensor in expected):
        raise InputError(f"{source} gives numbers that are not finite. Its weights may be damaged.")
    if is_causal and objection(world, lambda: _require_causal(expected[1], batch, dtype)):
        raise InputError(f"{source} is not a causal language model: its output depends on later tokens.")
    notes = []

    def tried(candidate: FastPaths, fallback: str, strictness: float = 1.0) -> list[Tensor] | None:
        """Try a path, and return its results if it passes, or None. A path that passes becomes the current one."""
        nonlocal path
        found, is_in_pass = list[Tensor](), False

        def trial() -> None:
            nonlocal found, is_in_pass
            engine.network.take(candidate)
            is_in_pass = True
            if candidate.compiled and tuning_tokens:
                _results(engine, _tuning_batch(config, tuning_tokens), device)
            found = _results(engine, batch, device) if candidate.packed else engine.outputs(batch)
            is_in_pass = False
            for ours, theirs in zip(found, expected, strict=False):  # the plain path has given no gradients
                require_close(ours, theirs, dtype, strictness=strictness)
            if not found[-1].isfinite().all():
                raise Declined("its gradients are not finite")

        if reason := objection(world, trial):
            notes.append(f"{fallback}, because {reason}")
            if any(world.gather(is_in_pass)):
                engine.renew()
            return None
        path = candidate
        return found

    if fast_path and engine.network.has_chunked_head:
        # The head is compared under the same attention as `expected` had, which leaves little room for rounding.
        tried(FastPaths(chunked_head=True), "plain output head", 4.0)
    if fast_path and (packed := tried(replace(path, packed=True), "plain attention")):
        expected = packed
        if world.device.attention != path.kernel:
            tried(replace(path, kernel=world.device.attention), "an attention call per sequence")
        if compiles and (reason := objection(world, partial(_compile_something, device))):
            notes.append(f"no compiling, because {reason}")
        elif compiles:
            tried(replace(path, compiled=True), "no compiling")
        if dtype == torch.bfloat16 and not _has_flash(config.get_text_config(), device):
            notes.append("attention in blocks, because torch has no flash kernel for these heads on this device")
    engine.network.take(path)
    return notes


def _probe_batch(config: Any, has_responses: bool) -> Batch:
    """Return sequences that fork within their prompts and responses, and some that have no input of their own."""
    if has_responses:
        opening, first, second, *responses = probe_tokens(config, [SHORTEST_SHARED_PREFIX, 4, 3, 7, 7, 1, 7, 7, 4])
        forked, cut_short = responses[4][:3] + responses[5], responses[1][:5]
        return Batch.of([opening + first, opening + second], [[*responses[:3], cut_short], [*responses[3:5], forked]])
    opening, *rests = probe_tokens(config, [SHORTEST_SHARED_PREFIX, 12, 10, 13, 9, 11, 12])
    return Batch.of([opening + rest for rest in rests], [[[0]]] * 6)


def _tuning_batch(config: Any, tokens: int) -> Batch:
    prompts = probe_tokens(config, [_TUNING_SEQUENCE_TOKENS - 1] * max(tokens // _TUNING_SEQUENCE_TOKENS, 1))
    return Batch.of(prompts, [[[0]]] * len(prompts))


def _has_flash(config: Any, device: torch.device) -> bool:
    return all(
        has_fused_kernel(device, torch.bfloat16, *heads, heads.size, square)
        for heads in attention_heads(config)
        for square in (True, False)
    )


def _compile_something(device: torch.device) -> None:
    """Compile a trivial function with no collective, so that no rank is left waiting for a node without a compiler."""
    with torch.enable_grad():
        torch.compile(lambda x: x.sin().sum())(torch.ones(8, device=device, requires_grad=True)).backward()


def _results(engine: Probed, batch: Batch, device: torch.device) -> list[Tensor]:
    """Return the outputs and, of a trained network, some gradients of the first block, which backward reaches last."""
    network, results = engine.network, engine.outputs(batch)
    first = next(iter(blocks(network.model)), network)
    if not any(parameter.requires_grad for parameter in first.parameters()):
        return results
    with torch.enable_grad():
        total = sum((part.float() * _pattern(part)).sum() for part in network(network.layout(batch, device)))
        cast(Tensor, total).backward()
    shards = [p.grad.to_local().flatten() for p in first.parameters() if isinstance(p.grad, DTensor)]
    sample = torch.cat([shard[:: len(shard) // _GRADIENTS_PER_WEIGHT + 1] for shard in shards]).cpu()
    network.zero_grad()
    return [*results, sample]


def _pattern(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def _require_causal(states: Tensor, batch: Batch, dtype: torch.dtype) -> None:
    """Check that the responses to one prompt start from the same state, whatever follows."""
    firsts = states[[int(batch.tokens_of([sequence])[0]) for sequence in batch.groups()[0]]].float()
    if (firsts - firsts[0]).abs().mean() > _TOLERANCE[dtype] * (states.float().std(0).mean() + 1e-2):
        raise Declined("not causal")
