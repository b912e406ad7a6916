"""Checks of a device and its collectives against numbers known on the host. All ranks run each together.

A check returns how far off the device was, and the doctor judges that.
"""

import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from engine.attention.interface import LayerAttention, causal_attention
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from engine.devices import HOST, restart_peak
from engine.devices.meter import mean_seconds
from engine.devices.world import World
from engine.model.pretrained import Pretrained
from engine.model.spec import ModelSpec
from engine.sampler.interface import complete
from engine.sampler.native.sampler import NativeSampler
from engine.sampler.tokens import choose
from engine.training.fsdp import FsdpEngine
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.models.sources import find_model
from framework.planning.memory import MicroBatchPlan
from framework.sampling import CacheSize, Request, SamplingParams
from framework.settings.schema import TrainingSettings

LONG_TOKENS = 8192

# torch renamed these in 2.13.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def wrong_collectives(world: World, dtype_setting: str) -> list[str]:
    """Run each collective that training uses on small integers, whose sums are exact, and describe the wrong ones."""
    wrong = [] if world.gather(world.rank) == list(range(world.size)) else ["all-gather between hosts"]
    dtype, device = world.compute_dtype(dtype_setting), world.torch_device

    def values(rank: int, count: int) -> Tensor:
        return ((torch.arange(count) * 7 + rank * 13) % 101 + 1).float()

    def compare(name: str, found: Tensor, expected: Tensor) -> None:
        if not torch.equal(found := found.cpu().float(), expected):
            first = int((found != expected).nonzero()[0])
            wrong.append(f"{name} gave {found[first]:g} for {expected[first]:g}")

    for group in world.mesh.get_all_groups():
        members = dist.get_process_group_ranks(group)
        for each in (3, 2**18 // len(members)):  # libraries choose their algorithm by size
            count = each * len(members)
            total = sum((values(member, count) for member in members), torch.zeros(count))
            dist.all_reduce(reduced := values(world.rank, count).to(device), group=group)
            compare("all-reduce", reduced, total)
            _reduce_scatter(part := torch.empty(each, device=device), values(world.rank, count).to(device), group=group)
            compare("reduce-scatter", part, total.view(-1, each)[members.index(world.rank)])
            for kind in dict.fromkeys([torch.float32, dtype]):
                whole = torch.empty(count, device=device, dtype=kind)
                _all_gather(whole, values(world.rank, each).to(device, kind), group=group)
                compare("all-gather", whole, torch.cat([values(member, each) for member in members]))
    return wrong


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found.cpu().float() - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()


def attention_error(world: World, dtype_setting: str) -> float:
    """Return the largest relative error of outputs and gradients, for a prompt, a response and a sliding window."""
    dtype, generator = world.compute_dtype(dtype_setting), torch.Generator().manual_seed(0)
    errors: list[float] = []
    for queries, keys, window in ((70, 70, None), (33, 70, None), (33, 70, 16)):
        shapes = [(1, 4, queries, 64), (1, 2, keys, 64), (1, 2, keys, 64)]
        query, key, value = inputs = [torch.randn(s, generator=generator).requires_grad_() for s in shapes]
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        scores = (query @ key.repeat_interleave(2, 1).mT / 8).masked_fill(
            (distance < 0) | (distance >= (window or keys)), -torch.inf
        )
        expected = scores.softmax(-1) @ value.repeat_interleave(2, 1)
        copies = [tensor.detach().to(world.torch_device, dtype).requires_grad_() for tensor in inputs]
        found = causal_attention(copies[0], copies[1], copies[2], LayerAttention(1 / 8, window, None, None))
        ours = [found, *torch.autograd.grad(found.float().square().sum(), copies)]
        errors += map(_error, ours, [expected, *torch.autograd.grad(expected.square().sum(), inputs)])
    return max(errors)


def long_attention_bytes(world: World, dtype_setting: str) -> tuple[int, int]:
    """Return the peak memory of the device's kernel on two long responses, and what their scores would take in fp32."""
    dtype, device = world.compute_dtype(dtype_setting), world.torch_device
    size = 16 if device == HOST else 128  # a CPU would take a minute for heads of the usual size
    prompt = range(LONG_TOKENS - 256)
    segments = [Segment(range(LONG_TOKENS)), Segment(range(LONG_TOKENS, LONG_TOKENS + 256), (prompt,))]
    shapes = [(1, LONG_TOKENS + 256, heads, size) for heads in (8, 2, 2)]
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    restart_peak(device)
    before = restart_peak(device)
    query, key, value = (states.transpose(1, 2) for states in inputs)
    attention = KERNELS.get(world.device.attention, KERNELS["segments"])(segments)
    attention.attend(query, key, value, LayerAttention(size**-0.5, None, None, None)).sum().backward()
    world.device.synchronize()
    return restart_peak(device) - before, 4 * 8 * LONG_TOKENS**2


def _small_model(family: str, **options: Any) -> tuple[Any, Pretrained]:
    """Return a model that is the same on every rank: once with eager attention, and once as a run would read it."""
    torch.manual_seed(0)
    options |= {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=211, num_hidden_layers=2, head_dim=64, initializer_range=0.05, **options
    )
    plain = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"))  # not `save_pretrained`, which writes on rank 0 only
        torch.save(plain.state_dict(), Path(folder, "pytorch_model.bin"))
        return plain, Pretrained(find_model("model", folder))


def sampling_error(world: World, dtype_setting: str) -> tuple[float, list[str]]:
    """Decode with a small Gemma 2, which has a window and soft caps. Return the error and the probe's notes.

    The error is that of the log-probs relative to their spread, or the share of draws that differ from the host's.
    """
    plain, pretrained = _small_model("gemma2", sliding_window=8)
    sampler = NativeSampler(world, pretrained, None, world.compute_dtype(dtype_setting), CacheSize(2**30), True)
    params, prompt = SamplingParams(40, top_k=50, top_p=0.9, end_ids=frozenset(range(10))), list(range(20, 32))
    found, expected = [], []
    for completion in complete(sampler, [Request(prompt, seed, params) for seed in range(8)]):
        ids = torch.tensor(prompt + completion.ids)
        log_probs = plain(ids[None]).logits[0, len(prompt) - 1 : -1].detach().log_softmax(-1)
        expected += log_probs.gather(1, ids[len(prompt) :, None])[:, 0].tolist()
        found += completion.log_probs
    centre = sum(expected) / len(expected)
    inputs = [torch.randn(4000, 211), torch.arange(4000) * 2**50, torch.arange(4000)]
    logits, seeds, index = (tensor.to(world.torch_device) for tensor in inputs)
    differing = choose(logits, seeds, index, params)[0].cpu() != choose(inputs[0], inputs[1], inputs[2], params)[0]
    error = _error(torch.tensor(found) - centre, torch.tensor(expected) - centre)
    return max(error, differing.float().mean().item()), sampler.notes


def update_error(world: World, dtype_setting: str, training: TrainingSettings) -> tuple[float, list[str]]:
    """Compare an FSDP2 update of a small Llama with plain torch on the host. Return the error and the probe's notes.

    The error is the largest relative one of the gradient, its norm, and the step that AdamW takes on that gradient.
    """
    plain, pretrained = _small_model("llama")
    rows = torch.randint(211, (world.size, 2, 24))  # for each rank, two responses to a prompt of 8 tokens
    rows[:, 1, :8] = rows[:, 0, :8]
    training = training.model_copy(update={"max_grad_norm": None})
    spec = ModelSpec(source=pretrained.source, dtype=dtype_setting, micro_batch=MicroBatchPlan(2048), training=training)
    engine = FsdpEngine(world, pretrained, spec)
    gradients: list[Tensor] = []
    engine.optimizer.register_step_pre_hook(
        lambda *_: gradients.extend(p.grad.full_tensor().to(HOST, copy=True) for p in engine.network.model.parameters())
    )
    batch = Batch.of([rows[world.rank, 0, :8].tolist()], [rows[world.rank, :, 8:].tolist()])
    result = engine.update(batch, lambda output, _: Loss(-output.log_probs_T.sum(), {}, {}), lr=1e-3)
    if not gradients:  # the update was skipped, since the gradients were not finite
        return torch.inf, engine.notes

    rows = rows.flatten(0, 1)
    torch.nn.functional.cross_entropy(plain(rows).logits[:, 7:-1].mT, rows[:, 8:], reduction="sum").backward()
    expected, before = _flat(p.grad for p in plain.parameters()), _flat(plain.parameters())
    for parameter, gradient in zip(plain.parameters(), gradients, strict=True):
        parameter.grad = gradient
    torch.optim.AdamW(plain.parameters(), 1e-3, training.betas, weight_decay=training.weight_decay).step()
    after = _flat(weight for _, weight in engine.trained_weights())
    errors = [_error(_flat(gradients), expected), _error(torch.tensor(result.grad_norm), expected.norm())]
    return max(*errors, _error(after - before, _flat(plain.parameters()) - before)), engine.notes


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def all_reduce_gb_per_s(world: World) -> float:
    """Return the gigabytes that all ranks reduce per second, in a message of 64 MiB."""
    message = torch.zeros(2**24, device=world.torch_device)
    return message.nbytes / mean_seconds(world, partial(dist.all_reduce, message), repeats=3) / 1e9
