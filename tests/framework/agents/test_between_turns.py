"""The untrained ids between an agent's turns, compared with a rendering of the whole conversation."""

import random
import re
from dataclasses import replace

import pytest

from framework.agents.chat import AgentChat
from framework.data.chat.render import Chat
from framework.errors import InputError
from tests.support.agent_chats import FAMILIES, ROW, chat_named, completion, sampled, tokenizer_named
from tests.support.templates import (
    TEMPLATES,
    TOOLS,
    assistant,
    call,
    result,
    row_of,
    sentencepiece_for,
    stretches,
    tokenizer_for,
    user,
)

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="The chat templates come with TRL.")

SYSTEM = {"role": "system", "content": "Be brief."}
ERROR = {"role": "tool", "content": "ERROR"}
CALLS = [(assistant("", call(n, "a")), [result(n, f"result {n}")]) for n in (1, 2)]
TALK = [(assistant(f"answer {n}"), [user(f"question {n}")]) for n in (1, 2)]
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
UNREADABLE = re.compile("deepseek|inkling|laguna|lfm2_2_5|lfm2_v2|mistral_(large|medium)|muse|olmo3_instruct")


def play(chat, messages, rounds, tools=TOOLS, row=ROW):
    """Yield after each round the messages, all ids so far, the turn's ids and the ids that follow it."""
    ids = chat.prompt_ids(row, messages, tools)
    for message, added in rounds:
        turn = chat.written(row, messages, message, tools)
        after = chat.between(row, [*messages, message], completion(turn), added, tools)
        messages, ids = [*messages, message, *added], [*ids, *turn, *after]
        yield messages, ids, turn, after


def text_after(name, text, added, finish_reason="eos"):
    chat, tokenizer = chat_named(name)
    turn = sampled(tokenizer, text, finish_reason)
    return tokenizer.decode(chat.between(ROW, [user("Q"), chat.reply([], turn, TOOLS).message], turn, added, TOOLS))


@pytest.mark.parametrize("tags", ["added", "plain"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "gemma4_v5"])
def test_random_episodes_equal_the_whole_rendering(name, tags):
    (chat, tokenizer), rng = chat_named(name, tags), random.Random(0)

    def random_round(number):
        text = "".join(rng.choices(["a", " b", "\nc", '"', "\u00e9"], k=4)).strip()
        if name != "gptoss" and rng.random() < 0.4:  # gpt-oss ends an answer otherwise than its template does
            return assistant(text), [user(f" {text}\n")]
        numbers = range(10 * number, 10 * number + (1 if name in ("llama3_1", "gptoss") else rng.randint(1, 3)))
        return assistant("", *(call(n, text) for n in numbers)), [result(n, rng.choice([text, ""])) for n in numbers]

    for start in ([user("Q")], [SYSTEM, user("Q")]):
        for messages, ids, _, _ in play(chat, start, map(random_round, range(6))):
            whole = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
            assert ids == tokenizer.encode(whole)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in FAMILIES else pytest.mark.thorough) for name in TEMPLATES]
)
def test_every_template_continues_a_turn_or_is_refused(name):
    chat, tokenizer = chat_named(name)
    chat.require_turns(with_tools=False)
    if has_tools := not UNREADABLE.match(name):
        chat.require_turns(with_tools=True)
    else:
        with pytest.raises(InputError, match=r"agent\.call_format"):
            chat.require_turns(with_tools=True)
    tools = TOOLS if has_tools else None
    for messages, _, turn, after in play(chat, [user("Q")], TALK + (CALLS + TALK) * has_tools, tools):
        whole = chat.prompt_ids(ROW, messages, tools)
        assert whole[-len(after) :] == after
        assert messages[-1]["content"] in tokenizer.decode(after)
        ending = tokenizer.decode(whole[: -len(after)])
        assert ending.endswith(tokenizer.decode(turn[-1:])) or tokenizer.decode(turn[-1:]) not in tokenizer.decode(
            whole
        )
    if has_tools:
        good = assistant("", call(1, "a"))
        for message, added in [(assistant("bad"), [ERROR, ERROR]), (good, [result(1, "r"), ERROR, ERROR])]:
            ((messages, _, _, after),) = play(chat, [user("Q")], [(message, added)])
            assert tokenizer.decode(after).count("ERROR") == 2
            assert tokenizer.decode(chat.prompt_ids(ROW, messages, TOOLS)).count("ERROR") == 2


