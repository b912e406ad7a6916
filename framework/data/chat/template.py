"""A chat template: running it, and finding out by probes how it wants messages to be spelled."""

import json
import re
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from framework.data.messages import ARGUMENTS_TEXT, PREFILL, REASONING_KEYS, Message, Messages, reasoning_of

# A tag that has this inside it is hidden from the template's own searches, and comes out whole.
SHIELD = "zqshield"
WORD = "windlassprobe"
USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
REASONING_TAG = re.compile(r"think|reason|channel", re.IGNORECASE)


class _CallSpelling(NamedTuple):
    null_content: bool  # a turn with calls and no text has null, not an empty text
    needs_ids: bool
    as_text: bool  # the arguments are JSON text, not an object


class Template:
    def __init__(self, tokenizer: Any, kwargs: dict[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs
        self._source = str(tokenizer.chat_template)
        self._keys = set(re.findall(r"""(?:\.|['"])(\w+)""", self._source))

    def render(self, messages: Messages, arguments: dict[str, Any], as_prompt: bool = False) -> str:
        """Render messages that came from `rewritten`. A template is a program, so this can raise anything."""
        null_content = any("tool_calls" in m for m in messages) and self._calls and self._calls.null_content
        spelled = [_spelled(message, self._wants_parts, bool(null_content)) for message in messages]
        return self._apply(spelled, arguments, as_prompt).replace(SHIELD, "")

    def rewritten(self, parts: list[Messages], tools: list[Message] | None) -> tuple[list[Messages], bool]:
        """Return a prompt and its responses as the template can write them, and whether Hermes tags were added."""
        prefill = parts[0][-1] if len(parts) == 1 else None  # the model has to continue it unchanged
        parts = [[m if m is prefill else self._with_reasoning_apart(m) for m in part] for part in parts]
        has_calls = any("tool_calls" in message for part in parts for message in part)
        has_results = any(message["role"] == "tool" for part in parts for message in part)
        if not (tools or has_calls or has_results):
            return parts, False
        if self._calls and (self._calls.needs_ids or self.reads_key("tool_call_id")):
            prompt, *responses = parts
            parts = [_with_ids(prompt), *(_with_ids([*prompt, *turns])[len(prompt) :] for turns in responses)]
        written = [self._with_writable_tools(part) for part in parts]
        lists_tools = bool(tools) and not self.writes_tools
        if tools and lists_tools:
            written[0] = _with_tools(written[0], tools, self._writes_system)
        return written, lists_tools or (has_calls and not self._calls) or (has_results and not self._writes_results)

    def doubles_reasoning(self, message: Message) -> bool:
        """Return whether the template writes an empty `<think>` block before the one in this message's text."""
        return message["role"] == "assistant" and "</think>" in message["content"] and self._adds_reasoning

    def mentions(self, name: str) -> bool:
        return name in self._source

    def reads_key(self, key: str) -> bool:
        return key in self._keys

    def has_written(self, text: str) -> bool:
        """Return whether a text starts as the template's conversations do, and goes from user to assistant."""
        return bool(self._own_form.match(text))

    @cached_property
    def tags(self) -> re.Pattern[str]:
        """Return a pattern for the tags that the template may look for, such as `</think>`, except end-of-turn tags."""
        names = {tag for tag in TAG.findall(self._source) if tag not in self.closing and re.search(r"[^\W\d]{3}", tag)}
        names = {tag for tag in names if tag.startswith("<") or tag.isupper()}  # the others are Jinja's subscripts
        return re.compile(
            "|".join(f"{re.escape(t[0])}(?:{SHIELD})?{re.escape(t[1:])}" for t in sorted(names)) or "(?!)"
        )

    @cached_property
    def closing(self) -> str:
        """Return what the template writes after the assistant's last turn."""
        return self._try([USER, _REPLY | {"content": WORD}]).partition(WORD)[2].strip()

    @cached_property
    def opening(self) -> str:
        """Return what the template writes before the user's first message."""
        return self._try([USER | {"content": WORD}], as_prompt=True).partition(WORD)[0]

    @cached_property
    def _own_form(self) -> re.Pattern[str]:
        asked = self._try([USER | {"content": WORD}], as_prompt=True).partition(WORD)[2]
        header = asked[: next((tag.start() for tag in TAG.finditer(asked) if REASONING_TAG.search(tag[0])), None)]
        lines = [line.strip() for line in self.opening.splitlines() if line.strip()]
        if not (openers := TAG.findall(self.opening) or lines[:1] + lines[-1:]) or not header.strip():
            return re.compile("(?!)")
        change = r"\s*".join(map(re.escape, header.split()))
        return re.compile(rf"(?s)\s*(?:{'|'.join(map(re.escape, openers))}).*?{change}")

    @cached_property
    def writes_tools(self) -> bool:
        return WORD in self._try([USER, _REPLY], [_tool(WORD)])

    @cached_property
    def _wants_parts(self) -> bool:
        """Return whether the template needs a message's content as a list of parts, as some vision models' do."""
        probe = [USER | {"content": WORD}]
        return WORD not in self._try(probe, parts=False) and WORD in self._try(probe, parts=True)

    @cached_property
    def _adds_reasoning(self) -> bool:
        text = self._try([USER | {"content": WORD}, _REPLY | {"content": "<think>a</think>b"}])
        return text.partition(WORD)[2].count("</think>") > 1

    @cached_property
    def _writes_reasoning(self) -> bool:
        return WORD in self._try([USER, _REPLY | {"reasoning_content": WORD}])

    @cached_property
    def _writes_system(self) -> bool:
        return WORD in self._try([{"role": "system", "content": WORD}, USER, _REPLY])

    @cached_property
    def _calls(self) -> _CallSpelling | None:
        """Return the plainest spelling of a tool call that the template writes, or None.

        A spelling with which it also writes the call's result is preferred.
        """
        spellings = [_CallSpelling(*choice) for choice in product((False, True), repeat=3)]
        working = [spelling for spelling in spellings if self._writes_call(spelling)]
        return next((s for s in working if self._writes_result(s)), working[0] if working else None)

    @cached_property
    def _writes_results(self) -> bool:
        return self._writes_result(self._calls or _CallSpelling(False, True, False))

    def _writes_call(self, spelling: _CallSpelling) -> bool:
        text = self._try([USER, _calling(f"{WORD}f", spelling)], [_tool("f")])
        return f"{WORD}f" in text and f"{WORD}x" in text and str({"x": f"{WORD}x"}) not in text

    def _writes_result(self, spelling: _CallSpelling) -> bool:
        result = {"role": "tool", "name": "f", "content": f"{WORD}r"}
        result |= {"tool_call_id": "123456789"} if spelling.needs_ids else {}
        return f"{WORD}r" in self._try([USER, _calling("f", spelling), result, _REPLY], [_tool("f")])

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Move reasoning out of the text, for a template that looks for it only in a field of its own."""
        if (
            not self.doubles_reasoning(message)
            or not self._writes_reasoning
            or reasoning_of(message)
            or PREFILL in message
        ):
            return message
        reasoning, _, answer = message["content"].partition("</think>")
        return message | {
            "reasoning_content": reasoning.strip().removeprefix("<think>").strip(),
            "content": answer.lstrip(),
        }

    def _with_writable_tools(self, messages: Messages) -> Messages:
        """Move the tool calls and results that the template would lose into the messages' text, in Hermes' tags."""
        written: Messages = []
        follows_result = False
        for message in messages:
            is_result = message["role"] == "tool" and not self._writes_results
            if is_result:
                message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            elif "tool_calls" in message:
                message = self._with_writable_calls(message)
            if (is_result or follows_result) and written and message["role"] == written[-1]["role"] == "user":
                written[-1] = written[-1] | {"content": f"{written[-1]['content']}\n{message['content']}"}
            else:
                written.append(message)
            follows_result = is_result
        return written

    def _with_writable_calls(self, message: Message) -> Message:
        if self._calls is None:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
            return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        written = []
        for call in message["tool_calls"]:
            function = call["function"]
            if self._calls.as_text:
                function = function | {"arguments": call.get(ARGUMENTS_TEXT) or _json(function["arguments"])}
            written.append(_without(call, ARGUMENTS_TEXT) | {"function": function})
        return message | {"tool_calls": written}

    def _apply(self, messages: Messages, arguments: dict[str, Any], as_prompt: bool) -> str:
        arguments = self._kwargs | arguments | {"add_generation_prompt": as_prompt}
        if all(message["content"] is not None for message in messages):
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        # apply_chat_template removes a null content before the template sees it.
        source = self._tokenizer.get_chat_template(None, arguments.get("tools"))
        texts, _ = render_jinja_template(
            [messages], chat_template=source, **self._tokenizer.special_tokens_map | arguments
        )
        return texts[0]

    def _try(
        self, messages: Messages, tools: list[Message] | None = None, as_prompt: bool = False, parts: bool | None = None
    ) -> str:
        spelled = [_spelled(message, self._wants_parts if parts is None else parts, False) for message in messages]
        try:
            return self._apply(spelled, {"tools": tools} if tools else {}, as_prompt)
        except Exception:  # a template that refuses something does not write it
            return ""


def _spelled(message: Message, as_parts: bool, null_content: bool) -> Message:
    if reasoning := reasoning_of(message):
        message = message | dict.fromkeys(REASONING_KEYS, reasoning)
    if null_content and "tool_calls" in message and not message["content"]:
        return message | {"content": None}
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]} if as_parts else message


def _with_ids(messages: Messages) -> Messages:
    """Add missing ids to tool calls, and tie each result without an id to the next unanswered call of its name."""
    written, unanswered = [], list[Message]()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{"id": f"{number:05}{index:04}"} | call for index, call in enumerate(message["tool_calls"])]
            message, unanswered = message | {"tool_calls": calls}, calls
        elif message["role"] == "tool" and unanswered:
            named = [call for call in unanswered if call["function"]["name"] == message.get("name")]
            message = message | {"tool_call_id": message.get("tool_call_id", (named or unanswered)[0]["id"])}
            unanswered = [call for call in unanswered if call["id"] != message["tool_call_id"]]
        written.append(message)
    return written


def _with_tools(prompt: Messages, tools: list[Message], may_add_system: bool) -> Messages:
    listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
    if prompt and (prompt[0]["role"] == "system" or not may_add_system):
        return [prompt[0] | {"content": f"{prompt[0]['content']}\n\n{listing}"}, *prompt[1:]]
    return [{"role": "system", "content": listing}, *prompt]


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tool(name: str) -> Message:
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


def _calling(name: str, spelling: _CallSpelling) -> Message:
    arguments = {"x": f"{WORD}x"}
    call = {
        "type": "function",
        "function": {"name": name, "arguments": _json(arguments) if spelling.as_text else arguments},
    }
    call |= {"id": "123456789"} if spelling.needs_ids else {}
    return {"role": "assistant", "content": None if spelling.null_content else "", "tool_calls": [call]}
