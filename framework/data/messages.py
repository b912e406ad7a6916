"""Conversations in the spellings of OpenAI, ShareGPT and other trainers, brought into the one that templates expect."""

import ast
import json
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from framework.data.nesting import require_shallow
from framework.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {role: role for role in USUAL_ROLES}
_CALL_ROLES = ("function_call", "tool_call")
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model", *_CALL_ROLES), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "tool_response", "tool_result"), "tool")

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PREFILL = "_prefill"  # a message key: how many characters of the content belong to the prompt
PREFILL_REASONING = "_prefill_reasoning"  # a message key: the reasoning belongs to the prompt too
ARGUMENTS_TEXT = "_arguments_text"  # a tool call key: the arguments as the file spells them, if json.dumps would differ
# For each flag that other trainers put on a message, the value that asks to train it.
_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "train", "training"), True) | {"masked": False}
KNOWN_KEYS = frozenset(
    {"role", "content", "tool_calls", "prefix", PREFILL, PREFILL_REASONING, *REASONING_KEYS, *_FLAGS}
)

NO_MEDIA = "Windlass trains on text alone so far."
_MEDIA = re.compile("image|video|audio")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*?["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']).*\]\s*"""
)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def common_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the two sequences' common prefix."""
    return bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda size: one[:size] != other[:size])


def as_text(value: Any, what: str, place: str) -> str:
    """Return a value as text. A number keeps the spelling that it had in the file."""
    if isinstance(value, bool):
        return json.dumps(value)
    if is_missing(value) or isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: {what} must be text, not {str(value)[:40]}.")
    try:
        (text := str(value)).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {what} holds half a Unicode character, {text[error.start]!r}.") from None
    return text


def as_flag(value: Any, what: str, place: str) -> bool:
    """Read true or false, or 1 or 0, also where a table holds them as text."""
    if (flag := str(value).strip().lower().removesuffix(".0")) not in ("true", "1", "false", "0"):
        raise InputError(f"{place}: {what} must be true or false, or 1 or 0, not {str(value)[:40]!r}.")
    return flag in ("true", "1")


def training_flag(message: Message, place: str) -> bool | None:
    """Return whether a message's flags ask to train it, or None if it has none."""
    flags = [as_flag(message[key], f"a message's {key}", place) == on for key, on in _FLAGS.items() if key in message]
    return all(flags) if flags else None


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def as_messages(part: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": part}] if isinstance(part, str) else part


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, str) else leaf)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a function to every value in nested lists and dicts, but not to the keys."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


def text_or_messages(value: Any, what: str, place: str, *, may_parse: bool = True) -> str | Messages:
    if may_parse and isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value):  # a table stores messages as text
        try:
            value = parsed(value, what, place)
        except InputError:
            if not _only_begins_with_a_list(value):
                raise
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return as_text(value, what, place)
    messages: Messages = []
    for number, given in enumerate(value, start=1):
        message, is_call = _message(given, f"message {number} of {what}", place)
        last = messages[-1] if messages else {}
        is_alike = all(last.get(key) == message[key] for key in message.keys() - {"content", "tool_calls"})
        if is_call and is_alike:  # ShareGPT and ms-swift give each call of one turn a message of its own
            last["tool_calls"] = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            messages += _with_results_apart(message, f"message {number} of {what}", place)
    return messages


def _with_results_apart(message: Message, what: str, place: str) -> Messages:
    """Split off the tools' results, which Gemma's format puts in the assistant's message before its text."""
    results = message.pop("tool_responses", None)
    if not results:
        return [message]
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise InputError(f"{place}: tool_responses in {what} must be a list of objects with a name and a response.")
    turns = [
        _message({"role": "tool", "name": result.get("name"), "content": result.get("response")}, what, place)[0]
        for result in results
    ]
    said = {key: value for key, value in message.items() if key not in ("tool_calls", *REASONING_KEYS)}
    calls = [message | {"content": ""}] if "tool_calls" in message else []
    return [*calls, *turns, *([said] if message["content"] else [])]


