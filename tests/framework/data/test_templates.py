"""With every template that TRL ships, each conversation is trained rightly, or warned of, or refused.

The checks share no code with the marks. They go by the words of the conversations, by rendering each turn's whole
history, and by the `{% generation %}` tags that TRL's authors put into half of the templates.
"""

import random
import re
from collections import Counter
from itertools import accumulate

import pytest
from templates import (
    CONVERSATIONS,
    SPECIAL,
    TEMPLATES,
    assistant,
    call,
    end_tokens,
    result,
    row_of,
    stretches,
    tokenizer_for,
    user,
)

from framework.data.chat.render import Chat
from framework.data.limits import Limit
from framework.data.prompts import encode_prompts
from framework.data.readers.tally import Tally
from framework.data.responses import ResponseEncoder
from framework.data.rows import Row
from framework.errors import InputError

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL is not installed")

ALWAYS_RIGHT = ("one turn", "turns", "flags", "untrained reasoning", "prefill")
WRITTEN_INTO_MESSAGES = "the chat template knows no tools, so they are written into the messages"
# What TRL's tags take in although a generation prompt gives it, or leave out although the model has to write it.
GIVEN_BY_PROMPTS = re.compile(r"</?think>|<assistant>|<\|start\|>assistant|<\|channel>thought|</s>|\s")
LEFT_TO_THE_MODEL = re.compile(r"</?think>|<\|turn>model|OWN\d|</s>|\s")


def outcome(chat, messages):
    """Return right, warned or refused, and fail on anything that is wrong without a word."""
    try:
        found, changes = stretches(chat, row := row_of(messages))
    except InputError as error:
        assert re.match("row: the chat template (failed. TemplateError|leaves out message)", str(error))
        return "refused"
    text, trained = "".join(part for _, part in found), [part for is_trained, part in found if is_trained]
    assert not re.search("OTHER|SPARE", "".join(trained))
    lost = [word for word in re.findall(r"OTHER\d+", str(messages)) if word not in text]
    warnings = [change for change in changes if change != WRITTEN_INTO_MESSAGES]
    if lost or any(word not in "".join(trained) for word in re.findall(r"OWN\d+", str(messages))):
        assert any("leaves out" in warning for warning in warnings)
    elif not any("empty turn" in warning or "its own </think>" in warning for warning in warnings):
        assert not warnings
    if not warnings:
        assert not re.search(r"</think>\s*<think>", text)
        is_trained = [on for on, part in found for _ in part]
        if not changes and not any("_prefill" in message for message in messages):
            check_against_whole_histories(chat.tokenizer, row, messages, text, is_trained)
    return "warned" if changes else "right"


def check_against_whole_histories(tokenizer, row, messages, text, is_trained):
    def render(count, **options):
        try:
            return tokenizer.apply_chat_template(messages[:count], tools=row.tools, **options)
        except Exception:  # this template needs another spelling, which the words have checked
            return "\0"

    ends, wanted = end_tokens(tokenizer.chat_template), [is_wanted(message) for message in messages]
    for index in (index for index in range(len(messages)) if wanted[index]):
        asked = render(index, tokenize=False, add_generation_prompt=True)
        if text.startswith(asked) and not wanted[index - 1]:
            assert is_trained[len(asked) - 1 : len(asked) + 1] == [False, True]
        whole = render(index + 1, tokenize=False).rstrip()
        if text.startswith(whole) and (end := next((end for end in ends if whole.endswith(end)), None)):
            follows = messages[index + 1]["role"] if index + 1 < len(messages) else None
            if not any(whole.removesuffix(end).rstrip().endswith(other) for other in ends):
                assert is_trained[len(whole) - 1] and (follows != "user" or not is_trained[len(whole)])

    if "endgeneration" in tokenizer.chat_template and all(wanted[n] for n in turns_of(messages)):
        tagged = render(len(messages), return_dict=True, return_assistant_tokens_mask=True)
        if tagged != "\0" and tokenizer.decode(tagged["input_ids"]).startswith(text.removesuffix("</s>")):
            starts = [0, *accumulate(map(len, tokenizer.batch_decode([[n] for n in tagged["input_ids"]])))]
            if starts[-1] == len(tokenizer.decode(tagged["input_ids"])):  # no character is split among tokens
                theirs = {n for k, on in enumerate(tagged["assistant_masks"]) if on for n in range(*starts[k : k + 2])}
                ours = {n for n, on in enumerate(is_trained) if on}
                assert not GIVEN_BY_PROMPTS.sub("", "".join(text[n : n + 1] for n in sorted(theirs - ours)))
                assert not LEFT_TO_THE_MODEL.sub("", "".join(text[n] for n in sorted(ours - theirs)))


def is_wanted(message):
    return message["role"] == "assistant" and message.get("loss", True) and message.get("weight", 1)


