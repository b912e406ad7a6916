"""The cache of rows and tokens: what it spares, what makes it stale, and what it survives."""

import datetime
import decimal
import logging
import os
import pickle
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import tiny
from harness import offline_run, tiny_run

from framework.data.cache import folders as cache
from framework.data.cache import keys as cache_keys
from framework.data.cache import plain, store, stored_rows
from framework.data.limits import Limit
from framework.data.prompts import encode_prompts
from framework.data.readers.tally import Tally
from framework.data.responses import ResponseEncoder
from framework.data.rows import files_of, is_held_out, read_rows
from framework.errors import InputError
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs, read_policy

ROWS = [{"prompt": "a" * (n % 7 + 1) + str(n), "chosen": "b" * n, "rejected": "c"} for n in range(1, 31)]


@pytest.fixture
def file(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def start(model, file, monkeypatch, caplog):
    """Read the inputs as a run does, and count the rows that are read and tokenised for it."""
    caplog.set_level(logging.INFO, "windlass")
    work, add = Counter(), store.StoreWriter.add

    def counted(writer, place, row, *numbers):
        work["read" if len(numbers) == 1 else "tokenised"] += 1
        add(writer, place, row, *numbers)

    def start(*overrides, recipe="grpo", folder=None, file=file):
        work.clear()
        caplog.clear()
        given = (folder or model(), file, *overrides)
        settings = compose(tiny_run(*given) if recipe == "grpo" else offline_run(recipe, *given))
        inputs = read_inputs(settings)
        rows = {split: repr(list(getattr(inputs, split))) for split in ("train", "val")}
        return SimpleNamespace(inputs=inputs, settings=settings, rows=rows, work=dict(work), said=caplog.messages)

    monkeypatch.setattr(store.StoreWriter, "add", counted)
    return start


@pytest.fixture
def root():
    return Path(os.environ["WINDLASS_CACHE_DIR"])


@pytest.mark.parametrize("recipe", ["grpo", "sft", "dpo", "reward_model"])
def test_a_second_start_gets_the_same_rows_and_warnings_with_no_work(start, recipe):
    limits = ["data.max_prompt_tokens=26", "data.long_prompts=drop", "data.max_tokens=45", "data.val_share=0.3"]
    cold = start(*limits, recipe=recipe)
    cached = start(*limits, "run.seed=5", "data.rows_per_step=3", recipe=recipe)
    assert cold.work == {"read": 30, "tokenised": len(cold.inputs.train) + len(cold.inputs.val)}
    assert cached.work == {} and cached.rows == cold.rows and cached.said == cold.said
    assert any("row(s) dropped" in line or "row(s) changed" in line for line in cached.said)


@pytest.mark.parametrize("recipe", ["grpo", "dpo"])
def test_chunks_and_batches_give_what_one_call_gives_in_the_files_order(start, monkeypatch, recipe):
    monkeypatch.setattr(stored_rows, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(store, "_BATCH_ROWS", 3)
    monkeypatch.setattr(cache, "_SECONDS_BETWEEN_REPORTS", 0)
    found = start("data.val_share=0.3", recipe=recipe)
    _, chat, end_ids = read_policy(found.settings)
    rows = list(read_rows(files_of("data.train_files", found.settings.data), found.settings.algorithm.objective))
    for split in ("train", "val"):
        own = [row for row in rows if is_held_out(row.opening, 0.3) == (split == "val")]
        if recipe == "grpo":
            expected = encode_prompts(chat, own, Tally())
        else:
            encoder = ResponseEncoder(chat, end_ids, Limit(128, ""), "error")
            expected = [[example] for example in encoder.encode(own, Tally())]
        assert own and found.rows[split] == repr(expected)
    assert f"Tokenising data.train_files: 8 of {len(found.inputs.train)} rows" in found.said
    assert "Reading data.train_files: 100%, 30 rows" in found.said


def test_whatever_shapes_the_tokens_is_in_the_key(start, file, tmp_path, monkeypatch):
    seen = [start().rows]

    def is_new(*overrides, **options):
        seen.append(start(*overrides, **options).rows)
        return seen[-1] not in seen[:-1]

    assert is_new("data.system_prompt=x") and is_new("data.columns.prompt=chosen") and is_new("data.val_share=0.5")
    assert is_new("data.long_prompts=drop", "rollout.max_new_tokens=102")  # of a context of 128
    assert is_new(folder=tiny.save_model(tmp_path / "merges", tokens=tiny.tokenizer(merges=[("a", "a")])))
    assert is_new(folder=tiny.save_model(tmp_path / "end", tokens=tiny.tokenizer(eos_token="<unk>")))
    template = tmp_path / "t.jinja"
    for ending in ("a", "b{{ word }}"):
        template.write_text(tiny.CHAT_TEMPLATE + ending)
        assert is_new(f"model.chat_template={template}")
    assert is_new(f"model.chat_template={template}", "model.chat_template_kwargs.word=c")
    status = file.stat()
    file.write_text(file.read_text().replace("a1", "b1"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert is_new() and is_new(file=file.rename(tmp_path / "moved.jsonl"))
    monkeypatch.setattr(cache_keys, "_OUR_CODE", ["another release"])
    assert start(file=tmp_path / "moved.jsonl").work == {"read": 30, "tokenised": 30}


def test_a_template_that_writes_the_date_is_stale_when_that_changes(monkeypatch):
    def keys(*now):
        monkeypatch.setattr(cache_keys, "datetime", SimpleNamespace(now=lambda: datetime.datetime(2030, *now)))
        templates = ("{{ x }}", "{{ strftime_now('%d %b') }}", "{{ strftime_now(x) }}", {"a": 'strftime_now("%H")'})
        return np.array(list(map(cache_keys.template_key, templates)))

    assert (keys(1, 1, 1) != keys(1, 2, 1)).tolist() == [False, True, True, False]
    assert (keys(1, 1, 1) != keys(1, 1, 2)).tolist() == [False, False, False, True]


def test_a_cached_row_is_checked_for_another_reward_and_another_model(start, tmp_path):
    words = tiny.write_rows(tmp_path / "words.jsonl", [{"prompt": "a", "answer": "b"}])
    start("reward.function=exact_match", file=words)
    with pytest.raises(InputError, match=r"row 1: reward\.function=gsm8k cannot score"):
        start("reward.function=gsm8k", file=words)
    start()
    with pytest.raises(InputError, match=r"row 1: it has token id \d+, and .* embeds only 20"):
        start(folder=tiny.save_model(tmp_path / "small", vocab_size=20))


def test_a_transform_runs_once_at_each_start_and_only_new_rows_are_tokenised(start, tmp_path, root):
    (tmp_path / "t.py").write_text(f"def f(row): return row | {{'prompt': open('{tmp_path}/word').read()}}")
    for word, work in [("a", {"tokenised": 30}), ("a", {}), ("b", {"tokenised": 30})]:
        (tmp_path / "word").write_text(word)
        found = start(f"data.transform={tmp_path}/t.py:f")
        assert found.work == {"read": 30} | work and found.inputs.train[0].row.prompt == word
    assert not list(root.glob("*.partial"))


def test_values_keep_their_types(start, tmp_path):
    values = {"day": datetime.date(2030, 1, 2), "price": decimal.Decimal("1.50"), "raw": b"\0", "nested": {"a": [None]}}
    values["time"] = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "a"} | values]), file := tmp_path / "a.parquet")
    start(file=file)
    assert (found := start(file=file)).work == {} and found.inputs.train[0].row.extra_info == values
    assert found.inputs.columns == {"prompt", *values}
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "a", "price": 1.50}')
    assert str(start(file=file).inputs.train[0].row.extra_info["price"]) == "1.50"
    others = [np.float32(2), np.ones((1, 2), np.int8), {1: (2, {3})}]
    assert repr(plain.loads(plain.dumps(others))) == repr(others)


