"""Recognising a record's layout by its columns, for what a recipe needs of it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from framework.data.columns import COLUMNS, Columns
from framework.data.files import Files, LongText
from framework.data.messages import (
    PREFILL,
    USUAL_ROLES,
    Message,
    Messages,
    as_messages,
    as_text,
    as_tools,
    common_start,
)
from framework.errors import InputError
from framework.settings import DataSettings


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
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # all, as the file has them
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_plain: bool = False  # the texts are whole as they are, and no chat template applies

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
    known = {*named, *(name for names in COLUMNS.values() for name in names)}
    return Files(key, getattr(data, key.removeprefix("data.")), data, known, are_documents)


def _row(columns: Columns, prompt: str | Messages, *responses: str | Messages) -> Row:
    """A list of messages may be empty as a prompt: the assistant may speak first."""
    turns = [turn for part in (prompt, *responses) if isinstance(part, list) for turn in part]
    asked = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in turns if turn["role"] == "user"]
    if not ("".join(asked).strip() if asked else prompt):
        raise InputError(f"{columns.place}: the prompt is empty.")
    for role in {turn["role"] for turn in turns}.difference(USUAL_ROLES):
        columns.tally.change(f"the role {role!r} is unknown, so it is not taken for the assistant", columns.place)
    system = columns.take("system", "system_prompt")
    system = None if system is None else as_text(system, "the system prompt", columns.place) or None
    kwargs = columns.template_kwargs()
    own_tools = kwargs.pop("tools", None)
    tools = as_tools(columns.take("tools", "functions") or own_tools, columns.place)
    columns.refuse_what_is_not_trained()
    return Row(columns.place, prompt, responses, system, tools, template_kwargs=kwargs)


def _ends_in_prefill(columns: Columns, prompt: str | Messages) -> bool:
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        return False
    if len(prompt) == 1:
        raise InputError(f"{columns.place}: the prompt has nothing but the assistant's turn.")
    if "tool_calls" in prompt[-1]:
        raise InputError(f"{columns.place}: the prompt ends with a tool call. Add its result, or leave the call out.")
    columns.tally.change("the prompt ends within the assistant's turn, which the model continues", columns.place)
    return True


def _with_responses(columns: Columns, prompt: str | Messages, responses: Sequence[str | Messages]) -> Row:
    """A response to a prompt that ends in the assistant's turn goes on with that turn."""
    given = [as_messages(response, "assistant") for response in responses]
    if not all(turns and turns[0]["role"] == "assistant" for turns in given) or not _ends_in_prefill(columns, prompt):
        return _row(columns, *_without_repetition(columns, prompt, responses))
    *earlier, begun = as_messages(prompt, "user")
    joined = [
        [begun | first | {"content": begun["content"] + first["content"], PREFILL: len(begun["content"])}, *rest]
        for first, *rest in given
    ]
    return _row(columns, earlier, *joined)


def _whole_texts(columns: Columns, chosen: str, rejected: str) -> Row:
    """What two texts share is their prompt, up to the space before the first word in which they differ."""
    shared = chosen[: common_start(chosen, rejected)]
    if space := re.search(r"\s\S*$", shared):
        shared = shared[: space.start()]
    if not (prompt := shared.rstrip()):
        raise columns.missing("prompt", "messages")
    columns.tally.change("what chosen and rejected share is the prompt, and no chat template applies", columns.place)
    return replace(_row(columns, prompt, chosen[len(prompt) :], rejected[len(prompt) :]), is_plain=True)


def _has_user(response: str | Messages) -> bool:
    return not isinstance(response, str) and any(message["role"] == "user" for message in response)


def _prompt_row(columns: Columns) -> Row:
    prompt, last = columns.prompt(), None
    if prompt is None and isinstance(prompt := columns.conversation(), list):
        while prompt and prompt[-1]["role"] == "assistant" and not prompt[-1].get("prefix"):
            last = prompt.pop()["content"]
        if last is not None:
            columns.tally.change("the assistant's last turn is left for the model to write", columns.place)
    if prompt is None and (text := columns.find("text")) is not None:
        prompt = as_text(text, "the prompt", columns.place)
    if prompt is None:
        raise columns.missing("prompt", "messages", "text")
    _ends_in_prefill(columns, prompt)
    row, answer = _row(columns, prompt), columns.find("answer")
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
            return _row(columns, conversation[:first], conversation[first:])
    prompt = columns.prompt() if conversation is None else conversation
    if prompt is None and columns.has("chosen") and columns.has("rejected"):
        pair = _pair(columns)
        return replace(pair, responses=pair.responses[:1])
    if prompt is None:
        hint = " For plain text, use recipe=pretrain." if columns.find("text") else ""
        raise columns.missing("prompt", "messages", hint=hint)
    response = columns.find("response")
    response = columns.find("chosen") if response is None else response
    if response is None and conversation is None and not columns.has("response"):
        raise columns.missing("response")
    response = columns.response("" if response is None else response, "the response", prompt)
    return _with_responses(columns, prompt, [response])


def _has_response(columns: Columns) -> bool:
    return (
        Columns(columns.record, columns.named, columns.tally).take(*COLUMNS["response"], *COLUMNS["chosen"]) is not None
    )


def _pair(columns: Columns) -> Row:
    prompt = columns.prompt()
    prompt = columns.conversation() if prompt is None else prompt
    values = {role: columns.find(role) for role in ("chosen", "rejected")}
    if values["chosen"] is None and values["rejected"] is not None and not columns.named.chosen:
        # In ms-swift's layout, the chosen response is the conversation's last turn, or the usual response.
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            values["chosen"] = [prompt.pop()]
        else:
            values["chosen"] = columns.take("response", "completion", "output")
    responses = []
    for role, value in values.items():
        if value is None:
            raise columns.missing(role)
        responses.append(columns.response(value, f"the {role} response", prompt))
    chosen, rejected = responses
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None:
            return _whole_texts(columns, chosen, rejected)
        if isinstance(prompt, str) and prompt.strip() and chosen.startswith(prompt) and rejected.startswith(prompt):
            columns.tally.change("chosen and rejected both begin with the prompt, which is read once", columns.place)
            responses = [chosen[len(prompt) :], rejected[len(prompt) :]]
    if prompt is None and not all(map(_has_user, responses)):
        raise columns.missing("prompt", "messages")
    return _with_responses(columns, [] if prompt is None else prompt, responses)


def _without_repetition(
    columns: Columns, prompt: str | Messages, responses: Sequence[str | Messages]
) -> list[str | Messages]:
    """A prompt and its responses, where a response may be the whole conversation, or begin with the user's turn."""

    def is_whole(turns: Messages) -> bool:
        return bool(turns) and turns[0]["role"] in ("system", "user")

    given = [as_messages(response, "assistant") for response in responses]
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


_LAYOUTS: dict[str, Callable[[Columns], Row]] = {
    "rl": _prompt_row,
    "sft": _demonstration,
    "reward_model": _pair,
    "dpo": _pair,
}


def read_rows(files: Files, objective: str) -> Iterator[Row]:
    for record in files.records():
        columns = Columns(record, files.settings.columns, files.tally)
        row = _LAYOUTS[objective](columns)
        files.tally.recognise(columns.layout(keeps_rest=objective == "rl"), record.place)
        yield row


def read_documents(files: Files) -> Iterator[Iterator[str]]:
    """Each document's text, in blocks that have to be read before the next document."""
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
