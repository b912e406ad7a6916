"""Which stretches of a rendered conversation the assistant wrote.

The parts of its messages are known from their marks. What is left is to divide the template's own text between them.
A turn starts where the generation prompt would end, and ends as it would if it were the conversation's last. Both are
found by rendering only the messages next to the turn, so that the time grows with the conversation's length.
"""

import re
from collections.abc import Callable, Container, Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from framework.data.chat.marks import Layout, Place
from framework.data.chat.template import TAG, USER, WORD
from framework.data.messages import PREFILL, Message, Messages, common_start
from framework.errors import InputError

_UNIT = re.compile(rf"{TAG.pattern}|\w+|\S")
_HEADER_UNITS = 64
_OPENING_MESSAGES = 3  # a turn within the first so many messages is rendered with all that precede it


class Turn(NamedTuple):
    """A trained stretch of a text. Its end token, if it has one, lies between `end` and `limit`."""

    start: int
    end: int
    limit: int
    closed: int  # where the template's closing text ends, for a turn that has no end token


class TurnFinder(NamedTuple):
    layout: Layout
    messages: Messages
    render: Callable[[Messages, bool], str]  # the flag adds the generation prompt
    specials: Container[str]
    has_closing: bool  # false if the template ends a turn only by starting the next

    def turns(self, trained: Container[int]) -> Iterator[Turn]:
        """Yield the stretches of the messages with these indices. Another speaker's text splits a turn in two."""
        places, size = self.layout.places, len(self.layout.text)
        runs = [list(run) for _, run in groupby(places, lambda p: (p.part.message, p.part.prefill_after is None))]
        last_runs = {run[0].part.message: run for run in runs}
        for number, run in enumerate(runs):
            if run[0].part.message in trained and run[0].part.prefill_after is None:
                limit = runs[number + 1][0].start if number + 1 < len(runs) else size
                start = self._start(runs[number - 1][-1] if number else None, run[0])
                goes_on = last_runs[run[0].part.message] is not run
                yield Turn(start, run[-1].end, limit, self._closed(run[-1], limit, goes_on))

    def _start(self, before: Place | None, first: Place) -> int:
        index, start = first.part.message, before.end if before else 0
        between = self.layout.text[start : first.start]
        if before and before.part.message == index:  # the prompt ends within this message
            return start + _shared(between, before.part.prefill_after or "")[0]
        start += _header_end(between, self._asked(before, index))
        prefill = self.messages[index]["content"][: self.messages[index].get(PREFILL, 0)]
        return start + (_header_end(self.layout.text[start : first.start], prefill) if prefill else 0)

    def _asked(self, before: Place | None, index: int) -> str:
        """Return what the template writes after a part when it is the assistant's turn to write message `index`."""
        if before is None:
            return self.render([USER | {"content": WORD}], True).partition(WORD)[2]
        marked, last = self.layout.marked, max(index - 1, before.part.message)
        changed = {}
        if last > index:  # the results are written inside the turn, so leave out what the turn says after them
            calls = marked.messages[index].get("tool_calls", [])[: last - index]
            changed[index] = marked.messages[index] | {"content": "", "tool_calls": calls}
        return marked.after(before.part, self._nearby(min(before.part.message, index), last, True, changed))

    def _closed(self, last: Place, limit: int, goes_on: bool) -> int:
        between, index = self.layout.text[last.end : limit], last.part.message
        if limit == len(self.layout.text) and index == len(self.messages) - 1:
            return last.end + len(between.rstrip())
        marked = self.layout.marked
        calls_alone = (
            {index: marked.messages[index] | {"content": ""}} if goes_on and last.part.kind == "tool call" else {}
        )
        ending = marked.after(last.part, self._nearby(index, index, False, calls_alone))
        size, their_size = _shared(between, ending)
        shared = between[:size].rstrip()
        ours, theirs = _UNIT.search(between, size), _UNIT.search(ending, their_size)
        # A template may end earlier turns with a different token than the last turn, or only by starting the next.
        differs = (
            theirs and theirs[0] in self.specials and not any(u in self.specials for u in _UNIT.findall(shared)[-1:])
        )
        if ours and ours[0] in self.specials and (differs or not self.has_closing):
            return last.end + ours.end()
        return last.end + len(shared)

    def _nearby(self, first: int, last: int, as_prompt: bool, changed: dict[int, Message]) -> str:
        """Render the marked messages from `first` to `last`, as if the conversation ended there."""
        messages = self.layout.marked.messages
        while first and messages[first]["role"] == "tool":
            first -= 1
        if first >= _OPENING_MESSAGES:
            opening = [] if messages[first]["role"] == "user" else [USER]
            try:
                return self.render(
                    [*opening, *(changed.get(n, messages[n]) for n in range(first, last + 1))], as_prompt
                )
            except InputError:
                pass  # the template needs an earlier message, so all are given
        return self.render([changed.get(n, messages[n]) for n in range(last + 1)], as_prompt)


def _shared(one: str, other: str) -> tuple[int, int]:
    """Return the length in each text of their common prefix, compared by whole tags and words, ignoring white space."""
    ends = (0, 0)
    for ours, theirs in zip(_UNIT.finditer(one), _UNIT.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        ends = (ours.end(), theirs.end())
    space = _shared_space(one[ends[0] :], other[ends[1] :])
    return ends[0] + space, ends[1] + space


def _shared_space(one: str, other: str) -> int:
    shared = one[: common_start(one, other)]
    return len(shared) - len(shared.lstrip())


def _header_end(between: str, asked: str) -> int:
    """Return how much of the text before a turn a prompt would give, if that prompt ended with `asked`."""
    size, their_size = _shared(between, asked)
    # A template may add something to the last message only, so the two texts can diverge and then match again.
    ours = list(_UNIT.finditer(between, size))[-_HEADER_UNITS:]
    theirs = list(_UNIT.finditer(asked, their_size))[-_HEADER_UNITS:]
    if not ours or not theirs:
        return size
    *blocks, _ = SequenceMatcher(
        None, [u[0] for u in ours], [u[0] for u in theirs], autojunk=False
    ).get_matching_blocks()
    if not blocks:
        return size
    end, their_end = (
        units[start + blocks[-1].size - 1].end() for units, start in zip((ours, theirs), blocks[-1], strict=False)
    )
    return end + _shared_space(between[end:], asked[their_end:])
