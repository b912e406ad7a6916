"""What both sampler back ends have to do. scripts/test_vllm.sh runs the half that needs vLLM."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
from harness import Group, assert_near, generate, load, random_batch, role_on, sampler_on, weights_of

from engine.sampler.interface import complete
from engine.sampler.vllm.temperatures import Temperatures
from framework.errors import InputError, RunError
from framework.models.adapters import find_adapter
from framework.sampling import Request, SamplingParams, sample_seed
from framework.settings.schema import LoraSettings
from workers.pool import broadcast
from workers.process.worker import Worker

PARAMS = SamplingParams(max_new_tokens=20, temperature=0.8, end_ids=frozenset({7, 12, 30}))
REQUESTS = [
    Group(prompt.tolist(), [sample_seed(0, 1, row, sample) for sample in range(4)])
    for row, prompt in enumerate(random_batch(0, prompts=5).prompts())
]
LONG = [Group([(7 * place) % 40 for place in range(300)], [1, 2])]  # of over two cache blocks

both = pytest.mark.parametrize("backend", ["native", pytest.param("vllm", marks=pytest.mark.vllm)])
all_three = pytest.mark.parametrize("backend", ["native", "plain", pytest.param("vllm", marks=pytest.mark.vllm)])


@pytest.fixture
def tied(model):
    return model(**tiny.WIDE, tie_word_embeddings=True)


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


def difference(network, requests, groups, temperature):
    pairs = [(r.prompt_ids, ids) for r, group in zip(requests, ids_of(groups), strict=True) for ids in group]
    found = torch.tensor([log_prob for group in groups for completion in group for log_prob in completion.log_probs])
    return (found - plain.log_probs(network, pairs, temperature)).abs().max().item()


@both
def test_log_probs_are_at_the_temperature_and_before_top_k_and_top_p(pool, tied, backend):
    sampler = sampler_on(pool, tied, backend=backend)
    for changes in ({}, {"temperature": 1.0}, {"top_k": 3}, {"top_p": 0.6, "temperature": 1.5}):
        params = replace(PARAMS, **changes)
        assert difference(tiny.eager(tied), REQUESTS, generate(sampler, REQUESTS, params), params.temperature) < 1e-3


@both
def test_tokens_are_drawn_from_the_tempered_and_truncated_distribution(pool, tied, backend):
    sampler, prompt, draws = sampler_on(pool, tied, backend=backend), [5, 9, 3], 1200
    best = (tiny.eager(tied)(torch.tensor([prompt])).logits[0, -1].detach() / 0.5).topk(6)
    probabilities = best.values.softmax(0)
    kept = int((probabilities.cumsum(0) < 0.8).sum()) + 1
    assert 1 < kept < 6
    (group,) = generate(sampler, [Group(prompt, list(range(draws)))], SamplingParams(1, 0.5, top_p=0.8, top_k=6))
    counts = Counter(completion.ids[0] for completion in group)
    assert counts.keys() == set(best.indices[:kept].tolist())
    found = [counts[token] / draws for token in best.indices[:kept].tolist()]
    assert_near(found, probabilities[:kept] / probabilities[:kept].sum(), 0.05)


@both
def test_responses_end_by_our_rules_alone(pool, tmp_path, backend):
    changes = {"top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [*range(20)], "eos_token_id": [*range(10)]}
    tiny.edit_json(tiny.save_model(tmp_path, **tiny.WIDE) / "generation_config.json", do_sample=True, **changes)
    sampler = sampler_on(pool, tmp_path, backend=backend)
    completions = [completion for group in generate(sampler, REQUESTS, PARAMS) for completion in group]
    for completion in completions:
        assert not PARAMS.end_ids & set(completion.ids[:-1])
        assert completion.finish_reason == ("eos" if completion.ids[-1] in PARAMS.end_ids else "length")
        assert completion.finish_reason == "eos" or len(completion.ids) == 20
    assert len({completion.ids[-1] for completion in completions if completion.finish_reason == "eos"}) > 1
    assert any(tiny.EOS in completion.ids[:-1] for completion in completions)

    ((whole,),) = generate(sampler, [request := Group([5, 6], [3])], SamplingParams(20))
    stop = ("never", tiny.tokenizer().decode(whole.ids[4:8]))  # it spans tokens
    ((cut,),) = generate(sampler, [request], SamplingParams(20, stop=stop))
    assert (cut.ids, cut.finish_reason) == (whole.ids[:8], "stop")


@both
def test_a_sample_depends_on_its_seed_alone_and_a_greedy_one_on_nothing(pool, tied, backend):
    sampler = sampler_on(pool, tied, backend=backend)
    expected = ids_of(generate(sampler, REQUESTS, PARAMS))
    assert all(len({tuple(ids) for ids in group}) > 2 for group in expected)
    assert ids_of(generate(sampler, REQUESTS[::-1], PARAMS)) == expected[::-1]
    assert ids_of(generate(sampler, [replace(REQUESTS[2], seeds=REQUESTS[2].seeds[3:])], PARAMS)) == [expected[2][3:]]

    prompt = torch.tensor([REQUESTS[0].prompt_ids])
    whole = tiny.eager(tied).generate(prompt, attention_mask=prompt * 0 + 1, max_new_tokens=9, eos_token_id=[99])
    (greedy,) = ids_of(generate(sampler, REQUESTS[:1], SamplingParams(9, temperature=0, top_k=5)))
    assert greedy == [whole[0, prompt.shape[1] :].tolist()] * 4


def own_sampler(pool, folder, backend):
    """Return a back end itself. The name "plain" stands for the native one without its fast path."""
    sampler_on(pool, folder, backend="native" if backend == "plain" else backend, fast_path=backend != "plain")
    return pool.worker.rollout.sampler


def until_ended(sampler, count):
    ended = {}
    while len(ended) < count:
        ended.update(sampler.advance())
    return ended


@all_three
def test_requests_that_come_and_go_change_no_others_tokens(pool, tied, backend):
    sampler = own_sampler(pool, tied, backend)
    ways = [{}, {"temperature": 0.5, "top_k": 9}, {"temperature": 0}, {"temperature": 1.3, "top_p": 0.9}]
    requests = [
        Request(REQUESTS[key // 2].prompt_ids, key, SamplingParams((60, 40, 3, 25)[key % 4], **ways[key % 4]))
        for key in range(8)
    ]
    expected = [complete(sampler, [request])[0] for request in requests]
    for key in range(4):
        sampler.add(key, requests[key])
    ended = dict(sampler.advance())
    assert ended.keys() == (set() if backend == "plain" else {2})  # a short response does not wait for long ones
    for key in range(4, 8):
        sampler.add(key, requests[key])
    for key in (1, 5, 99):  # one that runs, one that waits, and one that is unknown
        sampler.abort(key)
    ended.update(sampler.advance())
    sampler._sleeps = True  # as vLLM does on an accelerator
    sampler.rest()
    ended |= until_ended(sampler, 6 - len(ended))
    sampler.abort(0)
    assert ended.keys() == {0, 2, 3, 4, 6, 7} and sampler.advance() == []
    for key, completion in ended.items():
        assert completion.ids == expected[key].ids
        assert_near(completion.log_probs, expected[key].log_probs, 1e-3)


@all_three
def test_new_weights_come_between_two_tokens_and_no_new_request_gets_the_old_cache(pool, model, tied, backend):
    sampler, (prompt,) = own_sampler(pool, tied, backend), (group.prompt_ids for group in LONG)
    old, new = tiny.eager(tied), tiny.eager(model(**tiny.WIDE, tie_word_embeddings=True, seed=1))
    sampler.add(0, Request(prompt, 0, SamplingParams(40)))
    assert sampler.advance() == []
    sampler.add(1, Request(prompt, 1, SamplingParams(8)))
    sampler.load_weights([[(name, weight.detach()) for name, weight in new.named_parameters()]], 5, is_last=True)
    ended = until_ended(sampler, 2)
    (start, (change, version)), ids = ended[0].versions, ended[0].ids
    assert (start, version) == ((0, 0), 5) and 8 < change <= 17 and ended[1].versions == ((0, 5),)

    with torch.no_grad():  # the running response goes on from the keys and values of the old weights
        before = old(torch.tensor([prompt + ids[: change - 1]]), use_cache=True)
        cache = {name: value for name, value in before.items() if name != "logits"}
        after = new(torch.tensor([ids[change - 1 : -1]]), **cache)
    logits = torch.cat([before.logits[0, len(prompt) - 1 :], after.logits[0]])
    assert_near(ended[0].log_probs, logits.log_softmax(-1)[range(40), ids], 1e-3)
    (turn,) = complete(sampler, [Request(prompt + ids, 2, SamplingParams(8))])
    pairs = [(prompt, ended[1].ids), (prompt + ids, turn.ids)]
    assert_near(ended[1].log_probs + turn.log_probs, plain.log_probs(new, pairs, 1.0), 1e-3)


@both
def test_a_second_turn_takes_little_of_the_first_ones_work(pool, tied, backend):
    sampler, world, prompt, costs = own_sampler(pool, tied, backend), pool.worker.world, LONG[0].prompt_ids[:250], []
    for _ in range(2):
        before = world.flops.useful
        (completion,) = complete(sampler, [Request(prompt, 0, SamplingParams(10))])
        costs.append(world.flops.useful - before)
        assert_near(completion.log_probs, plain.log_probs(tiny.eager(tied), [(prompt, completion.ids)], 1.0), 1e-3)
        prompt = prompt + completion.ids + [5, 6]
    assert 0 < costs[1] < costs[0] / 10


@both
def test_an_interrupted_advance_goes_on_after_a_rest(pool, tied, backend, monkeypatch):
    sampler, steps = own_sampler(pool, tied, backend), iter(range(10**6))

    def interrupt():
        if next(steps) == 5:
            raise KeyboardInterrupt

    for module in ("native.batched", "vllm.sampler"):
        monkeypatch.setattr(f"engine.sampler.{module}.note_progress", interrupt)
    sampler.add(0, Request([5, 6, 7], 0, SamplingParams(20)))
    with pytest.raises(KeyboardInterrupt):
        sampler.advance()
    sampler.rest()
    completion = until_ended(sampler, 1)[0]
    assert len(completion.ids) == 20
    assert_near(completion.log_probs, plain.log_probs(tiny.eager(tied), [([5, 6, 7], completion.ids)], 1.0), 1e-3)


def difference_after_a_change(pool, folder, sampler, adapter=None):
    """Between the sampler and transformers, once the cache holds a long prompt and the weights have moved far."""
    actor = role_on(pool, folder, adapter=adapter)
    generate(sampler, LONG, PARAMS)

    def shake(worker):
        torch.manual_seed(worker.world.rank)
        for name, parameter in worker.models["actor"].engine.network.named_parameters():
            if adapter is None or "lora" in name:
                shard = parameter.detach().to_local()
                shard += 0.1 * torch.randn_like(shard)

    broadcast(pool, shake)
    sampler.load_weights(actor)
    groups, weights = generate(sampler, LONG, PARAMS), weights_of(pool, "actor")
    for name in [name for name in weights if "lora_A" in name]:
        change = weights[name.replace("lora_A", "lora_B")] @ weights[name] * 32 / 4
        weights[name.replace("lora_A.default", "base_layer")] += change
    changed = load(tiny.eager(folder), {name.replace(".base_layer", ""): w for name, w in weights.items()}, "model.")
    assert difference(tiny.eager(folder), LONG, groups, 0.8) > 0.5
    return difference(changed, LONG, groups, 0.8)


@both
@pytest.mark.parametrize("rank", [0, 4])
def test_new_weights_reach_the_tied_head_and_the_cached_prompt(pool, tied, backend, rank, monkeypatch):
    monkeypatch.setattr("framework.models.buckets.BUCKET_BYTES", 10_000)
    adapter = find_adapter(LoraSettings(rank=rank, alpha=None, target_modules=["q_proj", "up_proj"], path=None), 0)
    assert difference_after_a_change(pool, tied, sampler_on(pool, tied, backend=backend), adapter) < 1e-3


@pytest.mark.vllm
@pytest.mark.parametrize("left_out", ["head", "salt"])
def test_that_test_fails_without_the_head_or_the_caches_salt(pool, tied, left_out, monkeypatch):
    if left_out == "head" and pool.device.name != "cpu":
        pytest.skip("only the CPU's head has a copy of its own")
    sampler = sampler_on(pool, tied, backend="vllm")
    if left_out == "head":
        pool.worker.rollout.sampler._weights._tied = {}
    else:
        engine = pool.worker.rollout.sampler._engine
        add = engine.add_request
        monkeypatch.setattr(engine, "add_request", lambda name, text, how: add(name, text | {"cache_salt": "1"}, how))
    assert difference_after_a_change(pool, tied, sampler) > 0.1


@pytest.mark.slow
@both
def test_two_ranks_feed_the_sampler(two_ranks, tied, backend):
    """For vLLM they are also the two halves of one replica, which makes no files that another run could trip over."""
    before = set(Path("/dev/shm").glob("*cpushm*"))
    sampler = sampler_on(two_ranks, tied, backend=backend, tensor_parallel_size=2 if backend == "vllm" else 1)
    assert difference_after_a_change(two_ranks, tied, sampler) < 1e-3
    assert set(Path("/dev/shm").glob("*cpushm*")) == before


@pytest.mark.vllm
def test_vllm_sleeps_beside_the_actor_and_wakes_its_weights_before_its_cache(pool, tied):
    """The CPU's vLLM keeps track of what sleeps, and frees nothing."""
    sampler, seen = sampler_on(pool, tied, backend="vllm"), []
    own, actor = pool.worker.rollout.sampler, role_on(pool, tied)
    own._sleeps, executor = True, own._llm.llm_engine.model_executor
    expected = ids_of(generate(sampler, REQUESTS, PARAMS))
    for call in (lambda: actor.infer(random_batch(0)), lambda: sampler.load_weights(actor)) * 2:
        call()
        seen.append(set(executor.sleeping_tags))
    assert seen == [{"weights", "kv_cache"}, {"kv_cache"}] * 2
    assert ids_of(generate(sampler, REQUESTS, PARAMS)) == expected
    assert not executor.sleeping_tags


