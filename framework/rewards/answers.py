"""Finding the answer in a response."""

import re
from decimal import Decimal

_MOST_MARKS = 50  # only the last so many #### are read, since a response may repeat them endlessly

# A minus is a sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?:[eE]|\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^(?P<brace>\{)?)(?P<exponent>[-+]?\d{1,3})(?!\d)(?(brace)\}))?"
)
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[, ]|[\u00a0\u2009\u202f]) ?(?=\d{3}(?!\d))")

# These patterns read what follows a ####.
_MARK = re.compile(r"#{4,}")
_BEFORE_NUMBER = r"(?:[\s*]|\\boxed\{|\\?[$(\[]|[-\u2212.])*"
_MARKED_LABEL = re.compile(r"(?i)\W*(?:\d\d?[.)]\W+)?(?:the )?(?:final )?answer\b(?! (?!is\b)[a-z])")
_STEP_NUMBER = re.compile(
    r"[ *(]*(\d+)(?:(?:[.):]|st|nd|rd|th|\ufe0f?\u20e3)\** +(?!(?:That|This|It|I)\b)\S"
    r"|(?:(?:\.\d)+\.?| [-\u2013\u2014])[ *]+[A-Z])"
)
_STEP_TITLE = re.compile(r"(?i)####[ *]*step \d.*")
_CONCLUSION = re.compile(r"(?im)\\boxed|\banswer\b|(?:=|^[^\w\n]*(?:so|thus|therefore)\b).{0,200}\d[^\w\n]*$")
_NEXT_QUESTION = re.compile(r"(?is)\n[^\w\n]*(?:question|problem|q)[ \d]*[:\]].*")  # which a base model may make up
_CIRCUMSTANCE = re.compile(r"\b(?:in|within|after|over|for|from) (?:the |all )?\d+ [a-z]")  # as in "$18 in 3 days"
_ASIDE = re.compile(r"(?im)(?<=\s)\([^()\n]*\)|^[^\w\n]*(?:check|verification|note)\**:.*")

# These patterns match an "Answer:" with any emphasis, or a heading or an emphasised line that says only "Answer".
_ANSWER_LABEL = re.compile(
    r"(?im)(?P<check>\b(?:check|verify|confirm)(?:ing)? \w+ (?:final )?)?answer[\s*_}]*[:\uff1a](?: *\})?"
    r"|^[ \t]*[#*_](?:[^\w\n]|[\d_])*(?:final )?answer[^\w\n]*_*\r?$",
)
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{3,} [A-Za-z]")
_LEAD_IN = re.compile(r"(?:[:=,]|\b(?:is|are|equals|below))$|(?:[A-Za-z']{2,} ){3}")
_SENTENCE = re.compile(r"(?i)^the [a-z ]+? is:? +(.+?)(?:\. +I hope.*)?$")
_EMOJI = r"\u2611\u2705\u2713\u2714\u2728\u2b50\ufe0f\U0001f300-\U0001faff"
_DECORATION = re.compile(
    rf"^\s*(?:```[a-z]+|-{{3,}})\s*$|(?<=\S)\*\*(?=\s)"
    rf"|^(?:[\s*_`${_EMOJI}]|\\[(\[])+|(?:[\s*_`.{_EMOJI}]|(?<!\\)\$|\\[)\]])+$"
)
_BULLET = r"[ \t]*[-+>\u2022] +(?!\\[a-z]|[a-z] ?[-+^])"  # before bare LaTeX or algebra, a dash is a minus
_LIST_BELOW = re.compile(rf"[\s*_]*\n((?:{_BULLET}.*\n?)+)")


def _value(match: re.Match[str]) -> Decimal:
    return Decimal(f"{'-' if match['sign'] else ''}{match['digits'].replace(',', '')}e{match['exponent'] or 0}")


def numbers(text: str) -> list[Decimal]:
    return [_value(match) for match in _NUMBER.finditer(_GROUP_SEPARATOR.sub(",", text))]


def plain_number(text: str) -> Decimal | None:
    """Return the text's value if it is just one number, or None.

    Reading 1/2 as its last number would accept wrong responses.
    """
    match = _NUMBER.fullmatch(_GROUP_SEPARATOR.sub(",", text))
    return _value(match) if match else None


def marked_number(text: str) -> Decimal | None:
    """Return the number that the last `####` marks, or else the last number. A Markdown heading marks nothing."""
    tails = _tails(text)
    for before, tail, after in tails:
        line, _, below = tail.strip().partition("\n")
        if label := _MARKED_LABEL.match(line):
            line = line[label.end() :]
            found = _stated(line, place=0) or _stated(below, place=-1)
        elif re.match(rf"{_BEFORE_NUMBER}\d", line) and not _is_heading(before, tail, after):
            found = numbers(line)
        else:
            continue
        if found:
            return found[0]
    return _under_last_heading(_STEP_TITLE.sub("####", text)) if tails else next(reversed(numbers(text)), None)


