"""Parsing a sampled turn into its reasoning, its content and its tool calls."""

import json
import random

import pytest

from framework.agents.chat import AgentChat
from framework.data.chat.render import Chat
from framework.errors import InputError
from tests.support.agent_chats import FAMILIES, ROW, chat_named, completion, sampled, tokenizer_named
from tests.support.templates import TEMPLATES, TOOLS, assistant, call, tokenizer_for, user

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="The chat templates come with TRL.")

GOOD = '<tool_call>\n{"name": "lookup", "arguments": {"key": "a"}}\n</tool_call>'
LOOKUP = {"name": "lookup", "arguments": {"key": "a"}}


def read(name, text, finish_reason="eos", tools=TOOLS, tags="added"):
    chat, tokenizer = chat_named(name, tags)
    return chat.reply(chat.prompt_ids(ROW, [user("Q")], tools), sampled(tokenizer, text, finish_reason), tools)


def functions(reply):
    return [each["function"] for each in reply.message.get("tool_calls", ())]


def round_trip(chat, message, tools=TOOLS):
    ids = chat.written(ROW, [user("Q")], message, tools)
    return chat.reply(chat.prompt_ids(ROW, [user("Q")], tools), completion(ids), tools)


@pytest.mark.parametrize("tags", ["added", "special", "plain"])
@pytest.mark.parametrize("name", FAMILIES)
def test_random_calls_are_read_back_with_their_types(name, tags):
    chat, _ = chat_named(name, tags)
    assert chat.call_format == FAMILIES[name]
    kinds = {"text": "string", "n": "integer", "x": "number", "on": "boolean", "items": "array"}
    properties = {key: {"type": kind, "description": ""} for key, kind in kinds.items()}
    properties["point"] = {"$ref": "#/$defs/Point", "description": "", "type": "object"}
    parameters = {"type": "object", "properties": properties, "required": []}
    tools = [{"type": "function", "function": {"name": "f_1", "description": "d", "parameters": parameters}}]
    rng = random.Random(0)

    def random_call():
        text = "".join(rng.choices(["12", " ", "\n", '"', "\\", "{a:", "}", "\u00e9", "<b>", "true", ","], k=5))
        values = {"text": text, "n": rng.randint(-9, 9), "x": 0.5, "on": rng.random() < 0.5, "items": [1, "2"]}
        values["point"] = {"y": [text]}
        arguments = dict(rng.sample(sorted(values.items()), rng.randint(0, 6)))
        return {"type": "function", "function": {"name": "f_1", "arguments": arguments}}

    for _ in range(8):
        calls = [random_call() for _ in range(1 if name in ("llama3_1", "gptoss") else rng.randint(1, 3))]
        reply = round_trip(chat, assistant("", *calls, reasoning_content="R"), tools)
        assert (functions(reply), reply.malformed, reply.message["content"]) == ([c["function"] for c in calls], [], "")
        assert reply.message.get("reasoning_content") == (None if name in ("smollm2", "llama3_1") else "R")
    assert round_trip(chat, assistant("An answer.")) == (assistant("An answer."), [])


def test_a_parameter_that_refers_to_a_definition_is_an_object():
    parameters = {"properties": {"p": {"$ref": "#/$defs/P"}}, "$defs": {"P": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    text = '<tool_call>f<arg_key>p</arg_key><arg_value>{"x": 1}</arg_value></tool_call><|observation|>'
    assert functions(read("glm4moe", text, tools=tools)) == [{"name": "f", "arguments": {"p": {"x": 1}}}]


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "lookup", "parameters": {"key": "a"}}<|eom_id|>', ""),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{"key":"a"}<|call|>',
            "Wait.",
        ),
        ("gemma4", 'Wait.<|tool_call>call:lookup{key:<|"|>a<|"|>}<tool_call|><|tool_response>', "Wait."),
        ("qwen3", f"Before.{GOOD} After.<|im_end|>", "Before. After."),
        ("qwen3", f"{GOOD.removesuffix('</tool_call>')}<|im_end|>", ""),
    ],
)
def test_calls_that_models_write_unlike_their_templates(name, text, content):
    reply = read(name, text)
    assert (functions(reply), reply.message["content"], reply.malformed) == ([LOOKUP], content, [])


@pytest.mark.parametrize(
    ("name", "before", "content", "end"),
    [
        ("llama3_1", "", '{"name": "Ada", "age": 3}', "<|eot_id|>"),
        ("gptoss", "<|channel|>final<|message|>", "send(to=functions.lookup)", "<|return|>"),
    ],
)
def test_an_answer_that_resembles_a_call_is_content(name, before, content, end):
    assert read(name, before + content + end) == (assistant(content), [])


