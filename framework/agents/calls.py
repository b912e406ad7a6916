"""Parses the text of a turn into its reasoning, its content and its tool calls."""

import json
import re
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from framework.agents.formats import Field, Format, delimiters
from framework.data.messages import Message
from framework.data.nesting import require_shallow
from framework.errors import InputError

_RAW = {"content": "text", "content_args": {"strip": False}, "repeats": True}


class Parsed(NamedTuple):
    content: str
    reasoning: str
    functions: list[Message]  # the name and the arguments of each well-formed call
    malformed: list[tuple[str, str]]  # the text of each other call, and what is wrong with it


class TurnParser:
    def __init__(self, call_format: Format) -> None:
        self.format = call_format
        said = {"reasoning": call_format.reasoning | _RAW, "content": call_format.content | _RAW}
        region = delimiters(call_format.region, sides=("close",)) | _RAW
        region["open_pattern"] = f"(?P<opening>{_opening_pattern(call_format.region)})"
        region["transform"] = {"opening": "{opening}", "body": "{content}"}
        self._without_calls, self._with_calls = _template(said), _template(said | {"calls": region})
        self._call = _template({"calls": call_format.call | {"repeats": True}})

    def open_reasoning(self, prompt: str) -> str:
        """Return the tag with which the end of a prompt has opened the reasoning, or "" if none is open."""
        reasoning = self._without_calls.fields["reasoning"]
        opened = next(reversed(list(reasoning.open_re.finditer(prompt))), None)
        is_closed = opened and reasoning.close_re and reasoning.close_re.search(prompt, opened.end())
        return opened[0] if opened and not is_closed else ""

    def parse(self, text: str, tools: list[Message] | None) -> Parsed:
        """Parse any text without raising. If there are no tools, the markup of calls stays in the content."""
        parts = parse_response(text, self._with_calls if tools else self._without_calls, prefix="")
        functions, malformed = [], []
        for region in parts.get("calls", ()):
            call = region["opening"] + region["body"]
            try:
                functions += self._functions(call, tools or [])
            except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError, InputError) as error:
                closing = self.format.region.get("close")
                malformed.append((call + (closing if isinstance(closing, str) else ""), self._explained(error)))
        content = re.sub(self.format.framing, "", "".join(parts.get("content", ())))
        return Parsed(content, "\n".join(parts.get("reasoning", ())), functions, malformed)

    def _functions(self, call: str, tools: list[Message]) -> list[Message]:
        if not re.fullmatch(self.format.shape, call, re.DOTALL):
            raise _MalformedError("A tag is missing or out of place.")
        found = parse_response(call, self._call, prefix="", tools=[_with_plain_types(tool) for tool in tools])
        calls = [each for item in found["calls"] for each in (item if isinstance(item, list) else [item])]
        return [_checked(each["function"]) for each in calls]

    def _explained(self, error: Exception) -> str:
        if isinstance(cause := error.__cause__, json.JSONDecodeError):
            reason = f" It is not valid JSON: {cause.msg.removesuffix(' at')}."
        elif isinstance(error, RecursionError | InputError):
            reason = " It is nested too deep."
        else:
            reason = f" {error}" if isinstance(error, _MalformedError) else ""
        advice = f" Write it as {self.format.example}" if self.format.example else ""
        return f"The tool call could not be parsed.{reason}{advice}"


class _MalformedError(ValueError):
    """A fault in a call, in words for the model."""


def _checked(function: Any) -> Message:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise _MalformedError("It has no name.")
    arguments = function.get("arguments", {} if len(function) == 1 else None)
    if not isinstance(arguments, dict):
        raise _MalformedError("Its arguments must be an object.")
    require_shallow({"arguments": arguments}, "the call")
    checked = {"name": function["name"].strip(), "arguments": arguments}
    try:
        json.dumps(checked, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise _MalformedError("It holds NaN, an infinite number or half a Unicode character.") from None
    return checked


def _with_plain_types(tool: Message) -> Message:
    """Let parameters that refer to a definition be objects or arrays, since transformers does not follow `$ref`."""
    function = tool.get("function", tool)
    parameters = function.get("parameters")
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties"), dict):
        return tool
    properties = {
        name: {"type": ["object", "array"]} | schema if isinstance(schema, dict) and "'$ref'" in str(schema) else schema
        for name, schema in parameters["properties"].items()
    }
    return function | {"parameters": {"properties": properties}}


def _opening_pattern(region: Field) -> str:
    if "open_pattern" in region:
        return str(region["open_pattern"])
    texts = [region["open"]] if isinstance(region["open"], str) else region["open"]
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _template(fields: dict[str, Field]) -> Any:
    # An anchor is required, but unused: only the text of one turn is ever parsed.
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
