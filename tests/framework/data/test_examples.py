"""Which tokens the offline recipes train on."""

import re
from itertools import groupby

import pytest
import tiny
from harness import offline_run
from templates import TEMPLATES, tokenizer_for

from framework.data.chat.render import Chat
from framework.data.limits import Limit
from framework.data.readers.tally import Tally
from framework.data.responses import ResponseEncoder
from framework.data.rows import Row
from framework.errors import InputError
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs


def turns(*contents, **last):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [*messages[:-1], messages[-1] | last]


def shown(tokenizer, example, index=0):
    """Return the text with the trained tokens in braces."""
    runs = groupby(
        zip(example.responses[index].tolist(), example.trained[index], strict=True), key=lambda pair: pair[1]
    )
    texts = [(is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs]
    return tokenizer.decode(example.prompt_ids.tolist()) + "".join(f"{{{t}}}" if on else t for on, t in texts)


@pytest.fixture
def seen(model, tmp_path):
    def read(rows, *overrides, recipe="sft", template=None, folder=None):
        if template:
            (tmp_path / "t.jinja").write_text(template)
            overrides = (*overrides, f"model.chat_template={tmp_path}/t.jinja")
        file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        inputs = read_inputs(compose(offline_run(recipe, folder or model(), file, *overrides)))
        return [shown(inputs.tokenizer, e, index) for (e,) in inputs.train for index in range(len(e.responses))]

    return read


def test_only_the_assistants_tokens_and_their_end_are_trained(seen):
    rows = [
        {"messages": [{"role": "system", "content": "s"}, *turns("a", "a", "a</s>", "a</s>a", "unanswered")]},
        {"messages": [*turns("a", "b", weight=0), *turns("c", "d")]},
        {"prompt": turns("a", "b", "c"), "completion": "d"},
    ]
    assert seen(rows) == [
        "<s>[system]s</s>[user]a</s>[assistant]{a</s>}[user]a</s></s>[assistant]{a</s>a</s>}",
        *["<s>[user]a</s>[assistant]b</s>[user]c</s>[assistant]{d</s>}"] * 2,
    ]


def test_a_template_that_rewrites_earlier_turns(seen):
    """Like Qwen3's, the template drops the reasoning of all turns but the last."""
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content if loop.last else m.content.split('+')[-1] }}</s>\n\n"
        "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    assert seen([{"messages": turns("a", "hm+b", "c", "hm+d")}], template=template) == [
        "[user]a</s>\n\n[assistant]{b</s>}\n\n[user]c</s>\n\n[assistant]{hm+d</s>}"
    ]


def test_without_an_end_token_in_the_text_one_is_added(seen):
    template = "{% for m in messages %}{{ m.role[0] }}.{{ m.content }} {% endfor %}{{ 'a.' if add_generation_prompt }}"
    assert seen([{"messages": turns("b", "c", "d", "e")}], template=template) == ["u.b a.{c} u.d a.{e </s>}"]
    rows = [{"prompt": "a", "completion": " b"}, {"prompt": "<s>a", "completion": " b</s>"}]
    assert seen(rows, "model.chat_template=none") == ["<s>a{ b</s>}"] * 2
    with pytest.raises(InputError, match=r"row 1: .*model\.chat_template="):
        seen([{"messages": turns("a", "b")}], "model.chat_template=none")


def test_an_end_of_turn_that_is_plain_text_is_trained(seen):
    template = (
        "{% for m in messages %}{{ m.role[0] }}.{{ m.content }}[end]\n\n{% endfor %}{{ 'a.' if add_generation_prompt }}"
    )
    assert seen([{"messages": turns("b", "c", "d", "e")}], template=template) == [
        "u.b[end]\n\na.{c[end]}\n\nu.d[end]\n\na.{e[end]\n\n</s>}"
    ]


def test_half_a_character_in_a_tool_call_is_named(seen):
    with pytest.raises(InputError, match=r"row 1: .*half a Unicode character"):
        seen([{"messages": turns("a", "", function_call={"name": "f", "arguments": {"x": "\ud83d"}})}])


def test_a_token_across_the_boundary_is_the_responses(seen, tmp_path):
    folder = tiny.save_model(tmp_path / "model", tokens=tiny.tokenizer(merges=[("]", "b")]))
    assert seen([{"prompt": "a", "chosen": "b", "rejected": "c"}], recipe="dpo", folder=folder) == [
        "<s>[user]a</s>[assistant{]b</s>}",
        "<s>[user]a</s>[assistant]{c</s>}",
    ]


def test_a_message_that_the_template_leaves_out_is_refused(seen):
    template = "{% for m in messages if m.role != 'narrator' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(InputError, match=r"row 1: .*leaves out message 1.*narrator"):
        seen([{"messages": [{"role": "narrator", "content": "x"}, *turns("a", "b")]}], template=template)


def test_an_unknown_role_is_told(seen, caplog):
    assert seen([{"messages": [*turns("a", "b", role="ai"), *turns("c", "d")]}])[0].count("{") == 1
    assert "the role 'ai' is unknown" in caplog.text