@pytest.mark.parametrize("tags", ["added", "special", "plain"])
def test_calls_inside_reasoning_never_run(tags):
    reply = read("qwen3", f"<think>Maybe {GOOD}</think>No.<|im_end|>", tags=tags)
    assert (functions(reply), reply.malformed, reply.message["content"]) == ([], [], "No.")
    assert not functions(read("qwen3", f"<think>Maybe {GOOD}<|im_end|>", tags=tags))
    # This template's generation prompt opens the reasoning.
    assert not functions(read("qwen3_thinking_2507", f"Maybe {GOOD}<|im_end|>", tags=tags))
    assert functions(read("qwen3_thinking_2507", f"{GOOD}</think>{GOOD}<|im_end|>", tags=tags)) == [LOOKUP]
    text = "<|channel>thought\n<|tool_call>call:lookup{}<tool_call|><channel|>No.<turn|>"
    assert not functions(read("gemma4", text, tags=tags))


@pytest.mark.parametrize("template", ["qwen3", "{% for m in messages %}{{ m.content }}\nBot: {% endfor %}"])
def test_reasoning_is_opened_by_a_prefill_but_not_by_the_user(template):
    tokenizer = tokenizer_for(TEMPLATES[template].read_text() if template in TEMPLATES else template)
    chat, turn = AgentChat(Chat(tokenizer, {}, None)), sampled(tokenizer, f"{GOOD}</s>")
    prompt = chat.prompt_ids(ROW, [user("Use <think>")], TOOLS)
    assert functions(chat.reply(prompt, turn, TOOLS)) == [LOOKUP]
    assert not functions(chat.reply(prompt + tokenizer.encode("<think>\nFirst, "), turn, TOOLS))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"name": "lookup", "arguments": {"key": }}', "not valid JSON"),
        ("", "not valid JSON"),
        ("[1]", "no name"),
        ('{"name": 3}', "no name"),
        ('{"name": "lookup", "arguments": [1]}', "must be an object"),
        ('{"name": "lookup", "key": "a"}', "must be an object"),
        ('{"name": "lookup", "arguments": {"x": NaN}}', "NaN"),
        ('{"name": "lookup", "arguments": {"x": 1e999}}', "infinite"),
        ('{"name": "lookup", "arguments": {"\\ud800": 1}}', "half a Unicode"),
        ('{"name": "lookup", "arguments": {"x": ' + "[" * 200 + "]" * 200 + "}}", "too deep"),
        ("[" * 20_000, "too deep"),
    ],
    ids=range(11),
)
def test_malformed_json_is_explained_and_spoils_no_other_call(body, reason):
    reply = read("qwen3", f"Look.{GOOD}<tool_call>{body}</tool_call>{GOOD}<|im_end|>")
    (explanation,) = reply.malformed
    assert reason in explanation
    assert functions(reply) == [LOOKUP, LOOKUP]
    assert reply.message["content"] == f"Look.\n<tool_call>{body}</tool_call>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<tool_call>\n<function=lookup>\n<parameter=key>\na\n</function>\n</tool_call><|im_end|>"),
        ("qwen3_coder", f"{GOOD}<|im_end|>"),
        ("glm4moe", "<tool_call>lookup\n<arg_key>key</arg_key>a</tool_call><|observation|>"),
        ("llama3_1", '{"name": "lookup", "parameters": {"key": }<|eot_id|>'),
        ("gptoss", " to=functions.lookup<|channel|>commentary json<|message|>{key}<|call|>"),
        ("gemma4", '<|tool_call>call:lookup{key:<|"|>a}<tool_call|><|tool_response>'),
    ],
)
def test_a_malformed_call_is_counted_in_every_format(name, text):
    reply = read(name, text)
    assert (functions(reply), len(reply.malformed)) == ([], 1)


def test_truncation_is_not_counted_as_bad_syntax():
    text = f'{GOOD}<tool_call>\n{{"name": "look'
    assert read("qwen3", text, "length") == (assistant(text), [])
    assert len(read("qwen3", text, "stop").malformed) == 1


def test_nothing_is_a_call_without_tools():
    assert read("qwen3", f"{GOOD}<|im_end|>", tools=None) == (assistant(GOOD), [])


def test_a_tag_that_is_a_token_delimits_nothing_when_it_is_spelled_out():
    chat, tokenizer = chat_named("qwen3")
    start, end = '<tool_call>{"name": "lookup", "arguments": {"key": "', '"}}</tool_call><|im_end|>'
    spelled = [token for letter in "</tool_call>" for token in tokenizer.encode(letter)]
    reply = chat.reply([], completion([*tokenizer.encode(start), *spelled, *tokenizer.encode(end)]), TOOLS)
    assert functions(reply) == [{"name": "lookup", "arguments": {"key": "</tool_call>"}}]