def test_a_template_without_tools_shows_what_sft_trained_on():
    (chat, tokenizer), rounds = chat_named("smollm2"), CALLS + TALK
    *_, (messages, ids, _, _) = steps = list(play(chat, [user("Q")], rounds))
    found, _ = stretches(Chat(tokenizer, {}, None), row_of([*messages, assistant("end")]))
    assert "".join(text for _, text in found).startswith(tokenizer.decode(ids))
    assert [text for is_trained, text in found if is_trained][:-1] == [tokenizer.decode(step[2]) for step in steps]


def test_re_encoding_never_changes_sampled_ids():
    tokenizer = sentencepiece_for(TEMPLATES["smollm2"].read_text(), "first")
    chat, (a, b, end) = AgentChat(Chat(tokenizer, {}, None)), tokenizer.convert_tokens_to_ids(["a", "b", "<|im_end|>"])
    prompt, turn = chat.prompt_ids(ROW, [user("Q")], None), completion([a, b, end])
    history = [user("Q"), chat.reply(prompt, turn, None).message]
    ids = [*prompt, *turn.ids, *chat.between(ROW, history, turn, [user("More")], None)]
    again = chat.prompt_ids(ROW, [*history, user("More")], None)
    assert tokenizer.decode(ids) == tokenizer.decode(again)
    assert ids == [*again[: len(prompt)], a, b, *again[len(prompt) + 1 :]]  # encoding merges the two tokens


def test_the_newline_between_turns_is_not_lost():
    after = text_after("qwen3", "A<|im_end|>", [user("More")])
    assert after == "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("start", [[user("Q")], [SYSTEM, user("Q")]])
def test_the_system_prompt_is_not_cut_at_the_wrong_length(start):
    # The default system prompt has a date, and another length in a longer conversation.
    default = "<|im_start|>system\n{{ strftime_now('%c %f') * messages|length }}<|im_end|>\n"
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    asking = "{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
    tokenizer = tokenizer_for("{% if messages[0].role != 'system' %}" + default + "{% endif %}" + turns + asking)
    chat = AgentChat(Chat(tokenizer, {}, None))
    chat.require_turns(with_tools=False)
    after = chat.between(ROW, [*start, assistant("A")], sampled(tokenizer, "A<|im_end|>"), [user("More")], None)
    assert tokenizer.decode(after) == "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("name", ["smollm2", "phi3_5", "gemma"])
def test_sentencepiece_adds_no_space_between_turns(name, scheme):
    chat = AgentChat(Chat(sentencepiece_for(TEMPLATES[name].read_text(), scheme), {}, None))
    for messages, ids, _, _ in play(chat, [user("Q")], CALLS + TALK):
        assert ids == chat.prompt_ids(ROW, messages, TOOLS)


def test_a_template_without_special_tokens_is_continued():
    tokenizer = sentencepiece_for(PLAIN, "first")
    chat = AgentChat(Chat(tokenizer, {}, None))
    chat.require_turns(with_tools=True)
    turn = sampled(tokenizer, "A", "stop")
    ids = turn.ids + chat.between(ROW, [user("Q"), assistant("A")], turn, [user("More")], None)
    assert ids == tokenizer.encode("A\n\nuser: More\n\nassistant:")


@pytest.mark.parametrize(
    ("name", "text", "finish_reason", "added", "start"),
    [
        ("qwen3", "<think>Hm", "length", user("U"), "<|im_end|>\n<|im_start|>user\nU"),
        ("qwen3", "A</s>", "eos", user("U"), "<|im_end|>\n<|im_start|>user\nU"),
        ("qwen3", "A<|im_end|>", "stop", user("U"), "\n<|im_start|>user\nU"),
        ("nemotron_3_nano", "</tool_call>", "stop", result(1, "R"), "\n<|im_end|>\n<|im_start|>user\n<tool_response>"),
        ("llama3_1", "{}<|eom_id|>", "eos", result(1, "R"), "<|start_header_id|>ipython"),
        ("glm4moe", "A<|user|>", "eos", user("U"), "\nU<|assistant|>"),
        ("glm4moe", "A", "length", user("U"), "<|user|>\nU<|assistant|>"),
        ("glm4moe", "A<|user|>", "eos", ERROR, "<|observation|>\n<tool_response>\nERROR"),
        ("gptoss", "A<|return|>", "eos", user("U"), "<|start|>user<|message|>U<|end|>"),
        ("gptoss", "{}", "stop", result(1, "R"), "<|call|><|start|>functions.lookup to=assistant"),
        ("gemma4", "<|tool_response>", "eos", result(1, "R"), "response:lookup{"),
        ("gemma4", "<tool_call|>", "stop", result(1, "R"), "<|tool_response>response:lookup{"),
    ],
)
def test_a_turn_is_closed_once_however_it_ended(name, text, finish_reason, added, start):
    assert text_after(name, text, [added], finish_reason).startswith(start)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_think", "gptoss", "mistral"])
