"""The built-in reward functions. Reward processes load this file by path, so it imports nothing of ours."""

import math
import re
from decimal import Decimal
from typing import Any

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


def gsm8k(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> float:
    """1 if the response's answer equals the row's as a number."""
    return float(_answer(solution_str) == _expected(ground_truth))


def final_number(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> float:
    """1 if the response was not cut off and its last number is the row's answer."""
    is_right = _numbers(solution_str)[-1:] == [_expected(ground_truth)]
    return float(is_right and extra_info["finish_reason"] != "length")


BUILT_IN = {"gsm8k": gsm8k, "final_number": final_number}
