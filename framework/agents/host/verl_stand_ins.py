"""The names that tools written for verl import, for a process in which verl itself cannot be imported."""

import importlib
import importlib.util
import os
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict


class OpenAIFunctionPropertySchema(BaseModel):
    """One parameter of a tool. Unlike verl's class, it keeps further keywords of JSON Schema, such as `items`."""

    model_config = ConfigDict(extra="allow")
    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(BaseModel):
    model_config = ConfigDict(extra="allow")
    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(type="object", properties={})
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not any((self.text, self.image, self.video))

    def is_text_only(self) -> bool:
        return bool(self.text) and not any((self.image, self.video))


class BaseTool:
    """A tool whose `create`, `execute` and `release` run in turn for each call."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config, self.tool_schema = config, tool_schema
        if tool_schema is None:
            self.tool_schema = self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise TypeError(f"{type(self).__name__} needs a tool_schema in its entry, or get_openai_tool_schema().")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        raise NotImplementedError(f"{type(self).__name__} does not define execute().")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        return None


@dataclass(frozen=True)
class FunctionTool:
    name: str
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema


FUNCTION_TOOL_REGISTRY: dict[str, FunctionTool] = {}


def function_tool(name: Any = None, *, schema: OpenAIFunctionToolSchema | dict[str, Any] | None = None) -> Any:
    """Register a function as a tool. The decorator works bare, with a name, or with a schema."""
    if callable(name):
        return function_tool(schema=schema)(name)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        from transformers.utils import get_json_schema  # files with only classes are spared this slow import

        tool_name, described = name or function.__name__, schema
        if described is None:
            described = get_json_schema(function)
            described["function"]["name"] = tool_name
        tool = FunctionTool(tool_name, function, OpenAIFunctionToolSchema.model_validate(described))
        if FUNCTION_TOOL_REGISTRY.setdefault(tool_name, tool).fn is not function:
            raise ValueError(f"Two functions are registered as the tool {tool_name}.")
        return function

    return register


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function as it is, since verl's tracing is off."""
    return function


_SCHEMAS = (OpenAIFunctionPropertySchema, OpenAIFunctionParametersSchema, OpenAIFunctionSchema)
_MODULES = {
    "verl.tools.schemas": [kind.__name__ for kind in (*_SCHEMAS, OpenAIFunctionToolSchema, ToolResponse)],
    "verl.tools.base_tool": ["BaseTool", "OpenAIFunctionToolSchema", "ToolResponse"],
    "verl.tools.function_tool": ["FUNCTION_TOOL_REGISTRY", "FunctionTool", "function_tool"],
    "verl.utils.rollout_trace": ["rollout_trace_op"],
}


def provide_verl() -> None:
    """Make the modules that verl's tools import available in this process. Only a tool's process may call this.

    verl's own are used if they can be imported. If they cannot, as in a checkout of verl whose dependencies are not
    installed, the stand-ins take their place, and verl's other modules are still found in that checkout.
    """
    if "verl.tools.base_tool" in sys.modules:
        return
    if os.getcwd() not in sys.path:  # verl's scripts run from its checkout, and name tools from there
        sys.path.append(os.getcwd())
    folders: list[str] = []
    if found := importlib.util.find_spec("verl"):
        try:
            importlib.import_module("verl.tools.base_tool")
        except Exception as error:
            folders = list(found.submodule_search_locations or ())
            print(f"verl cannot be imported ({error!r}), so its tools get Windlass's base classes.", file=sys.stderr)
        else:
            return
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]  # a failed import leaves some of its modules behind
    for name in ("verl", "verl.tools", "verl.utils", *_MODULES):
        spec = ModuleSpec(name, loader=None)
        if name not in _MODULES:
            spec.submodule_search_locations = [str(Path(folder, *name.split(".")[1:])) for folder in folders]
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(module).update({member: globals()[member] for member in _MODULES.get(name, ())})
        if parent := name.rpartition(".")[0]:
            setattr(sys.modules[parent], name.rpartition(".")[2], module)
