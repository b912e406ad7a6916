"""What passes between the driver and a reward function's processes, and how they fail."""

import os
import pickle
import signal
import sys
import textwrap
from contextlib import ExitStack, closing

import pytest
from harness import settings_of, wait_for

from framework.errors import InputError, RunError
from framework.masking import remember_secrets
from framework.rewards.processes import RewardCall, RewardFunction, RunProgress
from framework.settings.schema import RewardTerm
from framework.user_code import IMPORTING, UserCode

pytestmark = pytest.mark.long

CALLS = [RewardCall(f"row {n + 1}", "quiz", str(n), n, {}, {"level": n}, [5] * (n + 1), "why") for n in range(4)]


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Start one process for a function, by default `score` in a file of this code."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(code="", function="mine.py:score", kwargs=None, **changes):
            (tmp_path / "mine.py").write_text(textwrap.dedent(code))
            reward = settings_of().reward.model_copy(update={"processes": 1} | changes)
            term = RewardTerm(function=function, kwargs=kwargs or {})
            return stack.enter_context(closing(RewardFunction("reward.function", term, reward)))

        yield start


def outcomes_of(function, calls=CALLS):
    return [outcome for future in function.submit(calls) for outcome in future.result()]


def scores_of(function, calls=CALLS):
    return [outcome.score for outcome in outcomes_of(function, calls)]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_fork_that_leaves_the_function_ends_and_answers_nothing(started, kind):
    code = f"""
    import os, sys
    {kind} score(ground_truth, **_):
        if (pid := os.fork()) == 0:
            return [lambda: 1 / 0, lambda: 99, lambda: sys.exit(7), sys.exit][ground_truth]()
        return 10 * ground_truth + os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    """
    assert scores_of(started(code), CALLS * 2) == [1, 10, 27, 30] * 2


def test_a_reply_to_another_request_is_a_failure(started):
    code = """
    import os, pickle, sys
    def score(ground_truth, **_):
        if ground_truth == 1:
            os.write(int(sys.argv[1]), pickle.dumps((0, [(99.0, {}, None)])))
        return ground_truth
    """
    outcomes = outcomes_of(started(code, on_error="skip"))
    assert [outcome.score for outcome in outcomes] == [0, None, 2, 3]
    assert "answered another request" in outcomes[1].failure.message


def test_sending_to_a_stopped_process_times_out(started):
    function = started("import os\ndef score(**_): return os.getpid()", timeout_s=0.5)
    os.kill(int(scores_of(function)[0]), signal.SIGSTOP)
    with pytest.raises(RunError, match=r"did not return within reward\.timeout_s=0\.5"):
        scores_of(function, [CALLS[0]._replace(solution_str="x" * 4_000_000)])


@pytest.mark.parametrize(
    "holder",
    ["multiprocessing.get_context('fork').Pool(1)", "ctypes.CDLL(None).fork() or time.sleep(60)"],
)
def test_a_crash_is_named_while_a_child_lives_on(started, holder):
    code = f"import ctypes, multiprocessing, os, time\nheld = {holder}\ndef score(**_): os._exit(7)"
    with pytest.raises(RunError, match="died, with status 7"):
        scores_of(started(code, timeout_s=10.0), CALLS[:1])


FLAKY = """
calls = []
{kind} score({arguments}, **_):
    calls.append(1)
    if len(calls) <= 3:
        raise OSError("429")
    return {result}
"""


@pytest.mark.parametrize(
    "form",
    [
        {"kind": "def", "arguments": "solution_str", "result": "len(calls)"},
        {"kind": "async def", "arguments": "completions", "result": "[len(calls)]"},
    ],
)
def test_a_function_that_raises_is_called_again_after_growing_pauses(started, caplog, form):
    function, pauses = started(FLAKY.format(**form), retries=3, retry_pause_s=5.0), []
    function._closed.wait = pauses.append
    assert (scores_of(function, CALLS[:1]), pauses) == ([4], [5, 10, 20])
    assert caplog.text.count("OSError: 429") == 1
    with pytest.raises(RunError, match=r"(?s)failed 3 times on row 1.*429"):
        scores_of(started(FLAKY.format(**form), retries=2, retry_pause_s=0.001), CALLS[:1])


def test_a_bad_result_is_not_retried_and_closing_ends_a_pause(started):
    function = started(
        "def score(ground_truth, **_): return 1 / 0 if ground_truth else 'a'", retries=1, retry_pause_s=1e5
    )
    with pytest.raises(RunError, match="failed on row 1: it returned 'a'"):
        scores_of(function, CALLS[:1])
    (future,) = function.submit(CALLS[1:2])
    wait_for(lambda: function._warnings)
    function.close()
    assert "ending" in str(future.exception())


@pytest.mark.parametrize(
    ("code", "scores"),
    [
        ("def score(completion_ids, **_): return [len(ids) for ids in completion_ids]", [1, 2, 3, 4]),
        ("def score(prompts, level): return level", [0, 1, 2, 3]),
        ("def score(level, **rest): return [n + int(c) for n, c in zip(level, rest['completions'])]", [0, 2, 4, 6]),
        ("def score(completions: list[list[dict]]): return [int(c[0]['content']) for c in completions]", [0, 1, 2, 3]),
        ("def score(trainer_state, **_): return [trainer_state.max_steps] * 4", [9] * 4),
        ("def score(completions, **rest): return [rest['trainer_state'].global_step] * 4", [2] * 4),
        ("def score(completions, **columns): return [1 for _ in zip(*columns.values(), strict=True)]", [1] * 4),
        ("def score(a, b, c, info): return 10 * info['total_steps'] + info['step']", [93] * 4),
        ("def score(solution_strs, extra_infos, **_): return [info['step'] for info in extra_infos]", [3] * 4),
        ("def score(solution_str, trainer_state, **_): return trainer_state.global_step", [2] * 4),
    ],
)
def test_what_each_kind_of_function_is_given(started, code, scores):
    assert scores_of(started(code), [call._replace(progress=RunProgress(3, 2, 9)) for call in CALLS]) == scores


