"""Recognising a record's layout by its columns, for what a recipe needs of it."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from framework.data.columns import COLUMNS, Columns
from framework.data.dividing import divided, ends_in_prefill, shared_prompt, with_prefills_joined, without_own_answer
from framework.data.messages import (
    USUAL_ROLES,
    Message,
    Messages,
    as_messages,
    as_text,
    as_tools,
    is_missing,
)
from framework.data.readers.files import Files, LongText
from framework.errors import InputError
from framework.settings.schema import DataSettings


@dataclass(frozen=True)
class Row:
    place: str  # the file and the row's number, for messages
    prompt: str | Messages
    responses: tuple[str | Messages, ...] = ()  # the responses to train on: none, one, or the chosen and the rejected
    system: str | None = None
    tools: list[Message] | None = None
    answer: Any = None
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # all columns, as the file has them
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_plain: bool = False  # the texts are whole as they are, and no chat template applies

    @property
    def opening(self) -> str:
        """Return what the user says first, which is the same in every layout and training stage."""
        if isinstance(self.prompt, str):
            return self.prompt
        if self.columns and not self.prompt:
            return json.dumps(self.columns, sort_keys=True, default=str)
        turns = [*self.prompt, *(m for response in self.responses if not isinstance(response, str) for m in response)]
        return next((turn["content"] for turn in turns if turn["role"] == "user"), turns[0]["content"] if turns else "")

    def prompt_messages(self, system_prompt: str | None) -> Messages:
        """Return the prompt as a conversation. Unless it has a system message, it gets the row's, or else this one."""
        messages, system = as_messages(self.prompt, "user"), self.system or system_prompt
        if system is None or any(message["role"] == "system" for message in messages[:1]):
            return list(messages)
        return [{"role": "system", "content": system}, *messages]

    @property
    def has_question(self) -> bool:
        """Return whether the user says something in the prompt. An environment or a program can do without that."""
        return isinstance(self.prompt, str) or any(turn["role"] == "user" for turn in self.prompt)


def is_held_out(text: str, share: float) -> bool:
    """Return whether a text is held out for validation.

    Only the text decides, so the split does not depend on the seed, the file or the other rows.
    """
    return share > 0 and int.from_bytes(hashlib.sha256(" ".join(text.split()).encode()).digest()[:8]) < share * 2**64


def files_of(key: str, data: DataSettings, *, are_documents: bool = False) -> Files:
    named = [name.lower() for name in data.columns.model_dump().values() if name]
    known = {*named, *(name for names in COLUMNS.values() for name in names)}
    return Files(key, getattr(data, key.removeprefix("data.")), data, known, are_documents)


def _row(columns: Columns, prompt: str | Messages, *responses: str | Messages, may_be_empty: bool = False) -> Row:
    """Build a row. Its prompt may be an empty list of messages, since the assistant may speak first."""
    turns = [turn for part in (prompt, *responses) if isinstance(part, list) for turn in part]
    asked = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in turns if turn["role"] == "user"]
    if not ("".join(asked).strip() if asked else prompt) and not may_be_empty:
        raise InputError(f"{columns.place}: the prompt is empty.")
    for role in {turn["role"] for turn in turns}.difference(USUAL_ROLES):
        columns.tally.change(f"the role {role!r} is unknown, so it is not taken for the assistant", columns.place)
    system = columns.take("system", "system_prompt")
    system = None if system is None else as_text(system, "the system prompt", columns.place) or None
    kwargs = columns.template_kwargs()
    own_tools = kwargs.pop("tools", None)
    tools = as_tools(columns.take("tools", "functions") or own_tools, columns.place)
    columns.refuse_media()
    return Row(columns.place, prompt, responses, system, tools, template_kwargs=kwargs)


def _has_user(response: str | Messages) -> bool:
    return not isinstance(response, str) and any(message["role"] == "user" for message in response)


