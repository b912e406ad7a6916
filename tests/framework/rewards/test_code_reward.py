"""The reward `code`: which code it takes, which tests it reads, and what passes them."""

import asyncio
import json
import random
import shutil
from contextlib import closing

import pytest
from harness import settings_of
from sandboxes import needs_sandbox

from framework.data.rows import Row
from framework.errors import InputError
from framework.rewards import execution
from framework.rewards.execution import code, last_code_block
from framework.rewards.processes import RewardCall, RewardFunction
from framework.settings.schema import RewardTerm
from trainer.commands.doctor import run_checks
from trainer.startup.splits import require_answer

ADD, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
READS = "a, b = map(int, open(0).read().split())\nprint(add(a, b), ' ')"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
PAIRS = {"inputs": ["2 2\n", ["1", "2"]], "outputs": ["4\n", ["3"]], "fn_name": None}
CASE = (
    "import unittest\nclass T(unittest.TestCase):\n def test_it(self): self.assertEqual(add(1, 2), 3)\nunittest.main()"
)


def fenced(solution):
    return f"Here:\n```python\n{solution}\n```\nDone."


def scored(response, tests=ASSERTS[1:], info=None, **options):
    return asyncio.run(code("", response, tests, info or {}, options))


def started(kwargs=None, **changes):
    reward = settings_of().reward.model_copy(update={"processes": 1} | changes)
    return closing(RewardFunction("reward.function", RewardTerm(function="code", kwargs=kwargs or {}), reward))


