"""Episodes that programs play with the real openai and openai-agents clients."""

import asyncio
import json
import random
from contextlib import closing

import agents
import openai
import pytest
from hosting import opened
from scripted_programs import ROW, Script, agent_settings, ask, play, trained
from templates import TOOLS, assistant, call, user

from framework.agents.endpoint import Endpoint
from framework.agents.interface import Ending, EpisodeBroken
from framework.agents.program import play_program
from framework.data.prompts import Prompt

CALL = '<tool_call>\n{"name": "lookup", "arguments": {"key": "a", "count": 1}}\n</tool_call>'
ODD_CALL = '<tool_call>{"arguments":{"key":"a",  "count":1},"name":"lookup"}</tool_call>'  # no template writes this


@pytest.fixture(scope="module")
def endpoint():
    with closing(Endpoint(agent_settings())) as opened:
        yield opened


def results(message, content="found"):
    return [{"role": "tool", "tool_call_id": one.id, "content": content} for one in message.tool_calls]


def extends(script, later, earlier):
    start = script.prompts[earlier] + script.sampled[earlier]
    return script.prompts[later][: len(start)] == start


def streamed(client, messages, **options):
    with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_tool_calls_is_one_sequence_of_the_sampled_ids(endpoint, streams):
    script = Script(f"<think>Hm.</think>Let me see.{ODD_CALL}{ODD_CALL}", "Because.")
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

    def program(client):
        messages = [user("Why?")]

        def answer():
            if streams:
                return streamed(client, messages, tools=tools, stream_options={"include_usage": True})
            return ask(client, messages, tools=tools)

        first = answer()
        (choice,), usage = first.choices, first.usage
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert choice.message.reasoning_content == "Hm."
        assert [json.loads(c.function.arguments) for c in choice.message.tool_calls] == [{"key": "a", "count": 1}] * 2
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(script.prompts[0]), len(script.sampled[0]))
        messages += [choice.message.model_dump(), *results(choice.message, "<|im_end|>")]
        (choice,) = answer().choices
        assert (choice.finish_reason, choice.message.content) == ("stop", "Because.")
        return Ending(score=0.5, fields={"acc": 1.0})

    episode = play(endpoint, program, script)
    (sequence,), conversation = episode.sequences, episode.conversation
    assert sequence.prompt_ids == script.prompts[0] == script.chat.prompt_ids(ROW, [user("Why?")], TOOLS)
    assert sequence.prompt_ids + sequence.ids_T.tolist() == script.prompts[1] + script.sampled[1]
    assert trained(episode) == [script.sampled[0] + script.sampled[1]]
    assert sequence.ids_T.tolist().count(script.sampled[0][-1]) == 3  # the results' end tokens have stayed text
    assert (episode.text, episode.finish_reason) == ("Because.", "eos")
    assert (episode.rewards, episode.fields) == ({"program": 0.5}, {"acc": 1.0})
    assert [message["role"] for message in conversation.messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert conversation.messages[2]["name"] == "lookup"
    assert (conversation.prompt_messages, conversation.turns, conversation.calls) == (1, 2, 2)
    assert (conversation.end, conversation.has_tools, conversation.malformed_calls) == ("done", True, 0)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_5_nothink", "llama3_1", "glm4moe", "gptoss", "gemma4"])
def test_turns_are_continued_in_each_format(endpoint, family):
    script = Script(assistant("", call(1, "a")), assistant("Because."), assistant("Yes."), family=family)

    async def program(client):
        messages = [{"role": "developer", "content": "Be brief."}, user("Why?")]
        message = (await ask(client, messages, tools=TOOLS)).choices[0].message
        messages += [message, *results(message)]
        messages += [(await ask(client, messages, tools=TOOLS)).choices[0].message, user("Sure?")]
        await ask(client, messages, tools=TOOLS)

    episode = play(endpoint, program, script)
    assert trained(episode) == [[token for ids in script.sampled for token in ids]]
    assert all(text in script.text(script.prompts[2]) for text in ("Be brief.", "found", "Sure?"))
    assert (episode.text, episode.rewards) == ("Yes.", {})


def respelled(message, rng):
    """Return a reply and its results as some client might send them back."""
    ids = [one.id if rng.random() < 0.7 else f"own{rng.random()}" for one in message.tool_calls or ()]
    arguments = rng.choice(['{"count":1,"key":"a"}', '{"key": "\\u0061", "count": 1.0}', {"key": "a", "count": 1}])
    calls = [{"id": one, "type": "function", "function": {"name": "lookup", "arguments": arguments}} for one in ids]
    text = message.content or ""
    parts = [{"type": "text", "text": part} for part in (text[:2], text[2:])]
    said = {"role": "assistant", "content": rng.choice([text or None, text, f"{text}\n", parts])}
    said |= rng.choice([{}, {"refusal": None, "annotations": [], "audio": None}, {"reasoning": "Hm."}])
    apart = [said, *({"role": "assistant", "tool_calls": [one]} for one in calls)]
    answers = [{"role": "tool", "tool_call_id": one, "content": "found"} for one in ids]
    return [*rng.choice([[said | {"tool_calls": calls}], apart]), *(answers or [user("Go on.")])]


def test_in_random_trees_of_calls_each_continues_its_parent_and_is_trained_once(endpoint):
    rng = random.Random(0)
    turns = [f"<think>Hm.</think>{rng.choice([f'Turn {n}.', f'Turn {n}.{ODD_CALL}', ODD_CALL * 2])}" for n in range(40)]
    script, parents = Script(*turns), []

    def program(client):
        histories = []
        for number in range(len(turns)):
            parents.append(rng.choice([None, *range(number)][-4:]))
            messages = [user("Why?")] if parents[-1] is None else histories[parents[-1]]
            messages = [*messages, user(f"Question {number}")]
            histories.append(messages + respelled(ask(client, messages, tools=TOOLS).choices[0].message, rng))

    episode = play(endpoint, program, script, max_sequence_tokens=10**5)
    assert all(parent is None or extends(script, number, parent) for number, parent in enumerate(parents))
    assert len(episode.sequences) == len(turns) - len(set(parents) - {None})
    assert sorted(token for ids in trained(episode) for token in ids) == sorted(t for s in script.sampled for t in s)


def test_equal_replies_with_different_ids_are_told_apart_by_their_call_ids(endpoint):
    script = Script(CALL, ODD_CALL, CALL, "a", "b", "c")

    def program(client):
        messages = [choice.message for choice in ask(client, tools=TOOLS, n=3).choices]
        assert len({message.tool_calls[0].id for message in messages}) == 3
        for index in (1, 0, 2):
            ask(client, [user("Why?"), messages[index], *results(messages[index])], tools=TOOLS)

    episode = play(endpoint, program, script)
    assert [extends(script, later, 1) for later in (3, 4, 5)] == [True, False, False]
    assert (len(episode.sequences), episode.conversation.turns) == (3, 6)


def test_equal_texts_are_told_apart_by_their_reasoning_or_else_each_continued_once(endpoint):
    script = Script(*(f"<think>{thought}</think>Yes." for thought in "xyz"), "a", "b", "c")

    def program(client):
        first = ask(client, n=3).choices[0].message
        for message in (first, assistant("Yes."), assistant("Yes.")):
            ask(client, [user("Why?"), message, user("Sure?")])

    assert len(play(endpoint, program, script).sequences) == 3
    assert extends(script, 3, 0)


def test_a_rewritten_history_forks_from_the_longest_call_that_it_still_extends(endpoint):
    script = Script("<think>x</think>One.", "Two.", "Three.", "Four.", "Five.", "Six.")
    start = [user("Why?"), assistant("One."), user("And?")]
    shots = [user("1 + 1?"), assistant("2"), *start]

    def program(client):
        ask(client, start[:1])
        ask(client, start)
        ask(client, [*start, assistant("Edited."), user("And?")])
        ask(client, start, tools=TOOLS)
        ask(client, start[:2])
        ask(client, shots)

    episode = play(endpoint, program, script)
    assert extends(script, 2, 0) and not extends(script, 2, 1) and "Edited." in script.text(script.prompts[2])
    assert script.prompts[3] == script.chat.prompt_ids(ROW, start, TOOLS)
    assert extends(script, 4, 0)
    assert trained(episode) == [script.sampled[0] + script.sampled[1], *script.sampled[2:]]
    assert episode.conversation.messages == [*shots, assistant("Six.")]
    assert episode.conversation.prompt_messages == 3


def test_a_call_is_capped_by_its_own_limit_the_runs_and_the_room_that_is_left(endpoint):
    script = Script("abcdef", "a", "a", CALL * 9)
    empty = len(script.chat.prompt_ids(ROW, [user("")], TOOLS))

    def program(client):
        (choice,) = ask(client, max_tokens=3).choices
        assert (choice.message.content, choice.finish_reason) == ("abc", "length")
        ask(client, max_completion_tokens=7)
        ask(client, max_tokens=10**6)
        with pytest.raises(openai.BadRequestError) as error:
            ask(client, "x" * (1000 - empty), tools=TOOLS)
        assert error.value.code == "context_length_exceeded"
        assert ask(client, "x" * (900 - empty), tools=TOOLS).choices[0].message.tool_calls is None
        return 1.0

    episode = play(endpoint, program, script, max_sequence_tokens=1000)
    assert script.budgets == [3, 7, 300, 100]
    assert (episode.finish_reason, episode.conversation.end, episode.conversation.calls) == ("length", "length", 0)


@pytest.mark.parametrize("stop", ["\nResult:", ["never", "\nResult: "]])
def test_a_stop_string_is_cut_from_the_text_and_kept_in_the_ids(endpoint, stop):
    script = Script("Act.\nResult: invented", "Done.")

    def program(client):
        (choice,) = ask(client, stop=stop).choices
        assert (choice.message.content, choice.finish_reason) == ("Act.", "stop")
        ask(client, [user("Why?"), choice.message, user("Result: real")])

    (ids,) = trained(play(endpoint, program, script))
    assert script.text(ids).replace(" ", "") == "Act.\nResult:Done.<|im_end|>"


@pytest.mark.parametrize("is_only_reward", [True, False])
@pytest.mark.parametrize(
    ("end", "limit"),
    [("max_turns", {"max_turns": 2}), ("length", {"max_sequence_tokens": 350})],
    ids=["turns", "tokens"],
)
def test_a_program_that_raises_at_a_limit_is_not_broken(endpoint, end, limit, is_only_reward):
    def program(client):
        messages = [user("Why?")]
        while True:
            messages += [ask(client, messages).choices[0].message, user("x" * 150)]

    episode = play(endpoint, program, Script("a", "b"), is_only_reward=is_only_reward, **limit)
    assert (episode.conversation.end, episode.conversation.turns, episode.text) == (end, 2, "b")
    assert episode.rewards == ({"program": 0.0} if is_only_reward else {})
    assert episode.is_truncated == (end == "length")


def test_a_program_that_gets_past_a_refusal_and_fails_later_is_broken(endpoint):
    def program(client):
        with pytest.raises(openai.BadRequestError):
            ask(client, [user("x" * 400)])
        ask(client, [user("Why?")])
        return 1 / 0

    with pytest.raises(EpisodeBroken, match="division"):
        play(endpoint, program, Script("a"), max_sequence_tokens=350)


def test_rewards_get_the_first_prompt_and_not_one_that_the_model_wrote(endpoint):
    def program(client):
        ask(client, [user("Summary: " + ask(client, [user("Why?")]).choices[0].message.content)])

    talk = play(endpoint, program, Script("a", "b")).conversation
    assert talk.messages[0] == user("Summary: a") and talk.task == [user("Why?")]


def test_calls_at_once_are_sampled_at_once_and_count_towards_the_limit_on_turns(endpoint):
    barrier = asyncio.Barrier(3)

    async def together():
        await barrier.wait()
        return "a"

    async def program(client):
        answers = await asyncio.gather(*(ask(client, str(n)) for n in range(5)), return_exceptions=True)
        refused = [answer for answer in answers if isinstance(answer, openai.BadRequestError)]
        assert [error.code for error in refused] == ["max_turns_exceeded"] * 2
        return 1.0

    episode = play(endpoint, program, Script(*[together] * 3), max_turns=3)
    assert (len(episode.sequences), episode.conversation.end, episode.rewards) == (3, "max_turns", {"program": 1.0})


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda client: 1.0, "never called the model"),
        (lambda client: ask(client).usage.prompt_tokens / 0, "division by zero"),
        (lambda client: ask(client, "x" * 5000), "got no reply .* maximum context length is 5000"),
    ],
)
def test_a_program_that_fails_or_gets_no_reply_breaks_its_episode(endpoint, program, message):
    with pytest.raises(EpisodeBroken, match=message):
        play(endpoint, program, Script("a"))