def _prompt_row(columns: Columns, *, has_agent: bool = False, needs_prompt: bool = True) -> Row:
    prompt, last = columns.prompt(), None
    if prompt is None and isinstance(prompt := columns.conversation(), list):
        while prompt and prompt[-1]["role"] == "assistant" and not prompt[-1].get("prefix"):
            last = prompt.pop()["content"]
        if last is not None:
            columns.tally.change("the assistant's last turn is left for the model to write", columns.place)
    if prompt is None and (text := columns.find("text")) is not None:
        prompt = as_text(text, "the prompt", columns.place)
    if prompt is None and needs_prompt:
        raise columns.missing("prompt", "messages", "text")
    if prompt is None or not (prompt or needs_prompt):
        prompt = []
    ends_in_prefill(columns, prompt)
    agent = None if has_agent else columns.rest.get("agent_name")
    if agent and not is_missing(agent) and agent != "single_turn_agent":
        raise InputError(
            f"{columns.place}: the row's agent_name asks for verl's agent {str(agent)[:40]!r}, and the run has no "
            "tools. Set agent.tools, or remove the column agent_name with data.transform."
        )
    row, answer = _row(columns, prompt, may_be_empty=not needs_prompt), columns.find("answer")
    if answer is None and columns.named.answer:
        raise columns.missing("answer")
    # verl's reward functions expect their ground truth as it is stored.
    is_number = isinstance(answer, int | float) and not isinstance(answer, bool)
    if is_number and columns.used[-1].lower() != "reward_model.ground_truth":
        answer = str(answer)
    source = columns.take("data_source") or columns.record.source
    own_info = columns.rest.pop("extra_info") if isinstance(columns.rest.get("extra_info"), dict) else {}
    answer = last if answer is None else answer
    info = columns.rest | own_info
    return replace(row, answer=answer, data_source=str(source), extra_info=info, columns=columns.record.values)


def _demonstration(columns: Columns) -> Row:
    named = columns.named
    conversation = columns.conversation()
    if isinstance(conversation, list) and not named.response:
        first = next((index for index, m in enumerate(conversation) if m["role"] == "assistant"), len(conversation))
        is_open = conversation and (conversation[-1]["role"] == "user" or conversation[-1].get("prefix"))
        if first < len(conversation) and not (is_open and _has_response(columns)):
            return _row(columns, conversation[:first], with_prefills_joined(columns, conversation[first:]))
    prompt = columns.prompt() if conversation is None else conversation
    if prompt is None and columns.has("chosen") and columns.has("rejected"):
        pair = _pair(columns, trains_chosen=True)
        return replace(pair, responses=pair.responses[:1])
    if prompt is None:
        hint = " For plain text, use recipe=pretrain." if columns.find("text") else ""
        raise columns.missing("prompt", "messages", hint=hint)
    response = columns.find("response")
    response = columns.find("chosen") if response is None else response
    if response is None and conversation is None and not columns.has("response"):
        raise columns.missing("response")
    response = columns.response("" if response is None else response, "the response", prompt)
    return _row(columns, *divided(columns, prompt, [response]))


def _has_response(columns: Columns) -> bool:
    return (
        Columns(columns.record, columns.named, columns.tally).take(*COLUMNS["response"], *COLUMNS["chosen"]) is not None
    )


def _pair(columns: Columns, *, trains_chosen: bool = False) -> Row:
    prompt = columns.prompt()
    conversation = columns.conversation() if prompt is None else None
    prompt = conversation if prompt is None else prompt
    values = {role: columns.find(role) for role in ("chosen", "rejected")}
    last = conversation[-1] if isinstance(conversation, list) and conversation else {}
    is_answered = last.get("role") == "assistant" and not last.get("prefix")
    if values["chosen"] is None and values["rejected"] is not None and not columns.named.chosen:
        # In ms-swift's layout, the conversation is the chosen one, or the usual response is.
        values["chosen"] = [last] if is_answered else columns.take("response", "completion", "output")
    responses = []
    for role, value in values.items():
        if value is None:
            raise columns.missing(role)
        responses.append(columns.response(value, f"the {role} response", prompt))
    if is_answered and isinstance(conversation, list):
        prompt, responses = without_own_answer(conversation, responses)
    chosen, rejected = responses
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = shared_prompt(columns, chosen, rejected, whole_turns=trains_chosen)
        return replace(_row(columns, prompt, chosen[len(prompt) :], rejected[len(prompt) :]), is_plain=True)
    if prompt is None and not all(map(_has_user, responses)):
        raise columns.missing("prompt", "messages")
    return _row(columns, *divided(columns, [] if prompt is None else prompt, responses))


_LAYOUTS: dict[str, Callable[[Columns], Row]] = {
    "rl": _prompt_row,
    "tools": partial(_prompt_row, has_agent=True),
    "episodes": partial(_prompt_row, has_agent=True, needs_prompt=False),
    "sft": _demonstration,
    "reward_model": _pair,
    "dpo": _pair,
}


def read_rows(files: Files, objective: str) -> Iterator[Row]:
    """Yield the rows for an objective. RL with an agent counts as `tools`, or as `episodes` if it needs no prompt."""
    for record in files.records():
        columns = Columns(record, files.settings.columns, files.tally)
        row = _LAYOUTS[objective](columns)
        files.tally.recognise(columns.layout(keeps_rest=objective in ("rl", "tools", "episodes")), record.place)
        yield row


def read_documents(files: Files) -> Iterator[Iterator[str]]:
    """Yield each document's text, in blocks that have to be read before the next document."""
    for record in files.records():
        columns = Columns(record, files.settings.columns, files.tally)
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