@needs_sandbox
@pytest.mark.parametrize(
    ("tests", "columns", "ending", "wrong_share"),
    [
        (ASSERTS, {}, "if __name__ == '__main__': input()", 0.5),
        ("\r\n".join(ASSERTS), {}, "", 0.5),
        (str(ASSERTS), {}, "", 0.5),
        (
            ["assert add(one, 2) == math.floor(3.5)"],
            {"test_imports": ["import math"], "test_setup_code": "one = 1"},
            "",
            0,
        ),
        (CHECK, {"Entry_Point": " add "}, "", 0),
        ({"test": CHECK, "entry_point": "add"}, {}, "", 0),
        (CHECK + "if __name__ == '__main__': check(add)", {}, "", 0),
        ("from solution import add\ndef test_add(): assert add(1, 2) == 3", {}, "", 0),
        ("class TestAdd:\n def test_it(self): assert add(1, 2) == 3", {}, "", 0),
        (CASE, {}, "", 0),
        (json.dumps(PAIRS), {}, READS, 0.5),
        ([{"input": "2 2", "output": "4.0000001"}, {"input": "1 2", "output": "3"}], {}, READS, 0.5),
        ({"inputs": [[2, 2], [1, 2]], "outputs": [[4], 3], "fn_name": "add"}, {}, "print('noise')", 0.5),
        (
            {"inputs": ["2\n2", "1\n2"], "outputs": ["4", "3"], "fn_name": "plus"},
            {},
            "class Solution:\n def plus(self, a: Optional[int], b): return add(a, b)",
            0.5,
        ),
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(tests, columns, ending, wrong_share):
    right, wrong = (scored(fenced(f"{solution}\n{ending}"), tests, columns) for solution in (ADD, WRONG))
    assert (right["score"], right["passed_share"], wrong["score"], wrong["passed_share"]) == (1, 1, 0, wrong_share)


@needs_sandbox
@pytest.mark.parametrize(
    "solution",
    [
        "import sys; sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import os\nfor fd in (1, 3): os.write(fd, b'0' * 32 + b'null')\nos._exit(0)",
        "import builtins; builtins.exec = lambda *_: None",
        "import os; os.killpg(0, 9)",
    ],
)
def test_ending_early_passes_nothing(solution):
    assert scored(fenced(solution))["score"] == 0


@needs_sandbox
def test_expected_outputs_stay_outside_the_sandbox(monkeypatch):
    sent, real = [], execution.run_python
    monkeypatch.setattr(execution, "run_python", lambda *args, **more: sent.append((args, more)) or real(*args, **more))
    for function in (None, "add"):
        assert scored(fenced(ADD), {"inputs": [[1, 2]], "outputs": ["zebra"], "fn_name": function})["score"] == 0
    assert len(sent) == 2 and "zebra" not in str(sent)


@pytest.mark.parametrize(
    ("text", "block"),
    [
        ("```python\na\n```\n```py\nb\n```\n```output\nc\n```", "b"),
        ("So: ```Python\r\na\r\n```\r\n", "a"),
        ("1. Do this:\n   ```\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("````python\n'''\n```\n'''\n````", "'''\n```\n'''"),
        ("```python\na```", "a"),
        ("```python\na\n```\n```python\ncut off", "a"),
        ("Use `a` or ```b``` here.", ""),
    ],
)
def test_the_last_block_of_python_is_taken(text, block):
    assert last_code_block(text) == block


def test_among_random_blocks_and_prose_the_last_python_is_taken():
    rng = random.Random(0)
    for _ in range(300):
        text, expected = "", ""
        for number in range(rng.randrange(5)):
            fence, language = rng.choice(["```", "````", "~~~"]), rng.choice(["", "python", "bash", "c++"])
            text += rng.choice(["", "See `x`.\n", "So:\n\n"]) + f"{fence}{language}\nx = {number}\n{fence}\n"
            expected = f"x = {number}" if language in ("", "python") else expected
        assert last_code_block(text) == expected


@needs_sandbox
def test_code_counts_only_in_the_last_turn_and_outside_reasoning():
    def turns(*texts):
        return {"messages": [{"role": role, "content": text} for text in texts for role in ("tool", "assistant")]}

    right = fenced(ADD)
    for response, info in [
        (f"<think>{right}</think>No.", {}),
        (f"<think>{right}", {}),
        (right, {"prompt_end": "assistant\n<think>\n"}),
        (f"<|channel|>analysis<|message|>{right}", {}),
        (right, turns(right, "No.")),
    ]:
        assert not scored(response, info=info)["has_code"]
    for response, info in [
        (f"{fenced(WRONG)}</think>{right}", {"prompt_end": "<think>"}),
        (ADD, {"prefill": "```python\n", "finish_reason": "stop"}),
        ("", turns("No.", right)),
    ]:
        assert scored(response, info=info)["score"] == 1


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (None, "data.columns.answer"),
        ("42", "runs no assert"),
        ("def helper(): assert False", "runs no assert"),
        ([], "no tests"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "same length"),
        ('{"inputs": ["1"', "cannot be read as JSON"),
        ("assert add(", "is not Python"),
        (CHECK, "no entry_point"),
        ("def test_it(tmp_path): assert 1", "without pytest"),
        ({"inputs": [[[1], 2]], "outputs": [3]}, "fn_name missing"),
    ],
)
def test_a_row_with_unusable_tests_is_named(answer, said):
    row = Row(place="rows.jsonl, row 3", prompt="p", answer=answer)
    with pytest.raises(InputError, match=f"rows.jsonl, row 3: reward.function=code cannot score it: .*{said}"):
        require_answer(row, settings_of("reward.function=code").reward)


@needs_sandbox
@pytest.mark.slow
def test_tests_have_their_own_time_and_a_dead_sandbox_is_a_failure(tmp_path, monkeypatch):
    (link := tmp_path / "bwrap").symlink_to(shutil.which("bwrap"))
    monkeypatch.setenv("PATH", str(tmp_path))
    solutions = [f"import time; time.sleep(0.1)\n{WRONG}", "import time; time.sleep(60)"]
    calls = [RewardCall("row 1", "", fenced(solution), ASSERTS * 2, {}) for solution in solutions]
    with started({"partial_credit": True, "timeout_s": 2}, timeout_s=0.1, on_error="skip") as function:
        slow, endless = (future.result()[0] for future in function.submit(calls))
        assert (slow.score, slow.fields["acc"], endless.score, endless.fields["timed_out"]) == (0.5, 0, 0, 1)
        link.unlink()
        (dead,) = function.submit(calls[:1])[0].result()
    assert dead.score is None and "bwrap is not on the PATH" in dead.failure.message


def test_without_a_sandbox_the_reward_is_refused_and_the_doctor_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"reward\.function=code: .*bubblewrap"):
        started()
    for overrides, ok in [([], True), (["reward.function=code"], False)]:
        check = next(check for check in run_checks(settings_of(*overrides)) if check.name == "sandbox")
        assert check.ok == ok and "bubblewrap" in check.detail
