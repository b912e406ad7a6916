"""Finding each part of each message in a rendered conversation.

The conversation is rendered a second time with a numbered mark before and after every part. Without its marks, that
text is the first one again. So the marks tell where each part is, and a part whose marks are gone was left out.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from framework.data.chat.template import REASONING_TAG, SHIELD
from framework.data.messages import (
    PREFILL,
    PREFILL_REASONING,
    REASONING_KEYS,
    Message,
    Messages,
    map_leaves,
    map_texts,
    reasoning_of,
)
from framework.errors import InputError

Kind = Literal["text", "reasoning", "tool call"]
Render = Callable[[Messages], str]

_FIRST_STAND_IN = 7_300_000_000


class Part(NamedTuple):
    """A stretch of a message without the white space and the tags around it, which templates trim and split at."""

    number: int
    message: int
    kind: Kind
    text: str
    prefill_after: str | None = None  # for a part of a prefill, the rest of that prefill


class Place(NamedTuple):
    part: Part
    start: int
    end: int


class Marked:
    """A conversation with its marks. An empty message gets marks too if `marks_empty` is set."""

    def __init__(self, messages: Messages, tags: re.Pattern[str], text: str, marks_empty: bool) -> None:
        self._tags, self._marks_empty, self._key = tags, marks_empty, "zqmark"
        while self._key in text:
            self._key += "q"
        self._pattern = re.compile(f"{self._key}([0-9]+)([se])")
        self.parts: list[Part] = []
        self.messages = [self._marked(index, message) for index, message in enumerate(messages)]

    def locate(self, marked_text: str) -> tuple[str, list[Place], set[int]]:
        """Return the text without its marks, the places of the parts, and the numbers of those that are whole."""
        pieces, size = self._pattern.split(marked_text), 0
        text, places, whole = "".join(pieces[::3]), list[Place](), set[int]()
        for before, number, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            size += len(before)
            part = self.parts[int(number)]
            if side == "e" and places and places[-1].part is part:
                places[-1] = places[-1]._replace(end=size)
                # Escapes make a part longer, and only lost white space may make it shorter.
                written = text[places[-1].start : size]
                if len(written) >= len(part.text) or "".join(written.split()) == "".join(part.text.split()):
                    whole.add(part.number)
            else:
                places.append(Place(part, size, size))
        return text, places, whole

    def after(self, part: Part, marked_text: str) -> str:
        """Return what follows a part in a rendering, up to the next part."""
        _, found, rest = marked_text.partition(f"{self._key}{part.number}e")
        rest = rest if found else marked_text.partition(f"{self._key}{part.number}s")[2]
        return rest.partition(self._key)[0]

    def _marked(self, index: int, message: Message) -> Message:
        marked = message | {"content": self._content(index, message)}
        if reasoning := reasoning_of(message):
            rest = "" if PREFILL_REASONING in message else None
            marked |= dict.fromkeys(REASONING_KEYS, self._wrapped(index, "reasoning", reasoning, rest))
        if "tool_calls" in message:
            marked["tool_calls"] = [call | {"function": self._function(index, call)} for call in message["tool_calls"]]
        return marked

    def _function(self, index: int, call: Message) -> Any:
        return map_texts(call["function"], lambda text: self._wrapped(index, "tool call", text))

    def _content(self, index: int, message: Message) -> str:
        content, prefill, count = message["content"], message.get(PREFILL, 0), len(self.parts)
        tags = {tag.span() for tag in self._tags.finditer(content)}
        is_assistants = message["role"] == "assistant"
        reasoning_end = max((a for a, b in tags if is_assistants and REASONING_TAG.search(content[a:b])), default=0)
        prefill = next((start for start, end in tags if start < prefill < end), prefill)
        pieces = []
        for start, end in pairwise(sorted({0, prefill, len(content), *(edge for tag in tags for edge in tag)})):
            piece = content[start:end]
            if (start, end) not in tags:
                rest = content[start + len(piece.rstrip()) : prefill] if end <= prefill else None
                piece = self._wrapped(index, "reasoning" if end <= reasoning_end else "text", piece, rest)
            pieces.append(piece)
        has_text = any(part.kind == "text" and part.prefill_after is None for part in self.parts[count:])
        if self._marks_empty and not has_text and "tool_calls" not in message:
            pieces.append(self._add(index, "text", ""))
        return "".join(pieces)

    def _wrapped(self, index: int, kind: Kind, text: str, prefill_after: str | None = None) -> str:
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        return before + self._add(index, kind, core, prefill_after) + after

    def _add(self, index: int, kind: Kind, text: str, prefill_after: str | None = None) -> str:
        number = len(self.parts)
        self.parts.append(Part(number, index, kind, text.replace(SHIELD, ""), prefill_after))
        return f"{self._key}{number}s{text}{self._key}{number}e"


class Layout(NamedTuple):
    """Where the parts of a conversation are in its text."""

    text: str
    marked: Marked
    places: list[Place]
    lost: list[Part]  # the parts that the template left out, wholly or in part
    is_exact: bool  # false if the marks changed what the template wrote, so that the parts had to be searched for


def lay_out(messages: Messages, text: str, tags: re.Pattern[str], render: Render) -> Layout:
    """Find the parts of these messages in `text`, which is their rendering."""
    marked = Marked(messages, tags, text, marks_empty=True)
    bare, places, whole = marked.locate(render(marked.messages))
    # A template may treat an empty message differently, so try again without marking those.
    if bare != text and not all(part.text for part in marked.parts):
        marked = Marked(messages, tags, text, marks_empty=False)
        bare, places, whole = marked.locate(render(marked.messages))
    if bare != text:
        places = _searched(places, bare, text)
        whole &= {place.part.number for place in places}
    first = {place.part.number: place for place in reversed(places)}
    # A tool result's header may repeat the name from the call. Only the first occurrence is the assistant's.
    places = [p for p in places if messages[p.part.message]["role"] != "assistant" or first[p.part.number] is p]
    lost = [part for part in marked.parts if part.text and part.number not in whole]
    lost += [*_lost_tags(messages, text, tags, places), *_lost_numbers(messages, render)]
    return Layout(text, marked, places, lost, bare == text)


def _lost_tags(messages: Messages, text: str, tags: re.Pattern[str], places: list[Place]) -> Iterator[Part]:
    """Yield the tags that the template dropped. Tags have no marks, so each is sought near its message."""
    spans: dict[int, list[int]] = {}
    for number, place in enumerate(places):
        span = spans.setdefault(place.part.message, [places[number - 1].end if number else 0, 0])
        span[1] = places[number + 1].start if number + 1 < len(places) else len(text)
    for index, (start, end) in spans.items():
        for tag in set(tags.findall(messages[index]["content"])):
            if not REASONING_TAG.search(tag) and text.find(tag.replace(SHIELD, ""), start, end) < 0:
                yield Part(-1, index, "text", tag)


def _lost_numbers(messages: Messages, render: Render) -> Iterator[Part]:
    """Yield the numbers in tool calls that the template dropped, found by rendering unique ones in their place."""
    parts: list[Part] = []

    def replaced(index: int, leaf: Any) -> Any:
        if not isinstance(leaf, int | float) or isinstance(leaf, bool):
            return leaf
        parts.append(Part(-1, index, "tool call", str(number := _FIRST_STAND_IN + len(parts))))
        return number

    def calls(index: int, message: Message) -> list[Message]:
        change = partial(replaced, index)
        return [call | {"function": map_leaves(call["function"], change)} for call in message["tool_calls"]]

    changed = [m | {"tool_calls": calls(n, m)} if "tool_calls" in m else m for n, m in enumerate(messages)]
    written = set(re.findall("[0-9]+", render(changed))) if parts else set()
    return (part for part in parts if part.text not in written)


def losses(layout: Layout, messages: Messages, trained: set[int], row: str) -> Iterator[str]:
    """Refuse a row that loses a whole message, and describe every smaller loss that changes what is learned."""
    placed = {place.part.message for place in layout.places}
    for part in layout.lost:
        role = messages[part.message]["role"]
        if part.kind == "reasoning":
            if part.message in trained:  # at inference, earlier turns lose their reasoning too
                yield (
                    "the chat template leaves out the reasoning of a trained or begun turn (most keep only the "
                    "last turn's: give each turn a row, or set model.chat_template)"
                )
        elif part.message not in placed:
            raise InputError(
                f"{row}: the chat template leaves out message {part.message + 1}, whose role is {role!r}. "
                "Check that role, and model.chat_template."
            )
        elif part.kind == "tool call":
            yield "the chat template leaves out a tool call, or some of its arguments"
        elif "tool_calls" in messages[part.message]:
            yield "the chat template leaves out the text beside a tool call"
        else:
            yield f"the chat template leaves out some text of a message whose role is {role[:40]!r}"
    if not placed.issuperset(trained):
        yield "the chat template leaves out an empty turn of the assistant or writes it apart, so it is not trained"


def _searched(places: list[Place], bare: str, text: str) -> list[Place]:
    """Find the places from `bare` again in the similar `text`, matching as much of the text before each as possible."""
    moved, done, cursor = [], 0, 0
    for part, start, end in places:
        guide = start - done
        while (found := text.find(bare[start - guide : end], cursor)) < 0 and guide:
            guide //= 2
        if found >= 0:
            done, cursor = end, found + guide + end - start
            moved.append(Place(part, found + guide, cursor))
    return moved
