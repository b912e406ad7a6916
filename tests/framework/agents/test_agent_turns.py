"""The loop of an episode, with a scripted model."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
import transformers
from agent_model import call, save_agent_model
from harness import settings_of

from framework.agents.chat import AgentChat
from framework.agents.interface import EnvironmentKind, ToolResult
from framework.agents.metrics import agent_metrics
from framework.agents.offer import Offer
from framework.agents.transcript import Transcript
from framework.agents.turns import Turns
from framework.data.chat.render import Chat
from framework.data.prompts import Prompt
from framework.data.rows import Row
from framework.errors import InputError
from framework.sampling import Completion, SamplingParams

QUESTION = [{"role": "user", "content": "q"}]


def schema(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return transformers.AutoTokenizer.from_pretrained(save_agent_model(tmp_path_factory.mktemp("agent")))


class Echo:
    """A toolset whose tool returns its arguments as the result. With `meets`, it waits for that many calls."""

    def __init__(self):
        self.calls = []

    async def call(self, name, arguments, context):
        self.calls.append(context)
        while len(self.calls) < arguments.get("meets", 0):
            await asyncio.sleep(0)
        return ToolResult(**{key: value for key, value in arguments.items() if key != "meets"})


class Script:
    def __init__(self, tokenizer, texts, max_new_tokens):
        self.params, self.limits = SamplingParams(max_new_tokens), []
        self._turns = iter([*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts)

    async def __call__(self, prompt_ids, *, max_new_tokens):
        self.limits.append(len(prompt_ids) + max_new_tokens)
        kept = (ids := next(self._turns))[:max_new_tokens]
        return Completion(kept, [-1.0] * len(kept), "eos" if kept == ids else "length")


def play(tokenizer, *texts, overrides=(), max_new_tokens=2000, context=10**6):
    chat, row, echo = AgentChat(Chat(tokenizer, {}, None), "auto"), Row("r", "q", tools=[schema("echo")]), Echo()
    prompt = Prompt(row, QUESTION, "", chat.prompt_ids(row, QUESTION, row.tools))
    turns = Turns(prompt, QUESTION, chat, {"echo": echo}, settings_of("agent.tools=x.py:echo", *overrides).agent)
    script = Script(tokenizer, texts, max_new_tokens)
    return asyncio.run(asyncio.wait_for(turns.play(script, context), 60)), echo, script


def results_in(episode):
    return [message["content"] for message in episode.conversation.messages if message["role"] == "tool"]


def test_bad_calls_go_back_to_the_model_as_errors_and_are_counted(tokenizer):
    bad = ['<tool_call>\n{"name": \n</tool_call>', call("eco"), call("echo", text="broke", is_error=True)]
    episode, _, _ = play(tokenizer, *bad, call("echo", text="fine"), "done")
    malformed, unknown, *others = results_in(episode)
    assert malformed and "Did you mean echo?" in unknown and others == ["broke", "fine"]
    metrics = agent_metrics([episode])
    assert [metrics[f"tools/{name}_frequency"] for name in ("call", "failure", "malformed")] == [4, 0.75, 0.5]
    assert (metrics["agent/turns/mean"], metrics["num_turns/mean"], metrics["agent/end/answered"]) == (5, 10, 1)


def test_a_turns_calls_run_at_once_and_their_rewards_are_passed_on(tokenizer):
    calls = [call("echo", text=str(n), meets=2, reward=n / 2, extra_fields={f"k{n}": n}) for n in (1, 2)]
    episode, echo, _ = play(tokenizer, "".join(calls), call("echo", text="3"), "done")
    assert results_in(episode) == ["1", "2", "3"] and episode.conversation.tool_rewards == (0.5, 1.0)
    assert echo.calls[2].extra_fields == {"k1": 1, "k2": 2} and not episode.rewards


def test_the_limits_on_turns_and_calls(tokenizer):
    two = call("echo", text="a") + call("echo", text="b")
    episode, echo, _ = play(tokenizer, two, two, overrides=["agent.max_turns=2", "agent.max_calls_per_turn=1"])
    assert len(echo.calls) == 1 and episode.conversation.end == "max_turns" and not episode.is_truncated
    assert results_in(episode)[0] == "a" and "was not run" in results_in(episode)[1]


@pytest.mark.parametrize(
    ("keeps", "kept"),
    [("ends", "ab...(truncated)...gh"), ("start", "abcde...(truncated)"), ("end", "(truncated)...defgh")],
)
def test_a_long_result_is_shortened(tokenizer, keeps, kept):
    overrides = ["agent.max_result_characters=5", f"agent.result_keeps={keeps}"]
    assert results_in(play(tokenizer, call("echo", text="abcdefgh"), "done", overrides=overrides)[0]) == [kept]


def test_no_episode_outgrows_its_budget_or_the_context_and_its_mask_has_the_size_of_its_ids(tokenizer):
    texts, ends = [call("echo", text="x" * 30), call("echo", text="y"), "done"], set()
    whole = play(tokenizer, *texts)[0].sequences[0]
    for budget in [*random.Random(0).sample(range(1, len(whole.ids_T)), 25), len(whole.ids_T)]:
        limit = {"max_new_tokens": budget} if budget % 2 else {"context": len(whole.prompt_ids) + budget}
        episode, _, script = play(tokenizer, *texts, **limit)
        (one,), talk = episode.sequences, episode.conversation
        assert set(script.limits) == {len(one.prompt_ids) + budget} and len(one.ids_T) <= budget and one.trained_T[-1]
        for name in ("ids_T", "trained_T", "log_probs_T"):
            assert np.array_equal(getattr(one, name), getattr(whole, name)[: len(one.ids_T)])
        assert talk.malformed_calls == 0 and episode.is_truncated == (budget < len(whole.ids_T))
        ends.add((talk.end, len(one.ids_T) == budget))
    assert ends == {("length", True), ("length", False), ("answered", True)}


@pytest.mark.parametrize("seed", range(20))
def test_a_transcript_trains_each_sampled_token_once_in_its_own_context(seed):
    rng, transcript, known, expected = random.Random(seed), Transcript(), [[]], []
    for number in range(rng.randint(1, 12)):
        start = rng.choice(known)
        prompt = [*start[: rng.choice([len(start), len(start), rng.randint(0, len(start))])], rng.randrange(2)]
        ids = [rng.randrange(2) for _ in range(rng.randint(1, 3))]
        transcript.add(prompt, Completion(ids, [number] * len(ids), "eos"))
        expected += [(number, [*prompt, *ids[: index + 1]]) for index in range(len(ids))]
        known.append(prompt + ids)
    found = [
        (one.log_probs_T[index], [*one.prompt_ids, *one.ids_T[: index + 1].tolist()])
        for one in transcript.sequences()
        for index in np.flatnonzero(one.trained_T)
    ]
    assert sorted(found) == sorted(expected)


OFFER = Offer(schemas=[schema("a"), schema("b")], environments={}, has_program=False, default_loop="tool_agent")
KIND = EnvironmentKind(takes="calls", schemas=[schema("c")], gives_reward=True)


def test_a_row_chooses_among_the_tools_and_environments():
    def names(offer=OFFER, tools=None, **columns):
        return [
            tool["function"]["name"]
            for tool in offer.with_tools(Row("r", "q", tools=tools, extra_info=columns)).tools or ()
        ]

    several = replace(OFFER, environments={"x": KIND, "y": replace(KIND, schemas=[])})
    assert names() == names(several, environment="y") == ["a", "b"] and names(several, environment="x")[2:] == ["c"]
    assert names(tool_selection=["b"]) == names(tool_selection='["b"]') == names(tools=[schema("b")]) == ["b"]
    assert names(agent_name="single_turn_agent") == names(replace(OFFER, default_loop="single_turn_agent")) == []
    assert names(**{"Agent Name": " single_turn_agent "}) == []
    for offer, columns, message in [
        (OFFER, {"tool_selection": ["z"]}, "asks for the tool 'z'"),
        (OFFER, {"agent_name": "mine"}, "agent.program"),
        (replace(OFFER, environments={"": replace(KIND, columns=["target"])}), {}, "reset takes target"),
        (several, {"environment": "z"}, "has to name one of"),
    ]:
        with pytest.raises(InputError, match=message):
            names(offer, **columns)
    with pytest.raises(InputError, match="2 tools are called c"):
        replace(several, schemas=[schema("c")])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent.max_turns=3"], "no effect without agent.tools"),
        (["agent.program=a.py:f", "agent.tools=python"], "brings its own tools"),
        (["agent.program=a.py:f", "agent.spread=true"], "agent.listen_host"),
        (["agent.tools=python", "data.long_prompts=truncate"], "would cut the tools"),
        (["agent.tools=python", "recipe=sft", "reward.function=null"], "for the online recipes"),
        (["agent.environment=a.py:E", "data.train_files=null"], "Set run.steps"),
        (["agent.tools=['http://host/mcp']"], "mcp:"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        settings_of(*overrides)