@both
def test_a_sampler_that_drops_its_weights_gets_them_again_before_it_samples(pool, tied, backend, monkeypatch):
    """The CPU's vLLM frees nothing when it sleeps, so the test wipes what level 2 would drop."""
    actor, levels = role_on(pool, tied), []
    broadcast(pool, Worker.set_offload, True)
    sampler = sampler_on(pool, tied, backend=backend, actor=actor)
    own = pool.worker.rollout.sampler

    def wipe(model):
        for parameter in model.parameters():
            parameter.detach().zero_()

    if backend == "vllm":
        sleep, own._sleeps = own._llm.sleep, True
        monkeypatch.setattr(
            own._llm,
            "sleep",
            lambda level, mode: (levels.append(level), own._llm.apply_model(wipe), sleep(level, mode)),
        )
    for _ in range(2):  # the actor's weights never change
        assert difference(tiny.eager(tied), REQUESTS, generate(sampler, REQUESTS, PARAMS), 0.8) < 1e-3
        actor.infer(random_batch(0))
        assert pool.worker.rollout.is_empty()
    assert levels == [2, 2] * (backend == "vllm")
    assert pool.worker.residency.offload._sets["rollout"]._slabs == []


def test_a_call_left_over_from_earlier_requests_does_not_hold_back_the_weights(pool, tied):
    """With tensor parallelism, a replica's other ranks may answer after the one that returned the last response."""
    actor = role_on(pool, tied)
    broadcast(pool, Worker.set_offload, True)
    sampler = sampler_on(pool, tied, actor=actor)
    key = sampler.add(Request([3, 4], 0, SamplingParams(100)))
    assert not sampler.advance()
    sampler.abort(key)
    actor.infer(random_batch(0))
    assert difference(tiny.eager(tied), REQUESTS, generate(sampler, REQUESTS, PARAMS), 0.8) < 1e-3


