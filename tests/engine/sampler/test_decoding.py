"""The devices' own ways of decoding: packed weights and captured graphs."""

from functools import partial

import pytest
import torch
from harness import Group, assert_near, generate, random_batch, sampler_on, with_record
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.attention import one_call
from engine.devices import CUDA
from engine.sampler.native.graphs import FixedSizeSteps
from framework.sampling import SamplingParams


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
def test_all_ways_of_decoding_draw_the_same(pool, model, monkeypatch, family, cache_bytes):
    monkeypatch.setattr("engine.sampler.native.graphs._FEWEST_TOKENS", 4)
    simple = {"pack_linear": None, "decodes_by_prompt": False, "capture": None}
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


@pytest.mark.parametrize("capture", [None, lambda call: call])
def test_decoding_has_few_shapes_with_graphs_and_without(capture):
    shapes = set()

    def step(tokens, positions, longest):
        shapes.add((len(tokens), longest))
        return tokens

    steps = FixedSizeSteps(step, capture, 128, 16384, torch.device("cpu"))
    for longest in range(300, 16385, 3):
        tokens = torch.arange(128 - longest // 129)
        assert torch.equal(steps(tokens, tokens, longest), tokens)
        assert any(len(tokens) <= slots and longest <= keys <= 2 * longest for slots, keys in shapes)
    assert len(shapes) < 40


def test_layers_with_one_input_are_merged_and_put_back(pool, model):
    shapes = []

    def pack(weight, bias):
        shapes.append(tuple(weight.shape))
        return lambda rows: torch.nn.functional.linear(rows, weight, bias)

    assert "fast path" in sampled(pool, model(attention_bias=True), 2**26, pack_linear=pack)[0]
    assert shapes[:4] == [(64, 32), (32, 32), (96, 32), (32, 48)]
    assert type(pool.worker.rollout.sampler.model.lm_head) is torch.nn.Linear