@pytest.mark.parametrize(
    ("turn", "options", "returned", "calls", "malformed"),
    [
        (CALL.replace("}}", "}"), {}, 0, 1, 1),
        (CALL.replace("lookup", "other"), {}, 0, 1, 1),
        (CALL, {"tool_choice": "none"}, 0, 0, 0),
        (CALL * 2, {"parallel_tool_calls": False}, 1, 2, 0),
    ],
    ids=["malformed", "unknown", "none", "single"],
)
def test_only_calls_that_the_program_can_run_are_returned(endpoint, turn, options, returned, calls, malformed):
    script = Script(turn, "Done.")

    def program(client):
        message = ask(client, tools=TOOLS, **options).choices[0].message
        assert len(message.tool_calls or ()) == returned and message.content == (None if returned else turn)
        ask(client, [user("Why?"), message, *(results(message) if returned else [user("Again.")])], tools=TOOLS)

    episode = play(endpoint, program, script)
    assert (episode.conversation.calls, episode.conversation.malformed_calls) == (calls, malformed)
    assert len(episode.sequences) == 1


def test_other_sampling_settings_get_one_warning_per_run(caplog):
    with closing(Endpoint(agent_settings())) as endpoint:
        play(endpoint, lambda client: ask(client, temperature=1, top_p=1, presence_penalty=0) and 1, Script("a"))
        assert not caplog.messages
        for _ in range(2):
            play(endpoint, lambda client: ask(client, temperature=0, extra_body={"top_k": 5}) and 1, Script("a"))
    (message,) = caplog.messages
    assert "asks for temperature=0, top_k=5, which has no effect" in message