@pytest.mark.vllm
def test_temperatures_follow_the_rows_of_the_runner_that_vllm_has_for_accelerators():
    """That runner needs Triton, so a stand-in has the signature of its `sample`."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    class Head(LogitsProcessor):
        __init__ = torch.nn.Module.__init__

        def forward(self, states):
            return states

    head, runner = (
        Head(),
        SimpleNamespace(sample=lambda hidden_states, input_batch, grammar_output: head(hidden_states)),
    )
    worker = SimpleNamespace(model_runner=runner, get_model=lambda: head)
    temperatures = Temperatures(SimpleNamespace(collective_rpc=lambda function: function(worker)))
    temperatures.add("a", 0.5)
    temperatures.add("b", 0.25)
    assert runner.sample(torch.ones(3, 1), SimpleNamespace(req_ids=["b", "gone", "a"]), None).tolist() == [
        [4],
        [1],
        [2],
    ]
    with pytest.raises(RunError, match="several temperatures"):
        runner.sample(torch.ones(3, 1), None, None)
    temperatures.remove("b")
    assert runner.sample(torch.ones(1, 1), None, None).tolist() == [[2]]


@pytest.mark.vllm
def test_a_model_that_vllm_cannot_run_is_refused(pool, model):
    with pytest.raises(InputError, match=r"vLLM cannot run.*rollout\.backend=native"):
        sampler_on(pool, model(), backend="vllm")