def _under_last_heading(text: str) -> Decimal | None:
    """Return the answer where no `####` has a label or a number directly after it, as in "#### Total: 18"."""
    before, tail, _ = _tails(text)[0]
    line, _, below = tail.partition("\n")
    if (boxed := plain_number(last_boxed(tail) or "")) is not None:
        return boxed
    lower = numbers(_ASIDE.sub("", below))
    if numbers(line) and (not lower or re.match(r"\D+:\W*\d", line)) and not _is_heading(before, tail, ""):
        return numbers(line)[0]
    if (alone := plain_number(below.strip().partition("\n")[0].strip(" \r*$").rstrip("."))) is not None:
        return alone
    return next(reversed(lower or numbers(text)), None)


def strictly_marked_number(text: str) -> Decimal | None:
    """Return the number that directly follows the last `####` that has one."""
    for before, tail, after in _tails(text):
        if _NUMBER.match(tail.lstrip(" ")) and not _is_heading(before, tail, after):
            return numbers(tail)[0]
    return None


def _tails(text: str) -> list[tuple[str, str, str]]:
    """Return what is before each `####`, what follows up to the next one, and the rest. The last comes first."""
    marks = list(_MARK.finditer(text))[-_MOST_MARKS:]
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return [(text[: m.start()], text[m.end() : end], text[end:]) for m, end in zip(marks, ends, strict=False)][::-1]


def _is_heading(before: str, tail: str, after: str) -> bool:
    """Return whether a line with a number is a numbered step, or a title above work that has another result."""
    line, _, below = tail.strip().partition("\n")
    step = _STEP_NUMBER.match(line)
    if step and below and Decimal(step[1]) <= max(9, before.count("####") + 1):
        return True
    work = _ASIDE.sub("", _NEXT_QUESTION.sub("", f"\n{below}{after}"))
    if not re.search(r"(?<![\\a-z])[a-z]{2}|^\d\.$", _ASIDE.sub("", line)) or not _CONCLUSION.search(work):
        return False
    results = numbers(work)[-1:]
    return bool(results) and {*results, *numbers(before)[-1:]}.isdisjoint(numbers(line)[:1])


def _stated(text: str, place: int) -> list[Decimal]:
    """Return the boxed number, the one that stands first by itself, the bold one or the one at `place`, if any."""
    if boxed := numbers((last_boxed(text) or "").rpartition("=")[2]):
        return boxed[:1]
    text = _ASIDE.sub("", text) if numbers(_ASIDE.sub("", text)) else text
    opening = next((line for line in text.split("\n") if re.search(r"\w", line)), "")
    if re.match(rf"{_BEFORE_NUMBER}\d(?!\. )", opening) and len(numbers(opening)) == 1:
        return numbers(opening)
    bold = [span for span in text.split("**")[1:-1:2] if not span.endswith(":")]
    found = numbers(" ; ".join(bold)) or numbers(_CIRCUMSTANCE.sub("", text)) or numbers(text)
    return [found[place]] if found else []


def last_boxed(text: str) -> str | None:
    """Return the content of the last LaTeX box, or None if there is none or it is not closed."""
    start, depth = max((match.end() for match in re.finditer(r"\\(?:boxed|fbox)\s*\{", text)), default=0), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : start + brace.start()].strip()
    return None


def labelled_answer(text: str) -> str | None:
    """Return what stands after or under the last `Answer:` label, or else in the last box."""
    end = len(text)
    for label in reversed(list(_ANSWER_LABEL.finditer(text))):
        rest, end = text[label.end() : end], label.start()
        if label["check"] and (box := last_boxed(rest)):  # as in "Check the answer:"
            return box
        if label["check"] and _WORD.search(rest) and not numbers(rest):
            continue
        if listed := _LIST_BELOW.match(rest):
            items = [_undecorated(re.sub(_BULLET, "", item, count=1)) for item in listed[1].splitlines()]
            rest = f"\n{', '.join(filter(None, items))}\n{rest[listed.end() :]}"
        lines = [_undecorated(line) for line in rest.split("\n")]
        line = next(filter(None, lines), "")
        answer = _undecorated(_SENTENCE.sub(r"\1", line))
        if lines[0]:
            goes_on = None if re.search(r"\d", answer) else _LEAD_IN.search(answer)
        else:
            goes_on = _WORD.search(line) or re.search(r":|\S\S ?=|\\begin|\b(?:is|are)$", line)
        box = last_boxed(line) if lines[0] else None
        box = box or last_boxed(rest if goes_on or line.count("{") > line.count("}") else line)
        if not lines[0] and _WORD.search(line):  # a box above a heading is more reliable than a sentence under it
            box = box or last_boxed(text)
        if box or answer:
            return box or answer
    return last_boxed(text)


def _undecorated(line: str) -> str:
    """Remove Markdown, emoji, LaTeX's delimiters and a full stop. A leading point belongs to the number."""
    return _DECORATION.sub("", line)
