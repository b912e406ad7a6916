"""The built-in reward functions."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from framework.rewards.answers import (
    labelled_answer,
    last_boxed,
    marked_number,
    numbers,
    plain_number,
    strictly_marked_number,
)
from framework.rewards.mathematics import same_mathematics

Result = dict[str, Any]

_TAIL_CHARACTERS = 300  # verl looks for the answer in this many final characters
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_LIST_ITEM = re.compile(rf"{_QUOTED}|-?\d[\d.]*(?:e[-+]?\d+)?")
_WRITTEN_LIST = re.compile(rf"\s*\[\s*(?:(?:{_LIST_ITEM.pattern})(?:\s*,\s*|\s+|(?=\])))+\]\s*")


def _alternatives(ground_truth: Any, has_intervals: bool = True) -> Sequence[Any]:
    """Return the answers that count as right: the items of a list, or the one answer.

    A CSV cell holds a list as JSON, Python or NumPy writes it. One without quotes, such as [1, 2], may be an interval.
    """
    if isinstance(ground_truth, str) and _WRITTEN_LIST.fullmatch(ground_truth):
        with suppress(SyntaxError, ValueError):
            items = [ast.literal_eval(item) for item in _LIST_ITEM.findall(ground_truth)]
            if all(str(item).strip() for item in items) and (not has_intervals or str in map(type, items)):
                return items
    return ground_truth if isinstance(ground_truth, list | tuple) and ground_truth else [ground_truth]


def _expected_number(answer: Any) -> Decimal:
    if type(answer) is int or (type(answer) is float and math.isfinite(answer)):
        return Decimal(str(answer))
    text = answer.rpartition("####")[2].strip().rstrip(".") if isinstance(answer, str) else ""
    if (number := plain_number(re.sub(r"^\$(.*)\$$", r"\1", text))) is None:
        raise ValueError(
            f"the row's answer, {str(answer)[-80:]!r}, is not a plain number, alone or after ####. "
            "Check data.columns.answer, or give a function of your own."
        )
    return number


def _text(answer: Any) -> str:
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        raise ValueError(
            f"the row's answer is {answer!r:.80}, not a text, a number or a list of them. Check data.columns.answer."
        )
    return str(answer).strip()


def _result(is_right: bool, answer: str | None) -> Result:
    return {"score": float(is_right), "acc": is_right, "pred": answer or ""}


def _judge_number(answer: Decimal | None, ground_truth: Any) -> Result:
    expected = [_expected_number(one) for one in _alternatives(ground_truth, has_intervals=False)]
    return _result(answer in expected, None if answer is None else f"{answer.normalize():f}")


def _judge_mathematics(answer: str | None, ground_truth: Any) -> Result:
    texts = [_text(one) for one in _alternatives(ground_truth)]
    expected = [last_boxed(text) or re.sub(r"(?<!\\)\$|^\\[(\[]|\\[)\]]$", "", text) for text in texts]
    return _result(answer == ground_truth or any(same_mathematics(answer, one) for one in expected), answer)


def gsm8k(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score 1 if the number that `####` marks, or else the last number, is the row's answer."""
    return _judge_number(marked_number(solution_str), ground_truth)


def gsm8k_strict(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score 1 if the number directly after a `####` near the end is the row's answer."""
    return _judge_number(strictly_marked_number(solution_str[-_TAIL_CHARACTERS:]), ground_truth)


def final_number(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score 1 if the response was not cut off and its last number is the row's answer."""
    answer = next(reversed(numbers(solution_str)), None) if extra_info["finish_reason"] != "length" else None
    return _judge_number(answer, ground_truth)


def boxed_math(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score 1 if the last box is mathematically equal to the row's answer, or to the last box in that answer."""
    return _judge_mathematics(last_boxed(solution_str), ground_truth)


def dapo(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score 1 or -1, by the last `Answer:` label near the end, or else by a box there."""
    result = _judge_mathematics(labelled_answer(solution_str[-_TAIL_CHARACTERS:]), ground_truth)
    return result | {"score": 2 * result["score"] - 1}


def exact_match(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], ignore_case: bool = False
) -> Result:
    """Score 1 if the response equals the row's answer, ignoring the white space around it."""
    fold = str.casefold if ignore_case else str
    answers = [fold(_text(one)) for one in _alternatives(ground_truth)]
    answers += [fold(ground_truth.strip())] if isinstance(ground_truth, str) else []  # a written list matches itself
    return _result(fold(solution_str.strip()) in answers, fold(solution_str.strip()))


def regex(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], pattern: str) -> Result:
    """Score 1 if the pattern is found. If it has a group, that group's last match has to equal the row's answer.

    If the response alone has no match, a match may begin in the prefill or at a tag that the prompt has opened.
    """
    compiled = re.compile(pattern, re.DOTALL)
    opened = re.search(r"<[\w:-]+>\s*\Z", extra_info.get("prompt_end", ""))
    given = (opened[0] if opened else "") + extra_info.get("prefill", "")
    matches = list(compiled.finditer(solution_str))
    matches = matches or [match for match in compiled.finditer(given + solution_str) if match.end() > len(given)]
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
    """Score 1 if the assistant's turn consists of these elements, each once and in this order."""
    marks = [f"<{slash}{tag}>" for tag in ([tags] if isinstance(tags, str) else tags) for slash in ("", "/")]
    if not marks:
        raise ValueError("tags is empty. Name at least one, such as [think,answer].")
    any_mark = re.compile(f"({'|'.join(map(re.escape, marks))})")

    def is_well_formed(turn: str) -> bool:
        pieces = any_mark.split(turn)
        return pieces[1::2] == marks and not "".join(pieces[::4]).strip()

    prefill, begun = extra_info.get("prefill", ""), _begun_in(extra_info.get("prompt_end", ""), marks, any_mark)
    turn = prefill + solution_str
    if begun.rstrip().endswith(tuple(marks[::2])):
        return float(is_well_formed(begun + turn))
    # The model is not to blame for words that the prefill has before the first tag.
    first = any_mark.search(turn)
    own = turn[min(first.start(), len(prefill)) :] if first else turn
    return float(is_well_formed(own) or is_well_formed(begun + turn))


def _begun_in(prompt_end: str, marks: list[str], any_mark: re.Pattern[str]) -> str:
    """Return the unfinished elements with which a prompt ends. A tag that it only mentions begins nothing."""
    before, mark, after = prompt_end.rpartition(marks[0])
    words = any_mark.sub("", after).strip()
    # A prompt of plain text, or one that is in the template's form already, may go on after the tag.
    goes_on = "<" not in words and re.search(r"(?i)(?:[\n>]|assistant:) *\Z", before)
    return mark + after if mark and marks[-1] not in after and (not words or goes_on) else ""


def length(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], target_tokens: int
) -> float:
    """Score 1 at the target length, falling linearly to 0 at no tokens and at twice the target."""
    return max(1 - abs(extra_info["response_tokens"] - target_tokens) / target_tokens, 0.0)


def function_for(data_source: str) -> Callable[..., Result] | None:
    return next((function for pattern, function in _SOURCES.items() if re.fullmatch(pattern, data_source)), None)


def by_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> Result:
    """Score with the built-in that corresponds to verl's default reward for this data source."""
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
# These built-ins see special tokens, and get `prompt_end` and `prefill` in their extra_info.
READING_TAGS = ("format", "regex", "code")
