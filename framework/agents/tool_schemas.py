"""The schema of a function that is a tool, as transformers and TRL make it."""

import inspect
from collections.abc import Mapping
from typing import Any

from framework.data.messages import Message
from framework.errors import InputError, brief

_MISSING = "(none)"  # this stands in for a description, since transformers requires them all


def schema_of(key: str, *, name: str, doc: str, hints: Mapping[str, Any], required: list[str]) -> Message:
    """Return the schema of a function that lives in another process. `key` is the setting that names it."""
    from transformers.utils.chat_template_utils import TypeHintParsingException, parse_google_format_docstring

    description, arguments, returns = parse_google_format_docstring(doc.strip())
    names = [parameter for parameter in hints if parameter != "return"]
    if not doc.strip() or not arguments.keys() >= set(names):
        lines = [f"    {parameter}: {arguments.get(parameter) or _MISSING}" for parameter in names]
        doc = "\n".join([description or _MISSING, "Args:", *lines, *(["Returns:", returns] if returns else [])])
    for parameter in names:  # transformers' error would not name the parameter
        try:
            _json_schema(name, doc, {parameter: hints[parameter]}, [])
        except (TypeHintParsingException, ValueError, TypeError) as error:
            raise InputError(f"{key}: the parameter {parameter} of {name} cannot be used. {brief(error)}") from None
    schema = _json_schema(name, doc, hints, required)
    if schema["function"]["description"] == _MISSING:
        schema["function"]["description"] = ""
    for described in schema["function"]["parameters"]["properties"].values():
        if described["description"] == _MISSING:
            described["description"] = ""  # some chat templates fail without the key
    return schema


def _json_schema(name: str, doc: str, hints: Mapping[str, Any], required: list[str]) -> Message:
    from transformers.utils import get_json_schema

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__doc__, stand_in.__annotations__ = name, doc, dict(hints)
    kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    vars(stand_in)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(parameter, kind, default=empty if parameter in required else None, annotation=hint)
            for parameter, hint in hints.items()
            if parameter != "return"
        ]
    )
    return get_json_schema(stand_in)
