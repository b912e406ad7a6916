"""The devices' own ways of decoding: packed weights, captured graphs, fixed sizes and block tables."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
from harness import Group, assert_near, generate, random_batch, sampler_on, with_record
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.attention import one_call
from engine.devices import CUDA, XPU
from engine.sampler.interface import complete
from engine.sampler.native import steps
from engine.sampler.native.scheduler import Scheduler
from engine.sampler.tokens import Response
from framework.sampling import Request, SamplingParams

pytestmark = pytest.mark.long


def capture_by_recording(captures, call):
    """As with a device's graph, a replay runs no Python: only the same operations, on the same memory."""
    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "_local_scalar_dense" not in str(function)
            operations.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
            return result

    with Recorder():
        output = call()
    captures.append(len(output))

    def replay():
        fresh = {}
        for function, *arguments, result in operations:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(function(*args, **kwargs)), strict=True))
        return output.copy_(fresh[id(output)])

    return replay


def sampled(pool, folder, cache_bytes, **record):
    with_record(pool, **record)
    sampler = sampler_on(pool, folder, cache_bytes)
    prompts = [prompt.tolist() for prompt in random_batch(3, prompts=6, opening=8).prompts()]
    requests = [Group(prompt, list(range(10 * row, 11 * row + 1))) for row, prompt in enumerate(prompts)]
    groups = generate(sampler, requests, SamplingParams(24, end_ids=frozenset({1, 7, 12})))
    completions = [completion for group in groups for completion in group]
    return sampler.summary, [c.ids for c in completions], [value for c in completions for value in c.log_probs]


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "gemma2"])
@pytest.mark.parametrize("cache_bytes", [70_000, 2**26])
def test_all_ways_of_decoding_draw_the_same(pool, model, family, cache_bytes):
    simple = {"pack_linear": None, "decodes_by_prompt": False, "capture": None, "cache_block_tokens": 8}
    _, ids, log_probs = sampled(pool, model(family), cache_bytes, **simple)
    recorded = {"capture": partial(capture_by_recording, captures := []), "tokens_between_syncs": 5}
    for record in (
        {},
        simple | {"decodes_by_prompt": True, "tokens_between_syncs": 3},
        simple | recorded,
    ):
        summary, found_ids, found = sampled(pool, model(family), cache_bytes, **record)
        assert found_ids == ids and "fast path" in summary
        assert_near(found, log_probs)
    assert len(captures) > 2


def test_a_capture_that_fails_is_left_out(pool, model):
    if pool.device.capture:
        pytest.skip("this device has it")
    summary, ids, _ = sampled(pool, model(), 2**26, decodes_by_prompt=False, capture=CUDA.capture)
    assert summary.startswith("fp32, no captured graphs, because it raised") and ";" not in summary
    assert ids == sampled(pool, model(), 2**26)[1]


def test_a_kernel_that_fails_leaves_the_graphs(pool, model, monkeypatch):
    monkeypatch.setattr(one_call, "causal_attention", None)
    capture = partial(capture_by_recording, captures := [])
    record = {"attention": "padded", "decodes_by_prompt": False, "pack_linear": None, "capture": capture}
    summary, ids, _ = sampled(pool, model(), 2**26, **record)
    assert summary.startswith("fp32, an attention call per prompt, because it raised") and ";" not in summary
    assert max(captures) > 8  # more sequences than the probe has
    monkeypatch.undo()
    assert ids == sampled(pool, model(), 2**26)[1]


def varlen_with_a_table(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa, seqused_k, block_table
):
    """Compute what torch's documentation says of one query per sequence, and make the checks that its kernel makes."""
    assert {tensor.dtype for tensor in (cu_seq_q, cu_seq_k, seqused_k, block_table)} == {torch.int32}
    assert cu_seq_q.tolist() == list(range(len(query) + 1)) and len(cu_seq_k) == len(cu_seq_q) and max_q == 1
    assert key.shape[1] % 256 == 0 and {part.stride(-1) for part in (query, key, value, block_table)} == {1}
    assert seqused_k.is_contiguous() and 0 < seqused_k.min() <= seqused_k.max() <= max_k
    outputs = []
    for own, table, length in zip(query, block_table, seqused_k.tolist(), strict=True):
        seen = slice(max(length - 1 - window_size[0], 0) if window_size[0] >= 0 else 0, length)
        keys, values = (states[table].flatten(0, 1)[seen].transpose(0, 1).float() for states in (key, value))
        options = {"scale": scale, "enable_gqa": enable_gqa}
        outputs.append(torch.nn.functional.scaled_dot_product_attention(own[:, None].float(), keys, values, **options))
    return torch.stack(outputs)[:, :, 0].to(query.dtype)


