"""Functions as tools, and the processes that run them."""

import ast
import asyncio
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hosted_code
import psutil
import pytest
from harness import wait_for
from hosting import CODE, CONTEXT, call, living, named, opened
from sandboxes import needs_sandbox
from transformers.utils import get_json_schema

from framework import masking
from framework.agents.interface import EpisodeBroken, ToolResult
from framework.agents.slots import Limits
from framework.errors import InputError
from framework.given import giving


@pytest.fixture(scope="module")
def hosts():
    tools = named("add", "forecast", "half_described", "evaluate", "bound", "hang")
    with opened(tools=[*tools, "mcp:left to others"], processes=8) as hosts:
        yield hosts


def test_schemas_are_those_of_transformers_and_descriptions_are_optional(hosts):
    assert hosts.schemas[:2] == [get_json_schema(hosted_code.add), get_json_schema(hosted_code.forecast)]
    half, bare, bound = (schema["function"] for schema in hosts.schemas[2:5])
    assert (half["description"], bare["description"]) == ("Do half.", "")
    assert half["parameters"]["properties"] == {
        "a": {"type": "integer", "description": ""},
        "b": {"type": "string", "description": "Described."},
    }
    assert (bound["name"], list(bound["parameters"]["properties"])) == ("bound", ["a"])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("{'a': [1, None]}", ToolResult("{'a': [1, None]}")),
        ("[]", ToolResult("[]")),
        ("[{'type': 'text', 'text': 'a'}, {'type': 'text', 'text': 'b'}]", ToolResult("ab")),
        ("'a' + chr(0xD800)", ToolResult("a?")),
        ("asyncio.run(asyncio.sleep(0, 'no loop was running'))", ToolResult("no loop was running")),
        ("'torch' in sys.modules, 'framework' in sys.modules", ToolResult("(False, False)")),
        ("os.fork() and os.wait()[1]", ToolResult("0")),
        ("1 / 0", ToolResult("ZeroDivisionError: division by zero", is_error=True)),
    ],
)
def test_a_result_is_text_and_an_exception_goes_to_the_model(hosts, expression, result):
    assert call(hosts, "evaluate", expression=expression) == result


def test_wrong_arguments_go_to_the_model_and_large_ones_arrive(hosts):
    assert call(hosts, "add", b=1) == ToolResult("TypeError: add() missing 1 required positional argument: 'a'", True)
    assert call(hosts, "bound", a=1) == ToolResult("11")
    assert call(hosts, "bound", a=1, b=2).is_error
    assert call(hosts, "add", a="x" * 3_000_000, b="y").text == "x" * 3_000_000 + "y"


def test_a_worker_and_its_loop_are_reused_from_any_thread(hosts):
    def forecast():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call, hosts, "forecast", places=[], unit="c", span=[1, 2]).result()

    assert (first := forecast()) == forecast()
    assert not first.is_error


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("sys.exit(3)", "SystemExit: 3"),
        ("os._exit(4)", "died, with status 4"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "died, with status -9"),
        ("[{'type': 'image', 'image': 1}]", "an image"),
    ],
)
def test_a_crash_breaks_only_its_own_call(hosts, expression, words):
    with pytest.raises(EpisodeBroken, match=f"(?s)The tool evaluate .*{words}") as caught:
        call(hosts, "evaluate", expression=expression)
    assert "framework" not in str(caught.value)
    assert call(hosts, "add", a=1).text == "2"


def test_secrets_are_taken_out_before_a_message_is_cut(hosts, monkeypatch):
    monkeypatch.setattr(masking, "_known", {"hunter2hunter2"})
    result = call(hosts, "evaluate", expression="{}['hunter2hunter2' * 500]")
    assert result.is_error and "hunter" not in result.text and len(result.text) < 1100
    with pytest.raises(EpisodeBroken) as caught:
        call(hosts, "evaluate", expression="sys.exit('hunter2' * 2)")
    assert "hunter" not in str(caught.value)


def test_the_death_of_an_idle_worker_or_of_the_loader_breaks_no_call(hosts):
    for expression in ("os.getpid()", "os.getppid()"):
        os.kill(pid := int(call(hosts, "evaluate", expression=expression).text), signal.SIGKILL)
        wait_for(lambda pid=pid: not living([pid]))
        assert call(hosts, "add", a=1).text == "2"


def test_cancelling_a_call_kills_its_process_and_children(hosts, tmp_path):
    async def cancel():
        task = asyncio.create_task(hosts.call("hang", {"file": str(tmp_path / "pids")}, CONTEXT))
        await asyncio.to_thread(wait_for, (tmp_path / "pids").exists)
        task.cancel()

    asyncio.run(cancel())
    wait_for(lambda: not living((tmp_path / "pids").read_text().split()))


