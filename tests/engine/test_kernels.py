"""The devices' own ways of computing: attention kernels and compiled blocks."""

import random
from dataclasses import replace
from functools import partial, wraps

import plain
import pytest
import tiny
import torch
from harness import assert_near, pairs_of, random_batch, role_on, settings_of, with_record
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engine.attention import interface as attention
from engine.attention import one_call, tiles
from engine.attention.interface import LayerAttention
from engine.attention.kernels import KERNELS
from engine.attention.segments import Segment
from engine.model.layout import packed_layout
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.planning.memory import MicroBatchPlan

pytestmark = pytest.mark.long

PLAIN = LayerAttention(0.3, None, None, None)


def random_segments(rng, longest):
    segments, used, before = [], 0, ()
    for _ in range(rng.randint(1, 3)):
        prompt = range(used, used + rng.randint(1, longest))
        segments.append(Segment(range(used, used := prompt.stop + rng.randint(0, longest)), before))
        for _ in range(rng.randint(0, 3)):
            segments.append(Segment(range(used, used := used + rng.randint(1, longest)), (*before, prompt)))
        before = before or (prompt[: rng.randint(1, len(prompt))],) * rng.randint(0, 1)
    return segments


def by_one_mask(segments, query, key, value, layer):
    distances = torch.full((query.shape[2],) * 2, -1)
    for own, context in segments:
        seen = [position for run in (*context, own) for position in run]
        order = torch.arange(len(seen))
        distances[own.start : own.stop, seen] = order[-len(own) :, None] - order
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    hidden = (distances < 0) | (distances >= (layer.window or 10**6))
    return ((query @ key.mT * layer.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def errors(kernel, seed, dtype, device="cpu", layer=PLAIN, longest=200, key_offset=0.0):
    """Of the output and the three gradients, relative to fp64."""
    torch.manual_seed(seed)
    segments = random_segments(random.Random(seed), longest)
    tokens, key_heads = segments[-1].own.stop, (1, 2, 4)[seed % 3]
    query, key, value, upstream = (torch.randn(1, tokens, h, 16).transpose(1, 2) for h in (4, key_heads, key_heads, 4))
    inputs = [tensor.to(dtype) for tensor in (query, key + key_offset, value)]
    results = []
    for attend, kind in ((KERNELS[kernel](segments).attend, device), (partial(by_one_mask, segments), torch.float64)):
        leaves = [tensor.detach().to(kind).requires_grad_() for tensor in inputs]
        output = attend(*leaves, layer)
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(dtype).transpose(1, 2).to(output))])
    return torch.tensor(
        [((ours.cpu() - exact).norm() / exact.norm()).item() for ours, exact in zip(*results, strict=True)]
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("window", [None, 50])
def test_every_kernel_gives_exact_outputs_and_gradients(kernel, window):
    for seed in range(6):
        assert errors(kernel, seed, torch.float32, layer=replace(PLAIN, window=window)).max() < 1e-5


@pytest.mark.parametrize("kernel", ["segments", "padded"])
@pytest.mark.parametrize("window", [None, 1, 7, 50])
def test_attention_in_blocks_is_exact_and_keeps_within_its_size(kernel, window, monkeypatch):
    scores, real = [], attention.masked_attention

    def watched(query, key, *others):
        scores.append(query.shape[:3].numel() * key.shape[2])
        return real(query, key, *others)

    monkeypatch.setattr(attention, "masked_attention", watched)
    monkeypatch.setattr(attention, "has_fused_kernel", lambda *_: False)
    monkeypatch.setattr(attention, "BLOCK_SCORES", 8000)
    for seed in range(3):
        found = errors(kernel, seed, torch.float32, layer=replace(PLAIN, window=window), longest=90)
        assert found[[0, 3] if window == 1 else ...].max() < 1e-5  # a lone key's score has no gradient
    assert 2000 < max(scores) <= 8000


def test_the_trial_tells_a_fused_kernel_from_plain_math(require_flash):
    require_flash("cpu")
    trial = partial(attention.has_fused_kernel.__wrapped__, torch.device("cpu"), torch.float32, 4, 2, 16, 16)
    with torch.inference_mode():
        assert trial(True) and trial(False)
        with sdpa_kernel(SDPBackend.MATH):
            assert not trial(True) and not trial(False)


def test_the_devices_kernel_in_bf16(pool):
    for seed in range(3):
        assert errors(pool.device.attention, seed, torch.bfloat16, pool.worker.world.torch_device).max() < 0.02


def test_tiles_do_not_round_large_scores_to_bf16():
    """Some models' keys have a large part in common. Rounded, scores of 100 would put the weights off by a fifth."""
    ours, flash = (errors(kernel, 0, torch.bfloat16, key_offset=80.0) for kernel in ("tiles", "segments"))
    assert ours.max() < 0.01 and (ours < 3 * flash).all()


def varlen_by_its_documentation(calls):
    def attend(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa):
        calls.append(query.shape)
        assert query_bounds.dtype == torch.int32 and query_bounds[-1] == len(query) and window_size[1] == 0
        queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
        assert (max(queries), max(keys)) == (most_queries, most_keys)
        outputs = []
        for own in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            mask = torch.ones(len(own[0]), len(own[1])).tril(offset := len(own[1]) - len(own[0]))
            mask = mask.triu(offset - window_size[0]) if window_size[0] >= 0 else mask
            own = [part.transpose(0, 1) for part in own]
            outputs.append(
                scaled_dot_product_attention(*own, mask.bool().to(query.device), scale=scale, enable_gqa=enable_gqa)
            )
        return torch.cat(outputs, 1).transpose(0, 1)

    return attend


@pytest.mark.parametrize("window", [None, 1, 2, 50])
def test_varlen_is_one_call_with_the_right_bounds(window, monkeypatch):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    monkeypatch.setattr(varlen, "varlen_attn", varlen_by_its_documentation(calls := []))
    for seed in range(3):
        assert (
            errors("varlen", seed, torch.bfloat16, layer=replace(PLAIN, window=window), longest=60)[[0, 3]].max() < 0.02
        )
    assert len(calls) == 3


def test_the_varlen_of_torch_2_11_is_not_given_the_keyword_that_it_lacks(monkeypatch):
    later = varlen_by_its_documentation(calls := [])

    def of_2_11(*arguments, scale, window_size):
        return later(*arguments, scale=scale, window_size=window_size, enable_gqa=True)

    monkeypatch.setattr(pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn", of_2_11)
    assert errors("varlen", 1, torch.bfloat16, longest=60).max() < 0.02 and len(calls) == 1


def test_torchs_varlen_takes_our_arguments():
    pytest.importorskip("torch.nn.attention.varlen")
    kernel = KERNELS["varlen"]([Segment(range(9)), Segment(range(9, 12), (range(4),))])
    with FakeTensorMode():
        inputs = [torch.empty(1, heads, 12, 64, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        output = kernel.attend(*inputs, PLAIN)
        gradients = torch.autograd.grad(output.sum(), inputs)
    assert output.shape == (1, 12, 4, 64) and [g.shape for g in gradients] == [tensor.shape for tensor in inputs]


@pytest.mark.parametrize("limit", [1024, 4096])
def test_padded_takes_few_calls_and_little_padding_at_real_lengths(limit, monkeypatch):
    calls = []
    monkeypatch.setattr(one_call, "causal_attention", lambda q, k, v, _: calls.append((q.shape, k.shape)) or q)
    for seed in range(10):
        rng, calls[:] = random.Random(seed), []
        prompts = [[1] * 40 + [row + 2] * rng.randint(20, 900) for row in range(16384 // limit)]
        lengths = [[min(2 + int(rng.lognormvariate(0, 0.7) * limit / 4), limit) for _ in range(8)] for _ in prompts]
        batch = Batch.of(prompts, [[[s] * length for s, length in enumerate(group)] for group in lengths])
        kernel = packed_layout(batch, torch.device("cpu"), "padded").inputs["windlass_attender"]
        tokens = torch.arange(kernel.segments[-1].own.stop).view(1, 1, -1, 1)
        assert torch.equal(kernel.attend(tokens, tokens, tokens, PLAIN).flatten(), tokens.flatten())
        assert len(calls) <= len(batch) / 4
        assert sum(query.numel() for query, _ in calls) < 1.6 * tokens.numel()
        assert sum(key.numel() for _, key in calls) < 1.6 * sum(segment.keys for segment in kernel.segments)


def trained_on(pool, folder, **changes):
    role = role_on(pool, folder, training=settings_of().actor, **changes)
    norm = role.update(random_batch(0), lambda output, _: Loss(output[0].sum(), {}, {}), 0.0).grad_norm
    assert_near(role.infer(random_batch(1)), plain.log_probs(tiny.eager(folder), pairs_of(random_batch(1))))
    engine = pool.worker.models["actor"].engine
    return engine.network.path, engine.notes, norm


def test_the_probe_catches_a_kernel_whose_backward_is_wrong(pool, model, monkeypatch):
    with_record(pool, attention="tiles")
    path, notes, expected = trained_on(pool, model())
    assert (path.kernel, notes) == ("tiles", [])
    monkeypatch.setattr(tiles._Tile, "add", lambda *_: None)
    path, (note,), norm = trained_on(pool, model())
    assert path.kernel == "segments" and note.startswith("an attention call per sequence, because it differs")
    assert norm == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kernel", ["padded", "varlen"])
def test_the_probe_really_calls_a_one_call_kernel(pool, model, monkeypatch, kernel):
    if kernel == "varlen":
        owner, name, right = (
            pytest.importorskip("torch.nn.attention.varlen"),
            "varlen_attn",
            varlen_by_its_documentation([]),
        )
    else:
        owner, name, right = one_call, "causal_attention", one_call.causal_attention
    with_record(pool, attention=kernel)
    for factor, chosen in ((1, kernel), (-3, "segments")):
        monkeypatch.setattr(owner, name, wraps(right)(lambda *a, factor=factor, **k: factor * right(*a, **k)))
        role_on(pool, model(), dtype="bf16", training=settings_of().actor)
        assert pool.worker.models["actor"].engine.network.path.kernel == chosen


def test_one_call_kernels_count_only_the_pairs_that_are_seen():
    segments = [Segment(range(4)), Segment(range(4, 6), (range(3),))]
    assert [KERNELS[name](segments).pairs for name in ("varlen", "padded")] == [(1 + 2 + 3 + 4) + (4 + 5)] * 2


def test_a_kernel_that_the_device_lacks_is_left_out(pool, model):
    if pool.device.attention == "varlen":
        pytest.skip("this device has it")
    with_record(pool, attention="varlen")
    role_on(pool, model(), dtype="bf16", training=settings_of().actor)
    engine = pool.worker.models["actor"].engine
    assert engine.network.path.packed and "per sequence, because it raised" in engine.notes[0]


@pytest.mark.slow
def test_a_compiler_that_fails_is_left_out(pool, model, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    path, (note,), _ = trained_on(pool, model(), compiles=True)
    assert not path.compiled and note.startswith("no compiling, because")


def compiling_with(monkeypatch, backend):
    """Returns a list that gets, for each graph of a block, the number of tokens for which its kernels are tuned."""
    tokens = []

    def noting(graph, inputs):
        sizes = [given.shape[1:-1].numel() for given in inputs if isinstance(given, torch.Tensor) and given.ndim > 2]
        tokens.extend([max(sizes)] if sizes else [])
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=noting))
    return tokens


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compiled_blocks_give_the_same_gradient_and_are_not_compiled_again(pool, model, monkeypatch, backend):
    tokens, expected = compiling_with(monkeypatch, backend), trained_on(pool, model())[2]
    choice = MicroBatchPlan(128, checkpointing=True)
    role = role_on(pool, model(), training=settings_of().actor, compiles=True, micro_batch=choice, tuning_tokens=128)
    assert tokens and min(tokens) >= 126  # the probe's own batch has 42
    assert pool.worker.models["actor"].engine.network.path.compiled
    with torch.compiler.set_stance("fail_on_recompile"):
        norm = role.update(random_batch(0), lambda output, _: Loss(output[0].sum(), {}, {}), 0.0).grad_norm
    assert norm == pytest.approx(expected, rel=1e-4)