@pytest.mark.parametrize("streams", [False, True])
def test_openai_agents_keeps_its_tool_calls_in_one_sequence_and_forks_at_a_handoff(endpoint, streams):
    handoff = '<tool_call>{"name": "transfer_to_writer", "arguments": {}}</tool_call>'
    script = Script(f"<think>Hm.</think>Let me see.{ODD_CALL}", ODD_CALL * 2, handoff, ODD_CALL, "Because.")

    @agents.function_tool
    def lookup(key: str, count: int) -> str:
        """Look a key up."""
        return f"found {key}"

    async def program(client):
        model = agents.OpenAIChatCompletionsModel("any", client)
        writer = agents.Agent(name="writer", instructions="Write.", tools=[lookup], model=model)
        reader = agents.Agent(name="reader", instructions="Read.", tools=[lookup], handoffs=[writer], model=model)
        config = agents.RunConfig(tracing_disabled=True)
        if streams:
            result = agents.Runner.run_streamed(reader, "Why?", run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(reader, "Why?", run_config=config)
        return float(result.final_output == "Because.")

    episode = play(endpoint, program, script)
    first, second, third, fourth, fifth = script.sampled
    assert trained(episode) == [first + second + third, fourth + fifth]
    assert "Write." in script.text(script.prompts[3]) and script.text(script.prompts[4]).count("found a") == 4
    assert (episode.rewards, episode.conversation.calls, episode.conversation.prompt_messages) == ({"program": 1}, 5, 2)


HOSTED_PROGRAM = """
import agents

agents.set_default_openai_api("chat_completions")
agents.set_tracing_disabled(True)

@agents.function_tool
def lookup(key: str, count: int) -> str:
    return "found"

async def program(row, model):
    result = await agents.Runner.run(agents.Agent(name="reader", tools=[lookup], model=model), row["question"])
    return float(result.final_output == "Because.")
"""


@pytest.mark.slow
def test_a_program_with_the_default_client_plays_one_episode_after_another_in_a_process(endpoint, tmp_path):
    (file := tmp_path / "hosted_program.py").write_text(HOSTED_PROGRAM)

    async def play_in(hosts, max_turns):
        script = Script(ODD_CALL, "Because.")
        async with hosts.lease() as lease:
            episode = await play_program(
                Prompt(ROW, None, "", []),
                script,
                chat=script.chat,
                lease=lease,
                endpoint=endpoint,
                settings=agent_settings(max_turns=max_turns),
                max_sequence_tokens=5000,
                is_only_reward=True,
            )
        return episode.conversation.end, episode.rewards["program"], len(episode.sequences)

    with opened(program=f"{file}:program", processes=1) as hosts:
        outcomes = [asyncio.run(play_in(hosts, max_turns)) for max_turns in (2, 1, None)]
    assert outcomes == [("done", 1.0, 1), ("max_turns", 0.0, 1), ("done", 1.0, 1)]
