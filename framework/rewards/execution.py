"""The reward `code`, which runs a response's code on the row's tests in the sandbox."""

import asyncio
import json
import math
import os
import re
import secrets
import textwrap
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from framework.rewards.code_tests import CallTest, StdinTest, Test, read_tests
from framework.rewards.options import Options
from framework.sandbox import Limit, Limits, SandboxError, require_sandbox, run_python
from framework.settings.types import Count, Seconds

_THREADS = ThreadPoolExecutor(512)  # the driver limits the calls, and none of them may wait for a thread
_START_S = 2.0  # allowed for starting and ending each sandbox
_TOLERANCE = 1e-6
_REASONING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
)
_OPENING_FENCE = re.compile(r"(?m)((?<!`)`{3,}+|^ *~{3,}+)[ \t]*+([\w+#-]*+)[^`\n]*+\n")

# This runs a solution and then a unit test or a call. Only a test that ends normally is followed by the marker.
_RUNNER = """
def run():
    import json, os, sys, types, typing
    job, results = json.load(sys.stdin), open(os.dup(1), "w")
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    module = sys.modules["solution"] = types.ModuleType("solution")
    names, result, execute, leave = vars(module), None, exec, os._exit
    names.update({name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional", "Set", "Tuple")})
    test = compile(job.get("source", ""), "test.py", "exec")
    execute(compile(job["solution"], "solution.py", "exec"), names)
    if "function" in job:
        function = names.get(job["function"]) or getattr(names["Solution"](), job["function"])
        result = function(*job["arguments"])
    names["__name__"] = "__main__"
    execute(test, names)
    results.write(job["marker"] + json.dumps(result, default=lambda value: value.tolist()))
    results.flush()
    leave(0)
run()
"""


class CodeOptions(Options):
    partial_credit: bool = False
    timeout_s: Seconds = 10.0  # for each test, as are the other limits
    memory_mib: Count = 1024
    processes: Count = 64
    output_kib: Count = 1024

    @property
    def limits(self) -> Limits:
        return Limits(**self.model_dump(exclude={"partial_credit"}))

    def checked(self) -> "CodeOptions":
        try:
            require_sandbox(self.limits)
        except SandboxError as error:
            raise ValueError(str(error)) from None
        return self

    def most_calls(self, concurrency: int) -> int:
        """Allow one call for each core, since tests that wait for a core would run out of time."""
        return min(concurrency, len(os.sched_getaffinity(0)))

    def own_time_s(self, answer: Any, columns: Mapping[str, Any]) -> float:
        with suppress(ValueError):  # the call itself reports unusable tests
            return len(read_tests(answer, columns)) * (self.timeout_s + _START_S)
        return 0.0


async def code(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """Score 1 if the response's last block of code passes all of the row's tests."""
    own, tests = CodeOptions(**options), read_tests(ground_truth, extra_info)
    solution = last_code_block(
        _final_text(solution_str, extra_info), may_be_open=extra_info.get("finish_reason") == "stop"
    )
    passed, limit = 0, None
    for test in tests if solution else []:
        passes, limit = await asyncio.get_running_loop().run_in_executor(_THREADS, _run, solution, test, own.limits)
        passed += passes
        if limit == "time":  # an endless loop would otherwise use up the time of every test
            break
    share, is_right = passed / len(tests), passed == len(tests)
    fields = {"acc": is_right, "passed_share": share, "has_code": bool(solution), "timed_out": limit == "time"}
    return {"score": share if own.partial_credit else float(is_right)} | fields


def _final_text(response: str, info: Mapping[str, Any]) -> str:
    """Return the model's last turn without its reasoning, which the prompt may have opened."""
    text, prompt_end = info.get("prefill", "") + response, info.get("prompt_end", "").rstrip()
    if info.get("messages") is not None:
        turns = [message.get("content") or "" for message in info["messages"] if message["role"] == "assistant"]
        text, prompt_end = turns[-1] if turns else "", ""
    for opening, closing in _REASONING:
        if prompt_end.endswith(opening) and closing not in text:
            return ""
        text = text.rpartition(closing)[2].partition(opening)[0]
    return text


def last_code_block(text: str, *, may_be_open: bool = False) -> str:
    """Return the last fenced block that is marked as Python or not marked at all, or an empty string."""
    found, position = "", 0
    while opening := _OPENING_FENCE.search(text, position):
        fence = opening[1].strip()
        closing = re.compile(rf"(?m)^[ \t]*{fence}+|(?<![`~]){fence}[ \t]*\r?$").search(text, opening.end())
        if (closing or may_be_open) and opening[2].lower() in ("", "py", "py3", "python", "python3"):
            found = text[opening.end() : closing.start() if closing else None]
        position = closing.end() if closing else len(text)
    return textwrap.dedent(found).strip()


def _run(solution: str, test: Test, limits: Limits) -> tuple[bool, Limit | None]:
    """Return whether the test passes, and the limit that ended it. A pair's expected output stays in this process."""
    if isinstance(test, StdinTest):
        finished = run_python(solution, _with_room(limits, test.expected), stdin=test.stdin)
        return not (finished.status or finished.limit) and _same_text(finished.stdout, test.expected), finished.limit
    marker, accepted = secrets.token_hex(16), test.accepted if isinstance(test, CallTest) else [None]
    job = {"function": test.function, "arguments": test.arguments} if isinstance(test, CallTest) else test._asdict()
    stdin = json.dumps(job | {"solution": solution, "marker": marker})
    finished = run_python(_RUNNER, _with_room(limits, json.dumps(accepted)), stdin=stdin)
    if finished.stdout.startswith(marker) and not finished.limit:
        with suppress(ValueError, RecursionError, OverflowError):  # the solution decides what the result is
            result = json.loads(finished.stdout.removeprefix(marker))
            return any(_same_value(result, expected) for expected in accepted), None
    return False, finished.limit


def _with_room(limits: Limits, expected: str) -> Limits:
    return limits._replace(output_kib=limits.output_kib + len(expected.encode(errors="replace")) // 512)


def _same_text(printed: str, expected: str) -> bool:
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return list(map(len, ours)) == list(map(len, theirs)) and all(map(_same_word, printed.split(), expected.split()))


def _same_word(printed: str, expected: str) -> bool:
    if printed != expected and re.fullmatch(r"-?\d+\.\d+", expected):
        with suppress(ValueError):
            return _same_value(float(printed), float(expected))
    return printed == expected


def _same_value(result: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_same_value, result, expected))
    return result == expected
