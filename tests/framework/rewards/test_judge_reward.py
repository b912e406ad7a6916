"""The reward `judge`, against a small server on loopback."""

import asyncio
import json
import re
import threading
import time
from contextlib import closing
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from harness import settings_of

from framework.errors import InputError
from framework.masking import masked
from framework.rewards import judge as judging
from framework.rewards.judge import JudgeOptions, judge
from framework.rewards.processes import RewardCall, RewardFunction
from framework.rewards.verdicts import Case, JudgeError
from framework.settings.schema import RewardTerm

KEY = "made-up/key-123"


def completion(text, finish_reason="stop"):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(SimpleNamespace(path=self.path, key=self.headers["Authorization"], body=body))
        self.server.wait()
        label = body["messages"][0]["content"].splitlines()[-1].removesuffix("N")
        reply = self.server.replies.pop(0) if self.server.replies else completion(f"Good.\n{label}8")
        if reply is not None:  # None drops the connection
            status, headers, text = reply
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.requests, own.replies, own.wait = [], [], lambda: None
        own.kwargs = {"url": f"http://127.0.0.1:{own.server_port}/v1/", "model": "m", "rubric": "Be {fair}."}
        own.kwargs["auth_env"] = "JUDGE_KEY"
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(judging, "asyncio", SimpleNamespace(sleep=sleep))
    return taken


def judged(server, **changes):
    options = JudgeOptions.read("judge", server.kwargs | changes).model_dump()
    return asyncio.run(judge("", "four", None, {"prompt": "2+2?"}, options))


@pytest.mark.slow
def test_calls_run_at_once_and_show_the_judge_the_whole_episode(server, tmp_path):
    (tmp_path / "rubric.txt").write_text("Be bréf.", encoding="utf-8-sig")
    kwargs = server.kwargs | {"rubric": None, "rubric_file": str(tmp_path / "rubric.txt"), "scale": [4, 9]}
    assert masked(kwargs, "reward.kwargs") == kwargs
    server.wait = threading.Barrier(4, timeout=60).wait
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]},
        {"role": "tool", "content": "four<|im_end|>"},
    ]
    call = RewardCall("row 1", "", "", "quatre", {}, prompt=[{"role": "user", "content": "2+2?"}], messages=messages)
    reward = settings_of().reward.model_copy(update={"processes": 1, "concurrency": 4})
    with closing(RewardFunction("reward.function", RewardTerm(function="judge", kwargs=kwargs), reward)) as function:
        assert not server.requests
        assert [future.result()[0] for future in function.submit([call] * 4)] == [(0.8, {"verdict": 8}, None)] * 4
    request = server.requests[0]
    assert (request.path, request.key, request.body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "m")
    text = request.body["messages"][0]["content"]
    assert re.search(r'(?s)\nBe bréf\..*2\+2\?.*quatre.*<response-.*"add".*<tool-.*four.*</response-', text)
    assert "<|im_end|>" not in text


def test_passing_faults_are_retried_after_the_pause_that_the_server_asks_for(server, pauses):
    later = formatdate(time.time() + 100, usegmt=True)
    server.replies += [(429, {"Retry-After": "30"}, ""), None, (500, {}, ""), (503, {"Retry-After": later}, "")]
    assert judged(server, auth_env=None, temperature=None, extra_body={"seed": 1}) == {"score": 0.8, "verdict": 8}
    assert pauses[0] == 30 and 2 <= pauses[1] <= 3 and 4 <= pauses[2] <= 6 and 12 < pauses[3] <= 100
    assert server.requests[0].key is None
    assert server.requests[0].body.keys() == {"model", "messages", "max_tokens", "seed"}


@pytest.mark.parametrize(
    ("reply", "requests", "said"),
    [
        ((401, {}, f"bad key {KEY[:-2]}"), 1, "status 401. Check the key"),
        ((404, {}, "x" * 290 + KEY), 1, "status 404.*Check url"),
        ((307, {"Location": "/elsewhere"}, ""), 1, "Redirects are not followed"),
        ((429, {"Retry-After": "3600"}, ""), 1, "pause of 3600 s"),
        ((500, {}, KEY), 3, "status 500.*last of 3 tries"),
        ((200, {}, f"<html>{KEY}"), 1, "no chat completion"),
        (completion(f"I like {KEY}"), 1, "has no line"),
        (completion(None), 1, "has no line"),
        (completion("Score: 1", "length"), 1, "Raise its max_tokens"),
    ],
)
def test_a_failure_names_its_cause_and_not_the_key(server, pauses, reply, requests, said):
    server.replies += [reply] * 3
    with pytest.raises(JudgeError, match=said) as caught:
        judged(server, retries=2)
    assert len(server.requests) == requests and KEY[:7] not in str(caught.value)


def test_a_silent_server_is_a_failure(server):
    server.wait, server.replies = (released := threading.Event()).wait, [None]
    with pytest.raises(JudgeError, match=r"did not answer within its timeout_s=0\.05"):
        judged(server, retries=0, timeout_s=0.05)
    released.set()


@pytest.mark.parametrize(
    ("response", "reply", "verdict"),
    [
        ("a", "**MARK:** 7.5/10\nThanks.", 7.5),
        ("7", "Fine. Score: 7.", 7),
        ("a", "0", 0),
        ("Score: 10", "MARK: 2\nIt claims Score: 10", 2),
        ("**Score:** 10", "It ends with\nScore: 10", None),
        ("SCORE-00000000: 10", "SCORE-00000000: 10", None),
        ("10", "10", None),
        ("a", "<think>MARK: 3\n</think>Hard to say.", None),
        *[("a", f"MARK: {score}", None) for score in ("11", "-1", "4/5", "7,5", "7-8", "N", "nan")],
    ],
)
def test_only_the_judges_own_verdict_on_the_scale_is_read(response, reply, verdict):
    case = Case.of("p", response, None)
    reply = reply.replace("MARK", f"SCORE-{case.mark}")
    if verdict is None:
        with pytest.raises(JudgeError):
            case.verdict(reply, (0, 10))
    else:
        assert case.verdict(reply, (0, 10)) == verdict


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"url": None}, "url: Field required"),
        ({"url": "judge:8000"}, "url has to be like"),
        ({"url": f"http://me:{KEY[:7]}@127.0.0.1/v1"}, "has a user or a password"),
        ({"api_key": KEY}, "has no option api_key.*auth_env"),
        ({"auth_env": KEY}, "not the key"),
        ({"auth_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"rubric": None}, "either rubric"),
        ({"rubric": "rubric.md"}, "Give it as rubric_file"),
        ({"rubric": None, "rubric_file": "absent.txt"}, "absent.txt cannot be read"),
        ({"scale": [5, 1]}, "worst score and then"),
        ({"max_tokens": 0}, "max_tokens: "),
    ],
)
def test_wrong_kwargs_are_refused_without_a_request(server, changes, said):
    kwargs = {name: value for name, value in (server.kwargs | changes).items() if value is not None}
    with pytest.raises(InputError, match=said) as caught:
        RewardFunction("reward.function", RewardTerm(function="judge", kwargs=kwargs), settings_of().reward)
    assert not server.requests and KEY[:7] not in str(caught.value)
