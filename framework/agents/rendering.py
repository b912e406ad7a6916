"""Renders an agent's conversation, whole or one turn's worth at a time.

The text around a turn is found by rendering a short stand-in for the conversation, in which a mark takes the place of
what the model said. So the cost does not grow with the history, and it does not matter that a template rewrites earlier
turns or that two renderings have different dates.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from framework.data.chat.render import Chat
from framework.data.chat.template import REASONING_TAG, SHIELD, TAG, USER, WORD
from framework.data.messages import REASONING_KEYS, Message, Messages, common_start, reasoning_of
from framework.data.rows import Row
from framework.errors import InputError

Tools = list[Message] | None

PROBE = Row("agent", "")
_UNKNOWN_TOOL = "unknown"  # a template that names the tool in its result gets this for a malformed call
_CLOSE_CALLS = ("<|call|>", "<|eom_id|>")  # gpt-oss and Llama 3 may end a turn with these
_OPEN_RESULTS = ("<|observation|>", "<|tool_response>")  # GLM and Gemma 4 end a turn by starting the result
_SAID = {"role": "assistant", "content": WORD}


class Renderer:
    """All texts that it returns have the control tokens disguised that are to stay text."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._template, self._specials = chat, chat.template, chat.specials
        self._added = set(chat.tokenizer.get_added_vocab())
        self._leading_specials = re.compile(rf"(?:\s*(?:{self._specials.special.pattern}))*")
        self._writable: dict[tuple[str, ...], bool] = {}

    def prompt(self, row: Row, messages: Messages, tools: Tools) -> str:
        """Render a whole conversation and the generation prompt."""
        row, messages = self._with_tools(row, tools), [self._screened(message) for message in messages]
        try:
            return self._chat.prompt_text(row, self._rewritten(row, messages), [])
        except InputError:
            plainer = _as_users([_for_strict_templates(message) for message in messages])
            return self._chat.prompt_text(row, self._rewritten(row, plainer), [])

    def after_turn(self, row: Row, history: Messages, added: Messages, tools: Tools) -> str:
        """Return the text from the end of what the model said, before its end token, to the start of its next turn."""
        row, added = self._with_tools(row, tools), [self._screened(message) for message in added]
        is_plainer = not self._can_follow(row, added)
        if is_plainer:
            added = _as_users([_SAID, *added], keeps_results=self._can_follow(row, added[:1]))[1:]
        calls = map_all_texts(history[-1].get("tool_calls", []), self.as_text)
        text = self._after(row, self._opening(history), calls, added)
        if is_plainer and not self._can_follow(row, added):
            roles = ", ".join(message["role"] for message in added)
            raise InputError(f"{row.place}: the chat template cannot follow the model's turn with: {roles}.")
        return text

    def past_end(self, after_turn: str, last_token: str) -> tuple[str, str]:
        """Split the text after a turn into what the turn's last token has already written, and the rest."""
        leading = self._leading_specials.match(after_turn)
        if last_token in self._added and last_token.strip():
            before, found, rest = after_turn.partition(last_token)
            if found and (not before.strip() or (leading and len(before) < leading.end())):
                return before + found, rest
        # A turn is not closed twice. For example, gpt-oss ends with <|return|> where its template writes <|end|>.
        if last_token in self._closers and (first := self._first_token(after_turn)) in self._closers:
            before, found, rest = after_turn.partition(first)
            return before + found, rest
        return "", after_turn

    def turn(self, row: Row, history: Messages, message: Message, tools: Tools) -> tuple[str, str]:
        """Return the end of the generation prompt, and what the model writes after it to say this message."""
        row, before = self._with_tools(row, tools), [*self._opening(history)[:-1], USER | {"content": WORD}]
        if history and history[-1]["role"] == "tool":
            calls, results = _answered([], [{"role": "tool", "content": WORD}])
            before = [*self._opening(history), _calling(calls, "x"), *results]
        said = self._screened(message) | {"content": message.get("content") or ""}
        asked = self._chat.render(row, self._rewritten(row, before), True).partition(WORD)[2]
        whole = self._chat.render(row, self._rewritten(row, [*before, said], is_prompt=False), False)
        whole = whole.partition(WORD)[2]
        shared = common_start(asked, whole)
        if reasoning_of(message) and REASONING_TAG.search(asked[shared:]):  # the prompt has closed the reasoning
            return self.turn(row, history, message | dict.fromkeys(REASONING_KEYS, ""), tools)
        shared = next((tag.start() for tag in TAG.finditer(whole) if tag.start() < shared < tag.end()), shared)
        text = whole[shared:].rstrip() if self._template.closing else whole[shared:]
        if text.endswith(closing := self._template.closing) and self._last_closer:
            return asked, text.removesuffix(closing) + "".join(closing.partition(self._last_closer)[:2])
        if text.endswith(tuple(self._ends)):
            return asked, text
        following = [{"role": "tool", "content": "r"} if "tool_calls" in message else USER]
        end = self._first_token(self._after(row, [USER], [], following)) or self._chat.tokenizer.eos_token or ""
        return asked, text.removesuffix(closing) + end

    def as_text(self, text: str) -> str:
        """Disguise every control token in a text."""
        return self._specials.kept_as_text(_cleaned(text), is_result=True)

    def _after(self, row: Row, opening: Messages, calls: Messages, added: Messages) -> str:
        results = list(takewhile(lambda message: message["role"] == "tool", added))
        calls, results = _answered(calls, results)
        rest = [*results, *added[len(results) :]]
        try:
            return self._after_calls(row, opening, calls, rest)
        except InputError:
            if len(calls) < 2:
                raise
            return self._after_calls(row, opening, calls[:1], rest)  # Llama 3's template takes only one call

    def _after_calls(self, row: Row, opening: Messages, calls: Messages, added: Messages) -> str:
        messages = self._rewritten(row, [*opening, _calling(calls, WORD) if calls else _SAID, *added])
        index = next(n for n, message in enumerate(messages) if message["role"] == "assistant")
        has_calls = "tool_calls" in messages[index]
        if not has_calls:  # calls in Hermes' tags are part of the content
            messages[index] = _SAID
        _, found, text = self._chat.render(row, messages, True).partition(WORD)
        end = min((text.index(end) for end in self._ends if end in text), default=None) if has_calls else 0
        if not found or end is None:
            raise InputError(f"{row.place}: the chat template does not write the model's turn with an end to it.")
        return text[len(text[:end].rstrip()) :]

    def _can_follow(self, row: Row, added: Messages) -> bool:
        """Return whether the template writes messages of these roles after a turn of the model."""
        roles = tuple(role for role, run in groupby(message["role"] for message in added) for _ in list(run)[:2])
        if roles not in self._writable:
            marked = [{"role": role, "content": f"said{n}zq"} for n, role in enumerate(roles)]
            try:
                text = self._after(row, [USER], [], marked)
            except InputError:
                return False
            self._writable[roles] = all(message["content"] in text for message in marked)
        return self._writable[roles]

    def _opening(self, history: Messages) -> Messages:
        """Return the stand-in for all earlier messages. The system prompt stays, since it can turn reasoning off."""
        system = [self._screened(message) for message in history[:1] if message["role"] in ("system", "developer")]
        return [*(message | {"content": message["content"].replace(WORD, "")} for message in system), USER]

    def _rewritten(self, row: Row, messages: Messages, is_prompt: bool = True) -> Messages:
        return self._template.rewritten([messages] if is_prompt else [messages, []], row.tools)[0][0]

    def _with_tools(self, row: Row, tools: Tools) -> Row:
        screened = map_all_texts(tools, lambda text: self._specials.kept_as_text(_cleaned(text), is_result=False))
        return replace(row, tools=screened or None)

    def _screened(self, message: Message) -> Message:
        screened = map_all_texts(message, self.as_text)
        content = message.get("content") or ""
        if message["role"] != "assistant":
            return screened | {"content": screened.get("content") or ""}

        def unless_reasoning(found: re.Match[str]) -> str:
            return found[0] if REASONING_TAG.search(found[0]) else self._specials.disguise(found[0])

        return screened | {"content": self._specials.special.sub(unless_reasoning, _cleaned(content))}

    def _first_token(self, text: str) -> str:
        """Return the control token that a text starts with, after any white space, or ""."""
        found = self._specials.control.match(text.lstrip())
        return found[0] if found else ""

    @cached_property
    def _between_turns(self) -> str:
        return self._chat.render(PROBE, [USER, _SAID, USER], True).partition(WORD)[2]

    @cached_property
    def _last_closer(self) -> str:
        """Return the token with which the model ends a turn of text, or "" if the template writes none."""
        eos, leading = self._chat.tokenizer.eos_token, self._leading_specials.match(self._between_turns)
        if eos and leading and eos in leading[0] and eos in self._template.closing:
            return str(eos)
        return self._first_token(self._template.closing)

    @cached_property
    def _closers(self) -> set[str]:
        earlier = self._first_token(self._between_turns) if self._template.closing else ""
        return {self._last_closer, earlier, *_CLOSE_CALLS} & self._added

    @cached_property
    def _ends(self) -> set[str]:
        return self._closers | (set(_OPEN_RESULTS) & self._added)


