"""Recognising layouts, and holding rows out."""

import json

import pytest
import tiny
from harness import settings_of

from framework.data.rows import files_of, is_held_out, read_rows
from framework.errors import InputError

USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
OTHER, SYSTEM = {"role": "assistant", "content": "no"}, {"role": "system", "content": "be kind"}
SHAREGPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
QUOTING = [f"{json.dumps([USER])} is {end}" for end in ("cited in [1]", 'not [{"a": 1}]')] + [f"[{USER}, ...] see [1]"]


def read(file, *overrides, objective="rl"):
    data = settings_of(*overrides).data.model_copy(update={"train_files": (str(file),)})
    return list(read_rows(files_of("data.train_files", data), objective))


@pytest.fixture
def row(tmp_path):
    return lambda record, objective, *overrides: read(
        tiny.write_rows(tmp_path / "a.jsonl", [record]), *overrides, objective=objective
    )[0]


@pytest.mark.parametrize(
    ("record", "prompt", "response"),
    [
        ({"messages": [SYSTEM, USER, REPLY, USER, OTHER]}, [SYSTEM, USER], [REPLY, USER, OTHER]),
        ({"prompt": "a summary", "messages": [USER, REPLY]}, [USER], [REPLY]),
        ({"messages": [REPLY, USER, OTHER]}, [], [REPLY, USER, OTHER]),
        ({"Conversations": SHAREGPT}, [USER], [REPLY]),
        ({"messages": json.dumps([USER, REPLY])}, [USER], [REPLY]),
        ({"messages": str([USER, REPLY])}, [USER], [REPLY]),
        ({"messages": [USER | {"content": [{"type": "text", "text": "hi"}]}, REPLY]}, [USER], [REPLY]),
        ({"messages": [USER, OTHER, USER], "response": "yo"}, [USER, OTHER, USER], "yo"),
        ({"instruction": "add", "input": "1 and 2", "output": 3, "text": "all of it"}, "add\n\n1 and 2", "3"),
        ({"instruction": "hi", "input": "", "output": "no", "history": [["hi", "yo"]]}, [USER, REPLY, USER], "no"),
        ({"instruction": "hi", "output": "no", "history": "[]"}, "hi", "no"),
        ({"messages": f"[{USER}\n {REPLY}]"}, [USER], [REPLY]),
        ({"prompt": "hi", "completion": "yo", "agent_name": "Support"}, "hi", "yo"),
        ({"prompt": "hi", "completion": None}, "hi", ""),
        ({"prompt": "hi", "completion": json.dumps([USER, REPLY])}, "hi", json.dumps([USER, REPLY])),
        ({"prompt": '[{"from": "Paris"}]', "completion": "yo"}, '[{"from": "Paris"}]', "yo"),
        ({"prompt": [USER, OTHER], "completion": [USER, REPLY]}, [USER, OTHER, USER], [REPLY]),
        ({"prompt": [USER, OTHER, USER], "completion": [REPLY]}, [USER, OTHER, USER], [REPLY]),
        ({" Question": "hi", "ANSWER": "yo"}, "hi", "yo"),
        ({"prompt": "hi", "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, [USER], [REPLY]),
        ({"messages": [USER | {"content": [{"type": "text", "value": "hi"}]}, REPLY]}, [USER], [REPLY]),
        (
            {
                "messages": [
                    USER,
                    REPLY | {"content": [{"type": "reasoning", "value": "hm"}, {"type": "text", "text": "yo"}]},
                ]
            },
            [USER],
            [REPLY | {"reasoning_content": "hm"}],
        ),
        *(({"prompt": text, "completion": "yo"}, text, "yo") for text in QUOTING),
        ({"prompt": [USER], "Reward_Model": {"ground_truth": "yo"}}, [USER], "yo"),
    ],
)
def test_layouts_of_demonstrations(row, record, prompt, response):
    found = row(record, "sft")
    assert (found.prompt, found.responses) == (prompt, (response,))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "hi", "chosen": "yo", "rejected": "no"}, ("hi", "yo", "no")),
        ({"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}, ([USER], [REPLY], [OTHER])),
        (
            {"chosen": [USER, OTHER, USER, REPLY], "rejected": [USER, OTHER] * 2},
            ([USER, OTHER, USER], [REPLY], [OTHER]),
        ),
        ({"prompt": "hi", "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, ([USER], [REPLY], [OTHER])),
        ({"prompt": "hi", "chosen": [USER, REPLY], "rejected": "no"}, ([USER], [REPLY], [OTHER])),
        ({"prompt": [SYSTEM], "chosen": [USER, REPLY], "rejected": [USER, OTHER]}, ([SYSTEM, USER], [REPLY], [OTHER])),
        ({"messages": [USER, REPLY], "rejected_response": "no"}, ([USER], [REPLY], "no")),
        ({"messages": [USER, REPLY], "chosen": "yo", "rejected": "no"}, ([USER], "yo", "no")),
        (
            {"messages": [USER, REPLY, USER, REPLY], "rejected_messages": [USER, OTHER, USER, OTHER]},
            ([USER], [REPLY, USER, REPLY], [OTHER, USER, OTHER]),
        ),
        ({"query": "hi", "response": "yo", "rejected_response": "no"}, ("hi", "yo", "no")),
        ({"messages": [USER, REPLY], "rejected_messages": [USER, OTHER]}, ([USER], [REPLY], [OTHER])),
        ({"chosen_messages": [USER, REPLY], "rejected_messages": [USER, OTHER]}, ([USER], [REPLY], [OTHER])),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": "no"}, ([USER], [REPLY], "no")),
    ],
)
def test_layouts_of_pairs(row, record, expected):
    found = row(record, "dpo")
    assert (found.prompt, *found.responses) == expected


@pytest.mark.parametrize("record", [{"messages": [USER, REPLY]}, {"conversations": SHAREGPT}])
def test_a_demonstration_gives_an_online_recipe_its_prompt_and_answer(row, record):
    found = row(record, "rl")
    assert (found.prompt, found.answer) == ([USER], "yo")


def test_every_spelling_of_a_tool_call_becomes_one(row, tmp_path):
    function, as_text = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": '{"x": 1}'}
    tool, result = {"name": "f", "parameters": {"x": {}}}, {"role": "tool", "content": "2"}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    old = [USER, {"role": "assistant", "function_call": as_text}, {"role": "function", "content": "2"}]
    turns = [SHAREGPT[0], {"from": "function_call", "value": json.dumps(function)}, {"from": "observation", "value": 2}]
    swift = {"role": "tool_call", "content": json.dumps(function)}
    records = [
        {"messages": [USER, call, result], "tools": [{"type": "function", "function": tool}]},
        {"messages": old, "functions": [tool]},
        {"conversations": turns, "tools": json.dumps([tool])},
        {"messages": [USER, swift, result | {"role": "tool_response"}], "tools": [tool]},
    ]
    for found in (row(record, "sft") for record in records):
        assert (found.responses, found.tools) == (([call, result],), records[0]["tools"])

    both = REPLY | {"tool_calls": call["tool_calls"] * 2}
    assert row({"messages": [USER, REPLY, swift, swift]}, "sft").responses == ([both],)

    other = call | {"tool_calls": [{"type": "function", "function": {"name": "g", "arguments": {"y": 2}}}]}
    file = tiny.write_parquet(tmp_path / "a.parquet", [{"messages": [USER, call]}, {"messages": [USER, other]}])
    assert [found.responses for found in read(file, objective="sft")] == [([call],), ([other],)]


def test_numbers_stay_the_text_that_was_written(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": 12, "answer": 1.50}\n{"prompt": "a", "answer": "007"}')
    (tmp_path / "a.csv").write_text("prompt,answer\n12,1.50\na,007")
    for name in ("a.jsonl", "a.csv"):
        assert [(row.prompt, row.answer) for row in read(tmp_path / name)] == [("12", "1.50"), ("a", "007")]


def test_only_verls_ground_truth_stays_a_number(row):
    record = {"prompt": "a", "meta": {"answer": 5}, "reward_model": {"ground_truth": 6}}
    assert (row(record, "rl").answer, row(record, "rl", "data.columns.answer=meta.answer").answer) == (6, "5")


def test_empty_media_columns_and_template_arguments_reach_the_reward(row):
    others = {"images": [], "agent_name": "single_turn_agent", "enable_thinking": True}
    assert row({"prompt": "a"} | others, "rl").extra_info == others


def test_every_stage_holds_out_the_same_prompts(row):
    rows = [
        row({"question": "hi"}, "rl"),
        row({"messages": [SYSTEM, USER, REPLY, USER | {"content": "more"}, OTHER]}, "sft"),
        row({"chosen": [USER, REPLY], "rejected": [USER, OTHER]}, "dpo"),
    ]
    assert {found.opening for found in rows} == {"hi"}
    few, many = ({n for n in range(4000) if is_held_out(f"prompt {n}", share)} for share in (0.1, 0.3))
    assert few < many
    assert (len(few), len(many)) == (pytest.approx(400, abs=60), pytest.approx(1200, abs=90))
    assert few == {n for n in range(4000) if is_held_out(f" prompt  {n}\n", 0.1)}


def test_verls_columns(tmp_path):
    record = {
        "data_source": "math",
        "prompt": [USER],
        "ability": "sums",
        "reward_model": {"style": "rule", "ground_truth": "7"},
        "extra_info": {"index": 3},
    }
    (row,) = read(tiny.write_parquet(tmp_path / "a.parquet", [record]))
    assert (row.prompt, row.answer, row.data_source) == ([USER], "7", "math")
    assert (row.extra_info["index"], row.extra_info["ability"]) == (3, "sums")


def test_columns_can_be_named_and_the_rest_are_kept(tmp_path):
    file = tiny.write_rows(tmp_path / "quiz.jsonl", [{"q": "why", "prompt": "not this", "a": 0, "level": 2}])
    (row,) = read(file, "data.columns.prompt=q", "data.columns.answer=a")
    assert (row.prompt, row.answer, row.data_source, row.extra_info["level"]) == ("why", "0", "quiz", 2)


def test_the_usual_roles_are_known_in_any_case(tmp_path):
    messages = [{"role": "Narrator", "content": "once"}, {"role": " User", "content": "hi"}]
    assert read(tiny.write_rows(tmp_path / "a.jsonl", [{"messages": messages}]))[0].prompt == [messages[0], USER]


def test_parquet_adds_no_keys_to_messages(tmp_path):
    messages = [{"role": "system", "content": "be kind", "name": "rules"}, USER]
    assert read(tiny.write_parquet(tmp_path / "a.parquet", [{"messages": messages}]))[0].prompt == messages


def test_a_named_column_means_what_it_would_if_it_were_recognised(row):
    record = {"Instruction": "a", "Input": "b", "Reply": "c"}
    found = row(record, "sft", "data.columns.prompt=Instruction", "data.columns.answer=reply")
    assert (found.prompt, found.responses) == ("a\n\nb", ("c",))


def test_a_dotted_name_reaches_into_an_object(row):
    found = row({"info": {"q": "hi", "a": "yo"}}, "sft", "data.columns.prompt=info.q", "data.columns.response=info.a")
    assert (found.prompt, found.responses) == ("hi", ("yo",))


@pytest.mark.parametrize(
    ("objective", "record", "complaint"),
    [
        ("rl", {"q": "a"}, "data.columns.prompt"),
        ("rl", {"prompt": " "}, "empty"),
        ("sft", {"messages": [SYSTEM, USER | {"content": ""}, REPLY]}, "empty"),
        ("rl", {"prompt": [{"from": "human"}]}, "message 1"),
        ("rl", {"prompt": [REPLY]}, "assistant's turn"),
        ("rl", {"prompt": [USER, REPLY | {"function_call": {"name": "f"}}]}, "ends with a tool call"),
        ("rl", {"prompt": json.dumps([USER, REPLY]).replace("},", "}")}, "not valid JSON"),
        ("rl", {"prompt": "a", "images": [{"path": "a.png"}]}, "column images"),
        ("sft", {"messages": [USER, REPLY], "Image": "a.png"}, "column Image"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c", "videos": ["a.mp4"]}, "column videos"),
        ("rl", {"prompt": "a", "agent_name": "tool_agent"}, "agent_name .*tool_agent"),
        ("rl", {"prompt": "\ud83d"}, "half a Unicode character"),
        ("sft", {"prompt": "a", "reply": "b"}, "data.columns.response"),
        ("sft", {"prompt": float("nan"), "completion": "b"}, "the prompt is null"),
        ("dpo", {"chosen": [USER, REPLY], "rejected": [USER | {"content": "x"}, REPLY]}, "differ first"),
        ("sft", {"text": "a"}, "recipe=pretrain"),
        ("sft", {"messages": [USER | {"content": [{"type": "image"}]}, REPLY]}, "must be text"),
        ("sft", {"messages": [USER, REPLY | {"function_call": {"name": "f", "arguments": "{x"}}]}, "not valid JSON"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "data.columns.rejected"),
        ("dpo", {"chosen": "a b", "rejected": "c b"}, "no prompt"),
    ],
)
def test_a_bad_row_is_named(row, objective, record, complaint):
    with pytest.raises(InputError, match=f"a.jsonl, row 1: .*{complaint}"):
        row(record, objective)


@pytest.mark.parametrize("name", ["sums", "reviews"])
def test_held_out_rows_are_not_trained_on(name):
    train, held_out = (
        {tuple(sorted(row.prompt.strip("?").split())) for row in read(f"generated:{name}{part}")}
        for part in ("", "-held-out")
    )
    assert len(held_out) == 64
    assert not train & held_out


def test_real_files(public_data):
    gsm8k = read(public_data / "gsm8k" / "train.jsonl")
    assert len(gsm8k) == 7473
    assert gsm8k[0].answer.endswith("#### 72")
    math = read(public_data / "formats" / "verl_math500.parquet")
    assert all(row.prompt[-1]["role"] == "user" and row.answer for row in math)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("alpaca_identity.json", 91),
        ("openai_messages.jsonl", 2),
        ("openai_messages_functions.jsonl", 100),
        ("prompts.csv", 170),
        ("sharegpt_identity.json", 500),
        ("verl_math500.parquet", 500),
    ],
)
def test_files_from_other_projects(public_data, name, rows):
    for objective in ["rl"] if name == "prompts.csv" else ["rl", "sft"]:
        assert len(read(public_data / "formats" / name, objective=objective)) == rows
