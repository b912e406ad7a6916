"""What `windlass.train` makes of its arguments, before any worker starts."""

import datetime
import functools
import random
import threading
from contextlib import contextmanager
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import tiny
from omegaconf import OmegaConf

import windlass
from framework.data.rows import files_of, read_rows
from framework.errors import InputError
from framework.rewards.processes import RewardCall
from framework.rewards.scoring import RewardFunctions, Scoring
from trainer.startup.arguments import called_with
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs

ROWS = [{"prompt": [{"role": "user", "content": f"row {n}"}], "answer": str(n)} for n in range(12)]


@contextmanager
def call(overrides=(), command=None, *, data=ROWS, val_data=None, reward=None):
    base = {"model.path": "m", **overrides} if isinstance(overrides, dict) else ["model.path=m", *overrides]
    with called_with(base, command, data=data, val_data=val_data, reward=reward) as settings:
        yield settings


def settings_of(*arguments, **options):
    with call(*arguments, **options) as settings:
        return settings


def random_value(rng, depth=0):
    pieces = [*"\\'\"$,{}[]:= \n\t#é𝄞.", "${", "${run.seed}", "???", "null", "true", "1", "1e3", "a", "\\\\"]

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([0, 1, 1, 2, 3, 8])))

    kind = rng.randrange(8 if depth < 3 else 6)
    if kind == 6:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 7:
        return {rng.choice(["a", "b.c", "d", text(), 3]): random_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return text() if kind else rng.choice([None, True, False, -3, 2**70, 1e-7, 1e22, 2.0])


def test_the_values_of_a_mapping_arrive_unharmed():
    rng = random.Random(0)
    values = {f"v{number}": random_value(rng) for number in range(300)}
    settings = settings_of({"reward": {"kwargs": values}, "data.system_prompt": "???"}, reward="gsm8k")
    assert repr(settings.reward.kwargs) == repr(values) and settings.data.system_prompt == "???"


def test_nested_and_dotted_keys_mean_what_the_command_line_does():
    mapping = {"recipe": "rloo", "model": {"path": Path("m"), "lora.rank": np.int64(4)}, "actor.betas": (0.5, 0.6)}
    mapping |= {"rollout.vllm.seed": 1, "critic": None, "actor_rollout_ref": {"rollout": {"n": 3}}}
    texts = ["recipe=rloo", "model.path=m", "model.lora.rank=4", "actor.betas=[0.5,0.6]", "rollout.vllm.seed=1"]
    expected = compose([*texts, "rollout.samples_per_prompt=3", "data.train_files=a.csv"])
    with called_with(mapping, None, data=Path("a.csv"), val_data=None, reward=None) as settings:
        assert settings == expected
    theirs = OmegaConf.create({"seed": 7, "ours": {"model": {"path": "m"}, "run": {"seed": "${seed}"}}})
    with called_with(theirs.ours, None, data=["a.csv", "b.csv"], val_data=None, reward=None) as settings:
        assert (settings.run.seed, settings.data.train_files) == (7, ("a.csv", "b.csv"))


def test_arguments_replace_what_a_recipe_sets():
    settings = settings_of(["recipe=sentiment"], val_data=ROWS, reward=lambda *_: 1)
    assert (settings.data.train_files, settings.data.val_files) == (("python:data",), ("python:val_data",))
    assert (settings.reward.function, settings.reward.model.path) == ("python:lambda", None)
    assert settings_of(["reward.model.path=judge"], reward="math").reward.model.path == "judge"
    assert list(settings_of(["recipe=quickstart"], reward=["math"]).reward.terms) == ["math"]
    assert settings_of(["recipe=quickstart"], "eval").data.val_files == ("python:data",)
    assert settings_of(["data.val_share=0.5"], "eval").data.val_files == ()


@pytest.mark.parametrize(
    ("overrides", "arguments", "complaint"),
    [
        ("actor.lr=1", {}, "a list such as"),
        (ROWS, {}, "Pass rows as data="),
        ({"actor": {"lrr": 1}}, {}, r"Did you mean actor\.lr\?"),
        ({"actor": {"lr": 1}, "actor.lr": 2}, {}, "actor.lr is given twice"),
        ({"reward.function": len}, {}, "Pass a reward as reward="),
        ({"reward.function": "math"}, {"reward": len}, r"reward= and reward\.function are both"),
        ({"custom_reward_function.path": "a.py"}, {"reward": [len]}, r"reward= and reward\.function are both"),
        ({"reward.weight": 2}, {"reward": [len]}, r"reward\.functions\.NAME\.weight"),
        ({"data.train_files": "a.csv"}, {}, r"data= and data\.train_files are both"),
        ({}, {"reward": []}, "it takes a function"),
        ({}, {"reward": lambda *_, lock=threading.Lock(): 1}, "python:lambda .* cannot be pickled.*lock"),  # noqa: B008
        ({}, {"reward": lambda response: 1}, r"it takes \(response\), but is called with"),
        ({"reward.function": "python:gone"}, {}, "python:gone stands for an object"),
        ({}, {"data": 3}, "data is of type int"),
        ({}, {"data": []}, "python:data has no rows"),
        ({}, {"data": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "Choose one split"),
        ({}, {"data": [ROWS[0], "text"]}, "python:data, row 2: each row must be a dict"),
        ({}, {"val_data": [ROWS[0], {"prompt": " "}], "reward": "math"}, "python:val_data, row 2: the prompt is empty"),
        ({}, {"data": [{"prompt": "a", "x": [object()]}]}, "row 1: the column 'x' holds a value of type object"),
        ({"data.max_row_mib": 0.001}, {"data": [{"prompt": "a" * 2000}]}, r"row 1.*data\.max_row_mib"),
        ({}, {"callbacks": [print]}, r"callbacks\[0\]=print is not a subclass"),
        ({}, {"callbacks": [type("Mine", (windlass.Callback,), {"on_step": print})()]}, "on_step would never be"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, monkeypatch, overrides, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    overrides = {"model.path": "./absent", **overrides} if isinstance(overrides, dict) else overrides
    with pytest.raises(InputError, match=complaint):
        windlass.train(overrides, **{"data": ROWS} | arguments)
    assert not list(tmp_path.iterdir())


def read(data):
    with call(data=data) as settings:
        files = files_of("data.train_files", settings.data)
        return [(row.prompt, row.answer) for row in read_rows(files, "rl")], files.digest


def test_every_form_of_data_gives_the_rows_of_a_file(tmp_path):
    expected, _ = read(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    dataset = datasets.Dataset.from_list(ROWS)
    frame = pandas.read_parquet(tiny.write_parquet(tmp_path / "rows.parquet", ROWS))  # its lists are NumPy's arrays
    for data in (ROWS, iter(ROWS), dataset, dataset.to_iterable_dataset(), frame, pyarrow.Table.from_pylist(ROWS)):
        assert read(data)[0] == expected
    assert read(dataset.select([3, 1]))[0] == [expected[3], expected[1]]
    assert read(dataset.with_transform(lambda rows: rows | {"answer": ["x"] * len(rows["answer"])}))[0][0][1] == "x"
    gaps = pandas.DataFrame({"prompt": ["a", "b"], "answer": pandas.array([4, None], "Int64")})
    assert read(gaps)[0] == [("a", "4"), ("b", None)]


def test_the_digest_follows_the_values():
    values = [1, "1", 1.0, True, None, [1], (1,), {"a": 1}, {1: "a"}, {"1": "a"}, b"1", datetime.date(2020, 1, 1)]
    digests = [read([{"prompt": "a", "x": value}])[1] for value in values]
    assert len(set(digests)) == len(values) and read([{"prompt": "a", "x": np.array([1])}])[1] == digests[5]


def test_rows_are_held_out_and_cached_as_those_of_a_file_are(model, tmp_path):
    def splits(data):
        overrides = {"model.path": model(), "data.val_share": 0.4, "rollout.max_new_tokens": 4}
        with call(overrides, data=data, reward="exact_match") as settings:
            inputs = read_inputs(settings)
        return [[prompt.row.answer for prompt in rows] for rows in (inputs.train, inputs.val)]

    assert splits(ROWS) == splits(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))
    assert splits([row | {"answer": "x"} for row in ROWS])[0][0] == "x"


def test_closures_of_every_form_score_in_the_reward_processes():
    bonus = 0.5

    async def judge(solution_str, **_):
        return len(solution_str) + bonus

    def batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
        return [scale * len(solution_strs)] * len(solution_strs)

    functions = [lambda solution_str, **_: bonus, lambda completions, **_: [len(text) for text in completions]]
    functions += [judge, functools.partial(batch, scale=3), "exact_match"]
    overrides = {"reward.processes": 1, "reward.functions.judge.weight": 0.25}
    with call(overrides, reward=functions) as settings, RewardFunctions(settings.reward) as rewards:
        rewards.start(settings.reward.terms)
        scoring = Scoring(rewards)
        scoring.add(0, [RewardCall("here", "source", "ab", "ab", {}, prompt="p")])
        scoring.finish()
        scores = {name: outcome.score for name, (outcome,) in scoring.outcomes().items()}
    assert scores == {"lambda": 0.5, "lambda_2": 2, "judge": 2.5, "batch": 3, "exact_match": 1}
    assert settings.reward.terms["judge"].weight == 0.25
