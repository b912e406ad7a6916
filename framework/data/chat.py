"""Chat templates: rendering a conversation, and finding the assistant's turns in the result."""

import json
import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.messages import Message, Messages, as_text
from framework.data.rows import Row
from framework.data.tally import Tally
from framework.errors import InputError, brief

log = logging.getLogger("windlass")

_MARK = "\ue000"  # of Unicode's private characters
_WORD = "windlassprobe"
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def set_chat_template(tokenizer: Any, choice: str | None) -> None:
    """Apply `model.chat_template`. It lives in the tokenizer, so the exported model carries it."""
    if choice is None:
        return
    if choice == "none":
        tokenizer.chat_template = None
    elif "{{" in choice or "{%" in choice:
        tokenizer.chat_template = choice
    else:
        try:
            tokenizer.chat_template = Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"model.chat_template is not a template or a readable file. {brief(error)}") from None


def start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text."""
    bare, dressed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return dressed[: dressed.index(bare[0])] if bare else []


def common_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items the two begin with alike."""
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda size: one[:size] != other[:size])


class Turn(NamedTuple):
    """Where an assistant's turn is in a text. Its end token, if it has one, lies between `end` and `limit`."""

    start: int
    end: int
    limit: int
    closed: int  # after the text with which the template ends a turn, for when that is no token of its own


