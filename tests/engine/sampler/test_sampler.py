"""The native sampler, beyond what test_sampler_contract.py asks of it."""

from dataclasses import replace

import plain
import pytest
import tiny
import torch
from harness import Group, assert_near, generate, random_batch, sampler_is_batched, sampler_on
from torch.utils._python_dispatch import TorchDispatchMode

from engine.sampler.tokens import choose
from framework.errors import InputError, RunError
from framework.sampling import SamplingParams, sample_seed

PARAMS = SamplingParams(max_new_tokens=20, temperature=0.8, end_ids=frozenset({1, 7, 12, 30}))
REQUESTS = [
    Group(prompt.tolist(), [sample_seed(0, 1, row, sample) for sample in range(4)])
    for row, prompt in enumerate(random_batch(0, prompts=5).prompts())
]
SMALL_CACHE_BYTES = 32_000  # about three sequences


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "gpt_oss", "lfm2"])
def test_log_probs_are_the_models_at_the_temperature(pool, model, family):
    sampler = sampler_on(pool, model(family), SMALL_CACHE_BYTES)
    assert sampler_is_batched(pool) == (family != "lfm2")
    for opening in ([], list(range(13, 24))):
        requests = [Group(opening + request.prompt_ids, request.seeds) for request in REQUESTS]
        groups = generate(sampler, requests, PARAMS)
        pairs = [(one.prompt_ids, ids) for one, group in zip(requests, ids_of(groups), strict=True) for ids in group]
        found = [log_prob for group in groups for completion in group for log_prob in completion.log_probs]
        assert_near(found, plain.log_probs(tiny.eager(model(family)), pairs, 0.8))


def test_greedy_equals_transformers(pool, model):
    groups = generate(sampler_on(pool, model("gemma2")), REQUESTS, SamplingParams(12, temperature=0))
    for request, group in zip(REQUESTS, groups, strict=True):
        prompt = torch.tensor([request.prompt_ids])
        whole = tiny.eager(model("gemma2")).generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, eos_token_id=[47]
        )
        assert group[0].ids[: whole.shape[1] - prompt.shape[1]] == whole[0, prompt.shape[1] :].tolist()


def test_samples_depend_on_their_seeds_alone(pool, model):
    expected = ids_of(generate(sampler_on(pool, model("qwen3")), REQUESTS, PARAMS))
    assert all(len({tuple(ids) for ids in group}) > 2 for group in expected)
    assert (
        ids_of(generate(sampler_on(pool, model("qwen3"), SMALL_CACHE_BYTES), REQUESTS[::-1], PARAMS)) == expected[::-1]
    )
    assert ids_of(generate(sampler_on(pool, model("qwen3"), fast_path=False), REQUESTS, PARAMS)) == expected
    for tokens_between_syncs in (1, 7):
        pool.worker.world.device = replace(pool.device, tokens_between_syncs=tokens_between_syncs)
        assert ids_of(generate(sampler_on(pool, model("qwen3"), SMALL_CACHE_BYTES), REQUESTS, PARAMS)) == expected


def test_decoding_ahead_stays_within_the_models_context(pool, model):
    pool.worker.world.device = replace(pool.device, tokens_between_syncs=16)
    requests = [Group([5] * 108, list(range(12)))]
    groups = generate(sampler_on(pool, model("gpt2"), 250_000), requests, PARAMS)
    assert ids_of(groups) == ids_of(generate(sampler_on(pool, model("gpt2"), fast_path=False), requests, PARAMS))


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_models_generation_config_does_not_shape_sampling(pool, model, tmp_path, fast_path):
    changes = {
        "do_sample": True,
        "top_k": 1,
        "repetition_penalty": 5.0,
        "suppress_tokens": [*range(20)],
        "min_length": 99,
    }
    tiny.edit_json(tiny.save_model(tmp_path) / "generation_config.json", **changes)
    expected = ids_of(generate(sampler_on(pool, model()), REQUESTS, PARAMS))
    assert ids_of(generate(sampler_on(pool, tmp_path, fast_path=fast_path), REQUESTS, PARAMS)) == expected


