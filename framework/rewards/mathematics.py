"""Comparing two answers with math-verify, after rewriting the spellings of numbers that it misreads."""

import logging
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

_LONGEST_ANSWER = 500  # in characters, since parsing gets slow on longer ones
_DECIMALS, _PRECISION_DIGITS, _TIMEOUT_S = 6, 15, 5  # math-verify's defaults
_SIGNIFICANT_DIGITS = 5  # this many have to agree, however small a number is
_MOST_DECIMALS = 10_000

_SYMBOLS = str.maketrans({"\u2212": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\uff05": "%"})
_SUPERSCRIPTS = "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "-0123456789")
_SPACE = r"(?:\s|~|\\[,;:! ])"
_SEPARATOR = rf"(?:\{{,\}} ?|,\\! ?|{_SPACE}{{1,2}})"
_GROUPED = re.compile(rf"(?<![\d.^_])\d{{1,3}}(?:{_SEPARATOR}\d{{3}})+(?!\d)")
# Within brackets, and beside a further comma, a comma separates items. The first alternative passes over brackets.
_COMMA_GROUPED = re.compile(
    r"(?:[(\[]|\\\{|\\l(?:angle|brace|brack)).*(?:[)\]]|\\\}|\\r(?:angle|brace|brack))"
    r"|(?<![\w.^,])(?<!\\frac )([1-9]\d{0,2}(?:,\d{3})+)(?!\d|,\S)"
)
_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"
# A font does not change a number, so it is removed there. A bold letter may be a vector, and words in \text may be
# units, so those stay.
_FONT = re.compile(
    rf"(?<![^-=(\[,{{ ])\\(?:(?:mathbf|boldsymbol|bm|pmb)\s*\{{(?=[^}}]*[\d\\])({_BRACED})\}}"
    r"|(?:text(?:bf|it|rm)?|math(?:rm|it|sf))\{((?:[-+\d., %]|\\[%,]|(?<=\d)[eE](?=[-+\d])|\\times|\^\{[-+\d]+\})+)\})"
)
_ABOUT = re.compile(r"^(?:[A-Za-z]\s*)?(?:\\approx|\\simeq|\u2248)(?![a-z])\s*")
_E_NOTATION = re.compile(r"(?<![\w.^])(\d+\.?\d*|\.\d+)(?:[eE]|\\(?:text|mathrm)\{[eE]\})([-+]?\d{1,3})(?![\d.])")
_MAY_BE_EULERS = re.compile(r"(?<![\d.])(?!1e)\d+e[-+][1-9]")  # as in 2e-1
_TIMES_TEN = re.compile(
    rf"(?<![\d.^_/])(\d*\.\d+){_SPACE}*(?:\\times|\\cdot|\*){_SPACE}*10\^\{{\s*([-+]?\d{{1,3}})\s*\}}"
)
_PERCENT = re.compile(rf"{_SPACE}*(?:\\(?:text|mathrm)\{{\s*(?:\\?%|percent)\s*\}}|\\?%|\bpercent\b)")


def same_mathematics(answer: str | None, expected: str) -> bool:
    """Return whether two LaTeX texts are equal. A percentage equals its number, and a hundredth of that."""
    if not answer or answer == expected or len(answer) > _LONGEST_ANSWER:
        return answer == expected
    scales = ("",) if bool(_PERCENT.search(answer)) == bool(_PERCENT.search(expected)) else ("", r"\cdot\frac{1}{100}")
    return any(
        _verified(gold, given)
        for scale in scales
        for gold in _readings(expected, scale)
        for given in _readings(answer, scale)
    )


def _readings(text: str, percent: str) -> list[str]:
    """Return the text's possible readings in plain spelling, with `percent` in place of a percent sign.

    For example, 2e-1 and 1,234 each have two.
    """
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda match: f"^{{{match[0].translate(_LOWERED)}}}", text.translate(_SYMBOLS))
    text = _ABOUT.sub("", _FONT.sub(r"\1\2", _ABOUT.sub("", text)))
    text = re.sub(r"(?<!\d)10\^(?:([-+]?\d+)(?![\d.])|\(([-+]?\d+)\))", r"10^{\1\2}", text)
    text = re.sub(r"(?<=\d)\s+x\s+(?=10\^)", r" \\times ", text)
    text = re.sub(r"(?<=\d)\.(?![\d.])", "", text)
    text = _GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    readings = []
    for spelling in (_COMMA_GROUPED.sub(lambda match: match[1].replace(",", "") if match[1] else match[0], text), text):
        plain = _TIMES_TEN.sub(_written_out, _PERCENT.sub(lambda _: percent, spelling))
        readings += [_E_NOTATION.sub(_written_out, plain), *([plain] if _MAY_BE_EULERS.search(plain) else [])]
    return list(dict.fromkeys(readings))


def _written_out(match: re.Match[str]) -> str:
    """Write a number without its exponent. A product of floats might make 6.02e23 differ from 60.2e22."""
    return f"{Decimal(f'{match[1]}e{match[2]}'):f}"


def _verified(expected: str, answer: str) -> bool:
    """Compare the two as LaTeX only, since math-verify hands plain expressions to SymPy, which evaluates them."""
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print responses that it gives up on
    gold, given = (
        parse(f"$\\boxed{{{text}}}$", [LatexExtractionConfig(boxed_match_priority=0)]) for text in (expected, answer)
    )
    if not verify(gold, given):
        return False
    # math-verify rounds to a fixed number of decimals, at which all tiny numbers are equal.
    try:
        smallest = timeout(_TIMEOUT_S)(lambda: min(_powers_of_ten([*gold, *given]), default=0))()
    # SymPy cannot evaluate it, so it is taken not to be tiny.
    except (TimeoutException, ArithmeticError, TypeError, ValueError):
        return True
    decimals = min(_SIGNIFICANT_DIGITS - 1 - smallest, _MOST_DECIMALS)
    precision = max(_PRECISION_DIGITS, decimals + 3)
    return decimals <= _DECIMALS or verify(gold, given, float_rounding=decimals, numeric_precision=precision)


def _powers_of_ten(expressions: Iterable[Any]) -> Iterator[int]:
    """Yield the order of magnitude of each number in SymPy expressions, sets, relations and matrices."""
    from sympy import Basic, Expr, MatrixBase, log  # type: ignore[import-untyped]

    for expression in expressions:
        if isinstance(expression, MatrixBase):
            yield from _powers_of_ten(expression.flat())
        elif isinstance(expression, Expr) and expression.is_number:
            size = abs(expression.evalf(_SIGNIFICANT_DIGITS, strict=True))
            if size.is_Float and 0 < size < 1:
                yield int(log(size, 10).evalf() // 1)
        elif isinstance(expression, Basic):
            yield from _powers_of_ten(expression.args)