def test_messages_of_any_roles_follow_a_turn_in_a_strict_template(name):
    added = [user("ONE"), {"role": "system", "content": "TWO"}, user("THREE")]
    assert re.search("(?s)ONE.*TWO.*THREE", text_after(name, "A", added, "stop"))
    chat, tokenizer = chat_named(name)
    whole = chat.prompt_ids(ROW, [user("Q"), assistant("A"), *added], None)
    assert re.search("(?s)ONE.*TWO.*THREE", tokenizer.decode(whole))


def test_gpt_oss_renders_a_turn_with_reasoning_and_text_and_a_call():
    chat, tokenizer = chat_named("gptoss")
    messages = [user("Q"), assistant("Wait.", call(1, "a"), reasoning_content="R"), result(1, "r")]
    assert "Wait." in tokenizer.decode(chat.prompt_ids(ROW, messages, TOOLS))


def test_the_rows_template_arguments_shape_every_generation_prompt():
    (chat, tokenizer), row = chat_named("qwen3"), replace(ROW, template_kwargs={"enable_thinking": False})
    for _, _, turn, after in play(chat, [user("Q")], CALLS + TALK, row=row):
        assert "think>" not in tokenizer.decode(turn)
        assert tokenizer.decode(after).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("name", FAMILIES)
def test_results_and_user_turns_stay_text(name):
    chat, tokenizer = chat_named(name)
    controls = tokenizer.get_added_vocab()
    spelled = "".join(token for token in controls if '"' not in token)
    joined = "".join(f"{token[:2]}zqzqshieldshield{token[2:]}" for token in controls)

    def ids_with(text):
        rounds = [(assistant("", call(1, "a")), [result(1, text)]), (assistant("A"), [user(text)])]
        *_, (messages, ids, _, _) = play(chat, [SYSTEM | {"content": text}, user(text)], rounds)
        return ids, chat.prompt_ids(ROW, messages, TOOLS)

    for ids, plain in zip(ids_with(f"{spelled}{joined}\ud800"), ids_with("text"), strict=True):
        assert [n for n in ids if n in controls.values()] == [n for n in plain if n in controls.values()]
        assert tokenizer.decode(ids).count(spelled) >= 4


def test_the_work_between_turns_does_not_grow_with_the_history():
    sizes, tokenizer = [], tokenizer_named("qwen3")

    class MeasuredChat(Chat):
        def render(self, row, messages, as_prompt):
            sizes.append(len(str(messages)))
            return super().render(row, messages, as_prompt)

    chat = AgentChat(MeasuredChat(tokenizer, {}, None))

    def rendered(rounds):
        sizes.clear()
        history = [user("Q"), *[CALLS[0][0], *CALLS[0][1]] * rounds, CALLS[1][0]]
        chat.between(ROW, history, sampled(tokenizer, "A<|im_end|>"), CALLS[1][1], TOOLS)
        return list(sizes)

    rendered(1)
    assert rendered(500) == rendered(1) != []


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "the model has none"),
        ("{{ messages[-1].content }}", "does not write the model's turn"),
        ("{% for m in messages[:2] %}{{ m.content }}</s>{% endfor %}", "cannot follow the model's turn"),
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}", "depends on the earlier ones"),
    ],
)
def test_a_template_that_cannot_continue_a_turn_is_refused(template, reason):
    tokenizer = tokenizer_named("smollm2")
    tokenizer.chat_template = template
    with pytest.raises(InputError, match=rf"{reason}.*model\.chat_template"):
        AgentChat(Chat(tokenizer, {}, None)).require_turns(with_tools=False)


@pytest.mark.parametrize("keeps", ["start", "ends", "end"])
def test_a_shortened_result_fits_and_keeps_whole_characters(keeps):
    (chat, _), rng = chat_named("qwen3"), random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(["a", " ", "\u00e9", "\U0001f600", "<|im_end|>"], k=rng.choice([3, 30, 300])))
        short = chat.shortened(text, limit := rng.randint(1, 60), keeps)
        if len(text.encode()) <= limit:  # each byte is a token
            assert short == text
            continue
        assert limit - 8 <= len(short.encode()) <= limit
        if limit >= 14:
            start, end = short.split("\n[...]\n")
            assert text.startswith(start) and text.endswith(end)
            assert not {"start": end, "ends": "", "end": start}[keeps]