@pytest.mark.parametrize("family", ["lfm2", "bloom", "mamba", "recurrent_gemma", "bamba"])
def test_the_plain_path_keeps_the_models_cache_between_advances(pool, model, monkeypatch, family):
    """RecurrentGemma returns no cache, so it computes all its tokens in each step. Bamba needs positions."""
    mixer = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
    monkeypatch.setitem(tiny.CONFIGS, "bamba", tiny.CONFIGS["qwen2"] | mixer | {"attn_layer_indices": [1]})
    monkeypatch.setitem(tiny.CONFIGS, "mamba", {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 2})
    monkeypatch.setitem(
        tiny.CONFIGS, "recurrent_gemma", tiny.CONFIGS["qwen2"] | {"num_hidden_layers": 3, "lru_width": 32}
    )
    sampler, shapes = sampler_on(pool, model(family)), []
    embeddings = pool.worker.rollout.sampler.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    (group,) = generate(sampler, [Group([3, 4, 5], [1, 2])], SamplingParams(20))
    assert shapes == [(2, 3), *((2, length if family == "recurrent_gemma" else 1) for length in range(4, 23))]
    expected = plain.log_probs(tiny.eager(model(family)), [([3, 4, 5], one.ids) for one in group], 1.0)
    assert_near([log_prob for one in group for log_prob in one.log_probs], expected)


def test_the_host_reads_nothing_between_syncs(pool, model, monkeypatch):
    reads = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(
                name in str(function) for name in ("item", "_local_scalar_dense", "nonzero", "masked_select", "equal")
            ):
                reads.append(function)
            return function(*args, **kwargs or {})

    sampler, tolist = sampler_on(pool, model("gemma2")), torch.Tensor.tolist
    pool.worker.world.device = replace(pool.device, tokens_between_syncs=16, decodes_by_prompt=False)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))
    with Spy():
        generate(sampler, REQUESTS, SamplingParams(48, top_k=5, top_p=0.9))
    assert reads == ["tolist"] * 6  # ids and log-probs, three times


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.05, 0.3, 0.1, 0.15]),
        ({"temperature": 0.5}, [0.16, 0.0025, 0.09, 0.01, 0.0225]),
        ({"top_k": 2}, [0.4, 0, 0.3, 0, 0]),
        ({"top_p": 0.8}, [0.4, 0, 0.3, 0, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0.4, 0, 0.3, 0, 0]),
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_tokens_are_drawn_with_the_right_frequencies(options, expected, varying):
    draws, expected = 40_000, torch.tensor(expected) / sum(expected)
    logits = torch.tensor([0.4, 0.05, 0.3, 0.1, 0.15]).log().expand(draws, -1)
    counting, constant = torch.arange(draws), torch.full((draws,), 3)
    arguments = (counting, constant) if varying == "seed" else (constant, counting)
    found = choose(logits, *arguments, SamplingParams(1, **options))[0].bincount(minlength=5) / draws
    assert_near(found, expected, 0.01)
    assert not found[expected == 0].any()


def test_a_budget_below_one_sequence_is_refused(pool, model):
    with pytest.raises(InputError, match=r"rollout\.cache_gib"):
        generate(sampler_on(pool, model(), 1000), REQUESTS, PARAMS)


def test_a_model_too_large_for_the_device_is_refused_naming_vllm(pool, model):
    pool.worker.world.device = replace(pool.device, free_bytes=lambda workers: 1000)
    with pytest.raises(InputError, match="vLLM"):
        sampler_on(pool, model())


def test_logits_that_are_not_finite_end_the_run(pool, model):
    sampler = sampler_on(pool, model())
    pool.worker.rollout.sampler.model.lm_head.weight.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        generate(sampler, REQUESTS, PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 5])
def test_two_ranks_draw_what_one_does(two_ranks, pool, model, count):
    expected = ids_of(generate(sampler_on(pool, model()), REQUESTS[:count], PARAMS))
    assert ids_of(generate(sampler_on(two_ranks, model()), REQUESTS[:count], PARAMS)) == expected
