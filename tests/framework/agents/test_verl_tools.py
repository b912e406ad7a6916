"""verl's tool files and classes, where verl is not installed."""

import asyncio
import json
import sys

import pytest

from framework.agents.host import verl_stand_ins
from framework.agents.host.verl_tools import BadToolFile, UnusableResponse, load

CLASSES = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

EVENTS = []


class Adder(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        EVENTS.append(("create", kwargs))
        return "id", ToolResponse(text="never shown")

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        data = kwargs["agent_data"]
        EVENTS.append(("execute", instance_id, data.request_id, data.messages))
        data.extra_fields.setdefault("sums", []).append(sum(parameters["terms"]))
        return ToolResponse(text=str(data.extra_fields["sums"][-1])), self.config["reward"], {}

    async def release(self, instance_id, **kwargs):
        EVENTS.append(("release", instance_id))


class Echo(BaseTool):
    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema(type="function", function={"name": "echo", "description": "Echo."})

    async def execute(self, instance_id, parameters, **kwargs):
        return eval(parameters["returns"])
"""
YAML = """
tools:
  - class_name: shop_tools.Adder
    config: {type: native, reward: "${half}"}
    tool_schema:
      function:
        parameters:
          required: [terms]
          properties:
            terms: {items: {type: integer}, description: The terms., type: array}
          type: object
        description: Add → sum.
        name: add
      type: function
  - class_name: shop_tools.Echo
    config: {type: native}
half: 0.5
"""
FUNCTIONS = '''
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse


@function_tool("total")
async def add(terms: list[int]) -> int:
    """Add.

    Args:
        terms: The terms.
    """
    return sum(terms)


@function_tool
def now() -> str:
    """Tell the time."""
    return "noon"


@function_tool(schema={"type": "function", "function": {"name": "echo", "description": "Echo."}})
def echo(**arguments):
    return eval(arguments["returns"])
'''
TERMS = {"type": "array", "description": "The terms.", "items": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": {"terms": TERMS}, "required": ["terms"]}


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    """Return a function that writes a file and loads it. The modules that this adds are removed afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "shop_tools.py").write_text(CLASSES)

    def write_and_load(text, name="tools.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return load(tmp_path / name)

    yield write_and_load
    for name in [name for name in sys.modules if name.partition(".")[0] in ("verl", "shop_tools")]:
        del sys.modules[name]


def call(tool, arguments, **context):
    empty = {"request_id": "r", "messages": [], "tools_kwargs": {}, "extra_fields": {}}
    return asyncio.run(tool.call(arguments, empty | context))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_has_verls_order_of_keys_and_keeps_items(loaded, encoding):
    add, echo = loaded(YAML, encoding=encoding)
    function = {"name": "add", "description": "Add → sum.", "parameters": PARAMETERS}
    assert json.dumps(add.schema) == json.dumps({"type": "function", "function": function})
    assert echo.schema == {"type": "function", "function": {"name": "echo", "description": "Echo."}}


def test_a_class_is_created_executed_and_released_for_each_call(loaded):
    add, messages, fields = loaded(YAML)[0], [{"role": "user", "content": "?"}], {"sums": [1]}
    kwargs = {"add": {"create_kwargs": {"truth": 5}}, "echo": None}
    result = call(add, {"terms": [2, 3]}, tools_kwargs=kwargs, messages=messages, extra_fields=fields)
    assert result == ("5", 0.5, {"sums": [1, 5]}) and fields == {"sums": [1]}
    with pytest.raises(KeyError, match="terms"):
        call(add, {}, tools_kwargs={"add": None})
    assert [
        *[("create", {"create_kwargs": {"truth": 5}}), ("execute", "id", "r", messages), ("release", "id")],
        *[("create", {"create_kwargs": {}}), ("execute", "id", "r", []), ("release", "id")],
    ] == sys.modules["shop_tools"].EVENTS


def test_what_a_class_may_return(loaded):
    echo = loaded(YAML)[1]
    assert call(echo, {"returns": "ToolResponse(), None, {}"}) == ("", None, {})
    for returns, complaint in {
        "ToolResponse(image=[1]), 0, {}": "image or a video",
        "ToolResponse(video=[1]), 0, {}": "image or a video",
        "'text', 0, {}": r"not \(ToolResponse, reward, metrics\)",
        "ToolResponse(), 'high', {}": "not a number",
    }.items():
        with pytest.raises(UnusableResponse, match=complaint):
            call(echo, {"returns": returns})


def test_functions_come_sorted_by_name_and_return_what_verl_allows(loaded):
    echo, now, total = loaded(FUNCTIONS, "functions.py")
    assert total.schema["function"] == {"name": "total", "description": "Add.", "parameters": PARAMETERS}
    assert call(total, {"terms": [1, 2]}) == ("3", 0.0, {}) and call(now, {})[0] == "noon"
    for returns, expected in {
        "{'a': 'é'}": ('{"a": "é"}', 0.0),
        "[1]": ("[1]", 0.0),
        "ToolResponse(text='t')": ("t", 0.0),
        "('t',)": ("t", 0.0),
        "'t', None": ("t", 0.0),
        "{}, 2, {'m': 1}": ("{}", 2.0),
    }.items():
        assert call(echo, {"returns": returns})[:2] == expected
    with pytest.raises(UnusableResponse, match="returned 4 values"):
        call(echo, {"returns": "1, 2, 3, 4"})
    with pytest.raises(BadToolFile, match="no function marked @function_tool"):
        loaded("def plain(): ...", "plain.py")


def test_a_checkout_of_verl_without_its_dependencies_still_gives_its_tools(loaded, tmp_path, capsys):
    (tmp_path / "verl" / "tools").mkdir(parents=True)
    (tmp_path / "verl" / "__init__.py").write_text("import a_missing_dependency")
    (tmp_path / "verl" / "tools" / "shop.py").write_text(CLASSES.replace("from verl.tools.", "from ."))
    verl_stand_ins.provide_verl()  # a tool's process calls this before it loads any file
    add = loaded(YAML.replace("shop_tools", "verl.tools.shop"))[0]
    assert call(add, {"terms": [4]})[0] == "4" and "a_missing_dependency" in capsys.readouterr().err


def test_a_verl_that_can_be_imported_is_used(loaded, tmp_path):
    """Its schema classes drop `items`, as verl's do."""
    with open(verl_stand_ins.__file__) as source:
        own = source.read().replace('extra="allow"', 'extra="ignore"')
    for name, text in {
        "__init__.py": "",
        "tools/schemas.py": own,
        "tools/base_tool.py": "from .schemas import BaseTool",
        "utils/rollout_trace.py": "from ..tools.schemas import rollout_trace_op",
    }.items():
        (tmp_path / "verl" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "verl" / name).write_text(text)
    add = loaded(YAML)[0]
    assert sys.modules["shop_tools"].BaseTool.__module__ == "verl.tools.schemas"
    assert add.schema["function"]["parameters"] == PARAMETERS and call(add, {"terms": [4]})[0] == "4"
    with pytest.raises(BadToolFile, match="installed verl has no @function_tool"):
        loaded(FUNCTIONS, "functions.py")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("shop_tools.Adder", "verl.tools.gsm8k_tool.Gsm8kTool", "tool 1: .*copy its file beside the YAML"),
        ("shop_tools.Echo", "nowhere.tools.Echo", "tool 2: there is no module nowhere.tools"),
        ("shop_tools.Echo", "shop_tools.Eco", "shop_tools has no class Eco"),
        ("shop_tools.Echo", "Echo", "has to be a dotted path"),
        ("{type: native}", "{type: mcp}", "mcp:URL or mcp:COMMAND"),
        ("{type: native}", "{type: remote}", "has to be native"),
        ("{type: native}", "native", "has to be a mapping"),
        ("name: add", "nme: add", "tool_schema.function.name: Field required"),
        ("tools:", "tool:", "needs a list `tools`"),
        ("half: 0.5", "", "cannot be read .*half"),
        ("half: 0.5", "\thalf: [", "cannot be read .*line 17"),
        (YAML, "", "needs a list `tools`"),
        (YAML, "3", "cannot be read"),
    ],
)
def test_a_bad_yaml_is_refused_with_its_cause(loaded, old, new, complaint):
    with pytest.raises(BadToolFile, match=complaint):
        loaded(YAML.replace(old, new))
