"""Recognising a record's layout by its columns, for what a recipe needs of it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from framework.data.files import Files, LongText, Record
from framework.data.messages import (
    USUAL_ROLES,
    Message,
    Messages,
    as_text,
    as_tools,
    is_missing,
    parsed,
    text_or_messages,
)
from framework.data.tally import Tally
from framework.errors import InputError
from framework.settings import ColumnSettings, DataSettings

# For each role, the first of these columns that has a value is used.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "problem", "instruction", "query", "input"),
    "response": ("completion", "response", "output", "solution", "answer", "reward_model.ground_truth"),
    "answer": ("reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "response", "output"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "text": ("text", "content", "document"),
}


@dataclass(frozen=True)
class Row:
    place: str  # the file and the row's number, for messages
    prompt: str | Messages
    responses: tuple[str | Messages, ...] = ()  # to train on: none, one, or the chosen and the rejected
    system: str | None = None
    tools: list[Message] | None = None
    answer: Any = None
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)

    @property
    def opening(self) -> str:
        """What the user says first. It is the same in every layout and stage."""
        if isinstance(self.prompt, str):
            return self.prompt
        turns = [*self.prompt, *(m for response in self.responses if not isinstance(response, str) for m in response)]
        return next((turn["content"] for turn in turns if turn["role"] == "user"), turns[0]["content"])


def is_held_out(text: str, share: float) -> bool:
    """By the text alone: not by the seed, the file or the other rows."""
    return share > 0 and int.from_bytes(hashlib.sha256(" ".join(text.split()).encode()).digest()[:8]) < share * 2**64


def files_of(key: str, data: DataSettings, *, are_documents: bool = False) -> Files:
    named = [name.lower() for name in data.columns.model_dump().values() if name]
    known = {*named, *(name for names in _COLUMNS.values() for name in names)}
    return Files(key, getattr(data, key.removeprefix("data.")), data, known, are_documents)


class _Columns:
    """One record's values. Those that are taken for a role leave `rest`."""

    def __init__(self, record: Record, named: ColumnSettings, tally: Tally) -> None:
        self.record, self.place, self.named, self.tally = record, record.place, named, tally
        self.rest = dict(record.values)
        self.used: list[str] = []
        self._spellings: dict[str, list[str]] = {}
        for key in self.rest:
            self._spellings.setdefault(key.strip().lower(), []).append(key)

    def take(self, *names: str) -> Any:
        """Case matters only to break a tie. A name with dots reaches into an object, which stays."""
        for name in names:
            for key in [name, *self._spellings.get(name.lower(), ())]:
                if not is_missing(self.rest.get(key)):
                    self.used.append(name)
                    return self.rest.pop(key)
            value: Any = self.rest
            for part in name.split("."):
                pairs = value.items() if isinstance(value, dict) and "." in name else ()
                value = next((item for key, item in pairs if key.lower() == part.lower()), None)
            if not is_missing(value):
                self.used.append(name)
                return value
        return None

    def find(self, role: str) -> Any:
        """A column that the user named has to be there."""
        value = self.take(*self._names(role))
        if value is None and self._named(role) and not self.has(role):
            raise self.missing(role)
        return value

    def has(self, role: str) -> bool:
        """Whether there is such a column, even if it is null."""
        return any(name.lower() in self._spellings for name in self._names(role))

    def _named(self, role: str) -> str | None:
        same = {"response": self.named.answer, "answer": self.named.response}
        return getattr(self.named, role) or same.get(role)

    def _names(self, role: str) -> Sequence[str]:
        return [name] if (name := self._named(role)) else _COLUMNS[role]

    def layout(self, keeps_rest: bool) -> str:
        touched = {name.partition(".")[0].lower() for name in self.used}
        rest = [key for key, value in self.rest.items() if key.lower() not in touched and not is_missing(value)]
        label = "for the reward" if keeps_rest else "not used"
        return ", ".join(self.used) + (f" ({label}: {', '.join(sorted(rest)[:12])})" if rest else "")

    def missing(self, role: str, *also: str, hint: str = "") -> InputError:
        if self.has(role):
            return InputError(f"{self.place}: the {role} is null.")
        names = [name for role in (role, *(() if self._named(role) else also)) for name in self._names(role)]
        return InputError(
            f"{self.place}: no {role} in {', '.join(names)}. The row's columns are {list(self.record.values)[:30]}. "
            f"Name the right one with data.columns.{role}, or reshape the rows with data.transform.{hint}"
        )

    def conversation(self) -> str | Messages | None:
        value = None if self.named.prompt else self.find("messages")
        return None if value is None else text_or_messages(value, "the conversation", self.place)

    def prompt(self) -> str | Messages | None:
        if self.named.messages or (value := self.find("prompt")) is None:
            return None
        prompt = text_or_messages(value, "the prompt", self.place)
        return self._alpaca(prompt) if self.used[-1].lower() == "instruction" and isinstance(prompt, str) else prompt

    def _alpaca(self, instruction: str) -> str | Messages:
        if (detail := self.take("input", "context")) is not None:
            parts = (instruction, as_text(detail, "the input", self.place))
            instruction = "\n\n".join(part for part in parts if part.strip())
        if isinstance(history := self.take("history"), str) and history.strip():
            history = parsed(history, "the history", self.place)
        if not history:
            return instruction
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{self.place}: the history must be a list of [instruction, output] pairs.")
        texts = [*(text for pair in history for text in pair), instruction]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return text_or_messages(turns, "the history", self.place)

    def response(self, value: Any, what: str, prompt: str | Messages | None) -> str | Messages:
        """After a prompt that is text, a response that looks like JSON is what the model should write."""
        return text_or_messages(value, what, self.place, may_parse=not isinstance(prompt, str))

    def row(self, prompt: str | Messages, *responses: str | Messages) -> Row:
        """A list of messages may be empty as a prompt: the assistant may speak first."""
        turns = [turn for part in (prompt, *responses) if isinstance(part, list) for turn in part]
        asked = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in turns if turn["role"] == "user"]
        if not ("".join(asked).strip() if asked else prompt):
            raise InputError(f"{self.place}: the prompt is empty.")
        for role in {turn["role"] for turn in turns}.difference(USUAL_ROLES):
            self.tally.change(f"the role {role!r} is unknown, so it is not taken for the assistant", self.place)
        system = self.take("system", "system_prompt")
        system = None if system is None else as_text(system, "the system prompt", self.place) or None
        tools = as_tools(self.take("tools", "functions"), self.place)
        return Row(self.place, prompt, responses, system, tools)


