"""data.weights, data.max_rows and data.max_val_rows."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import tiny
from harness import offline_run, settings_of, tiny_run

import windlass
from framework.algorithms.schedules import RowOrder
from framework.data.cache.store import StoreWriter
from framework.data.mixing import Mixture, choice_of, planned, quotas
from framework.errors import InputError
from trainer.commands.inspect_data import inspect_data
from trainer.recipes.offline import OfflineRecipe
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs
from trainer.startup.resume import identity_of


def random_mix(rng):
    count = rng.randint(1, 4)
    entries = [[(entry, row) for row in range(rng.randint(1, 12))] for entry in range(count)]
    return entries, [rng.choice([1, 1, 2, 3, 0.1, rng.random() + 0.01]) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_every_start_of_the_stream_has_the_shares_and_every_pass_has_all_rows(seed):
    entries, weights = random_mix(random.Random(seed))
    mixture, counts = Mixture(entries, weights, seed if seed % 4 else None), np.zeros(len(entries))
    stream = [mixture[place] for place in range(150)]
    for done, (entry, _) in enumerate(stream, start=1):
        counts[entry] += 1
        assert np.abs(counts - done * np.array(weights) / sum(weights)).max() <= max(len(entries) / 2 - 0.5, 0.501)
    for entry, rows in enumerate(entries):
        own = [row for row in stream if row[0] == entry]
        passes = [own[first : first + len(rows)] for first in range(0, len(own) - len(rows) + 1, len(rows))]
        assert all((sorted(one) if seed % 4 else one) == rows for one in passes)
        if seed % 4 and len(rows) > 5 and len(passes) > 1:
            assert passes[0] != passes[1]


@pytest.mark.parametrize("seed", range(10))
def test_resumes_with_other_step_sizes_go_on_with_the_same_stream(seed):
    entries, weights = random_mix(rng := random.Random(seed))
    size, step, seen = sum(map(len, entries)), 0, []
    while len(seen) < 3 * size:
        mixture = Mixture(entries, weights, seed)
        order = RowOrder(size, rng.randint(1, 7), True, seed, step, len(seen), is_stream=True)
        for _ in range(rng.randint(1, 3)):
            seen += map(mixture.__getitem__, order.rows_of(step := step + 1))
        assert order.rows_done(step) == len(seen)
    assert seen == list(map(Mixture(entries, weights, seed).__getitem__, range(len(seen))))


@pytest.mark.parametrize("seed", range(20))
def test_a_cap_is_filled_and_leaves_each_entry_a_row(seed):
    entries, weights = random_mix(rng := random.Random(seed))
    sizes = list(map(len, entries))
    found = quotas(sizes, cap := rng.randint(len(sizes), sum(sizes) + 2), weights)
    assert sum(found) == min(cap, sum(sizes)) and all(1 <= own <= size for own, size in zip(found, sizes, strict=True))


def test_a_cap_is_divided_by_weights_or_sizes():
    assert quotas([100, 100], 40, [3, 1]) == [30, 10]
    assert quotas([5, 100], 40, [3, 1]) == [5, 35]
    assert quotas([300, 0, 100], 40) == [30, 0, 10]


@pytest.fixture
def run(model, tmp_path):
    """Return the settings of a run on 30 rows that say "a" and 6 that say "b"."""
    for name, count in (("a", 30), ("b", 6)):
        texts = [name * (20 if n % 3 == 0 else 8) + str(n) for n in range(count)]
        rows = [{"prompt": text, "text": text, "chosen": "c", "rejected": "d"} for text in texts]
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)

    def run(*overrides, recipe="grpo"):
        given = (model(), f"[{tmp_path}/a.jsonl,{tmp_path}/b*.jsonl]", *overrides)
        return compose(tiny_run(*given) if recipe == "grpo" else offline_run(recipe, *given))

    return run


def places(rows):
    return [prompt.row.place.rpartition("/")[2] for prompt in rows]


@pytest.mark.parametrize("recipe", ["grpo", "sft", "dpo", "reward_model", "pretrain"])
def test_every_recipe_mixes_and_caps_and_inspect_tells(run, recipe, capsys):
    overrides = ["data.weights=[1,3]", "data.max_rows=12", "data.val_share=0.3", "data.max_val_rows=2"]
    settings = run(*overrides, *["data.max_tokens=24"] * (recipe == "pretrain"), recipe=recipe)
    inputs = read_inputs(settings)
    ids = [row.ids if recipe == "grpo" else [*row[0].prompt_ids, *row[0].responses[0]] for row in inputs.train]
    assert Counter("bb" in inputs.tokenizer.decode(own) for own in ids) == {True: 9, False: 3}
    inspect_data(settings, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["validation_rows"], len(inputs.val)) == (12, 2, 2)
    assert [(entry["share"], entry["rows_per_epoch"]) for entry in report["mix"]] == [(0.25, 3), (0.75, 9)]
    assert sum(entry["rows"] for entry in report["mix"]) == 12


def test_weights_and_caps_move_no_row_across_the_held_out_split(run):
    whole = read_inputs(run("data.val_share=0.3"))
    mixed = read_inputs(run("data.val_share=0.3", "data.weights=[1,1]"))
    capped = read_inputs(run("data.val_share=0.3", "data.max_rows=9", "data.max_val_rows=3"))
    assert places(mixed.val) == places(whole.val) and set(places(capped.val)) < set(places(whole.val))
    assert {*places(mixed.train), *places(capped.train)} <= set(places(whole.train))
    assert mixed.data_digests == capped.data_digests == whole.data_digests


def test_a_cap_takes_a_fixed_sample_or_the_first_rows_and_replaces_those_that_are_dropped(run):
    dropping = ["data.max_rows=4", "data.max_prompt_tokens=30", "data.long_prompts=drop"]
    first = places(read_inputs(run(*dropping, "data.shuffle=false")).train)
    assert first == [f"a.jsonl, row {number}" for number in (2, 3, 5, 6)]
    sample = places(read_inputs(run(*dropping)).train)
    assert len(set(sample)) == 4 and set(sample) != set(first)
    assert places(read_inputs(run(*dropping, "run.seed=7")).train) == sample


def test_an_entry_with_a_share_and_no_rows_is_refused(run, tmp_path):
    tiny.write_rows(tmp_path / "b.jsonl", [{"prompt": "b" * 40}])
    with pytest.raises(InputError, match=r"data\.weights gives .*b\*\.jsonl a share, but none of its rows"):
        read_inputs(run("data.weights=[1,1]", "data.max_prompt_tokens=30", "data.long_prompts=drop"))


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_mixture_without_tokenising(model, tmp_path, monkeypatch):
    for name, count in (("a", 4), ("b", 1)):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name, "response": str(n)} for n in range(count)])
    common = offline_run("sft", model(), f"[{tmp_path}/a.jsonl,{tmp_path}/b.jsonl]", "data.rows_per_step=3")
    common += ["cluster.launcher=inline", "cluster.device=cpu", f"run.dir={tmp_path}/run"]
    seen, step = [], OfflineRecipe.step

    def watched(recipe, number, rows, *more):
        seen.extend(recipe._inputs.train[row][0].place.rpartition("/")[2] for row in rows)
        return step(recipe, number, rows, *more)

    monkeypatch.setattr(OfflineRecipe, "step", watched)
    windlass.train([*common, "data.weights=[1,1]", "run.steps=1"])
    monkeypatch.delattr(StoreWriter, "add")
    windlass.train([*common, "data.weights=[2,2]", "run.steps=4"])
    assert seen[1::2] == ["b.jsonl, row 1"] * 5
    assert sorted(seen[:8:2]) == [f"a.jsonl, row {number}" for number in (1, 2, 3, 4)]  # over the epoch's end
    with pytest.raises(InputError, match=r"another choice of rows.*weights 0\.5:0\.5"):
        windlass.train([*common, "data.weights=[1,2]", "run.steps=5"])


def test_a_cap_does_not_hide_other_rows_from_a_resume(model, tmp_path):
    rows = [{"prompt": f"q{n}", "response": "a" * (n % 9)} for n in range(1, 200)]
    common = offline_run("sft", model(), tiny.write_rows(tmp_path / "a.jsonl", rows), "data.max_rows=50")

    def identity(*overrides):
        settings = compose([*common, "data.long_rows=drop", "data.val_share=0.1", *overrides])
        return identity_of(settings, read_inputs(settings))

    assert identity() == identity("data.max_tokens=99")
    assert identity("data.val_share=0.2") != identity() != identity("data.max_tokens=28")


def test_the_plan_and_the_identity_follow_shares_and_caps():
    def data(*overrides):
        return settings_of("data.train_files=[a,b]", *overrides).data

    report = planned(data("data.weights=[3,1]", "data.max_rows=100"))
    assert report["max_steps_per_epoch"] == 4 and [entry["rows_per_step"] for entry in report["mix"]] == [24, 8]
    assert choice_of(data()) is None
    assert choice_of(data("data.weights=[3,1]")) == choice_of(data("data.weights=[0.75,0.25]")) == "weights 0.75:0.25"
    assert choice_of(data("data.max_rows=5")) == "max_rows 5"