def test_what_trls_loggers_get_becomes_fields(started):
    function = started("""
        def score(completions, log_metric, **rest):
            for text in completions:
                log_metric("acc", int(text))
            rest["log_extra"]("seen", [[0], 1.5, None, "c"])
            return [1, 1, 1, None]
    """)
    function.require_columns(())
    seen = [{"seen": "[0]"}, {"seen": 1.5}, {}, {"seen": "c"}]
    assert [outcome.fields for outcome in outcomes_of(function)] == [{"mean_acc": 1.5} | own for own in seen]


def test_a_secret_is_taken_out_before_a_text_is_cut(started, caplog):
    kwargs = {"api_key": "Qv7" * 12}
    remember_secrets({"kwargs": kwargs})
    code = """
        def score(completions, api_key):
            if len(completions) == 3:
                raise RuntimeError("x" * 268 + api_key)
            return ["x" * 180 + api_key]
    """
    function = started(code, kwargs=kwargs, retries=1, retry_pause_s=0.001)
    for count in (1, 2, 3):
        with pytest.raises(RunError, match=r"x\*\*\*masked") as error:
            scores_of(function, [CALLS[0]._replace(solution_str="y" * 280 + kwargs["api_key"])] * count)
        assert "Qv7" not in str(error.value) + caplog.text
    assert "called again" in caplog.text


def test_a_rows_own_step_column_stays(started):
    function = started("def score(extra_info, **_): return extra_info['step']")
    assert scores_of(function, [CALLS[0]._replace(extra_info={"step": 40})]) == [40]


def test_a_column_that_no_row_has_is_refused(started):
    function = started("def score(completions, levle, scale, unit=1): pass", kwargs={"scale": 2})
    function.require_columns({"levle"})
    with pytest.raises(InputError, match=r"takes levle, but no row has.*Did you mean level"):
        function.require_columns({"level", "prompt"})


@pytest.mark.parametrize(
    ("function", "kwargs", "keeps", "score"),
    [
        ("mine.py:score", {}, False, 0),
        ("mine.py:score", {}, True, 1),
        ("format", {"tags": "think"}, False, 1),
        ("regex", {"pattern": "</think>"}, False, 1),
        ("exact_match", {}, True, 1),
    ],
)
def test_who_sees_special_tokens(started, function, kwargs, keeps, score):
    code = "def score(solution_str, **_): return '<think>' in solution_str"
    call = CALLS[0]._replace(with_special_tokens="<think>0</think>")
    assert scores_of(started(code, function, kwargs, keep_special_tokens=keeps), [call]) == [score]


@pytest.mark.parametrize(("kind", "hints"), [("def", 1), ("async def", 0)])
def test_a_slow_plain_function_gets_one_hint(started, monkeypatch, caplog, kind, hints):
    function = started(f"{kind} score(**_): return 1")
    scores_of(function)
    assert not caplog.text
    monkeypatch.setattr("framework.rewards.processes._SLOW_CALL_S", 0)
    monkeypatch.setattr("framework.rewards.processes._SLOW_TOTAL_S", 0)
    scores_of(function)
    assert caplog.text.count("`async def`, which runs up to reward.concurrency=32") == hints


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judges").mkdir()
    (tmp_path / "judges" / "__init__.py").write_text("from .simple import score")
    (tmp_path / "judges" / "simple.py").write_text("def score(ground_truth, **_): return 2 * ground_truth")
    yield tmp_path / "judges"
    for name in ("judges", "judges.simple"):
        sys.modules.pop(name, None)


def test_a_reward_is_found_in_a_module(started, package):
    assert scores_of(started(function="judges.simple:score")) == [0, 2, 4, 6]
    for function, complaint in (("judges:other", "module has no function other"), ("jduges:a", "No module named")):
        with pytest.raises(InputError, match=complaint):
            started(function=function)


def test_other_code_is_found_in_a_module_also_by_a_worker(package, monkeypatch):
    code = UserCode("algorithm.loss", "judges:score")
    assert code.file == package / "simple.py"  # whose content identifies a transform
    del sys.modules["judges"]
    monkeypatch.chdir(package)
    assert pickle.loads(pickle.dumps(code)).call(ground_truth=4) == 8
    for setting, complaint in (("judges:a", "has no function a"), ("jduges:a", "No module"), ("judges", "neither")):
        with pytest.raises(InputError, match=complaint):
            UserCode("algorithm.loss", setting)


UNGUARDED = """
from framework.user_code import UserCode
def score(**_): return 1
UserCode("run.callbacks", __file__ + ":score")
"""


def test_a_file_that_starts_a_run_when_imported_is_told_to_guard_it(started):
    with pytest.raises(InputError, match=r'Importing reward\.function=mine\.py:score .*__name__ == "__main__"'):
        started(UNGUARDED)
    with pytest.raises(InputError, match=r'Importing data\.transform=mine\.py:score .*__name__ == "__main__"'):
        UserCode("data.transform", "mine.py:score")
    assert IMPORTING not in os.environ
