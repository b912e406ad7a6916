"""The server that programs call: its keys, limits and errors, and requests whose clients leave."""

import asyncio
import http.client
import json
import random
import socket
import threading
from contextlib import closing, suppress
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.parse import urlsplit

import openai
import pytest
from scripted_programs import Script, agent_settings, ask, attempt, play, trained
from templates import TOOLS, assistant, call, result, user

from framework.agents.endpoint import Access, Endpoint, _reachable
from framework.errors import InputError

PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def endpoint():
    with closing(Endpoint(agent_settings(max_request_mib=1))) as opened:
        yield opened


def post(client, body, headers=None):
    """Send a body as it is, and return the status and the parsed answer."""
    with closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)) as connection:
        connection.request("POST", PATH, body, {"Authorization": f"Bearer {client.api_key}"} | (headers or {}))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


class Stall:
    """A turn that is sampled until it is aborted."""

    def __init__(self):
        self.has_begun, self.is_aborted = threading.Event(), threading.Event()

    async def __call__(self):
        self.has_begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.is_aborted.set()


def test_it_listens_on_loopback_until_it_is_closed():
    with closing(Endpoint(agent_settings())) as endpoint:
        url = urlsplit(endpoint.base_url)
        assert (url.hostname, url.path) == ("127.0.0.1", "/v1")
        socket.create_connection((url.hostname, url.port)).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.hostname, url.port))
    endpoint.close()


def test_an_address_that_cannot_be_bound_is_refused(monkeypatch):
    monkeypatch.setattr("socket.create_server", Mock(side_effect=OSError("Cannot assign requested address")))
    with pytest.raises(InputError, match=r"agent.listen_host=127.0.0.2 is not an address of this machine"):
        Endpoint(agent_settings(listen_host="127.0.0.2"))


@pytest.mark.parametrize(("named", "expected"), [("10.1.0.3", "10.1.0.3"), ("127.0.1.1", "10.0.0.2")])
def test_a_wildcard_is_replaced_by_an_address_that_other_nodes_reach(monkeypatch, named, expected):
    addresses = {"lo": "127.0.0.1", "down": "10.9.0.1", "eth0": "10.0.0.2", "hsn0": "10.1.0.3"}
    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=one)] for name, one in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: listed)
    monkeypatch.setattr("psutil.net_if_stats", lambda: {name: SimpleNamespace(isup=name != "down") for name in listed})
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(0, 0, 0, "", (named, 0))])
    assert _reachable("0.0.0.0") == expected


def test_other_routes_say_what_to_use(endpoint):
    def program(client):
        assert [model.id for model in client.models.list()] == [client.models.retrieve("windlass").id]
        with pytest.raises(openai.NotFoundError, match=r'set_default_openai_api\("chat_completions"\)'):
            client.responses.create(model="any", input="Why?")
        with pytest.raises(openai.NotFoundError, match=r"POST /v1/embeddings is not served. Use OpenAI's chat"):
            client.embeddings.create(model="any", input="Why?")
        ask(client)

    assert play(endpoint, program, Script("a")).text == "a"


def test_what_cannot_be_honoured_is_refused_by_name(endpoint):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    cases = [
        ("response_format", {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "lookup"}}}),
        ("image_url", {"messages": [user(image)]}),
        ("logit_bias", {"logit_bias": {"1": 5}}),
        ("logprobs", {"logprobs": True}),
        ("model.chat_template_kwargs", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
        ("max_tokens", {"max_tokens": 0}),
        ("role of message 1", {"messages": [{"role": "robot", "content": "a"}]}),
    ]

    def program(client):
        for name, options in cases:
            with pytest.raises(openai.BadRequestError, match=name):
                ask(client, **options)
        ask(client, logit_bias={}, logprobs=False, response_format={"type": "text"}, user="me", metadata={"a": "b"})

    assert play(endpoint, program, Script("a")).conversation.turns == 1


