"""Reading prompt files."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from harness import settings_of

from framework.errors import InputError
from framework.rows import read_rows

USER = {"role": "user", "content": "hi"}


def read(file, *overrides):
    return read_rows([str(file)], settings_of(*overrides).data.columns)


def write_parquet(file, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file


@pytest.mark.parametrize("seed", range(25))
def test_any_text_survives_any_way_of_saving_it(tmp_path, seed):
    rng = random.Random(seed)
    texts = [
        "x" + "".join(rng.choices('ab "\\\n\r\t\x00\x0b\x85\u2028\ufeffé漢😀{}', k=rng.randrange(12))) for _ in range(8)
    ]
    rows = [{"prompt": text, "answer": text[::-1]} for text in texts]
    newline = rng.choice(["\n", "\r\n", "\r", "\n\n"])
    lines = newline.join(json.dumps(row, ensure_ascii=seed % 2 == 0) for row in rows) + rng.choice(["", newline])
    (tmp_path / "a.jsonl").write_bytes(lines.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    for file in (tmp_path / "a.jsonl", write_parquet(tmp_path / "a.parquet", rows)):
        assert [{"prompt": row.prompt, "answer": row.answer} for row in read(file)] == rows


@pytest.mark.parametrize("seed", range(25))
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, seed):
    rng = random.Random(seed)
    rows = [{"prompt": [USER], "answer": str(number)} for number in range(5)]
    for file in (tiny.write_rows(tmp_path / "a.jsonl", rows), write_parquet(tmp_path / "a.parquet", rows)):
        whole = file.read_bytes()
        for _ in range(20):
            place = rng.randrange(len(whole))
            file.write_bytes(whole[:place] + rng.choice([b"", rng.randbytes(1) + whole[place + 1 :]]))
            try:
                assert all(row.prompt for row in read(file))
            except InputError as error:
                assert str(file) in str(error)


def test_verls_columns(tmp_path):
    record = {
        "data_source": "math",
        "prompt": [USER],
        "ability": "sums",
        "reward_model": {"style": "rule", "ground_truth": "7"},
        "extra_info": {"index": 3},
    }
    (row,) = read(write_parquet(tmp_path / "a.parquet", [record]))
    assert (row.prompt, row.answer, row.data_source) == ([USER], "7", "math")
    assert (row.extra_info["index"], row.extra_info["ability"]) == (3, "sums")


def test_columns_can_be_named_and_the_rest_are_kept(tmp_path):
    file = tiny.write_rows(tmp_path / "quiz.jsonl", [{"q": "why", "prompt": "not this", "a": 0, "level": 2}])
    (row,) = read(file, "data.columns.prompt=q", "data.columns.answer=a")
    assert (row.prompt, row.answer, row.data_source, row.extra_info["level"]) == ("why", 0, "quiz", 2)


def test_the_usual_roles_are_known_in_any_case(tmp_path):
    messages = [{"role": "Narrator", "content": "once"}, {"role": " User", "content": "hi"}]
    assert read(tiny.write_rows(tmp_path / "a.jsonl", [{"messages": messages}]))[0].prompt == [messages[0], USER]


def test_parquet_adds_no_keys_to_messages(tmp_path):
    messages = [{"role": "system", "content": "be kind", "name": "rules"}, USER]
    assert read(write_parquet(tmp_path / "a.parquet", [{"messages": messages}]))[0].prompt == messages


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "a",}', "not JSON"),
        (b'["a"]', "one JSON object"),
        (b'{"text": "a"}', "data.columns.prompt"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": 3}', "text or a list of messages"),
        (b'{"prompt": [{"from": "human"}]}', "message 1"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "assistant's turn"),
        (b'{"prompt": "\\ud83d"}', "half a Unicode character"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, complaint):
    (tmp_path / "a.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(InputError, match=f"a.jsonl, row 3: .*{complaint}"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("a.jsonl", "no rows"), ("a.csv", "neither"), ("a.parquet", "cannot be read"), ("b.jsonl", "not a file")],
)
def test_a_bad_file_is_named(tmp_path, name, complaint):
    (tmp_path / name.replace("b.", "c.")).touch()
    with pytest.raises(InputError, match=f"{name} .*{complaint}"):
        read(tmp_path / name)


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
    assert len(math) == 500
    assert all(row.prompt[-1]["role"] == "user" and row.answer for row in math)