def test_call_ids_are_repeatable_distinct_and_fit_for_strict_templates():
    chat, tokenizer = chat_named("qwen3")
    turn = sampled(tokenizer, f"{GOOD}{GOOD}<|im_end|>")
    ids = [c["id"] for size in (1, 2, 1) for c in chat.reply([5] * size, turn, TOOLS).message["tool_calls"]]
    assert (len(set(ids)), ids[:2]) == (4, ids[4:])
    assert all(len(each) == 9 and each.isalnum() for each in ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_sampled_ids_give_a_reply_that_the_episode_can_go_on_from(name):
    (chat, tokenizer), rng = chat_named(name), random.Random(1)
    prompt = chat.prompt_ids(ROW, [user("Q")], TOOLS)
    good = chat.written(ROW, [user("Q")], assistant("", call(1, "a"), reasoning_content="R"), TOOLS)
    outcomes = set()
    for _ in range(100):
        ids = list(good)
        for _ in range(rng.randint(0, 4)):
            at, noise = rng.randrange(len(ids)), [rng.randrange(len(tokenizer) + 2), rng.choice(good)]
            ids[at : at + rng.randint(0, 3)] = rng.sample(noise, rng.randint(1, 2))
        turn = completion(ids, rng.choice(["eos", "eos", "stop", "length"]))
        message, malformed = chat.reply(prompt, turn, TOOLS)
        json.dumps([message, malformed], allow_nan=False, ensure_ascii=False).encode()
        calls = message.get("tool_calls", ())
        added = [
            {"role": "tool", "name": c["function"]["name"], "tool_call_id": c["id"], "content": "r"} for c in calls
        ]
        added += [{"role": "tool", "content": text} for text in malformed]
        assert chat.between(ROW, [user("Q"), message], turn, added or [user("More")], TOOLS)
        outcomes.add((bool(calls), bool(malformed)))
    assert outcomes >= {(True, False), (False, True), (False, False)}


def with_response_template(name, template):
    tokenizer = tokenizer_named(name)
    tokenizer.response_template = template
    chat = AgentChat(Chat(tokenizer, {}, None))
    chat.require_turns(with_tools=True)
    return chat, tokenizer


def test_the_tokenizers_response_template_reads_a_format_that_is_otherwise_refused():
    with pytest.raises(InputError, match=r"agent\.call_format: .* none of the formats"):
        chat_named("olmo3_instruct")[0].require_turns(with_tools=True)
    field = {
        "open_pattern": r"<function_calls>(?P<name>\w+)\(",
        "close": ")</function_calls>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r'(?P<key>\w+)="?(?P<value>[^",]*)'},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    chat, _ = with_response_template("olmo3_instruct", {"start_anchor": "assistant\n", "fields": {"tool_calls": field}})
    reply = round_trip(chat, assistant("Wait.", call(1, "a")))
    assert (functions(reply), reply.message["content"]) == ([call(1, "a")["function"]], "Wait.")


def test_a_malformed_call_that_the_response_template_overlooks_is_counted():
    from trl.chat_template_utils import qwen3_5_template

    chat, tokenizer = with_response_template("qwen3_5_nothink", qwen3_5_template)
    assert chat.call_format == "response_template"
    assert functions(round_trip(chat, assistant("", call(1, "a")))) == [call(1, "a")["function"]]
    assert len(chat.reply([], sampled(tokenizer, f"{GOOD}<|im_end|>"), TOOLS).malformed) == 1


def test_a_named_format_is_refused_only_if_the_template_teaches_another(caplog):
    with pytest.raises(InputError, match=r"agent\.call_format is hermes.*Set it to glm"):
        AgentChat(Chat(tokenizer_named("glm4moe"), {}, None), "hermes").require_turns(with_tools=True)
    AgentChat(Chat(tokenizer_named("smollm2"), {}, None), "glm").require_turns(with_tools=True)
    assert "writes calls otherwise" in caplog.text


def test_end_ids_stop_the_sampler_at_a_call():
    ends = {name: set(map(chat_named(name)[1].decode, chat_named(name)[0].end_ids)) for name in FAMILIES}
    assert {name: tokens for name, tokens in ends.items() if tokens} == {
        "llama3_1": {"<|eom_id|>"},
        "glm4moe": {"<|observation|>", "<|user|>"},
        "gptoss": {"<|call|>", "<|return|>"},
        "gemma4": {"<|tool_response>"},
    }