@pytest.mark.slow
def test_the_time_limit_covers_the_call_but_not_the_wait_for_a_process(tmp_path):
    async def both():
        calls = [("hang", {"file": str(tmp_path / "pids")}), ("add", {"a": 1})]
        return await asyncio.gather(*(hosts.call(*one, CONTEXT) for one in calls), return_exceptions=True)

    with opened(tools=named("hang", "add"), processes=1, call_timeout_s=1) as hosts:
        hung, waited = asyncio.run(both())
        assert isinstance(hung, EpisodeBroken) and "agent.call_timeout_s=1" in str(hung)
        assert waited == ToolResult("2")
        wait_for(lambda: not living((tmp_path / "pids").read_text().split()))


def test_a_call_that_waits_for_a_thread_of_the_import_is_told_to_spawn(tmp_path):
    (tmp_path / "pooled.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
        "def tool(): return pool.submit(int).result()\ntool()"
    )
    with (
        opened(tools=[f"{tmp_path}/pooled.py:tool"], call_timeout_s=0.1) as hosts,
        pytest.raises(EpisodeBroken, match=r"agent\.start_method=spawn"),
    ):
        call(hosts, "tool")


def test_a_thousand_calls_share_the_processes(hosts):
    async def calls():
        arguments = [{"expression": f"{number}, os.getpid()"} for number in range(1024)]
        return await asyncio.gather(*(hosts.call("evaluate", one, CONTEXT) for one in arguments))

    numbers, pids = zip(*(ast.literal_eval(result.text) for result in asyncio.run(calls())), strict=True)
    assert numbers == tuple(range(1024)) and len(set(pids)) <= 8


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_run_at_once_with_random_states_of_their_own(tmp_path, start_method):
    (tmp_path / "met").mkdir()
    (tmp_path / "seeded.py").write_text(f"{CODE.read_text()}\nimport numpy\nnumpy.random.seed(0)\nrandom.seed(0)\n")

    async def meeting():
        arguments = {"folder": str(tmp_path / "met"), "count": 2}
        return await asyncio.gather(*(hosts.call("meet", arguments, CONTEXT) for _ in range(2)))

    with opened(tools=[f"{tmp_path}/seeded.py:meet"], start_method=start_method) as hosts:
        pids, importers, *draws = map(
            set, zip(*(ast.literal_eval(r.text) for r in asyncio.run(meeting())), strict=True)
        )
    assert [len(values) for values in (pids, *draws)] == [2, 2, 2]
    assert importers == pids if start_method == "spawn" else len(importers - pids) == 1
    assert not living(pids | importers)


@pytest.mark.parametrize("seed", range(5))
def test_limits_hold_and_never_deadlock_whatever_is_cancelled(seed):
    rng, processes, held = random.Random(seed), seed + 1, []
    limits = Limits(processes, has_tools=True)

    async def hold(for_episode):
        await limits.take(for_episode=for_episode)
        held.append(for_episode)
        try:
            assert len(held) <= max(processes, 2)
            await asyncio.sleep(0)
            if for_episode:
                await hold(False)
        finally:
            held.pop()
            limits.give_back(for_episode=for_episode)

    async def play():
        tasks = [asyncio.create_task(hold(rng.random() < 0.7)) for _ in range(100)]
        for task in rng.sample(tasks, 60):
            await asyncio.sleep(0)
            task.cancel()
        async with asyncio.timeout(60):
            await asyncio.wait(tasks)
            assert all(task.cancelled() or task.exception() is None for task in tasks)
            for _ in range(processes):  # no slot was lost
                await limits.take(for_episode=False)

    asyncio.run(play())