@pytest.mark.parametrize("value", ["SimpleNamespace(a=1)", "Ellipsis"])
def test_an_object_that_the_cache_cannot_hold_still_reaches_the_run(start, tmp_path, root, value):
    (tmp_path / "t.py").write_text(f"from types import SimpleNamespace\ndef f(row): return row | {{'own': {value}}}")
    found = start(f"data.transform={tmp_path}/t.py:f")
    assert found.inputs.train[29].row.extra_info["own"] == eval(value)
    assert any("cache cannot hold" in line for line in found.said) and not list(root.glob("*/manifest.json"))


def test_an_entry_cannot_call_a_function(start, tmp_path, monkeypatch):
    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    dumps = plain.dumps
    monkeypatch.setattr(plain, "dumps", lambda value, **options: pickle.dumps(Calls()) if options else dumps(value))
    with pytest.raises(InputError, match=r"was altered: a row would call \w+\.mkdir"):
        start()
    assert not (tmp_path / "called").exists()


def test_a_damaged_entry_is_built_again(start, root):
    expected = start().rows
    for file in sorted(root.glob("*/*")):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
        assert (found := start()).rows == expected and found.work
        assert any("is damaged" in line for line in found.said)
    next(root.glob("tokens-*/rows.arrow")).unlink()
    assert start().work == {"tokenised": 30}


def test_what_a_killed_build_left_is_not_used(start, root, monkeypatch):
    def killed(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "_checksums", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # as after SIGKILL
        start()
    assert list(root.glob("*.partial/rows.arrow"))
    assert start().work == {"read": 30, "tokenised": 30} and not list(root.glob("*.partial"))


def test_a_file_that_changes_while_it_is_read_is_not_cached(start, file, root, monkeypatch):
    def changing(*arguments):
        tiny.write_rows(file, ROWS[:5])
        return read_rows(*arguments)

    monkeypatch.setattr(stored_rows, "read_rows", changing)
    with pytest.raises(InputError, match="changed while it was read"):
        start()
    assert not list(root.glob("*/manifest.json"))


def test_a_folder_that_cannot_be_written_costs_only_a_warning(start, file, tmp_path):
    found = start(f"data.cache_dir={file}/cache")
    assert found.rows == start().rows and any("Set data.cache_dir" in line for line in found.said)
    (tmp_path / "t.py").write_text("def f(row): return row")
    assert start(f"data.cache_dir={file}/cache", f"data.transform={tmp_path}/t.py:f").rows == found.rows


def test_a_run_waits_for_another_that_builds_the_same_entry(monkeypatch):
    is_waiting, results = threading.Event(), []
    monkeypatch.setattr(cache, "time", SimpleNamespace(sleep=lambda _: is_waiting.set()))

    def run(build):
        results.append(cache.Cache(None).open("entry", build, lambda _, facts: facts["builder"]))

    def first(_):
        other.start()
        assert is_waiting.wait(60)
        return {"builder": "first"}

    other = threading.Thread(target=run, args=[lambda _: {"builder": "second"}])
    run(first)
    other.join()
    assert results == ["first", "first"]
