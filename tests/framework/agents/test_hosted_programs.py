"""Users' own agent programs, each in a process of its own."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import wait_for
from hosting import CODE, call, living, named, opened, run_program

from framework.agents.interface import Ending, EpisodeBroken
from workers.pool import environment

CLIENTS = """
import asyncio, os, agents, openai
agents.set_default_openai_api("chat_completions")

def program(row, model):
    if row["client"] == "module":
        openai.chat.completions.create(model=model, messages=[])
        return {"score": 1, "pid": os.getpid()}
    run = agents.Runner.run(agents.Agent(name="a", model=model), "Hello.")

    async def later():
        await run
        return {"score": 1, "pid": os.getpid()}

    return later() if row["client"] == "async" else asyncio.run(later())
"""


@pytest.fixture(scope="module")
def hosts():
    with (
        environment({"OPENAI_API_KEY": "the user's", "no_proxy": "inner"}),
        opened(program=f"{CODE}:program", tools=named("evaluate")) as hosts,
    ):
        yield hosts


@pytest.mark.parametrize(
    ("expression", "ending"),
    [
        ("None", Ending()),
        ("asyncio.sleep(0, True)", Ending(1.0)),
        ("{'score': 0.5, 'key': api_key, 'steps': 2, 'other': []}", Ending(0.5, {"key": "episode-key", "steps": 2})),
    ],
)
def test_a_program_returns_what_a_reward_function_does(hosts, expression, ending):
    assert run_program(hosts, {"expression": expression}) == ending


@pytest.mark.parametrize(("expression", "words"), [("'done'", "It returned 'done'"), ("1 / 0", "ZeroDivisionError")])
def test_anything_else_breaks_the_episode(hosts, expression, words):
    with pytest.raises(EpisodeBroken, match=f"(?s)agent.program=.*{words}"):
        run_program(hosts, {"expression": expression})


def test_variables_point_at_the_episode_only_while_it_runs(hosts):
    fields = run_program(hosts, {"expression": "{'score': 0, 'pid': os.getpid(), **os.environ}"}).fields
    assert (fields["OPENAI_API_KEY"], fields["WINDLASS_USER_OPENAI_API_KEY"]) == ("episode-key", "the user's")
    assert (fields["OPENAI_BASE_URL"], fields["no_proxy"]) == ("http://127.0.0.1:1/v1", "inner,127.0.0.1")
    assert fields["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    after = call(hosts, "evaluate", expression="os.getpid(), os.environ['OPENAI_API_KEY']")
    assert after.text == repr((int(fields["pid"]), "the user's"))


def test_cancelling_an_episode_kills_its_program(hosts, tmp_path):
    async def episode():
        async with hosts.lease() as lease:
            await lease.run_program(row={"expression": f"hang('{tmp_path}/pids')"}, base_url="", api_key="", model="")

    async def cancel():
        task = asyncio.create_task(episode())
        await asyncio.to_thread(wait_for, (tmp_path / "pids").exists)
        task.cancel()

    asyncio.run(cancel())
    wait_for(lambda: not living((tmp_path / "pids").read_text().split()))


@pytest.mark.slow
def test_openais_default_clients_follow_each_episode_in_a_reused_process(tmp_path, monkeypatch):
    pytest.importorskip("agents")
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # the clients keep their connections

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((self.path, self.headers["Authorization"], self.headers["x-stainless-retry-count"]))
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hi."}}
            body = json.dumps({"id": "1", "choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    (tmp_path / "clients.py").write_text(CLIENTS)
    clients = ["module", "module", "own loop", "own loop", "async", "async"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # A request that went through this proxy would have the whole URL as its path.
        monkeypatch.setenv("http_proxy", url := f"http://127.0.0.1:{server.server_port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with opened(program=f"{tmp_path}/clients.py:program") as hosts:
            endings = [run_program(hosts, {"client": c}, f"{url}/{n}", f"key{n}") for n, c in enumerate(clients)]
        server.shutdown()
    assert seen == [(f"/{n}/chat/completions", f"Bearer key{n}", "0") for n in range(len(clients))]
    assert len({ending.fields["pid"] for ending in endings}) == 1