def test_the_users_modules_are_found_and_imported_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("engine", "framework"):
        Path(f"{name}.py").write_text(f"def {name}_name():\n    return 'my {name}'\n")
    Path("mine.py").write_text(
        "import os, engine, framework\nseen = [os.environ['WINDLASS_IMPORTING']]\n"
        "def put(): seen.append(framework.framework_name())\n"
        "def get(): return seen, os.environ.get('WINDLASS_IMPORTING')\n"
    )
    offset = 5

    def shift(number: int) -> int:
        return number + offset

    tools = ["mine.py:put", "mine.py:get", "engine:engine_name", "python:shift", "python:dice"]
    with giving({"python:shift": shift, "python:dice": lambda: 4}), opened(tools=tools) as hosts:
        call(hosts, "put")
        assert call(hosts, "get").text == "(['agent.tools=mine.py:put', 'my framework'], None)"
        assert [call(hosts, name).text for name in ("engine_name", "dice")] == ["my engine", "4"]
        assert call(hosts, "shift", number=1).text == "6"


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("def f(query): ...", {}, "parameter query of f has no type hint"),
        ("class P: ...\ndef f(a: int, point: list[P]): ...", {}, "parameter point of f cannot be used: JSON has no P"),
        ("def f(a: int, rest: tuple[int, ...]): ...", {}, "parameter rest of f cannot be used"),
        ("def g(): ...", {}, r"there is no f in it; it has \['g'\]"),
        ("def f(): ...", {"tools": ["bad.py:f", "bad:f"]}, "Two tools are named f"),
        ("x = 1\nx / 0", {}, r'last\):\n  File ".*bad.py", line 2, in <module>\n    x / 0'),
        ("import os\nos._exit(7)", {"start_method": "spawn"}, "bad.py:f cannot be loaded: .*status 7"),
        ("import os\nos._exit(7)", {}, "bad.py:f cannot be loaded: its process died"),
        ("", {"tools": ["pyhton"]}, "Did you mean python"),
        ("", {"tools": ["python"], "call_timeout_s": 5}, "has to be below agent.call_timeout_s=5"),
        ("class E: ...", {"tools": [], "environment": "bad.py:E"}, "needs a method reset"),
        ("def f(task): ...", {"tools": [], "program": "bad.py:f"}, "needs the argument task"),
    ],
)
def test_wrong_code_is_refused_at_once(tmp_path, monkeypatch, text, settings, words):
    monkeypatch.chdir(tmp_path)
    Path("bad.py").write_text(text)
    with pytest.raises(InputError, match=words):
        opened(**{"tools": ["bad.py:f"]} | settings)


def test_verls_tools_get_the_context_and_keep_their_place(tmp_path):
    (tmp_path / "tools.yaml").write_text(
        "tools:\n- class_name: noting.Note\n  config: {type: native}\n  tool_schema: {type: function, function: "
        "{name: note, description: Note., parameters: {type: object, properties: {}}}}\n"
    )
    (tmp_path / "noting.py").write_text(
        "from verl.tools.base_tool import BaseTool\nfrom verl.tools.schemas import ToolResponse\n"
        "class Note(BaseTool):\n    async def execute(self, instance_id, parameters, agent_data):\n"
        "        agent_data.extra_fields['id'] = agent_data.request_id\n"
        "        return ToolResponse(text='noted'), parameters['reward'], {}\n"
    )
    with opened(tools=[f"verl:{tmp_path}/tools.yaml", *named("add")]) as hosts:
        assert [schema["function"]["name"] for schema in hosts.schemas] == ["note", "add"]
        assert call(hosts, "note", reward=0.5) == ToolResult("noted", reward=0.5, extra_fields={"id": "r1"})
        assert call(hosts, "note") == ToolResult("KeyError: 'reward'", is_error=True, reward=0.0)
        with pytest.raises(EpisodeBroken, match="finite"):
            call(hosts, "note", reward=float("nan"))


@needs_sandbox
def test_python_runs_in_the_sandbox():
    with opened(tools=["python"], sandbox={"timeout_s": 20}) as hosts:
        assert hosts.schemas[0]["function"]["parameters"]["required"] == ["code"]
        assert call(hosts, "python", code="print(6 * 7)") == ToolResult("42")


def test_python_is_refused_without_a_sandbox(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"agent\.tools=python cannot be loaded: .*bubblewrap"):
        opened(tools=["python"])


@pytest.mark.slow
def test_nothing_outlives_a_driver_that_is_killed(tmp_path):
    script = f"from hosting import *\nwith opened(tools=named('hang')) as h: call(h, 'hang', file='{tmp_path}/pids')"
    path = os.pathsep.join(filter(None, [str(CODE.parent), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}) as driver:
        try:
            wait_for((tmp_path / "pids").exists)
        finally:
            driver.kill()
    wait_for(lambda: not living((tmp_path / "pids").read_text().split()))


def test_children_that_start_just_as_their_tool_is_killed_end_with_it(tmp_path):
    (tmp_path / "starter.py").write_text(
        "import subprocess, time\n"
        "def start(folder: str):\n"
        "    for _ in range(60):\n"
        "        subprocess.Popen(['sleep', '600'], cwd=folder, start_new_session=True)\n"
        "    time.sleep(600)\n"
    )

    def sleepers():
        return [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(tmp_path)]

    async def cancel(hosts):
        task = asyncio.create_task(hosts.call("start", {"folder": str(tmp_path)}, CONTEXT))
        while not sleepers():
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    with opened(tools=[f"{tmp_path}/starter.py:start"]) as hosts:
        for _ in range(3):
            asyncio.run(cancel(hosts))
            wait_for(lambda: not sleepers(), 20)