def damaged(value, rng):
    """Replace one random part of a value."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.12:
        return rng.choice([None, True, -1, 1e400, 10**30, "", "x", "\ud83d", "[1]", [], [[]], [{}], {}, {"type": []}])
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = damaged(value[key], rng)
    return copy


def test_bad_bodies_get_400_and_leave_the_episode_running(endpoint, caplog):
    rng = random.Random(0)
    turn = assistant([{"type": "text", "text": "a"}], call(1, "a"), reasoning_content="b")
    body = {"messages": [user("Why?") | {"name": "me"}, turn, result(1, "c")]}
    rest = {"tools": TOOLS, "stop": ["z"], "n": 1, "temperature": 1, "response_format": {"type": "text"}}
    bodies = [rng.choice([damaged(body | rest, rng), damaged(body, rng)]) for _ in range(400)]
    deep = {"function": {"name": "lookup", "arguments": "[" * 5000 + "]" * 5000}}

    def program(client):
        for data in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, json.dumps({"messages": [assistant("", deep)]})):
            status, answer = post(client, data)
            assert status == 400 and answer["error"]["type"] == "invalid_request_error"
        assert post(client, b"not gzip", {"Content-Encoding": "gzip"})[0] == 400
        assert {post(client, json.dumps(one))[0] for one in bodies} == {200, 400}

    assert play(endpoint, program, Script(*["a"] * 400)).text == "a"
    assert not [record for record in caplog.records if record.exc_info]


def test_the_key_is_checked_before_the_size_and_both_before_the_body_is_read(endpoint):
    def program(client):
        never_sent = {"Content-Length": str(2**30)}
        assert post(client.with_options(api_key="wrong"), b"", never_sent)[0] == 401
        status, answer = post(client, b"", never_sent)
        assert status == 413 and "agent.max_request_mib=1" in answer["error"]["message"]
        assert post(client, iter([b" " * 2**16] * 17))[0] == 413
        assert post(client, json.dumps({"messages": [user("Why?")]}).ljust(2**20))[0] == 200

    assert play(endpoint, program, Script("a")).conversation.turns == 1


def test_each_key_opens_only_its_own_episode(endpoint):
    barrier = threading.Barrier(3)

    def program(client):
        barrier.wait(60)
        return float(ask(client).choices[0].message.content)

    async def play_all():
        return await asyncio.gather(*(attempt(endpoint, program, Script(str(number))) for number in range(3)))

    assert [(one.text, one.rewards["program"]) for one in asyncio.run(play_all())] == [("0", 0), ("1", 1), ("2", 2)]


def test_a_retried_episode_gets_a_new_key_and_nothing_of_the_abandoned_attempt(endpoint):
    stall, is_retried, has_left, statuses = Stall(), threading.Event(), threading.Event(), []
    script = Script("early", stall, "fresh")

    def abandoned(client):
        ask(client)
        for _ in range(2):  # one request is under way when the attempt ends, and one comes during the next attempt
            statuses.append(post(client, json.dumps({"messages": [user("Late?")]}))[0])
            is_retried.wait(60)
        has_left.set()

    def retried(client):
        is_retried.set()
        has_left.wait(60)
        ask(client)

    async def play_twice():
        first = asyncio.create_task(attempt(endpoint, abandoned, script))
        await asyncio.to_thread(stall.has_begun.wait, 60)
        first.cancel()
        with suppress(asyncio.CancelledError):
            await first
        return await attempt(endpoint, retried, script)

    episode = asyncio.run(play_twice())
    assert statuses == [401, 401] and stall.is_aborted.is_set()
    assert trained(episode) == [script.sampled[1]] and episode.text == "fresh"


def test_a_client_that_disconnects_aborts_its_request_and_gets_its_turn_back(endpoint):
    stall = Stall()
    script = Script(stall, "seen")

    async def program(client):
        request = asyncio.create_task(ask(client, stream=True))
        await asyncio.to_thread(stall.has_begun.wait, 60)
        request.cancel()
        assert await asyncio.to_thread(stall.is_aborted.wait, 60)
        await ask(client)

    assert trained(play(endpoint, program, script, max_turns=1)) == script.sampled


def test_a_clients_retry_after_a_timeout_is_sampled_anew(endpoint, caplog):
    stall = Stall()
    script = Script("first", stall, "second")

    def program(client):
        ask(client)
        assert ask(client.with_options(timeout=0.5)).choices[0].message.content == "second"

    assert trained(play(endpoint, program, script)) == script.sampled
    assert stall.is_aborted.is_set() and "Give its client a longer timeout" in caplog.text


def test_a_retry_of_a_request_that_was_answered_too_late_gets_that_answer(endpoint):
    script, body = Script("unread", "other"), json.dumps({"messages": [user("Why?")]})

    def program(client):
        post(client, body)
        assert post(client, body, {"x-stainless-retry-count": "1"})[1]["choices"][0]["message"]["content"] == "unread"

    assert play(endpoint, program, script).conversation.turns == 1


def test_an_error_of_the_sampler_is_not_blamed_on_the_program(endpoint):
    async def failing():
        raise RuntimeError("the sampler failed")

    with pytest.raises(RuntimeError, match="the sampler failed"):
        play(endpoint, ask, Script(failing))


def test_a_request_that_is_open_when_the_step_ends_logs_no_error(caplog):
    async def step():
        access = Access(lambda *_: asyncio.Event().wait())

        async def episode():
            try:
                await asyncio.Event().wait()
            finally:
                access.close()

        tasks = [asyncio.create_task(episode()), asyncio.create_task(access.answer(None, None))]
        await asyncio.sleep(0.01)
        return tasks

    assert all(task.cancelled() for task in asyncio.run(step())) and not caplog.records