def _has_user(response: str | Messages) -> bool:
    return not isinstance(response, str) and any(message["role"] == "user" for message in response)


def _prompt_row(columns: _Columns) -> Row:
    prompt, last = columns.prompt(), None
    if prompt is None and isinstance(prompt := columns.conversation(), list):
        while prompt and prompt[-1]["role"] == "assistant":
            last = prompt.pop()["content"]
        if last is not None:
            columns.tally.change("the assistant's last turn is left for the model to write", columns.place)
    if prompt is None and (text := columns.find("text")) is not None:
        prompt = as_text(text, "the prompt", columns.place)
    if prompt is None:
        raise columns.missing("prompt", "messages", "text")
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        raise InputError(f"{columns.place}: the prompt ends with the assistant's turn. Leave that for the model.")
    row, answer = columns.row(prompt), columns.find("answer")
    if answer is None and columns.named.answer:
        raise columns.missing("answer")
    # verl's reward functions expect their ground truth as it is stored.
    if isinstance(answer, int | float) and not isinstance(answer, bool) and "." not in columns.used[-1]:
        answer = str(answer)
    source = columns.take("data_source") or columns.record.source
    own_info = columns.rest.pop("extra_info") if isinstance(columns.rest.get("extra_info"), dict) else {}
    answer = last if answer is None else answer
    return replace(row, answer=answer, data_source=str(source), extra_info=columns.rest | own_info)