class Chat:
    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any], system_prompt: str | None, specials_as_text: bool = False
    ) -> None:
        if template_kwargs and not tokenizer.chat_template:
            raise InputError("model.chat_template_kwargs is set, but there is no chat template.")
        self.tokenizer, self._template_kwargs, self._system_prompt = tokenizer, template_kwargs, system_prompt
        self.has_template = bool(tokenizer.chat_template)
        self._start_ids = start_ids(tokenizer)
        for name in template_kwargs:
            if name not in str(tokenizer.chat_template):
                log.warning("The chat template does not mention %s, which model.chat_template_kwargs sets.", name)

    def plain(self, row: Row) -> str:
        """The prompt, for a model without a template."""
        if not all(isinstance(part, str) for part in (row.prompt, *row.responses)) or row.tools:
            raise InputError(
                f"{row.place}: the row is a list of messages, but the model has no chat template. "
                "Give one with model.chat_template=FILE.jinja, or use plain text."
            )
        system = row.system or self._system_prompt
        return f"{system}\n\n{row.prompt}" if system else str(row.prompt)

    def missing_start(self, ids: list[int]) -> list[int]:
        """What has to go before these ids. A chat template writes its own start token."""
        return [] if self.has_template or ids[: len(self._start_ids)] == self._start_ids else self._start_ids

    def conversations(self, row: Row, tally: Tally) -> list[Messages]:
        """The prompt, then each response, as messages that the template can write."""
        parts = [_as_messages(row.prompt, "user"), *(_as_messages(text, "assistant") for text in row.responses)]
        system = row.system or self._system_prompt
        if system is not None and not any(message["role"] == "system" for message in parts[0][:1]):
            parts[0] = [{"role": "system", "content": system}, *parts[0]]
        written = [[self._writable(message) for message in part] for part in parts]
        if row.tools and not self._writes_tools:
            written[0] = _with_tools(written[0], row.tools, self._writes_system)
        if written != parts:
            tally.change("the chat template knows no tools, so they are written into the messages", row.place)
        return written

    def render(self, row: Row, messages: Messages, *, as_prompt: bool = False) -> str:
        try:
            text = self._apply(messages, row.tools if row.tools and self._writes_tools else None, as_prompt)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{row.place}: the chat template failed. {brief(error)}") from None
        return as_text(text, "the conversation", row.place)

    def locate(self, row: Row, messages: Messages, index: int, text: str, *, as_prompt: bool = False) -> range:
        """The stretch of `text`, the rendered messages, that changes with what one of them says."""

        def changed(message: Message) -> range:
            other = self.render(row, [*messages[:index], message, *messages[index + 1 :]], as_prompt=as_prompt)
            if other == text:
                raise InputError(
                    f"{row.place}: the chat template leaves out message {index + 1}, whose role is "
                    f"{message['role']!r}. Check that role, and model.chat_template."
                )
            start = common_start(text, other)
            return range(start, len(text) - common_start(text[start:][::-1], other[start:][::-1]))

        found = changed(_marked(messages[index], names=False))
        if "tool_calls" in messages[index]:  # a name can't mark the end: the tool's answer may repeat it
            return range(changed(_marked(messages[index], names=True)).start, found.stop)
        return found

    def turns(self, row: Row, prompt: Messages, response: Messages) -> tuple[str, list[Turn]]:
        """The whole conversation's text, and the response's assistant turns in it.

        A template may write a turn differently once others follow, so no text of a shorter conversation is relied on.
        """
        messages = [*prompt, *response]
        text = self.render(row, messages)
        places = [self.locate(row, messages, index, text) for index in range(len(messages))]
        turns = []
        for index in range(len(prompt), len(messages)):
            if messages[index]["role"] != "assistant" or messages[index].get("weight") == 0:
                continue
            start, end = places[index].start, places[index].stop
            if index:  # what the template writes between the generation prompt and the content is the model's to say
                asked = common_start(self.render(row, messages[:index], as_prompt=True), text)
                start = min(start, asked) if asked >= places[index - 1].stop else start
            following = (place.start for place in places[index + 1 :] if place.start >= end)
            limit = next(following, len(text))
            closing = text.find(self._closing, end, limit)
            turns.append(Turn(start, end, limit, end if closing < 0 else closing + len(self._closing)))
        return text, turns

    def end_ids(self, declared: frozenset[int]) -> frozenset[int]:
        """The model's own, and the special token that ends a turn: a base model's files may not know it as an end."""
        after = self.tokenizer.encode(self._closing, add_special_tokens=False)
        return declared if declared & set(after) else declared | (self.special_ids & set(after[:1]))

    @cached_property
    def _closing(self) -> str:
        text = self._try([_USER, {"role": "assistant", "content": _WORD}]) if self.has_template else ""
        return text.partition(_WORD)[2].strip()

    @cached_property
    def special_ids(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.special} - {self.tokenizer.unk_token_id}

    def _apply(self, messages: Messages, tools: list[Message] | None, as_prompt: bool) -> str:
        arguments = self._template_kwargs | ({"tools": tools} if tools else {})
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=as_prompt, **arguments
        )

    def _try(self, messages: Messages, tools: list[Message] | None = None) -> str:
        try:
            return self._apply(messages, tools, False)
        except Exception:  # a template that refuses something does not write it
            return ""

    @cached_property
    def _writes_system(self) -> bool:
        return _WORD in self._try([{"role": "system", "content": _WORD}, _USER, _REPLY])

    @cached_property
    def _writes_tools(self) -> bool:
        return _WORD in self._try([_USER, _REPLY], [_tool(_WORD)])

    @cached_property
    def _writes_calls(self) -> bool:
        return _WORD in self._try([_USER, _calling(_WORD)], [_tool("f")])

    @cached_property
    def _writes_results(self) -> bool:
        result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": _WORD}
        return _WORD in self._try([_USER, _calling("f"), result, _REPLY], [_tool("f")])

    def _writable(self, message: Message) -> Message:
        """A call or a result that the template would lose goes into the content, in Hermes' tags."""
        if "tool_calls" in message and not self._writes_calls:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        if message["role"] == "tool" and not self._writes_results:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message


def _as_messages(part: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_tools(prompt: Messages, tools: list[Message], may_add_system: bool) -> Messages:
    listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
    if prompt and (prompt[0]["role"] == "system" or not may_add_system):
        return [prompt[0] | {"content": f"{prompt[0]['content']}\n\n{listing}"}, *prompt[1:]]
    return [{"role": "system", "content": listing}, *prompt]


def _tool(name: str) -> Message:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


def _calling(name: str) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _marked(message: Message, *, names: bool) -> Message:
    """With what it says replaced, and perhaps the names of the tools that it calls."""
    marked = message | {key: _MARK for key in ("content", "reasoning_content", "thinking") if message.get(key)}
    if "tool_calls" not in message:
        return marked | {"content": _MARK}
    marks = {"arguments": {_MARK: _MARK}} | ({"name": _MARK} if names else {})
    return marked | {"tool_calls": [call | {"function": call["function"] | marks} for call in message["tool_calls"]]}
