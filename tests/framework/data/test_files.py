"""Reading files as people save them."""

import copy
import csv
import functools
import gzip
import io
import json
import pickle
import random
import subprocess
import sys

import pyarrow.parquet
import pytest
import tiny
from harness import settings_of

from framework.data.nesting import MAX_DEPTH
from framework.data.rows import files_of
from framework.errors import InputError

ROWS = [{"prompt": "caf\u00e9, \u201cthree\u201d; or\nfour", "answer": "007"}, {"prompt": 'say "hi"', "answer": "1.50"}]


def files(names, *overrides):
    names = tuple(map(str, names if isinstance(names, list) else [names]))
    return files_of("data.train_files", settings_of(*overrides).data.model_copy(update={"train_files": names}))


def read(names, *overrides):
    return [record.values for record in files(names, *overrides).records()]


def table(rows, delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("seed", range(40))
def test_any_text_survives_any_way_of_saving_it(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("framework.data.readers.json_rows.BLOCK", 7)  # so that blocks end inside every kind of value
    rng = random.Random(seed)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
    letters = 'ab "\\\n\t,;|{}[]\u00e9\u20ac' + ("" if encoding == "cp1252" else "\x0b\x85\u2028\u6f22\U0001f600")
    texts = ["x" + "".join(rng.choices(letters, k=rng.randrange(12))) for _ in range(8)]
    rows = [{"prompt": text, "answer": text[::-1]} for text in texts]
    forms = {
        "a.jsonl": rng.choice(["\n", "\n\n"]).join(json.dumps(row, ensure_ascii=seed % 2 == 0) for row in rows),
        "a.json": json.dumps(rows, ensure_ascii=False, indent=rng.choice([None, 2])),
        "b.json": "\n".join(json.dumps(row, indent=1) for row in rows),
        "a.csv": rng.choice(["", "My prompts\n\n", "sep=;\n"]) + table(rows, rng.choice(",;")) + "\n",
        "a.TSV": table(rows, "\t", quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
    }
    for name, text in forms.items():
        data = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
        (tmp_path / name).write_bytes(data)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data))
        assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == rows, name
    assert read(tiny.write_parquet(tmp_path / "a.parquet", rows)) == rows


@pytest.mark.parametrize("seed", range(15))
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, seed):
    rng = random.Random(seed)
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    (tmp_path / "a.csv").write_text(table(ROWS))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table(ROWS).encode()))
    tiny.write_rows(tmp_path / "a.jsonl", ROWS)
    tiny.write_parquet(tmp_path / "a.parquet", ROWS)
    for file in list(tmp_path.iterdir()):
        whole = file.read_bytes()
        for _ in range(20):
            place = rng.randrange(len(whole))
            file.write_bytes(whole[:place] + rng.choice([b"", rng.randbytes(1) + whole[place + 1 :]]))
            try:
                assert all(isinstance(row, dict) for row in read(file))
            except InputError as error:
                assert str(file) in str(error)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 1,}\n{"a": 1}', "row 3: not JSON"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": "cut\n{"a": 1}', "row 3: not JSON"),
        ("a.jsonl", b'{"a": 1}\n\n["a"]', "row 3: each row must be one JSON object"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "row 1: .*two values"),
        ("a.jsonl", '{"a": "\u00e9"}\n'.encode() + b'{"a": "\xe9"}', "line 2: byte 0xe9"),
        ("a.json", b'[{"a": 1}, {"a": 2}', "row 2: .*cut short"),
        ("a.json", b'[{"a": 1}]\n[{"a": 2}]', "line 2: .*after the end"),
        ("a.csv", b"prompt,answer\na,b\nx, y,z\n", "row 3: it has 3 cell"),
        ("a.csv", b"prompt,answer\na,b\nTotal: 1\n", "row 3: it has 1 cell"),
        ("a.csv", b'prompt,answer\n"a,b\nc,d\n', "row 2: its quotes"),
        ("a.csv", b"prompt,prompt\na,b\n", "2 columns called 'prompt'"),
        ("a.txt", "\u03b1 + \u03b2\n".encode() + b"caf\xe9", "UTF-8"),
        ("a.csv", "prompt\n\u041f\u0440\u0438\u0432\u0435\u0442".encode("cp1251"), "neither Unicode nor Windows-1252"),
        ("a.csv", b"PK\x03\x04\x14\x00\x00\x00", "not a text file"),
        ("a.csv", b"prompt,answer\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.xlsx", b"a", "does not end in"),
        ("a.parquet", b"", "cannot be read"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 9, mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_broken_file_is_named_with_the_row_and_the_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        read(tmp_path / name)


@pytest.mark.parametrize("form", ["%s\n%s\n", "[%s, %s]", "\ufeff%s\ufeff%s", "%s,\n%s,\n", " [\n%s,\n%s,\n]\n"])
def test_json_gives_the_same_rows_wherever_a_block_ends(tmp_path, monkeypatch, form):
    row = '{"a": [-Infinity, true, null, -1.50e+3, 100000000000000000000000], "b": "\\ud83d\\ude00 \\" \\\\", "c": {}}'
    (file := tmp_path / "a.json").write_text(form % (row, row), encoding="utf-8")
    source = files(file)
    for block in range(3, 2 * len(row)):
        monkeypatch.setattr("framework.data.readers.json_rows.BLOCK", block)
        assert [record.values for record in source.records()] == [json.loads(row)] * 2, block


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("place", [4095, 4096, 8191, 2**20 + 5])
def test_the_first_accent_may_come_late(tmp_path, encoding, place):
    (tmp_path / "a.txt").write_bytes((text := "a" * place + "\u00e9\u20ac b").encode(encoding))
    assert read(tmp_path / "a.txt") == [{"text": text}]


@pytest.mark.parametrize("text", ["caf\u00e9", "it\u2019s", "\u041f\u0440\u0438", "\u6f22\u5b57", "a \U0001f600"])
@pytest.mark.parametrize("lines", [1, 5000])
def test_one_stray_byte_does_not_garble_a_utf_8_file(tmp_path, text, lines):
    (tmp_path / "a.txt").write_bytes(f"{text}\n".encode() * lines + b"b\x92c\n")
    with pytest.raises(InputError, match=f"line {lines + 1}: byte 0x92"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("text", ['<meta charset="windows-1252">\u00e9', "ID3 \u00e9", "\x1b[31ma +AGE- b", "\u00a35"])
def test_utf_8_that_resembles_something_else(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read(tmp_path / "a.txt") == [{"text": text}]


@pytest.mark.parametrize("header", ["prompt;Price, EUR", "q\tb;c", "prompt,b,max|min", "prompt,answer,a;b;c;d"])
@pytest.mark.parametrize("title", ["", "Report, 2024\n"])
def test_a_header_with_two_possible_delimiters(tmp_path, header, title):
    delimiter = next(letter for letter in header if not letter.isalpha())
    rows = [{name: f"{number}{name[0]}" for name in header.split(delimiter)} for number in range(3)]
    (tmp_path / "a.csv").write_text(title + table(rows, delimiter))
    assert read(tmp_path / "a.csv") == rows


def test_what_a_spreadsheet_adds_is_left_out_and_told(tmp_path):
    lines = ["Prompts;;", ";;", ";Prompt; Answer", "0;one, two;1", ";;", ";Prompt; Answer", "1;tr\u00e8s;2", "Total;;3"]
    (tmp_path / "a.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    found = files(tmp_path / "a.csv")
    assert [(record.place[-5:], *record.values.values()) for record in found.records()] == [
        ("row 4", "one, two", "1"),
        ("row 7", "tr\u00e8s", "2"),
    ]
    encoding, title, header, total = found.tally.lines()
    assert "Windows-1252" in encoding and "'Prompts;;'" in title and "1 row(s) dropped: it repeats the header" in header
    assert "total" in total and "row 8" in total


def test_spaces_after_the_delimiters_go_if_the_header_has_them(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, answer\na, "b, c"\n')
    (tmp_path / "b.csv").write_text("prompt,completion\na, b\n")
    assert read(tmp_path) == [{"prompt": "a", "answer": "b, c"}, {"prompt": "a", "completion": " b"}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a quiz", "completion": "Here:\nid,question,answer\n1,2+2,4\n2,3+3,6"}],
        [{"prompt": "a table", "completion": "So:\n| Input | Output |\n|---|---|"}],
        [{"prompt": "Rate the style; content; and tone"}, {"prompt": "next"}],
        [{"q": "a", "a": "b"}, {"q": "text", "a": "c"}],
    ],
)
def test_data_that_looks_like_a_header_is_data(tmp_path, rows):
    (tmp_path / "a.csv").write_text(table(rows))
    assert read(tmp_path / "a.csv") == rows


def test_a_title_that_is_a_columns_name(tmp_path):
    (tmp_path / "a.csv").write_text(f"Conversations\n\n{table(ROWS)}")
    assert read(tmp_path / "a.csv") == ROWS


@pytest.mark.parametrize("text", ["\u00ab\u00a0caf\u00e9\u00a0\u00bb", "\u201egro\u00df\u201c", "caf\u00e9"])
def test_windows_1252_that_is_partly_valid_utf_8(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read(tmp_path / "a.txt") == [{"text": text}]


def test_a_stray_quote_that_joins_rows_of_a_tsv_file_is_told(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tanswer\na\t"To be\nb\ta pipe of 5"\n')
    assert len(list((found := files(tmp_path / "a.tsv")).records())) == 1
    assert "stray quote" in next(found.tally.lines())


def test_notes_beside_a_folders_data_are_no_rows(tmp_path):
    (tmp_path / "README.md").write_text("About")
    assert read(tiny.write_rows(tmp_path / "a.jsonl", ROWS).parent) == ROWS


def test_a_single_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\none, two\n"three; four"\n')
    assert read(tmp_path / "a.csv") == [{"prompt": "one, two"}, {"prompt": "three; four"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "b.csv", "a.txt", "a.parquet"])
def test_a_row_over_the_limit_is_refused(tmp_path, name):
    rows = [{"prompt": "a"}, {"prompt": ("x\n" if name == "b.csv" else "xx") * 2**10}]
    tiny.write_rows(tmp_path / "a.jsonl", rows), tiny.write_parquet(tmp_path / "a.parquet", rows)
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.txt").write_text(f"a\n{rows[1]['prompt']}")
    for file in ("a.csv", "b.csv"):
        (tmp_path / file).write_text(table(rows))
    assert len(read(tmp_path / name)) == 2
    with pytest.raises(InputError, match=rf"{name}, row {3 if 'csv' in name else 2}: .*data\.max_row_mib"):
        read(tmp_path / name, "data.max_row_mib=0.001")


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", b'{"a": "'), ("a.csv.gz", b"prompt\n"), ("a.txt.gz", b"")])
def test_a_huge_row_is_refused_without_being_read(tmp_path, name, start):
    """The file is damaged far into the row, which a reader that went on would report instead."""
    (tmp_path / name).write_bytes(gzip.compress(start + "\u00e9".encode() + b"x" * 2**24, 1)[:-100])
    with pytest.raises(InputError, match=r"over 1 MiB"):
        read(tmp_path / name, "data.max_row_mib=1")


@pytest.mark.parametrize("first", [[], ["a"] * 40])
def test_a_small_parquet_file_of_huge_rows_is_refused_without_unpacking_them(tmp_path, first):
    """The file holds the value once, in its dictionary."""
    places = pyarrow.array([0] * len(first) + [1] * 256, pyarrow.int32())
    column = pyarrow.DictionaryArray.from_arrays(places, ["a", "x" * 2**21])
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**30}
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), file := tmp_path / "a.parquet", **options)
    program = (
        "import sys, pyarrow\nfrom framework.data.readers.arrow_rows import parquet_rows\n"
        "try: list(parquet_rows('a', open(sys.argv[1], 'rb'), 2**20))\n"
        "except Exception as error: print(pyarrow.default_memory_pool().max_memory(), error)"
    )
    peak, message = subprocess.check_output([sys.executable, "-c", program, file], text=True).split(maxsplit=1)
    assert file.stat().st_size < 2048 and message.startswith(f"a, row {len(first) + 1}: the row is over 1 MiB")
    assert int(peak) < 8 * 2**21


def test_a_parquet_file_whose_footer_shows_huge_rows_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.data.readers.arrow_rows._ROOM_FOR_PAGE_HEADERS", 2**12)
    monkeypatch.setattr("pyarrow.parquet.ParquetFile.iter_batches", None)
    for values in ([f"{number}" * 2**14 for number in range(9)], [[0] * 2**14] * 9):
        file = tiny.write_parquet(tmp_path / "a.parquet", [{"prompt": value} for value in values])
        with pytest.raises(InputError, match=r"rows 1 to 9: .*data\.max_row_mib"):
            read(file, "data.max_row_mib=0.01")


@pytest.mark.parametrize("level", ["[%s]", '{"a": %s}'])
def test_a_column_that_is_nested_too_deep_is_refused_by_name(tmp_path, level):
    def write(depth):
        deep = "1".join(half * depth for half in level.split("%s"))
        (tmp_path / "a.jsonl").write_text(f'{{"prompt": "a"}}\n{{"prompt": "b", "tree": {deep}}}')
        return tmp_path / "a.jsonl"

    rows = read(write(MAX_DEPTH))
    assert pickle.loads(pickle.dumps(copy.deepcopy(rows))) == rows
    for depth, name in [(MAX_DEPTH + 1, "'tree'"), (600, "'tree'"), (10**5, "column")]:
        with pytest.raises(InputError, match=f"a.jsonl, row 2: .*{name} is nested"):
            read(write(depth))
    (tmp_path / "mine.py").write_text("def flat(row): return {'prompt': row['prompt']}")
    assert len(read(write(600), f"data.transform={tmp_path}/mine.py:flat")) == 2


@pytest.mark.parametrize("function", ["deep", "cycle"])
def test_a_transforms_column_that_is_nested_too_deep_is_refused_by_name(tmp_path, function):
    (tmp_path / "mine.py").write_text(
        "import functools\n"
        "def deep(row): return row | {'tree': functools.reduce(lambda value, _: (value, value), range(600), 1)}\n"
        "def cycle(row): return row.update(tree=[row]) or True\n"
    )
    with pytest.raises(InputError, match=r"row 1: the column 'tree' is nested"):
        read(tiny.write_rows(tmp_path / "a.jsonl", ROWS), f"data.transform={tmp_path}/mine.py:{function}")


def test_a_parquet_column_that_is_nested_too_deep_is_refused(tmp_path):
    kind = functools.reduce(lambda inner, _: pyarrow.list_(inner), range(150), pyarrow.int8())
    deep = functools.reduce(lambda value, _: [value], range(150), 1)
    pyarrow.parquet.write_table(pyarrow.table({"tree": pyarrow.array([deep], kind)}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet"):
        read(tmp_path / "a.parquet")


def test_folders_patterns_and_lists(tmp_path):
    for name in ("b.txt", "a [1].txt", "sub/c.txt", "picture.png", ".hidden/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def texts(*names):
        return [row["text"] for row in read([tmp_path / name for name in names])]

    assert texts("") == texts("**/*.txt") == ["a [1].txt", "b.txt", "sub/c.txt"]
    assert texts("s*", "a [1].txt") == ["sub/c.txt", "a [1].txt"]
    assert "picture.png" in files(tmp_path).tally.notes[0]
    for name, complaint in [(tmp_path / "*.csv", "matches none"), ("owner/name", "hub:owner/name")]:
        with pytest.raises(InputError, match=complaint):
            read(name)


def test_a_transform_reshapes_multiplies_and_filters(tmp_path):
    (tmp_path / "helper_of_mine.py").write_text("MARK = '?'")
    (tmp_path / "mine.py").write_text(
        "from helper_of_mine import MARK\n"
        "def shape(row): return {'1': None, '2': {'prompt': row['q'] + MARK}, '3': [row, row], '4': True}[row['n']]\n"
        "def fail(row): return row['missing']\n"
        "def text(row): return 'a'\n"
    )
    (file := tmp_path / "a.csv").write_text("A title\nq;n\na;1\nb;2\nc;3\nd;4\n")
    found = files(file, f"data.transform={tmp_path}/mine.py:shape")
    assert [next(iter(record.values.values())) for record in found.records()] == ["b?", "c", "c", "d"]
    assert found.tally.dropped == {"data.transform left it out": {"rows": 1, "first": f"{file}, row 3"}}
    complaints = {
        "fail": r"(?s)row 3: .*mine\.py.*KeyError",
        "text": "row 3: .*returned 'a'",
        "lost": "no function lost",
    }
    for name, complaint in complaints.items():
        with pytest.raises(InputError, match=complaint):
            read(file, f"data.transform={tmp_path}/mine.py:{name}")


def test_a_transform_from_a_module(tmp_path, monkeypatch):
    (package := tmp_path / "shapes_of_mine").mkdir()
    (package / "rows.py").write_text("def ask(row): return {'prompt': row['answer']}")
    monkeypatch.syspath_prepend(tmp_path)
    given = tiny.write_rows(tmp_path / "a.jsonl", ROWS), "data.transform=shapes_of_mine.rows:ask"
    assert read(*given) == [{"prompt": "007"}, {"prompt": "1.50"}]
    before = files(*given).digest
    (package / "rows.py").write_text("def ask(row): return row")
    assert files(*given).digest != before


@pytest.mark.slow
def test_a_data_set_in_the_hubs_layout(tmp_path, monkeypatch):
    """The library loads a folder as it loads a repository."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    tiny.write_parquet(repository / "a.parquet", ROWS), tiny.write_parquet(repository / "b.parquet", ROWS[:1])
    splits = [{"split": "train", "path": "a.parquet"}, {"split": "test", "path": "b.parquet"}]
    configs = [{"config_name": "main", "data_files": splits}, {"config_name": "other", "data_files": "b.parquet"}]
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(f"hub:{repository}:main") == ROWS
    assert read(f"hub:{repository}:main@test") == read(f"hub:{repository}:other") == ROWS[:1]
    assert files(f"hub:{repository}:main").digest != files(f"hub:{repository}:main@test").digest
    with pytest.raises(InputError, match=r"cannot be loaded.*'main', 'other'"):
        read(f"hub:{repository}")