def map_all_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a function to every text in nested lists and dicts, keys included."""
    if isinstance(value, dict):
        return {map_all_texts(key, change): map_all_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_all_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _cleaned(text: str) -> str:
    """Replace lone surrogates, and remove what rendering would remove, which could otherwise join a token's halves."""
    while SHIELD in text:
        text = text.replace(SHIELD, "")
    return text.encode(errors="replace").decode()


def _answered(calls: Messages, results: Messages) -> tuple[Messages, Messages]:
    """Return a call for each result, in the model's order, and the results with a name and an id each."""
    names = {call.get("id"): call["function"]["name"] for call in calls}
    results = [{"tool_call_id": f"error{number:04}"} | result for number, result in enumerate(results)]
    results = [{"name": names.get(result["tool_call_id"], _UNKNOWN_TOOL)} | result for result in results]
    places = {call_id: place for place, call_id in enumerate(names)}
    ordered = sorted(results, key=lambda result: places.get(result["tool_call_id"], len(places)))
    return [{"id": result["tool_call_id"], "function": {"name": result["name"]}} for result in ordered], results


def _calling(calls: Messages, last_value: str) -> Message:
    values = ["x"] * (len(calls) - 1) + [last_value]
    written = [
        call | {"type": "function", "function": call["function"] | {"arguments": {"x": value}}}
        for call, value in zip(calls, values, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


def _for_strict_templates(message: Message) -> Message:
    """Give a result a name, as Gemma 4 demands, and drop reasoning beside both text and calls, as gpt-oss demands."""
    if message["role"] == "tool":
        return {"name": _UNKNOWN_TOOL} | message
    has_both = message["content"] and "tool_calls" in message
    return {key: value for key, value in message.items() if not (has_both and key in REASONING_KEYS)}


def _as_users(messages: Messages, keeps_results: bool = False) -> Messages:
    """Turn what strict templates refuse into user messages, and join those that follow each other.

    That is a system message after the first message, and a result that no call precedes.
    """
    written: Messages = []
    for message in messages:
        last = written[-1] if written else {}
        follows_call = "tool_calls" in last or last.get("role") == "tool" or (keeps_results and len(written) == 1)
        if (message["role"] == "tool" and not follows_call) or (message["role"] in ("system", "developer") and last):
            message = {"role": "user", "content": message["content"]}
        if message["role"] == last.get("role") == "user":
            written[-1] = last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            written.append(message)
    return written