def turns_of(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def chat_of(name):
    return Chat(tokenizer_for(TEMPLATES[name].read_text()), {}, None)


def outcomes(names):
    counts = Counter()
    for name in names:
        chat = chat_of(name)
        for title, messages in CONVERSATIONS.items():
            try:
                counts[found := outcome(chat, messages)] += 1
                assert found == "right" or title not in ALWAYS_RIGHT
            except AssertionError as error:
                error.add_note(f"Template {name}, conversation {title!r}")
                raise
    return counts


DISTINCT = ["qwen3", "gemma4", "gptoss", "llama3_1", "deepseekv3", "glm4moe", "mistral_large_4", "smollm2"]


def test_templates_of_several_shapes():
    assert outcomes(DISTINCT)["right"] >= 80


@pytest.mark.slow
@pytest.mark.parametrize("one_in", [4, pytest.param(1, marks=pytest.mark.thorough)])
def test_all_templates(one_in):
    counts = outcomes(names := list(TEMPLATES)[::one_in])
    print(f"{len(names)} templates, {len(CONVERSATIONS)} conversations: {dict(counts)}")
    assert counts["refused"] < 0.01 * counts.total() and counts["right"] > 0.7 * counts.total()


def random_conversation(draw):
    numbers = iter(range(10, 999))

    def words(kind):
        edges = ["", "", " ", "\n", "\n\n"]
        return draw.choice(edges) + f"{kind}{next(numbers)}" + draw.choice(["", " a", ' "\\']) + draw.choice(edges)

    messages = []
    for _ in range(draw.randint(1, 4)):
        messages.append(user(words("OTHER")))
        for _ in range(draw.choice([0, 0, 1, 2])):
            calls = [next(numbers) for _ in range(draw.choice([1, 1, 2]))]
            messages.append(assistant(draw.choice(["", words("OWN")]), *(call(n, words("OWN")) for n in calls)))
            messages += [result(n, words("OTHER") + draw.choice(["", "</s>", "<|im_end|>"])) for n in calls]
        reasoning = {"reasoning_content": words("OWN")} if draw.random() < 0.2 else {}
        messages.append(
            assistant(words("OWN"), **reasoning) if draw.random() < 0.8 else assistant(words("OTHER"), loss=0)
        )
    return [*messages, user(words("OTHER")), assistant(words("OWN"))]


@pytest.mark.parametrize("name", DISTINCT)
def test_random_conversations(name):
    chat, draw = chat_of(name), random.Random(name)
    assert Counter(outcome(chat, random_conversation(draw)) for _ in range(12))["refused"] < 8


@pytest.mark.slow
def test_a_prompt_ends_with_its_prefill_in_an_open_turn():
    for name in (name for name in TEMPLATES if not name.endswith("_training")):
        chat = chat_of(name)
        for prefill in ("Working it out: ", "<think>\nFirst"):
            (prompt,) = encode_prompts(chat, [Row("row", [user("OTHER1"), assistant(prefill)])], Tally())
            assert prompt.text.endswith(prefill) and chat.tokenizer.decode(prompt.ids) == prompt.text, name
            assert not re.search(r"<think>\s*<think>", prompt.text), name
            (whole,) = chat.responses(row_of([user("OTHER1"), assistant("OWN1")]), [])
            header = SPECIAL.findall(whole.text[whole.text.index("OTHER1") : whole.turns[0].start])
            assert all(tag in prompt.text.partition("OTHER1")[2] for tag in header), name


def test_the_work_grows_in_proportion_to_the_conversation(monkeypatch):
    chat, rendered = chat_of("qwen3"), []
    apply = chat.tokenizer.apply_chat_template
    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", lambda m, **k: rendered.append(len(m)) or apply(m, **k))
    for rounds in (2, 100):  # the first also runs the probes
        messages = [user("a"), assistant("", call(1, "b")), result(1, "c"), assistant("d")] * rounds
        rendered.clear()
        assert len(chat.responses(row_of(messages), [])[0].turns) == 2 * rounds
    assert sum(rendered) <= 5 * len(messages)


@pytest.mark.parametrize("name", ["gemma4", "qwen3"])
def test_turns_far_beyond_the_limit_are_not_rendered(name, monkeypatch):
    chat, rendered = chat_of(name), []
    apply = chat.tokenizer.apply_chat_template
    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", lambda m, **k: rendered.append(len(m)) or apply(m, **k))
    messages = [user("a " * 30), assistant("b", reasoning_content="c")] * 50
    (cut,) = ResponseEncoder(chat, chat.end_ids(frozenset()), Limit(200, ""), "truncate").encode(
        [row_of(messages)], Tally()
    )
    assert max(rendered) < 40
    (whole,) = ResponseEncoder(chat, chat.end_ids(frozenset()), Limit(9999, ""), "error").encode(
        [row_of(messages)], Tally()
    )
    size = 200 - len(whole.prompt_ids)
    assert cut.responses[0].tolist() == whole.responses[0][:size].tolist()
    assert cut.trained[0].tolist() == whole.trained[0][:size].tolist()
