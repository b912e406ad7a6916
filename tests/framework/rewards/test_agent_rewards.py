"""What a reward function of TRL's kind gets of an agent's episode."""

import pickle
from contextlib import closing
from types import SimpleNamespace

from harness import settings_of

from framework.rewards.processes import RewardCall, RewardFunction
from framework.settings.schema import RewardTerm

MESSAGES = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}]
CALL = RewardCall("row 1", "quiz", "ab", None, {}, prompt="why", messages=MESSAGES)
UNLOADABLE = b"cno_such_module\nGame\n."


def outcomes_of(tmp_path, code, *groups):
    (tmp_path / "mine.py").write_text(code)
    reward = settings_of().reward.model_copy(update={"processes": 1, "on_error": "skip"})
    with closing(RewardFunction("reward.function", RewardTerm(function=f"{tmp_path}/mine.py:score"), reward)) as own:
        return [outcome for calls in groups for future in own.submit(calls) for outcome in future.result()]


def test_the_completion_is_the_messages_and_an_unread_environment_is_not_loaded(tmp_path):
    code = "def score(completions, **more): return [{'score': 'environments' in more, 'got': str(completions[0])}]"
    calls = [CALL._replace(environment=UNLOADABLE)], [CALL._replace(messages=None)]
    assert [outcome[:2] for outcome in outcomes_of(tmp_path, code, *calls)] == [
        (1, {"got": str(MESSAGES)}),
        (0, {"got": "ab"}),
    ]


def test_a_function_gets_the_environments_or_the_reason_why_not(tmp_path):
    code = "def score(environments, **_): return [one.points for one in environments]"
    played = [CALL._replace(environment=pickle.dumps(SimpleNamespace(points=points))) for points in (3, 4)]
    first, second, broken, missing = outcomes_of(
        tmp_path, code, played, [CALL._replace(environment=UNLOADABLE)], [CALL]
    )
    assert (first.score, second.score) == (3, 4)
    assert "cannot be unpickled" in broken.failure.message and "no_such_module" in broken.failure.message
    assert "have no environment" in missing.failure.message
