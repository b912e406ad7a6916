"""Seeded property tests of batches, and of their division among ranks and micro-batches."""

import random
from dataclasses import replace

import pytest
import torch
from harness import ROOT, pairs_of, random_batch, settings_of
from trees import forked_episode, random_tree

from engine.model.footprint import measure
from engine.model.layout import packed_layout
from framework.batch import Batch
from framework.models.sources import find_model
from framework.packing import halved_budget, pack, pack_padded, split_for_ranks
from framework.planning.fitting import fit_pool
from framework.planning.memory import GIB, Hardware, MicroBatchPlan
from framework.sampling import Backend


def cases():
    for seed in range(150):
        rng = random.Random(seed)
        make = random_tree if seed % 2 else random_batch
        yield rng, make(seed, prompts=rng.randint(1, 7), samples=rng.randint(1, 8), longest=rng.randint(1, 40))


def tokens(batch):
    return len(batch.prompt_ids) + len(batch.response_ids_T)


def computed(batch, copy_cost=0.0):
    """Count the layout's inputs, each sequence's last token, and the contexts that a kernel would copy."""
    inputs = packed_layout(batch, torch.device("cpu")).inputs
    copied = sum(segment.context_tokens for segment in inputs["windlass_attender"].segments)
    return inputs["input_ids"].numel() + len(batch) + copy_cost * copied


def prompts_on(shares, batch):
    return [len(batch.select(share).prompts()) for share in shares]


def assert_partition(parts, batch):
    assert sorted(sequence for part in parts for sequence in part) == list(range(len(batch)))


def test_selecting_keeps_each_response_with_its_prompt_and_columns():
    for rng, batch in cases():
        batch = replace(batch, advantages_T=batch.spread(torch.arange(len(batch))) * 100 + batch.response_ids_T)
        chosen = rng.sample(range(len(batch)), rng.randint(0, len(batch)))
        selected = batch.select(chosen)
        assert pairs_of(selected) == [pairs_of(batch)[sequence] for sequence in chosen]
        assert selected.advantages_T.tolist() == [s * 100 + token for s in chosen for token in pairs_of(batch)[s][1]]
        assert all(selected.groups())


@pytest.mark.parametrize("copy_cost", [0.0, 0.25, 1.0])
def test_micro_batches_hold_every_sequence_once_within_the_budget(copy_cost):
    for rng, batch in cases():
        batch, budget = replace(batch, whole_groups=rng.random() < 0.3), rng.randint(1, 300)
        parts = pack(batch, budget, copy_cost)
        assert_partition(parts, batch)
        for part in map(batch.select, parts):
            if len(part.prompts() if batch.whole_groups else part) > 1:
                assert computed(part) <= budget
                assert min(computed(part, copy_cost), tokens(part)) <= budget


@pytest.mark.parametrize("copy_cost", [0.0, 0.25])
def test_a_tree_that_fits_is_one_micro_batch(copy_cost):
    for _, batch in cases():
        assert len(pack(batch, computed(batch, copy_cost), copy_cost)) == 1


def test_a_group_that_fits_is_not_cut():
    for seed in range(50):
        batch = random_batch(seed, prompts=7, samples=8, opening=8, vocabulary=1000)
        parts = pack(batch, max(tokens(batch.select(group)) for group in batch.groups()))
        assert all(any(set(group) <= set(part) for part in parts) for group in batch.groups())
        assert len(pack(batch, tokens(batch))) == 1