def test_long_rows_are_cut_or_dropped_and_counted(seen, caplog):
    rows = [{"prompt": "a", "completion": text} for text in ("b", "bcdefg", " ")] + [{"prompt": "a" * 9, "output": "b"}]
    assert seen(rows, "data.max_tokens=23") == [f"<s>[user]a</s>[assistant]{{{text}}}" for text in ("b</s>", "bcd")]
    assert re.search(r"1 row\(s\) dropped: the assistant says nothing.*row 3", caplog.text)
    assert re.search(r"1 row\(s\) dropped: nothing is left.*row 4", caplog.text)
    assert re.search(r"1 row\(s\) changed: the end is cut.*23 tokens.*row 2", caplog.text)
    assert len(seen(rows, "data.max_tokens=23", "data.long_rows=drop")) == 1
    with pytest.raises(InputError, match=r"row 2 has 27 tokens"):
        seen(rows, "data.max_tokens=23", "data.long_rows=error")
    with pytest.raises(InputError, match=r"no row is left.*nothing is left to train on"):
        seen(rows, "data.max_tokens=5")


@pytest.mark.parametrize("recipe", ["dpo", "reward_model"])
def test_a_pair_without_a_difference_is_dropped(seen, caplog, recipe):
    rows = [{"prompt": "a", "chosen": "bbbbb", "rejected": text} for text in ("c", "bbbbb", "bbbbc", "")]
    assert len(seen(rows, "data.max_tokens=23", recipe=recipe)) == 2 * 2
    assert re.search(r"dropped: the chosen and the rejected response are the same.*row 2", caplog.text)
    assert re.search(r"dropped: nothing is left.*row 3", caplog.text)


def test_holding_out_by_prompt(model, tmp_path):
    rows = [{"prompt": f"q{n % 20}", "chosen": str(n), "rejected": "no"} for n in range(60)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def held_out(recipe, *overrides):
        inputs = read_inputs(compose(offline_run(recipe, model(), file, "data.val_share=0.3", *overrides)))
        assert len(inputs.train) + len(inputs.val) == 60
        places = [row.row.place if recipe == "grpo" else row[0].place for row in inputs.val]
        return {int(place.rpartition(" ")[2]) - 1 for place in places}

    found = held_out("sft")
    assert found == {n for n in range(60) if n % 20 in found} and 6 <= len(found) <= 36
    assert (
        found == held_out("dpo", "run.seed=1") == held_out("grpo", "reward.function=f.py:f", "rollout.max_new_tokens=9")
    )
    with pytest.raises(InputError, match="holds out 0 rows"):
        held_out("sft", "data.val_share=1e-9")


# Published templates, which TRL ships: the end tokens of their models, and the trained text of a tool call's turn.
HERMES = '<tool_call>\n{"name": "add", "arguments": {"x": "\u00e9"}}\n</tool_call>'
PUBLISHED = {
    "smollm2": (["<|im_end|>"], f"{HERMES}<|im_end|>"),
    "qwen2_5": (["<|im_end|>"], f"{HERMES}<|im_end|>"),
    "qwen3": (["<|im_end|>"], f"{HERMES}<|im_end|>"),
    "gemma": ([], f"{HERMES}<end_of_turn>"),
    "phi3": (["<|end|>"], f"{HERMES}<|end|>"),
    "llama3_1": (["<|eot_id|>"], '{"name": "add", "parameters": {"x": "\u00e9"}}<|eot_id|>'),
    "gptoss": (
        ["<|return|>", "<|call|>"],
        ' to=functions.add<|channel|>commentary json<|message|>{"x": "\u00e9"}<|call|>',
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates(name):
    if not TEMPLATES:
        pytest.skip("TRL is not installed")
    tokenizer, (ends, call_text) = tokenizer_for(TEMPLATES[name].read_text()), PUBLISHED[name]
    chat = Chat(tokenizer, {}, None)
    encoder = ResponseEncoder(
        chat, chat.end_ids(frozenset(tokenizer.convert_tokens_to_ids(ends))), Limit(9999, ""), "error"
    )

    call = {"type": "function", "function": {"name": "add", "arguments": {"x": "\u00e9"}}}
    tools = [{"type": "function", "function": {"name": "add", "description": "adds", "parameters": {}}}]
    messages = [*turns("ASK", "", tool_calls=[call]), {"role": "tool", "content": "RESULT"}]
    messages += turns("", "ONE \u00e9", "ASK", "TWO")[1:]
    (example,) = encoder.encode([Row("row", messages[:1], (messages[1:],), tools=tools)], tally := Tally())
    runs = groupby(zip(example.responses[0].tolist(), example.trained[0], strict=True), key=lambda pair: pair[1])
    first, second, third = [tokenizer.decode([token for token, _ in run]) for is_trained, run in runs if is_trained]
    assert first == call_text
    assert re.fullmatch(r"(<\|channel\|>final<\|message\|>)?ONE \u00e9<[\w|]+>", second)
    assert re.fullmatch(r"(<\|channel\|>final<\|message\|>|<think>\n\n</think>\n\n)?TWO<[\w|]+>", third)
    text = tokenizer.decode([*example.prompt_ids.tolist(), *example.responses[0].tolist()])
    assert "RESULT" in text and "adds" in text
    assert tally.changed or tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).startswith(text)
