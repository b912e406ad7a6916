"""verl's tools: the classes that a tool YAML lists, and the functions of a file that are marked `@function_tool`."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from .verl_stand_ins import provide_verl

Schema = dict[str, Any]
_ENTRY_KEYS = ("class_name", "config", "tool_schema")
_VERL_KEEPS = ("description", "enum", "required")  # keywords that a schema lacks only if its author left them out


class BadToolFile(Exception):
    """A file of verl's tools cannot be used. The message says why, and needs no traceback."""


class UnusableResponse(Exception):
    """A tool returned something that cannot be trained on. The fault is the tool's, so the model is not told."""


@dataclass(kw_only=True)
class AgentData:
    """What a tool class gets as `agent_data`. Only its changes to `extra_fields` outlast the call."""

    request_id: str
    messages: list[dict[str, Any]]
    tools_kwargs: dict[str, Any]
    extra_fields: dict[str, Any]
    metrics: dict[str, Any] = field(default_factory=dict)
    image_data: None = None
    video_data: None = None
    audio_data: None = None


@dataclass(frozen=True)
class VerlTool:
    schema: Schema
    run: Callable[[dict[str, Any], AgentData], Awaitable[tuple[Any, Any]]]  # gives a ToolResponse and a reward

    async def call(
        self, arguments: Mapping[str, Any], context: Mapping[str, Any]
    ) -> tuple[str, float | None, dict[str, Any]]:
        """Run the tool, and return its text, its reward and the episode's extra fields."""
        name, data = self.schema["function"]["name"], AgentData(**copy.deepcopy(dict(context)))
        response, reward = await self.run(dict(arguments), data)
        if response.image or response.video:
            raise UnusableResponse(f"The tool {name} returned an image or a video. Tools can only return text.")
        try:
            return response.text or "", None if reward is None else float(reward), data.extra_fields
        except (TypeError, ValueError):
            raise UnusableResponse(f"The tool {name} returned the reward {reward!r}, which is not a number.") from None


