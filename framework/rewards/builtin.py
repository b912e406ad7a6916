"""The built-in reward functions. Reward processes load this file by path, so it imports nothing of ours."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

Result = dict[str, Any]

_LONGEST_ANSWER = 500  # in characters; parsing takes ever longer

# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.finditer(text.replace("{,}", ","))
    return [Decimal(("-" if match["sign"] else "") + match["digits"].replace(",", "")) for match in found]


def _answer(text: str) -> Decimal | None:
    """The first number after the last `####`; without that mark, the last number."""
    _, mark, tail = text.rpartition("####")
    numbers = _numbers(tail)
    return numbers[0 if mark else -1] if numbers else None


def _expected(ground_truth: Any) -> Decimal:
    if type(ground_truth) in (int, float) and math.isfinite(ground_truth):
        return Decimal(str(ground_truth))
    # Nothing but a number: the last one in 1/2 or \sqrt{2} would make wrong responses right.
    text = ground_truth.rpartition("####")[2].strip().rstrip(".") if isinstance(ground_truth, str) else ""
    if not _NUMBER.fullmatch(text.replace("{,}", ",")):
        raise ValueError(
            f"the row's answer, {str(ground_truth)[-80:]!r}, is not a plain number, alone or after ####. "
            "Check data.columns.answer, or give a function of your own."
        )
    return _numbers(text)[0]


def _result(is_right: bool, answer: object) -> Result:
    text = "" if answer is None else f"{answer.normalize():f}" if isinstance(answer, Decimal) else str(answer)
    return {"score": float(is_right), "acc": is_right, "pred": text}


def _text(ground_truth: Any) -> str:
    if not isinstance(ground_truth, str | int | float) or not str(ground_truth).strip():
        raise ValueError(
            f"the row's answer is {ground_truth!r:.80}, not a text or a number. Check data.columns.answer."
        )
    return str(ground_truth).strip()


def _last_boxed(text: str) -> str | None:
    """What the last box holds, if it is closed."""
    start, depth = max((match.end() for match in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)), default=0), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def _same_mathematics(answer: str | None, expected: str) -> bool:
    """Only as LaTeX: math-verify hands plain expressions to SymPy's parser, which evaluates them."""
    if not answer or answer == expected or len(answer) > _LONGEST_ANSWER:
        return answer == expected
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print responses that it gives up on
    gold, given = (
        parse(f"$\\boxed{{{text}}}$", [LatexExtractionConfig(boxed_match_priority=0)]) for text in (expected, answer)
    )
    return verify(gold, given)


def gsm8k(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """1 if the response's answer equals the row's as a number."""
    return _result((answer := _answer(solution_str)) == _expected(ground_truth), answer)


def gsm8k_strict(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """The same, of the number that directly follows the last `####` that has one, in the last 300 characters."""
    marked = [tail for tail in solution_str[-300:].split("####")[1:] if _NUMBER.match(tail.lstrip(" "))]
    return gsm8k(data_source, f"####{marked[-1]}" if marked else "", ground_truth, extra_info)


def final_number(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """1 if the response was not cut off and its last number is the row's answer."""
    answer = next(reversed(_numbers(solution_str)), None) if extra_info["finish_reason"] != "length" else None
    return _result(answer == _expected(ground_truth), answer)


def boxed_math(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """1 if the last box equals the row's answer, or that one's last box, as mathematics."""
    expected, answer = _text(ground_truth), _last_boxed(solution_str)
    return _result(_same_mathematics(answer, _last_boxed(expected) or expected.strip("$")), answer)


def dapo(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """1 or -1, by the last `Answer:` line of the last 300 characters, or else by a box there."""
    lines = re.findall(r"(?i)answer\s*:\s*(.+)", tail := solution_str[-300:])
    answer = _last_boxed(lines[-1]) or lines[-1].strip(" \t\r*$.") if lines else _last_boxed(tail)
    result = _result(_same_mathematics(answer, _text(ground_truth)), answer)
    return result | {"score": 2 * result["score"] - 1}


def exact_match(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], ignore_case: bool = False
) -> Result:
    """1 if the response is the answer, or one of a list of them, but for the space around it."""
    fold = str.casefold if ignore_case else str
    answers = [fold(_text(one)) for one in (ground_truth if isinstance(ground_truth, list) else [ground_truth])]
    return _result(fold(solution_str.strip()) in answers, fold(solution_str.strip()))


def regex(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], pattern: str) -> Result:
    """1 if the pattern is found. If it has a group, what that holds in the last match has to be the answer."""
    compiled = re.compile(pattern, re.DOTALL)
    matches = list(compiled.finditer(solution_str))
    if not compiled.groups:
        return {"score": float(bool(matches))}
    return exact_match(data_source, matches[-1][1] or "" if matches else "", ground_truth, extra_info)


def tag_format(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    tags: Sequence[str] = ("think", "answer"),
) -> float:
    """1 if the response consists of these elements, each once and in this order."""
    marks = [f"<{slash}{tag}>" for tag in ([tags] if isinstance(tags, str) else tags) for slash in ("", "/")]
    pieces = re.split(f"({'|'.join(map(re.escape, marks))})", solution_str)
    return float(pieces[1::2] == marks and not "".join(pieces[::4]).strip())


def length(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], target_tokens: int
) -> float:
    """1 at the target, falling evenly to 0 at no tokens and at twice as many."""
    return max(1 - abs(extra_info["response_tokens"] - target_tokens) / target_tokens, 0.0)


def function_for(data_source: str) -> Callable[..., Result] | None:
    return next((function for pattern, function in _SOURCES.items() if re.fullmatch(pattern, data_source)), None)


def by_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """The built-in that does the job of verl's for this data source."""
    if (function := function_for(data_source)) is None:
        raise ValueError(
            f"no built-in goes with its data_source, {data_source!r}. "
            "Set reward.function (such as gsm8k, or file.py:name) or reward.model.path."
        )
    return function(data_source, solution_str, ground_truth, extra_info)


_SOURCES = {
    "openai/gsm8k": gsm8k_strict,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|simplerl/math500|numina_.*": boxed_math,
    "math_dapo|math|math_dapo_reasoning|aime.*": dapo,
}
BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (gsm8k, gsm8k_strict, final_number, dapo, exact_match, regex, length, by_source)
}
BUILT_IN |= {"math": boxed_math, "format": tag_format}
