"""Conversations in OpenAI's and ShareGPT's spellings, brought into the one that chat templates expect."""

import ast
import json
import math
import re
from typing import Any

from framework.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {role: role for role in USUAL_ROLES}
_ROLES |= {"human": "user", "function": "tool", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_MESSAGES_AS_TEXT = re.compile(
    r"""(?s)\s*\[\s*\{(?=.*?["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']).*\]\s*"""
)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def as_text(value: Any, what: str, place: str) -> str:
    """A number is taken as it was written."""
    if isinstance(value, bool):
        return json.dumps(value)
    if is_missing(value) or isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: {what} must be text, not {str(value)[:40]}.")
    try:
        (text := str(value)).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {what} holds half a Unicode character, {text[error.start]!r}.") from None
    return text


def text_or_messages(value: Any, what: str, place: str, *, may_parse: bool = True) -> str | Messages:
    if may_parse and isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value):  # as a table holds them
        value = parsed(value, what, place)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return as_text(value, what, place)
    return [_message(message, f"message {number} of {what}", place) for number, message in enumerate(value, start=1)]


def as_tools(value: Any, place: str) -> list[Message] | None:
    tools = parsed(value, "the list of tools", place) if isinstance(value, str) and value.strip() else value
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{place}: the tools must be a list of objects, not {str(value)[:40]!r}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def parsed(text: str, what: str, place: str) -> Any:
    """JSON, or the Python literal that pandas writes for a list or an array."""
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(f"{place}: {what} is not valid JSON: {text[:40]!r}.")


def _message(given: Any, what: str, place: str) -> Message:
    # Parquet gives every message the keys of all the others, as nulls, and templates test for keys.
    pairs = given.items() if isinstance(given, dict) else ()
    message = {str(key).strip().lower(): value for key, value in pairs if not is_missing(value)}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str):
        raise InputError(f"{place}: {what} must be an object with a role and a content.")
    role = _ROLES.get(speaker.strip().lower(), speaker)  # a template may silently drop the turn of a "User"
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker.strip().lower() == "function_call":
        content, calls = None, content
    if isinstance(calls, str):
        calls = parsed(calls, f"the tool call in {what}", place)
    if calls:
        message["tool_calls"] = [_call(call, what, place) for call in (calls if isinstance(calls, list) else [calls])]
    return {
        "role": role,
        "content": _content("" if calls and content is None else content, role, what, place),
    } | message


def _content(content: Any, role: str, what: str, place: str) -> str:
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return "".join(as_text(part.get("text"), f"the content of {what}", place) for part in parts)
    if role == "tool" and isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, f"the content of {what}", place)


def _call(call: Any, what: str, place: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{place}: a tool call in {what} has no name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's files hold JSON text, which a template would quote once more
        arguments = parsed(arguments, f"a tool call's arguments in {what}", place)
    outer = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}
