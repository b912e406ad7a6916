"""The native sampler's cache in blocks: what it shares, what it evicts, and how it recovers."""

import random
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from harness import assert_near, sampler_on, with_record

from engine.sampler.interface import complete
from engine.sampler.native.blocks import BlockPool
from engine.sampler.native.scheduler import Scheduler
from engine.sampler.tokens import Response
from framework.sampling import Request, SamplingParams

pytestmark = pytest.mark.long

TOKEN_BYTES = 256  # of the tiny models, in fp32
OPENING = list(range(3, 24))


def native(pool, folder, tokens=4096, fast_path=True, **record):
    with_record(pool, **{"cache_block_tokens": 4, "reads_block_tables": False} | record)
    sampler_on(pool, folder, tokens * TOKEN_BYTES, fast_path=fast_path)
    assert pool.worker.rollout.sampler.notes == []
    return pool.worker.rollout.sampler


def watch_passes(sampler):
    """Return a list that gets the shape of each forward pass's input."""
    shapes = []
    sampler.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return shapes


def prefilled(shapes):
    return sum(tokens for _, tokens in shapes if tokens > 1)


def check_accounts(scheduler):
    pool = scheduler.pool
    users = Counter(block for sequence in scheduler.running.values() for block in sequence.blocks)
    assert [block.slot for block in pool.blocks] == list(range(len(pool.blocks))) and len(pool.blocks) <= pool.capacity
    assert all(block.users == users[block] for block in pool.blocks)
    assert pool.available == pool.capacity - len(users)
    listed = [block for blocks in pool._after.values() for block in blocks]
    assert Counter(listed) == Counter(block for block in pool.blocks if block.prefix is not None)


def random_request(rng, earlier):
    """Return a request whose prompt may be an earlier sequence, a part of one, or one with more tokens."""
    known = rng.choice(earlier)
    prompt = known[: rng.choice([len(known), rng.randint(0, len(known))])][:50]
    prompt += [rng.randrange(3, 6) for _ in range(rng.choice([0, 1, 9]) or not prompt)]
    ways = rng.choice([{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 5}, {"top_p": 0.8}])
    earlier.append(prompt)
    return Request(prompt, rng.getrandbits(63), SamplingParams(rng.randint(1, 40), end_ids=frozenset({7}), **ways))


@pytest.mark.parametrize(
    ("family", "record"),
    [
        ("qwen3", {"tokens_between_syncs": 1, "decodes_by_prompt": True, "micro_batch_tokens": 16}),
        ("gpt_oss", {"tokens_between_syncs": 16, "decodes_by_prompt": False, "attention": "padded"}),
        ("gpt2", {"tokens_between_syncs": 3, "decodes_by_prompt": False, "cache_block_tokens": 8}),
    ],
)
def test_any_history_gives_each_request_what_it_gets_alone(pool, model, monkeypatch, family, record):
    monkeypatch.setattr("engine.sampler.native.batched.PREFILL_TOKENS", 23)
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda own, key: preempted.append(key) or preempt(own, key))
    sampler = native(pool, model(family), tokens=240 if family == "gpt2" else 120, **record)
    rng, earlier, requests, aborted, found, version = random.Random(0), [OPENING], [], set(), {}, 0
    while len(requests) < 36 or len(found) + len(aborted) < len(requests):
        for _ in range(rng.randint(0, 3) * (len(requests) < 36)):
            request = random_request(rng, earlier)
            for sample in range(rng.choice([1, 1, 3])):
                requests.append(replace(request, seed=request.seed ^ sample))
                sampler.add(len(requests) - 1, requests[-1])
        if rng.random() < 0.3:
            sampler.abort(key := rng.randint(0, len(requests)))
            aborted |= {key} & set(range(len(requests))) - found.keys()
        if rng.random() < 0.15:
            sampler.rest()
        if rng.random() < 0.15:
            sampler.load_weights([], version := version + 1, is_last=True)
        for key, completion in sampler.advance():
            assert key not in found and key not in aborted and completion.versions[-1][1] == version
            found[key] = completion
            earlier.append(requests[key].prompt_ids + completion.ids)
        if sampler._decoding:
            check_accounts(sampler._decoding.scheduler)
    assert preempted and aborted and not sampler._responses
    alone = native(pool, model(family), fast_path=False)
    for key, completion in found.items():
        (expected,) = complete(alone, [requests[key]])
        assert (completion.ids, completion.finish_reason) == (expected.ids, expected.finish_reason)
        assert_near(completion.log_probs, expected.log_probs)


def test_the_pool_finds_the_longest_match_wherever_its_blocks_have_moved():
    rng, pool, held = random.Random(0), BlockPool(20), {}
    for _ in range(300):
        if len(held) == 12:
            pool.release([held.popitem()[0]])
        block, tokens = pool.allocate(), [rng.choice([1, 2, 257]) for _ in range(rng.randint(1, 4))]
        pool.publish(block, b"", tokens)
        held = dict(rng.sample([*held.items(), (block, tokens)], len(held) + 1))
        wanted, content = [rng.choice([1, 2, 257]) for _ in range(4)], dict(enumerate(pool.blocks))
        longest = max(n for n in range(5) for own in held.values() if own[:n] == wanted[:n])
        found, count = pool.find(b"", wanted)
        assert count >= longest and (not count or list(memoryview(found.tokens).cast("i"))[:count] == wanted[:count])
        runs = [list(held)[:3], list(held)[3:]]
        content |= {target: content[source] for source, target in pool.arrange(runs)}
        assert all(content[block.slot] is block for block in pool.blocks)
        assert [{block.slot for block in run} for run in runs] == [set(range(len(held))[:3]), set(range(3, len(held)))]