@pytest.mark.parametrize("whole_groups", [False, True])
def test_rows_with_the_same_opening_meet_in_a_rank_and_in_a_micro_batch(whole_groups):
    prompts = [[9] * 20 + [row % 4] * 200 + [row] * 10 for row in range(24)]
    batch = replace(Batch.of(prompts, [[[1] * 10, [2] * 10]] * 24), whole_groups=whole_groups)
    by_opening = [[s for s in range(48) if s // 2 % 4 == opening] for opening in range(4)]
    assert sorted(split_for_ranks(batch, 4)) == sorted(pack(batch, 420, 0.0)) == by_opening


def test_copies_of_a_forked_episodes_context_count_towards_the_budget():
    batch = forked_episode(50, prompt_tokens=100, turn_tokens=20, dropped_tokens=lambda turn: 10)
    free, cheap, dear = (len(pack(batch, 2048, copy_cost)) for copy_cost in (0.0, 0.1, 1.0))
    assert 1 == free < cheap < dear / 3


def test_halving_divides_a_tree_at_once_and_ends_with_what_cannot_be_divided():
    for rng, batch in cases():
        batch, budget = replace(batch, whole_groups=rng.random() < 0.3), 10**6
        units = batch.groups() if batch.whole_groups else [[sequence] for sequence in range(len(batch))]
        indivisible = max(computed(batch.select(unit)) for unit in units)
        if computed(batch) > indivisible:
            assert len(pack(batch, halved_budget(batch, budget), 0.0)) > 1
        while (smaller := halved_budget(batch, budget)) is not None:
            assert smaller < budget
            budget = smaller
        assert max(computed(batch.select(part)) for part in pack(batch, budget, 0.0)) == indivisible


def test_padded_micro_batches_count_their_padding():
    for rng, batch in cases():
        budget = rng.randint(1, 300)
        parts = pack_padded(batch, budget)
        assert_partition(parts, batch)
        lengths = [len(prompt) + len(response) for prompt, response in pairs_of(batch)]
        assert all(len(part) == 1 or len(part) * max(lengths[s] for s in part) <= budget for part in parts)


def test_ranks_get_every_sequence_once_and_none_sits_idle():
    for rng, batch in cases():
        ranks = rng.randint(1, 9)
        shares = split_for_ranks(batch, ranks)
        assert_partition(shares, batch)
        assert len(shares) == ranks
        assert sum(map(bool, shares)) == min(ranks, len(batch))


@pytest.mark.parametrize("seed", range(5))
def test_ranks_get_about_equal_work(seed):
    batch = random_batch(seed, prompts=64, samples=8, longest=100)
    loads = [computed(batch.select(share)) for share in split_for_ranks(batch, 4)]
    assert max(loads) < 1.05 * min(loads)
    assert sum(loads) == computed(batch)


def test_ranks_are_balanced_by_what_their_trees_compute():
    copies, others = [[[1] * 100] * 8], [[[2] * 100]] * 3
    batch = Batch.of([[row] * 10 for row in range(4)], copies + others)
    assert prompts_on(split_for_ranks(batch, 2), batch) == [2, 2]


def test_ranks_repeat_a_long_prompt_only_to_keep_all_of_them_busy():
    for seed in range(60):
        rng = random.Random(seed)
        groups, ranks = 2 ** rng.randint(0, 4), 2 ** rng.randint(1, 4)
        prompts = [[group] * rng.randint(380, 400) for group in range(groups)]
        batch = Batch.of(prompts, [[[sample] * rng.randint(1, 10) for sample in range(16)] for _ in prompts])
        assert prompts_on(split_for_ranks(batch, ranks), batch) == [max(groups // ranks, 1)] * ranks, seed


def test_auto_keeps_a_group_with_a_long_prompt_whole_where_memory_allows():
    source = find_model("model.path", str(ROOT / "docs" / "llama-3.2-1b"), weights=False)
    footprint, defaults, outcomes = measure(source, "policy", torch.bfloat16, None, True), settings_of(), set()
    for seed in range(200):
        rng = random.Random(seed)
        prompt, samples, ranks = rng.randint(1100, 20000), rng.randint(2, 16), rng.choice([1, 16])
        response = rng.randint(1, prompt // samples)
        data = defaults.data.model_copy(update={"max_prompt_tokens": prompt})
        rollout = defaults.rollout.model_copy(update={"max_new_tokens": response, "samples_per_prompt": samples})
        settings = defaults.model_copy(update={"data": data, "rollout": rollout})
        best = rng.choice([2048, 16384])
        hardware = Hardware(rng.randint(8, 80) * GIB, None, False, ranks, ranks, 2, best, 2**27)
        fit = fit_pool(settings, {"actor": footprint}, hardware, Backend("native"), trains=True)
        choice, group = fit.choices["actor"], prompt + samples * response
        is_whole = (
            len(pack(Batch.of([[1] * prompt], [[[s] * response for s in range(samples)]]), choice.budget_tokens)) == 1
        )
        has_room = fit.computing("actor", MicroBatchPlan(group, choice.checkpointing)).total <= fit.usable_bytes
        assert is_whole == has_room, seed
        assert choice.budget_tokens <= max(best, group), seed
        outcomes.add((is_whole, group > best))
    assert len(outcomes) == 4


def test_an_empty_batch_divides_into_nothing():
    empty = Batch.of([], [])
    assert split_for_ranks(empty, 2) == [[], []]
    assert pack(empty, 8) == pack_padded(empty, 8) == []


def test_groups_that_a_loss_needs_whole_stay_whole_and_in_order():
    for rng, batch in cases():
        batch, size = replace(batch, whole_groups=True), rng.randint(1, 300)
        for parts in (pack(batch, size), pack_padded(batch, size), split_for_ranks(batch, size % 9 + 1)):
            assert_partition(parts, batch)
            for part in parts:
                groups = [group for group in batch.groups() if group[0] in part]
                assert part == [s for group in sorted(groups, key=lambda group: part.index(group[0])) for s in group]
                assert batch.select(part).whole_groups


def test_the_distinct_sequences_stand_for_all():
    for seed in range(100):
        batch = random_batch(seed, prompts=6, longest=2, vocabulary=2)
        distinct, tokens = batch.distinct()
        assert sorted(map(str, pairs_of(distinct))) == sorted(set(map(str, pairs_of(batch))))
        owners = distinct.spread(torch.arange(len(distinct)))[tokens].split(batch.response_lengths_S.tolist())
        assert [pairs_of(distinct)[owner[0]] for owner in owners] == pairs_of(batch)
        assert torch.equal(distinct.response_ids_T[tokens], batch.response_ids_T)
