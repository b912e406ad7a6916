"""The start-up probe: a part of the fast path is used only if it gives what the model's eager forward pass gives.

The device's own attention kernel and compiled blocks then have to give the same outputs and gradients as that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.attention import Declined
from engine.devices import is_out_of_memory
from engine.networks import Network, Path, blocks
from engine.world import World
from framework.batch import Batch
from framework.errors import InputError, brief
from framework.packing import SHORTEST_OPENING
from framework.sources import ModelSource

# The mean difference allowed, as a share of how much the expected numbers vary from token to token.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_GRADIENTS_PER_WEIGHT = 4096


def probe_tokens(config: Any, lengths: Sequence[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(config.get_text_config().vocab_size, 2000)  # low ids are common tokens, with tame activations
    return [torch.randint(vocabulary // 8, vocabulary, (n,), generator=generator).tolist() for n in lengths]


def require_close(found: Tensor, expected: Tensor, dtype: torch.dtype, *, strictness: float = 1.0) -> None:
    found, expected = found.float(), expected.float()
    spread = (expected - expected.mean(0)).abs().mean() + 0.01 * expected.abs().mean()
    difference = (found - expected).abs().mean()
    if not difference <= _TOLERANCE[dtype] / strictness * spread:  # written so that NaN fails
        raise Declined(f"it differs from the model's eager forward pass by {difference:.2g} on average")


def objection(world: World, trial: Callable[[], None]) -> str | None:
    """Run the trial on every rank. Returns the first rank's reason for failing, so that all decide alike."""
    reason = None
    try:
        trial()
    except Declined as error:
        reason = str(error)
    except Exception as error:  # a model that can't take our inputs fails in its own way
        if is_out_of_memory(error):
            raise
        reason = f"it raised {brief(error)}"
    return next(filter(None, world.gather(reason)), None)


def probed_network(
    build: Callable[[], Network],
    infer: Callable[[Network, Batch], Sequence[Tensor]],
    source: ModelSource,
    world: World,
    dtype: torch.dtype,
    fast_path: bool,
    compiles: bool,
) -> tuple[Network, list[str]]:
    """A network on the fastest path that passes, and a note for each part that stays on the plain one."""
    network = build()
    if network.must_be_causal:
        # All kinds of sharing, a response with no input of its own, and unequal lengths that every kernel still takes.
        opening, first, second, *responses = probe_tokens(network.model.config, [SHORTEST_OPENING, 4, 3, 7, 7, 1, 7, 7])
        batch = Batch.of([opening + first, opening + second], [responses[:3], responses[3:]])
    else:
        opening, *rests = probe_tokens(network.model.config, [SHORTEST_OPENING, 12, 10, 13, 9, 11, 12])
        batch = Batch.of([opening + rest for rest in rests], [[[0]]] * 6)
    network.take(Path(eager=True))
    expected = infer(network, batch)
    if not all(tensor.isfinite().all() for tensor in expected):
        raise InputError(f"{source} gives numbers that are not finite. Its weights may be damaged.")
    if network.must_be_causal and objection(world, lambda: _require_causal(expected[1], batch, dtype)):
        raise InputError(f"{source} is not a causal language model: its output depends on later tokens.")

    path, notes = Path(), []

    def passes(
        candidate: Path, run: Callable[[Network, Batch], Sequence[Tensor]], fallback: str, strictness: float = 1.0
    ) -> bool:
        nonlocal network
        interrupted = False

        def attempt() -> None:
            nonlocal interrupted
            network.take(candidate)
            interrupted = True
            found = run(network, batch)
            interrupted = False
            for ours, theirs in zip(found, expected, strict=True):
                require_close(ours, theirs, dtype, strictness=strictness)

        if reason := objection(world, attempt):
            notes.append(f"{fallback}, because {reason}")
            if any(world.gather(interrupted)):  # FSDP2 does not recover from a pass that raised
                network = build()
        return not reason

    if fast_path and network.has_chunked_head:
        # The head is compared under the same attention as `expected` had, which leaves little room for rounding.
        path = Path(chunked_head=passes(Path(chunked_head=True, eager=True), infer, "plain output head", 4.0))
    if fast_path and passes(packed := replace(path, packed=True), infer, "plain attention"):
        path, run = packed, partial(_with_gradients, world.torch_device, infer)
        expected = run(network, batch)
        if (tuned := replace(path, kernel=world.device.attention)) != path:
            path = tuned if passes(tuned, run, "an attention call per sequence") else path
        if compiles and (reason := objection(world, partial(_compile_something, world.torch_device))):
            notes.append(f"no compiling, because {reason}")
        elif compiles and passes(tuned := replace(path, compiled=True), run, "no compiling"):
            path = tuned
    network.take(path)
    return network, notes


def _compile_something(device: torch.device) -> None:
    """Without collectives, in which the other ranks would be left waiting if one node lacked a compiler."""
    with torch.enable_grad():
        torch.compile(lambda x: x.sin().sum())(torch.ones(8, device=device, requires_grad=True)).backward()


def _with_gradients(
    device: torch.device, infer: Callable[[Network, Batch], Sequence[Tensor]], network: Network, batch: Batch
) -> list[Tensor]:
    """If the network is trained, also some of this rank's gradients in the first block, which backward reaches last."""
    results = list(infer(network, batch))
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
    """Responses to one prompt start from the same state, whatever follows."""
    firsts = states[[int(batch.tokens_of([sequence])[0]) for sequence in batch.groups()[0]]].float()
    if (firsts - firsts[0]).abs().mean() > _TOLERANCE[dtype] * (states.float().std(0).mean() + 1e-2):
        raise Declined("not causal")