def _only_begins_with_a_list(text: str) -> bool:
    """Return whether a text quotes a list of messages and then goes on, as opposed to being a broken list."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text.strip())[1] < len(text.strip())
    return not text.rstrip().removesuffix("]").rstrip().rstrip(",").endswith("}")


def as_tools(value: Any, place: str) -> list[Message] | None:
    tools = parsed(value, "the list of tools", place) if isinstance(value, str) and value.strip() else value
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place}: the tools must be a list of objects, not {str(value)[:40]!r}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def parsed(text: str, what: str, place: str) -> Any:
    """Parse JSON, or the Python literal that pandas writes for a list or an array."""
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        require_shallow({what: value}, place)
        return value
    raise InputError(f"{place}: {what} is not valid JSON: {text[:40]!r}.")


def _message(given: Any, what: str, place: str) -> tuple[Message, bool]:
    """Return the message, and whether its role made it a tool call."""
    # Parquet gives every message the keys of all the others, as nulls, and templates test for keys.
    pairs = given.items() if isinstance(given, dict) else ()
    message = {str(key).strip().lower(): value for key, value in pairs if not is_missing(value)}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str):
        raise InputError(f"{place}: {what} must be an object with a role and a content.")
    role = _ROLES.get(speaker.strip().lower(), speaker)  # a template may silently drop the turn of a "User"
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if is_call := speaker.strip().lower() in _CALL_ROLES:
        content, calls = None, content
    if isinstance(calls, str):
        calls = parsed(calls, f"the tool call in {what}", place)
    if calls:
        message["tool_calls"] = [_call(call, what, place) for call in (calls if isinstance(calls, list) else [calls])]
    for key in (key for key in REASONING_KEYS if not isinstance(message.get(key, ""), str | bool)):
        steps = message[key] if isinstance(message[key], list) else [message[key]]
        message[key] = "\n".join(as_text(step, f"the {key} of {what}", place) for step in steps)
    if role == "assistant" and isinstance(content, list):
        flags = {training_flag(part, place) is False for part in content if isinstance(part, dict)}
        if len(flags) > 1:
            raise InputError(f"{place}: {what} has flags on some of its parts. A turn is trained whole or not at all.")
        message |= {"train": False} if True in flags else {}
    is_optional = calls or reasoning_of(message) or message.get("tool_responses")
    content, reasoning = _content("" if content is None and is_optional else content, role, what, place)
    if reasoning:
        message["reasoning_content"] = reasoning_of(message) + reasoning
    return {"role": role, "content": content} | message, is_call


def _content(content: Any, role: str, what: str, place: str) -> tuple[str, str]:
    """Return the text and the reasoning of a content, which may be a list of parts."""
    what, parts = f"the content of {what}", content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if media := next((kind for kind in kinds if isinstance(kind, str) and _MEDIA.search(kind)), None):
        raise InputError(f"{place}: {what} must be text, and has a part of the type {media[:40]!r}. {NO_MEDIA}")
    if parts and all(kind in (*_TEXT_PARTS, *REASONING_KEYS) for kind in kinds):
        texts = {True: "", False: ""}
        for part in parts:
            text = next(
                (part[key] for key in ("text", "value", "content", part["type"]) if part.get(key) is not None), None
            )
            texts[part["type"] in _TEXT_PARTS] += as_text(text, what, place)
        return texts[True], texts[False]
    if role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, what, place), ""


def _call(call: Any, what: str, place: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{place}: a tool call in {what} has no name.")
    key = next((key for key in ("arguments", "parameters", "args") if function.get(key)), "arguments")
    arguments = function.get(key) or {}
    outer = {name: value for name, value in call.items() if name not in ("name", key) and not is_missing(value)}
    if isinstance(arguments, str):  # OpenAI's files hold JSON text, which most templates would quote once more
        text, arguments = arguments, parsed(arguments, f"a tool call's arguments in {what}", place)
        if text != json.dumps(arguments, ensure_ascii=False, default=str) and text != str(arguments):
            outer[ARGUMENTS_TEXT] = text
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}
