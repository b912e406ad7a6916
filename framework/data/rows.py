"""Recognising the prompt, the answer and the rest in a record."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.errors import InputError
from framework.files import Record, read_records
from framework.settings import ColumnSettings

Messages = list[dict[str, Any]]

_PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
_ROLES = ("system", "user", "assistant", "tool")
_ANSWER_COLUMNS = ("ground_truth", "answer", "solution")


@dataclass(frozen=True)
class Row:
    place: str  # the file and the row's number, for messages
    prompt: str | Messages
    answer: Any
    data_source: str
    extra_info: dict[str, Any]


def read_rows(files: Sequence[str], columns: ColumnSettings) -> list[Row]:
    rows: list[Row] = []
    for file in files:
        found = [
            _row(record, f"{file}, row {number}", Path(file).stem, columns) for number, record in read_records(file)
        ]
        if not found:
            raise InputError(f"{file} has no rows.")
        rows += found
    return rows


def _row(record: Record, place: str, default_source: str, columns: ColumnSettings) -> Row:
    rest = dict(record)

    def take(names: Sequence[str]) -> Any:
        """Remove and return the first of these columns that has a value. Case matters only to break a tie."""
        for name in names:
            for key in [name, *(key for key in rest if key.strip().lower() == name.lower())]:
                if rest.get(key) is not None:
                    return rest.pop(key)
        return None

    def missing(role: str, names: Sequence[str]) -> InputError:
        return InputError(
            f"{place}: no {role} in {' or '.join(map(repr, names))}. The row's columns are {list(record)}. "
            f"Name the right one with data.columns.{role}."
        )

    named_prompt = columns.prompt or columns.messages
    prompt_names = [named_prompt] if named_prompt else _PROMPT_COLUMNS
    if (prompt := take(prompt_names)) is None:
        raise missing("prompt", prompt_names)

    if columns.answer:
        if (answer := take([columns.answer])) is None:
            raise missing("answer", [columns.answer])
    elif isinstance(verl := rest.get("reward_model"), dict) and verl.get("ground_truth") is not None:
        answer = verl["ground_truth"]
    else:
        answer = take(_ANSWER_COLUMNS)

    data_source = take(["data_source"]) or default_source
    own_info = rest.pop("extra_info") if isinstance(rest.get("extra_info"), dict) else {}
    return Row(place, _checked_prompt(prompt, place), answer, str(data_source), rest | own_info)


def _checked_prompt(prompt: Any, place: str) -> str | Messages:
    if isinstance(prompt, str):
        if not prompt.strip():
            raise InputError(f"{place}: the prompt is empty.")
        return _checked_text(prompt, place)
    if not isinstance(prompt, list) or not prompt:
        raise InputError(f"{place}: the prompt must be text or a list of messages, not {str(prompt)[:40]!r}.")
    messages = []
    for number, message in enumerate(prompt, start=1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"{place}: message {number} must be an object with a role and a content.")
        if isinstance(message.get("content"), str):
            _checked_text(message["content"], place)
        elif not message.get("tool_calls"):
            raise InputError(f"{place}: the content of message {number} must be text.")
        if (role := message["role"].strip().lower()) in _ROLES:  # a template may silently drop the turn of a "User"
            message = message | {"role": role}
        # Parquet gives every message the keys of all the others, as nulls, and templates test for keys.
        messages.append({key: value for key, value in message.items() if value is not None})
    if messages[-1]["role"] == "assistant":
        raise InputError(f"{place}: the messages end with the assistant's turn. Leave that for the model to write.")
    return messages


def _checked_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: the prompt holds half a Unicode character, {text[error.start]!r}.") from None
    return text
