"""Finding the answer in a response."""

import re
from decimal import Decimal

# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?:[eE]|\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^(?P<brace>\{)?)(?P<exponent>[-+]?\d{1,3})(?!\d)(?(brace)\}))?"
)
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[, ]|[\u00a0\u2009\u202f]) ?(?=\d{3}(?!\d))")
# After ####, as in "#### 2. Add them up" with more lines below.
_NUMBERED_HEADING = re.compile(r"[ *]*\d+[.):]\** +\S.*\n\s*\S")
_ANSWER_AFTER_MARK = re.compile(
    r"(?i)[\s*]*(?:(?:the )?(?:final )?answer\b(?! (?!is\b)[a-z])|(?:\\boxed\{|\\?[$(\[]|[-\u2212.])*\d)"
)
# "Answer:" with any emphasis, or a heading or an emphasised line that says only that.
_ANSWER_LABEL = re.compile(
    r"(?im)answer[\s*_}]*[:\uff1a](?: *\})?|^[ \t]*[#*_][#*_ ]*(?:final )?answer[*_ \t\r]*$",
)
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{3,} [A-Za-z]")
_DECORATION = re.compile(r"^(?:[\s*_`$]|\\[(\[])+|(?:[\s*_`.]|(?<!\\)\$|\\[)\]])+$|(?<=\S)\*\*(?=\s)")


def _value(match: re.Match[str]) -> Decimal:
    return Decimal(f"{'-' if match['sign'] else ''}{match['digits'].replace(',', '')}e{match['exponent'] or 0}")


def numbers(text: str) -> list[Decimal]:
    return [_value(match) for match in _NUMBER.finditer(_GROUP_SEPARATOR.sub(",", text))]


def plain_number(text: str) -> Decimal | None:
    """Return the number if the text is nothing else. The last one in 1/2 would make wrong responses right."""
    match = _NUMBER.fullmatch(_GROUP_SEPARATOR.sub(",", text))
    return _value(match) if match else None


def marked_number(text: str) -> Decimal | None:
    """Return the number that the last `####` marks, or else the last number. A Markdown heading marks nothing."""
    tails = text.split("####")[1:]
    marked = [tail for tail in tails if _ANSWER_AFTER_MARK.match(tail) and not _NUMBERED_HEADING.match(tail)]
    last_line = [tail for tail in tails[-1:] if "\n" not in tail.strip()]
    for tail in [*reversed(marked), *last_line]:
        if found := numbers(tail if _NUMBER.match(tail.lstrip()) else last_boxed(tail) or tail):
            return found[0]
    return next(reversed(numbers(text)), None)


def strictly_marked_number(text: str) -> Decimal | None:
    """Return the number that directly follows the last `####` that has one."""
    for tail in reversed(text.split("####")[1:]):
        if _NUMBER.match(tail.lstrip(" ")) and not _NUMBERED_HEADING.match(tail):
            return numbers(tail)[0]
    return None


def last_boxed(text: str) -> str | None:
    """Return what the last box holds, if it is closed."""
    start, depth = max((match.end() for match in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)), default=0), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def labelled_answer(text: str) -> str | None:
    """Return what stands after or under the last `Answer:` label, or else in the last box."""
    for rest in reversed(_ANSWER_LABEL.split(text)[1:]):
        lines = [_undecorated(line) for line in rest.split("\n")]
        line = next(filter(None, lines), "")
        box = last_boxed(lines[0] if re.search(r"\d", lines[0]) else rest)
        if not lines[0] and _WORD.search(line):  # a sentence under a heading says less than a box above it
            box = box or last_boxed(text)
        if box or line:
            return box or line
    return last_boxed(text)


def _undecorated(line: str) -> str:
    """Remove Markdown's emphasis, LaTeX's delimiters and a full stop. A leading point belongs to the number."""
    return _DECORATION.sub("", line)