def test_each_distinct_prefix_is_prefilled_once_and_stored_once(pool, model):
    sampler = native(pool, model(), decodes_by_prompt=True, tokens_between_syncs=1)
    shapes, prompts = watch_passes(sampler), [OPENING + [30 + row] * 12 for row in range(3)]
    complete(sampler, [Request(prompt, seed, SamplingParams(4)) for prompt in prompts for seed in range(8)])
    assert shapes == [(1, 21 + 3 * 11), *[(24, 1)] * 4]  # a prompt's last token is each sample's first step
    assert len(sampler._decoding.scheduler.pool.blocks) == 5 + 3 * 3 + 24


@pytest.mark.parametrize("between_syncs", [1, 16])
def test_a_later_turn_prefills_only_its_new_tokens(pool, model, between_syncs):
    sampler, alone = native(pool, model(), tokens_between_syncs=between_syncs), native(pool, model(), fast_path=False)
    shapes, prompts = watch_passes(sampler), [OPENING] * 4
    for turn, new_tokens in enumerate([20, 4 * 6, 4 * 6]):
        requests = [Request(ids, 10 * turn + seed, SamplingParams(5 + 3 * seed)) for seed, ids in enumerate(prompts)]
        completions = complete(sampler, requests)
        assert prefilled(shapes) == new_tokens
        assert [own.ids for own in completions] == [own.ids for own in complete(alone, requests)]
        prompts = [prompt + own.ids + [9] * 6 for prompt, own in zip(prompts, completions, strict=True)]
        shapes.clear()


def test_memory_follows_the_tokens_and_not_their_limit(pool, model):
    sampler = native(pool, model(), tokens=1024, tokens_between_syncs=1)
    shapes = watch_passes(sampler)
    params = SamplingParams(1000, end_ids=frozenset(range(12)))
    completions = complete(sampler, [Request([3, 4], seed, params) for seed in range(16)])
    blocks = sum(-(-(2 + len(own.ids)) // 4) for own in completions)
    assert max(rows for rows, _ in shapes) == 16 and sampler._decoding._cache.slots <= 2 * blocks + 1 < 128
    sampler.rest()
    assert sampler._decoding is None and type(sampler.model.lm_head) is torch.nn.Linear


def test_a_full_cache_does_not_thrash():
    """The responses would take eight times the cache, and only the host's part runs."""
    rng, scheduler, computed, decoded = random.Random(0), Scheduler(256, 16, 1024), 0, 0
    for key in range(64):
        scheduler.waiting[key] = Response(Request([key] * 40, 0, SamplingParams(rng.randint(50, 1000))), None)
    while scheduler.waiting or scheduler.running:
        scheduler.finish_prefill(plan := scheduler.plan_prefill(4096))
        computed += sum(len(piece.positions) for piece in plan.pieces)
        for sequence in scheduler.plan_decoding(16):
            sequence.response.extend([1] * 16, [0.0] * 16, 0)
            decoded, sequence.cached = decoded + sequence.uncached, sequence.response.length - 1
        for key in [key for key, sequence in scheduler.running.items() if sequence.response.completion]:
            scheduler.remove(key)
        check_accounts(scheduler)
    assert 64 * 39 < computed < decoded


@pytest.mark.parametrize("fast_path", [True, False])
def test_waiting_requests_add_nothing_to_an_advance(pool, model, fast_path):
    def calls_with(waiting):
        sampler, calls = native(pool, model(), tokens=200, fast_path=fast_path), []
        for key in range(waiting):
            sampler.add(key, Request([3 + key // 4 % 40] * 20, key, SamplingParams(60)))
        sampler.advance()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            sampler.abort(waiting - 1)
            sampler.advance()
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_with(16384) < calls_with(64) + 1000


@pytest.mark.parametrize("fast_path", [True, False])
def test_an_interrupt_at_any_line_loses_nothing(pool, model, fast_path):
    def advance_until(last_line):
        """Return how many lines of the sampler's own code ran below `advance`, and what it returned."""
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            file = frame.f_code.co_filename
            if "engine/sampler" not in file or file.endswith(("native/sampler.py", "linears.py")):
                return None
            if (lines := lines + 1) == last_line:
                raise KeyboardInterrupt
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            ended = dict(sampler.advance())
        finally:
            sys.settrace(tracer)
        return lines, ended

    def start():
        sampler.rest()
        for key in range(3):
            sampler.add(key, Request(OPENING[: 6 + key // 2], key, SamplingParams(2)))

    sampler = native(pool, model(), fast_path=fast_path)
    start()
    lines, expected = advance_until(0)
    for last_line in [*random.Random(0).sample(range(1, lines), 12), *range(lines - 100, lines, 3)]:
        start()
        with pytest.raises(KeyboardInterrupt):
            advance_until(last_line)
        sampler.rest()
        found = dict(sampler.advance())
        assert [(found[key].ids, len(found[key].log_probs)) for key in range(3)] == [
            (expected[key].ids, 2) for key in range(3)
        ]
