"""How the families of models write reasoning and tool calls, as fields of transformers' response templates."""

from dataclasses import dataclass, field
from typing import Any

from framework.data.messages import REASONING_KEYS

Field = dict[str, Any]

_THINK = {"open": "<think>", "close": "</think>"}
_TAGS = {"open": "<tool_call>", "close": "</tool_call>"}
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class Format:
    """A turn is first divided into its parts, and then each call is parsed alone, so that a bad one spoils no other."""

    name: str
    region: Field  # the markup around a call, well-formed or not
    call: Field  # how to parse a call, from the start of its region
    example: str = ""  # shown to a model that wrote a malformed call
    shape: str = ".*"  # what a whole call must match, where the parser would skip what it does not understand
    reasoning: Field = field(default_factory=_THINK.copy)
    content: Field = field(default_factory=dict)  # without delimiters, the content is all other text
    framing: str = "(?!)"  # markup that is removed from the content
    ends: tuple[str, ...] = ()  # tokens at which sampling has to stop, and which a model's files may not declare
    reads_end: bool = False  # whether the delimiters include the token that ends the turn


def _pairs(name_pattern: str, pair_pattern: str) -> Field:
    """Return the field for arguments that are written as tags. Their types come from the tool's schema."""
    arguments = {"tag_pattern": pair_pattern}
    return {"open_pattern": name_pattern, "content": "xml-inline", "content_args": arguments, "transform": _NAMED}


_HARMONY_CALL = r"(?:<\|channel\|>\w+)? ?to="
_HARMONY_HEADER = r"[^<\n]{0,200}(?:<\|(?:channel|constrain)\|>[^<\n]{0,200}){0,2}<\|message\|>"

_ALL = (
    Format(
        "hermes",
        region=_TAGS,
        call={"open": "<tool_call>", "content": "json", "transform": {"function": "{content}"}},
        example='<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>',
    ),
    Format(
        "qwen3_coder",
        region=_TAGS,
        call=_pairs(
            r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        example="<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        shape=r"<tool_call>\s*<function=[^<>\n]+>"
        r"(?>\s*<parameter=[^<>\n]+>(?:(?!\n<parameter=).)*?</parameter>)*\s*</function>\s*",
    ),
    Format(
        "glm",
        region=_TAGS,
        call=_pairs(
            r"<tool_call>\s*(?P<name>[\w.:/-]+)",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        example="<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
        shape=r"<tool_call>\s*[\w.:/-]+"
        r"(?>\s*<arg_key>[^<]+</arg_key>\s*<arg_value>(?:(?!<arg_key>).)*?</arg_value>)*\s*",
        ends=("<|observation|>", "<|user|>"),
    ),
    Format(
        "llama3",
        region={"open_pattern": r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)".*"(?:parameters|arguments)"))'},
        call={
            "open_pattern": r"\A\s*(?:<\|python_tag\|>)?",
            "content": "json",
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        },
        example='{"name": "NAME", "parameters": {"KEY": "VALUE"}}',
        ends=("<|eom_id|>",),
    ),
    Format(
        "gpt-oss",
        region={"open_pattern": rf"{_HARMONY_CALL}(?={_HARMONY_HEADER})", "close": ["<|call|>", "<|end|>"]},
        call={
            "open_pattern": rf"{_HARMONY_CALL}(?:functions\.)?(?P<name>[^\s<]+){_HARMONY_HEADER}",
            "content": "json",
            "transform": _NAMED,
        },
        example='a message to=functions.NAME that holds {"KEY": "VALUE"}',
        reasoning={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        framing=r"<\|start\|>assistant|<\|channel\|>[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>",
        ends=("<|call|>", "<|return|>"),
    ),
    Format(
        "gemma4",
        region={"open": "<|tool_call>", "close": "<tool_call|>"},
        call={
            "open_pattern": r"<\|tool_call>\s*call:(?P<name>[^\s{]+)",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        example="call:NAME{KEY:VALUE}",
        reasoning={"open_pattern": r"<\|channel>(?:thought\n?)?", "close": "<channel|>"},
        ends=("<|tool_response>",),
    ),
)
FORMATS = {known.name: known for known in _ALL}


def delimiters(of: Field, *, sides: tuple[str, ...] = ("open", "close")) -> Field:
    return {key: value for key, value in of.items() if key.removesuffix("_pattern") in sides}


def tokenizers_format(tokenizer: Any) -> Format | None:
    """Return the format that the tokenizer's own response template describes, if that covers tool calls."""
    template = getattr(tokenizer, "response_template", None)
    fields = template.get("fields", {}) if isinstance(template, dict) else {}
    if not delimiters(calls := fields.get("tool_calls", {}), sides=("open",)):
        return None
    reasoning: Field = next((fields[key] for key in REASONING_KEYS if key in fields), {})
    return Format(
        "response_template",
        region=delimiters(calls),
        call={key: value for key, value in calls.items() if key not in delimiters(calls, sides=("close",))},
        reasoning=delimiters(reasoning) if delimiters(reasoning, sides=("open",)) else _THINK,
        content=delimiters(fields.get("content", {})),
        reads_end=True,
    )
