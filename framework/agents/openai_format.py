"""OpenAI's chat completions on the wire: requests, answers, streams and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from framework.data.messages import Message, Messages, reasoning_of, text_or_messages
from framework.errors import InputError

MODEL = "windlass"  # it has no slash, since clients take what comes before one for a provider's name
_PLACE = "The request"
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")
_ROLES = ("system", "developer", "user", "assistant", "tool")

# These fields change how tokens are chosen. Each is given with the value that leaves the choice as it is.
_SAMPLING = {"temperature": None, "top_p": None, "top_k": None, "seed": None, "reasoning_effort": None, "min_p": 0}
_SAMPLING |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}

_UNCONSTRAINED = "Training needs the model's own samples, so ask for it in the prompt and check the reply."
_UNSUPPORTED = {
    "logit_bias": "Training needs the model's own samples.",
    "logprobs": "Leave it out.",
    "top_logprobs": "Leave it out.",
    "functions": "Use tools.",
    "audio": "The model writes text alone.",
    "web_search_options": "Give the model a function as a tool.",
    "chat_template_kwargs": "Set model.chat_template_kwargs for the run.",
    "continue_final_message": "The model always starts a new turn.",
} | dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice"), _UNCONSTRAINED)


class ApiError(Exception):
    """A request is refused. OpenAI's clients do not retry any status that is used with this."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class _Function(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel, extra="allow"):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    model: str
    messages: Messages  # in Windlass's form
    tools: list[Message] | None
    most_calls: int | None  # in one turn: 0 for tool_choice "none", and 1 without parallel_tool_calls
    max_tokens: int | None
    choices: int
    stop: tuple[str, ...]
    sampling: dict[str, Any]  # what it asks of the sampler, which follows the run's settings instead
    streams: bool
    streams_usage: bool


@dataclass(frozen=True, kw_only=True)
class Answer:
    messages: Messages  # one for each choice
    are_cut_off: Sequence[bool]
    prompt_tokens: int
    completion_tokens: int


def read_request(data: bytes) -> ChatRequest:
    """Parse a request's body. Raise ApiError if it is wrong, or asks for what cannot be honoured."""
    try:
        body = _Body.model_validate_json(data)
        messages = _read_messages(body.messages)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(f"{param or 'The body'} is wrong: {first['msg']}.", param=param) from None
    except InputError as error:
        raise ApiError(str(error), param="messages") from None
    _refuse_unsupported(body)
    others = body.model_extra or {}
    sampling = {name: others[name] for name, neutral in _SAMPLING.items() if others.get(name) not in (None, neutral)}
    if (body.response_format or {}).get("type") == "json_object":
        sampling["response_format"] = "json_object"
    return ChatRequest(
        model=body.model or MODEL,
        messages=messages,
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools or ()] or None,
        most_calls=0 if body.tool_choice == "none" else 1 if body.parallel_tool_calls is False else None,
        max_tokens=min(filter(None, (body.max_tokens, body.max_completion_tokens)), default=None),
        choices=body.n or 1,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ())),
        sampling=sampling,
        streams=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def _refuse_unsupported(body: _Body) -> None:
    def refusal(name: str, what: str, advice: str) -> ApiError:
        return ApiError(f"{what} is not supported. {advice}", code="unsupported_parameter", param=name)

    for name, advice in _UNSUPPORTED.items():
        if (body.model_extra or {}).get(name):
            raise refusal(name, name, advice)
    if body.tool_choice not in (None, "auto", "none"):
        raise refusal("tool_choice", 'A tool_choice other than "auto" or "none"', _UNCONSTRAINED)
    if body.response_format and body.response_format.get("type") not in ("text", "json_object"):
        raise refusal("response_format", "A response_format with a schema", _UNCONSTRAINED)


def _read_messages(given: Messages) -> Messages:
    """Return the messages with only the keys that a template reads, and with one message for each assistant's turn."""
    kept = [_essentials(message, number) for number, message in enumerate(given, start=1)]
    messages: Messages = []
    names: dict[str, str] = {}  # of the tools, by the calls' ids
    for message in text_or_messages(kept, "messages", _PLACE):
        assert isinstance(message, dict)
        for call in message.get("tool_calls", ()):
            if not isinstance(call.get("id", ""), str) or not isinstance(call["function"]["arguments"], dict):
                raise InputError(f"{_PLACE}: a tool call's id must be text, and its arguments a JSON object.")
            names[call.get("id", "")] = call["function"]["name"]
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message["name"] = names[message["tool_call_id"]]
        if messages and _are_one_turn(messages[-1], message):
            first = messages.pop()
            calls = [*first.get("tool_calls", ()), *message.get("tool_calls", ())]
            message = message | first | {"content": first["content"] or message["content"], "tool_calls": calls}
        messages.append(message)
    return messages


def _essentials(message: Message, number: int) -> Message:
    if message.get("role") not in _ROLES:
        raise InputError(f"{_PLACE}: the role of message {number} must be one of {', '.join(_ROLES)}.")
    for key in ("name", "tool_call_id"):
        if not isinstance(message.get(key), str | None):
            raise InputError(f"{_PLACE}: the {key} of message {number} must be text.")
    kept = {"content": ""} | {key: message[key] for key in _MESSAGE_KEYS if message.get(key) not in (None, [])}
    if kept["role"] == "developer":  # OpenAI's newer name for the role, which few templates know
        kept["role"] = "system"
    return kept | ({"reasoning_content": reasoning} if (reasoning := reasoning_of(message)) else {})


def _are_one_turn(first: Message, second: Message) -> bool:
    """Return whether a client has split one turn's text and calls into these two messages."""
    has_calls = "tool_calls" in first or "tool_calls" in second
    return first["role"] == second["role"] == "assistant" and has_calls and not (first["content"] and second["content"])


def write_answer(request: ChatRequest, answer: Answer) -> str:
    """Return the body of a response, which is JSON or, for a streaming request, server-sent events."""
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    usage["total_tokens"] = sum(usage.values())
    choices = [
        {
            "index": index,
            "message": _written(message),
            "logprobs": None,
            "finish_reason": "length" if is_cut_off else "tool_calls" if message.get("tool_calls") else "stop",
        }
        for index, (message, is_cut_off) in enumerate(zip(answer.messages, answer.are_cut_off, strict=True))
    ]
    if not request.streams:
        return json.dumps(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    chunks: list[Message] = [{"choices": [part]} for choice in choices for part in _parts(choice)]
    if request.streams_usage:
        chunks = [*(chunk | {"usage": None} for chunk in chunks), {"choices": [], "usage": usage}]
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))


def _written(message: Message) -> Message:
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)},
        }
        for call in message.get("tool_calls", ())
    ]
    written = {"role": "assistant", "content": message["content"] or (None if calls else ""), "refusal": None}
    optional = {"reasoning_content": reasoning_of(message), "tool_calls": calls}
    return written | {key: value for key, value in optional.items() if value}


def _parts(choice: Message) -> Iterator[Message]:
    """Yield a choice as the parts of a stream."""
    message, part = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield part | {"delta": {"role": "assistant", "content": message["content"] and ""}}
    yield from (part | {"delta": {key: message[key]}} for key in ("reasoning_content", "content") if message.get(key))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield part | {"delta": {"tool_calls": [{"index": index} | call]}}
    yield part | {"delta": {}, "finish_reason": choice["finish_reason"]}
