"""Environments of TRL's, Gymnasium's and SkyRL-Gym's kinds, each in a process of its own."""

import asyncio
import random
import subprocess
import sys

import hosted_code
import pytest
from hosting import CODE, CONTEXT, named, opened
from transformers.utils import get_json_schema

from framework.agents.interface import Ending, EpisodeBroken, Opening, Step, ToolResult
from framework.errors import InputError
from framework.given import giving


@pytest.fixture(scope="module")
def hosts():
    with opened(environment=f"{CODE}:SEVERAL", tools=named("evaluate"), processes=4) as hosts:
        yield hosts


def play(hosts, name, row, *moves, seed=0, messages=()):
    """Return the answers of one episode. A move is a turn's text, or a method's name and arguments."""

    async def episode():
        async with hosts.lease() as lease:
            answers = [await lease.reset(name=name, row=row, messages=list(messages), seed=seed)]
            answers += [await (lease.step(move) if isinstance(move, str) else lease.call(*move)) for move in moves]
            return [*answers, await lease.finish()]

    return asyncio.run(episode())


def test_kinds_are_known_before_any_episode(hosts):
    counter, guess = hosts.environments["counter"], hosts.environments["guess"]
    assert (counter.takes, counter.gives_reward, guess.takes, guess.schemas) == ("calls", True, "text", [])
    assert [schema["function"]["name"] for schema in counter.schemas] == ["read", "step"]
    assert counter.schemas[1] == get_json_schema(hosted_code.Counter().step)


def test_each_episode_has_a_new_instance_whose_methods_are_tools(hosts, tmp_path):
    for target, score in ((2, 1.0), (3, 0.0)):
        row = {"target": target, "closed": str(closed := tmp_path / str(target))}
        moves = ("step", {"by": 2}), ("step", {"by": "x"}), ("get_reward", {}), ("read", {})
        opening, stepped, wrong, hidden, read, ending = play(hosts, "counter", row, *moves)
        assert (opening, stepped, read) == (Opening(f"Count to {target}."), ToolResult("2"), ToolResult("2"))
        assert wrong.is_error and hidden.is_error and ending.score == score and closed.exists()


@pytest.mark.parametrize("name", ["counter", "guarded"])
def test_the_copy_loads_without_the_users_file_and_without_what_cannot_be_pickled(hosts, name):
    ending = play(hosts, name, {"target": 2, "environment": name}, ("step", {"by": 2}))[-1]
    script = "import pickle, sys; e = pickle.load(sys.stdin.buffer); print(type(e).__name__, vars(e), e.is_done)"
    shown = subprocess.check_output([sys.executable, "-I", "-c", script], input=ending.environment)
    assert shown.decode() == f"{name.title()} {{'count': 2, 'row': {{'target': 2}}}} True\n"


def test_a_text_environment_gets_its_seed_and_columns_and_is_closed(hosts, tmp_path):
    rng = random.Random(7)
    number, row = rng.randrange(10**9), {"closed": str(tmp_path / "closed"), "unused": 1}
    turns = [[{"role": "user", "content": f"Next is {rng.random()}."}] for _ in range(2)]
    assert play(hosts, "guess", row, "1", str(number), seed=7) == [
        Opening(f"Guess {number}.\nYour turn."),
        Step(messages=turns[0], reward=0.0, terminated=False),
        Step(messages=turns[1], reward=1.0, terminated=True),
        Ending(),
    ]
    assert (tmp_path / "closed").exists()
    drawn = asyncio.run(hosts.call("evaluate", {"expression": "random.random()"}, CONTEXT))
    assert float(drawn.text) != rng.random()


@pytest.mark.parametrize(
    ("name", "row", "moves", "words"),
    [
        ("counter", {}, [], "reset of agent.environment=.*KeyError: 'target'"),
        ("counter", {"target": 1, "reward": float("nan")}, [], "get_reward has to be a finite number, and is nan"),
        ("guess", {}, ["'a', None, True, False, {}"], "step has to be a finite number, and is None"),
        ("guess", {}, ["'a', 1, True, {}"], "step has to return"),
        ("guess", {}, ["1 / 0"], "step of agent.environment=.*ZeroDivisionError"),
    ],
)
def test_a_failing_environment_is_closed_and_breaks_its_episode(hosts, tmp_path, name, row, moves, words):
    with pytest.raises(EpisodeBroken, match=f"(?s){words}"):
        play(hosts, name, row | {"closed": str(tmp_path / "closed")}, *moves)
    assert (tmp_path / "closed").exists()


def test_an_unknown_environment_is_bad_input(hosts):
    with pytest.raises(InputError, match="Did you mean guess"):
        play(hosts, "gues", {})


def test_episodes_beyond_the_limit_call_tools_and_keep_their_own_state(hosts):
    async def episode(number):
        async with hosts.lease() as lease:
            await lease.reset(name="counter", row={"target": 2 * number}, messages=[], seed=0)
            await hosts.call("evaluate", {"expression": "1"}, CONTEXT)
            await asyncio.gather(*(lease.call("step", {"by": number}) for _ in range(2)))
            return (await lease.finish()).score

    async def episodes():
        return await asyncio.wait_for(asyncio.gather(*map(episode, range(64))), 120)

    assert asyncio.run(episodes()) == [1.0] * 64


def test_a_class_from_a_notebook():
    class Echo:
        async def reset(self, word, seed):
            self.word = word * seed

        def say(self) -> str:
            return self.word

    with giving({"python:Echo": Echo}), opened(environment="python:Echo") as hosts:
        assert not hosts.environments[""].gives_reward
        opening, said, ending = play(hosts, "", {"word": "ho", "other": 1}, ("say", {}), seed=2)
    assert (opening, said, ending.score) == (Opening(), ToolResult("hoho"), None)


@pytest.mark.slow
def test_skyrl_gyms_environment_is_made_from_the_row(tmp_path):
    pytest.importorskip("skyrl_gym")
    (tmp_path / "sky.py").write_text(
        "import skyrl_gym\ndef make(row):\n    return skyrl_gym.make(row['env_class'], env_config={}, extras=row)\n"
    )
    row = {"env_class": "gsm8k_multi_turn", "reward_spec": {"ground_truth": "42"}, "max_turns": 3}
    messages = [{"role": "user", "content": "6 times 7?"}]
    with opened(environment=f"{tmp_path}/sky.py:make") as hosts:
        opening, wrong, right, _ = play(hosts, "", row, "No idea.", "#### 42", messages=messages)
    assert opening == Opening(messages=messages)
    assert (wrong.reward, wrong.terminated, wrong.messages[0]["role"]) == (0.0, False, "user")
    assert (right.reward, right.terminated, right.messages) == (1.0, True, [])