@pytest.mark.parametrize("kernel", ["works", "is wrong", "takes no table"])
def test_flash_attention_follows_the_block_table_where_it_can(pool, model, monkeypatch, kernel):
    def right(*, block_table, **options):
        calls.append(block_table.shape)
        return varlen_with_a_table(block_table=block_table, **options)

    kernels = {"works": right, "is wrong": lambda block_table, **rest: right(block_table=block_table * 0, **rest)}
    varlen, calls = pytest.importorskip("torch.nn.attention.varlen"), []
    monkeypatch.setattr(varlen, "varlen_attn", kernels.get(kernel, lambda query, key, value: None))
    ways = {name: getattr(CUDA, name) for name in ("reads_block_tables", "cache_block_tokens", "decodes_by_prompt")}
    with_record(pool, attention="segments", capture=None, pack_linear=None, tokens_between_syncs=16, **ways)
    sampler = sampler_on(pool, folder := model("qwen3", **tiny.WIDE), dtype="bf16")
    assert ("no flash attention in decoding" if kernel == "is wrong" else "fast path") in sampler.summary
    calls.clear()
    groups = [Group([(7 * place) % 40 for place in range(length)], [1, 2]) for length in (250, 300)]
    found = generate(sampler, groups, SamplingParams(12))
    assert len(calls) == 2 * 12 * (kernel == "works")
    pairs = [(group.prompt_ids, one.ids) for group, own in zip(groups, found, strict=True) for one in own]
    log_probs = torch.tensor([value for own in found for one in own for value in one.log_probs])
    assert (log_probs - plain.log_probs(tiny.eager(folder), pairs, 1.0)).abs().mean() < 0.03


def test_layers_with_different_heads_have_their_own_tensors(pool, tmp_path, monkeypatch):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16, "sliding_window": 8}
    monkeypatch.setitem(
        tiny.CONFIGS, "gemma4_text", tiny.CONFIGS["qwen2"] | layers | {"hidden_size_per_layer_input": 0}
    )
    folder = tiny.save_model(tmp_path, "gemma4_text", initializer_range=0.1)
    for is_exact in (True, False):
        summary, ids, log_probs = sampled(pool, folder, 2**26, decodes_by_prompt=is_exact, cache_block_tokens=8)
        assert "fast path" in summary and len(set(pool.worker.rollout.sampler._layers.shapes)) == 2
    with_record(pool, attention="segments")
    monkeypatch.setattr("engine.sampler.native.sampler.use_fast_attention", None)
    summary, expected_ids, expected = sampled(pool, folder, 2**26)
    assert "plain decoding" in summary and ids == expected_ids
    assert_near(log_probs, expected)


@pytest.mark.parametrize(
    ("record", "most_sizes"),
    [
        (replace(CUDA, capture=lambda call: call), 20),
        (replace(CUDA, capture=lambda call: call, reads_block_tables=False), 40),
        (XPU, 50),
    ],
    ids=["cuda", "cuda without block tables", "xpu"],
)
def test_long_responses_take_few_sizes_and_read_little_padding(record, most_sizes):
    """Only the host's part runs, for 16 groups of 8 whose lengths are log-normal up to 16,384 tokens."""
    rng, scheduler, sizes, read, needed = random.Random(0), Scheduler(10**4, 256, 1024), [], 0, 0
    cache = SimpleNamespace(slots=10**4 + 1, device=torch.device("cpu"), move=lambda moves: None)
    stepper = steps.Steps(None, cache, record)
    for key in range(128):
        params = SamplingParams(min(int(rng.lognormvariate(8, 0.8)), 16384))
        scheduler.waiting[key] = Response(Request([0] * 300 + [1 + key // 8] * 500, 0, params), None)
    scheduler.finish_prefill(scheduler.plan_prefill(10**6))
    while sequences := scheduler.plan_decoding(64):
        stepper.over([sequence.blocks for sequence in sequences], scheduler.pool)
        sizes.append(next(reversed(stepper._graphs)))
        read += sum(len(tier.slots) for tier in sizes[-1].tiers)
        needed += len({block for sequence in sequences for block in sequence.blocks})
        for key, sequence in list(scheduler.running.items()):
            sequence.response.ids += [2] * 64
            sequence.cached = min(sequence.response.length, sequence.response.length_limit) - 1
            if sequence.response.length >= sequence.response.length_limit:
                scheduler.remove(key)
    assert len(sizes) == 256 and len(set(sizes)) < most_sizes and read < 1.3 * needed


def test_packed_weights_and_graphs_last_until_the_weights_change(pool, model):
    def pack(weight, bias):
        packs.append(copy := weight.clone())
        return lambda rows: torch.nn.functional.linear(rows, copy, bias)

    packs, capture = [], partial(capture_by_recording, captures := [])
    with_record(pool, pack_linear=pack, capture=capture, decodes_by_prompt=False, cache_block_tokens=64)
    sampler_on(pool, model())
    sampler, request, counts = pool.worker.rollout.sampler, Request([3, 4, 5], 0, SamplingParams(40)), []
    for _ in range(2):
        del packs[:], captures[:]
        (completion,) = complete(sampler, [request])
        counts.append((len(packs), len(captures)))
        weights = list(tiny.eager(model(seed=1)).named_parameters())
        sampler.load_weights([weights], version=1, is_last=True)
    assert counts == [(2 * 4 + 1, 1)] * 2
    assert_near(completion.log_probs, plain.log_probs(tiny.eager(model(seed=1)), [([3, 4, 5], completion.ids)], 1.0))


def test_layers_with_one_input_are_merged_and_put_back(pool, model):
    shapes = []

    def pack(weight, bias):
        shapes.append(tuple(weight.shape))
        return lambda rows: torch.nn.functional.linear(rows, weight, bias)

    assert "fast path" in sampled(pool, model(attention_bias=True), 2**26, pack_linear=pack)[0]
    assert shapes[:4] == [(64, 32), (32, 32), (96, 32), (32, 48)]
    pool.worker.rollout.rest()
    assert type(pool.worker.rollout.sampler.model.lm_head) is torch.nn.Linear