def _demonstration(columns: _Columns) -> Row:
    named = columns.named
    conversation = columns.conversation()
    if isinstance(conversation, list) and not named.response:
        first = next((index for index, m in enumerate(conversation) if m["role"] == "assistant"), len(conversation))
        if first < len(conversation) and not (conversation[-1]["role"] == "user" and _has_response(columns)):
            return columns.row(conversation[:first], conversation[first:])
    prompt = columns.prompt() if conversation is None else conversation
    if prompt is None:
        hint = " For plain text, use recipe=pretrain." if columns.find("text") else ""
        raise columns.missing("prompt", "messages", hint=hint)
    response = columns.find("response")
    response = columns.find("chosen") if response is None else response
    if response is None and conversation is None and not columns.has("response"):
        raise columns.missing("response")
    response = columns.response("" if response is None else response, "the response", prompt)
    return columns.row(*_without_repetition(columns, prompt, [response]))


def _has_response(columns: _Columns) -> bool:
    return _Columns(columns.record, columns.named, columns.tally).take(*_COLUMNS["response"], "chosen") is not None


def _pair(columns: _Columns) -> Row:
    prompt = columns.prompt()
    prompt = columns.conversation() if prompt is None else prompt
    responses = []
    for role in ("chosen", "rejected"):
        if (value := columns.find(role)) is None:
            raise columns.missing(role)
        responses.append(columns.response(value, f"the {role} response", prompt))
    if prompt is None and not all(map(_has_user, responses)):
        raise columns.missing("prompt", "messages")
    return columns.row(*_without_repetition(columns, [] if prompt is None else prompt, responses))


def _without_repetition(
    columns: _Columns, prompt: str | Messages, responses: Sequence[str | Messages]
) -> list[str | Messages]:
    """A prompt and its responses, where a response may be the whole conversation, or begin with the user's turn."""

    def is_whole(turns: Messages) -> bool:
        return bool(turns) and turns[0]["role"] in ("system", "user")

    given = [[{"role": "assistant", "content": r}] if isinstance(r, str) else r for r in responses]
    if not any(map(is_whole, given)):
        return [prompt, *responses]
    if isinstance(prompt, list):
        wholes = [turns if turns[: len(prompt)] == prompt else prompt + turns for turns in given]
    else:
        wholes = [turns if is_whole(turns) else [{"role": "user", "content": prompt}, *turns] for turns in given]
        if not all(any(turn["content"].strip() == prompt.strip() for turn in turns) for turns in wholes):
            columns.tally.change("the response is a conversation of its own, so the prompt is left out", columns.place)
    shared = len(prompt) if isinstance(prompt, list) else 0
    while all(shared < len(turns) - 1 and turns[shared] == wholes[0][shared] for turns in wholes):
        if len(wholes) == 1 and wholes[0][shared]["role"] == "assistant":
            break
        shared += 1
    if len(wholes) > 1 and any(turn["role"] != "assistant" for turns in wholes for turn in turns[shared : shared + 1]):
        raise InputError(f"{columns.place}: chosen and rejected must differ first in a turn of the assistant.")
    return [wholes[0][:shared], *(turns[shared:] for turns in wholes)]


_LAYOUTS: dict[str, Callable[[_Columns], Row]] = {
    "rl": _prompt_row,
    "sft": _demonstration,
    "reward_model": _pair,
    "dpo": _pair,
}


def read_rows(files: Files, objective: str) -> Iterator[Row]:
    for record in files.records():
        columns = _Columns(record, files.settings.columns, files.tally)
        row = _LAYOUTS[objective](columns)
        files.tally.recognise(columns.layout(keeps_rest=objective == "rl"), record.place)
        yield row


def read_documents(files: Files) -> Iterator[Iterator[str]]:
    """Each document's text, in blocks that have to be read before the next document."""
    for record in files.records():
        columns = _Columns(record, files.settings.columns, files.tally)
        if (text := columns.find("text")) is not None:
            files.tally.recognise(columns.layout(keeps_rest=False), record.place)
        elif not columns.has("text"):
            raise columns.missing("text")
        if isinstance(text, LongText):
            yield text.blocks
        elif text is not None and (text := as_text(text, "the document", record.place)).strip():
            yield iter([text])
        else:
            files.tally.drop("the document is empty", record.place)