def load(file: Path) -> list[VerlTool]:
    """Return the tools of a YAML or Python file, in the order in which verl shows them to the model."""
    if not file.is_file():
        raise BadToolFile(f"There is no file {file}.")
    provide_verl()
    if (folder := str(file.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    if file.suffix == ".py":
        return _functions(file)
    tools = []
    for number, entry in enumerate(_entries(file), start=1):
        try:
            tools.append(_class_tool(entry))
        except BadToolFile as error:
            raise BadToolFile(f"{file}, tool {number}: {error}") from None
    return tools


def _entries(file: Path) -> list[Any]:
    try:
        with file.open("rb") as stream:  # from bytes, the YAML reader finds the encoding itself
            content = OmegaConf.to_container(OmegaConf.load(stream), resolve=True, throw_on_missing=True)
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise BadToolFile(f"{file} cannot be read as verl's tool YAML: {' '.join(str(error).split())}") from None
    if not (isinstance(content, dict) and isinstance(entries := content.get("tools"), list) and entries):
        raise BadToolFile(f"{file} needs a list `tools`, whose entries have {', '.join(_ENTRY_KEYS)}.")
    return entries


def _class_tool(entry: Any) -> VerlTool:
    if not (isinstance(entry, dict) and isinstance(config := entry.get("config") or {}, dict)):
        raise BadToolFile(f"it has to be a mapping with {', '.join(_ENTRY_KEYS)}, and config has to be one too.")
    if config.get("type") == "mcp" or "mcp" in entry:
        raise BadToolFile(
            "verl's MCP entries are not read. Remove it, and add the server to agent.tools as mcp:URL or mcp:COMMAND."
        )
    if config.get("type", "native") != "native":
        raise BadToolFile(f"config.type is {config['type']!r}, and has to be native.")
    written, schemas = entry.get("tool_schema"), sys.modules["verl.tools.schemas"]
    try:
        schema = None if written is None else schemas.OpenAIFunctionToolSchema.model_validate(written)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadToolFile(f"{'.'.join(map(str, ['tool_schema', *first['loc']]))}: {first['msg']}.") from None
    tool = _class_named(entry.get("class_name"))(config=config, tool_schema=schema)
    if getattr(tool, "tool_schema", None) is None:
        raise BadToolFile(f"{entry['class_name']} has no tool_schema. Its __init__ has to call BaseTool's.")
    return VerlTool(_shown(tool.tool_schema, written or {}), partial(_run_class, tool))


def _class_named(path: Any) -> Any:
    if not (isinstance(path, str) and "." in path and all(part.isidentifier() for part in path.split("."))):
        raise BadToolFile(f"class_name is {path!r}, and has to be a dotted path such as my_tools.Search.")
    module_name, _, name = path.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        if module_name.startswith("verl."):
            raise BadToolFile(
                f"{path} was not found. Windlass has verl's base classes, but not the tools that older releases of "
                "verl came with. Run from a checkout of verl that has it, or copy its file beside the YAML and change "
                "class_name. To run code, agent.tools=[python] is built in."
            ) from None
        raise BadToolFile(
            f"there is no module {module_name} in the working directory, beside the YAML or on PYTHONPATH."
        ) from None
    if not callable(found := getattr(module, name, None)):
        raise BadToolFile(f"{module_name} has no class {name}.")
    return found


async def _run_class(tool: Any, arguments: dict[str, Any], data: AgentData) -> tuple[Any, Any]:
    own = data.tools_kwargs.get(tool.name) or {}  # Parquet fills in None for what only other rows have
    match await tool.create(create_kwargs=own.get("create_kwargs") or {}):
        case (instance_id, _):
            pass
        case other:
            raise UnusableResponse(f"create() of the tool {tool.name} returned {other!r}, not (id, ToolResponse).")
    try:
        returned = await tool.execute(instance_id, arguments, agent_data=data)
    finally:
        if instance_id:
            await tool.release(instance_id)
    match returned:
        case (response, reward, _) if _is_response(response):
            return response, reward
    raise UnusableResponse(
        f"execute() of the tool {tool.name} returned {returned!r:.200}, not (ToolResponse, reward, metrics)."
    )


def _functions(file: Path) -> list[VerlTool]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if "verl.tools.function_tool" not in sys.modules and not importlib.util.find_spec("verl.tools.function_tool"):
        raise BadToolFile(f"The installed verl has no @function_tool. Name each function as {file}:NAME instead.")
    registry = importlib.import_module("verl.tools.function_tool").FUNCTION_TOOL_REGISTRY
    registry.clear()
    spec = importlib.util.spec_from_file_location(f"windlass_verl_tools_{file.stem}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    if not registry:
        raise BadToolFile(f"{file} has no function marked @function_tool. Name a plain function as {file}:NAME.")
    tools = []
    for _, tool in sorted(registry.items()):
        hinted: Schema = {}
        with suppress(DocstringParsingException, TypeHintParsingException):  # one with `schema=` needs no hints
            hinted = get_json_schema(tool.fn)
        tools.append(VerlTool(_shown(tool.tool_schema, hinted), partial(_run_function, tool.fn)))
    return tools


async def _run_function(function: Callable[..., Any], arguments: dict[str, Any], data: AgentData) -> tuple[Any, Any]:
    if inspect.iscoroutinefunction(function):
        returned = await function(**arguments)
    else:
        returned = await asyncio.to_thread(partial(function, **arguments))
    parts = returned if isinstance(returned, tuple) else (returned,)
    if not 1 <= len(parts) <= 3:
        raise UnusableResponse(
            f"The tool {function.__name__} returned {len(parts)} values, not (response, reward, metrics)."
        )
    response, reward = (*parts, None)[:2]
    if not _is_response(response):
        text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
        response = sys.modules["verl.tools.schemas"].ToolResponse(text=text)
    return response, 0.0 if reward is None else reward


def _is_response(value: Any) -> bool:
    return isinstance(value, sys.modules["verl.tools.schemas"].ToolResponse)


def _shown(validated: Any, written: Schema) -> Schema:
    """Return the schema as verl shows it, with the keywords of the written one that verl's own classes drop."""
    schema: Schema = validated.model_dump(exclude_unset=True, exclude_none=True)
    shown, full = (one.get("function", {}).get("parameters", {}) for one in (schema, written))
    pairs = [(one, full.get("properties", {}).get(name, {})) for name, one in shown.get("properties", {}).items()]
    for kept, original in [(shown, full), *pairs]:
        if kept.get("type") == original.get("type"):
            kept |= {key: value for key, value in original.items() if key not in kept and key not in _VERL_KEEPS}
    return schema
