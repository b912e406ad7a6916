"""Documents for pre-training: cutting, packing and the cache."""

import random
from collections import Counter

import pytest
import tiny
import tokenizers
from harness import settings_of

from framework.data import corpus, documents
from framework.data.rows import files_of
from framework.errors import InputError

PLAIN = {"adds": "$A:0"}  # a tokenizer without a start token


def opened(file, *overrides, tokenizer=None, max_tokens=16, share=0.0):
    data = settings_of(*overrides).data.model_copy(update={"train_files": (str(file),)})
    files = files_of("data.train_files", data, are_documents=True)
    return corpus.open_corpus(files, tokenizer or tiny.tokenizer(), max_tokens, share)


def sequences(rows):
    return [[*example.prompt_ids.tolist(), *example.responses[0].tolist()] for row in rows for example in row]


def words(rng, count):
    return " ".join("".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(count))


@pytest.fixture
def small_parts(monkeypatch):
    for name, size in [("_PART_CHARACTERS", 20), ("_CHARACTERS_AT_A_TIME", 500), ("_ROWS_AT_A_TIME", 5)]:
        monkeypatch.setattr(documents, name, size)


@pytest.mark.parametrize("seed", range(20))
def test_every_token_is_trained_once_after_its_own_documents_tokens(tmp_path, small_parts, seed):
    rng = random.Random(seed)
    has_start, limit = seed % 2, rng.randint(2, 40)
    tokenizer = tiny.tokenizer(**{} if has_start else PLAIN)
    texts = [words(rng, rng.choice([1, 2, 5, 40])) for _ in range(20)]
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    rows = opened(file, tokenizer=tokenizer, max_tokens=limit).kept

    expected = []
    for ids in ([*tokenizer.encode(text), tiny.EOS] for text in texts):
        for first in range(1, len(ids), limit - 1):
            expected.append((tiny.BOS if has_start else ids[first - 1], *ids[first : first + limit - 1]))
    assert Counter(map(tuple, sequences(rows))) == Counter(expected)
    sizes = [sum(map(len, sequences([row]))) for row in rows]
    assert max(sizes) <= limit and sum(sizes) > 0.7 * limit * len(rows)


def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path, small_parts):
    """The tokenizer marks the start of a text, and the file is too large to be one row."""
    tokenizer = tiny.tokenizer(alphabet="abc\u2581\n", merges=[("\u2581", "a"), ("b", "c"), ("\n", "\n")])
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
    )
    (file := tmp_path / "a.txt").write_text("\n\n".join(words(random.Random(n), 4) for n in range(200)))
    found = opened(file, "data.max_row_mib=0.001", tokenizer=tokenizer, max_tokens=9999)
    assert sequences(found.kept) == [[*tokenizer.encode(file.read_text()), tiny.EOS]]


def test_files_or_lines_are_documents_and_empty_ones_are_counted(tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb")
    (tmp_path / "b.md").write_text(" \n")
    tiny.write_rows(tmp_path / "c.jsonl", [{"Content": "<s>c</s>"}])

    def texts(found):
        return sorted(map(tiny.tokenizer().decode, sequences(found.kept)))

    assert texts(found := opened(tmp_path)) == ["<s>a\n\nb</s>", "<s>c</s>"]
    assert found.tally.dropped["the document is empty"]["rows"] == 1
    assert opened(tmp_path).tally == found.tally
    assert texts(opened(tmp_path, "data.text_documents=line")) == ["<s>a</s>", "<s>b</s>", "<s>c</s>"]


def test_a_special_token_within_a_document_is_told_of_or_kept_as_text(tmp_path):
    tokenizer = tiny.tokenizer(alphabet="abs</>")
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a</s>b</s>a"}, {"text": "<s>a</s>"}])
    (note,) = opened(file, tokenizer=tokenizer).tally.notes
    assert "special token </s> 2 time(s)" in note
    found = opened(file, "data.special_tokens_as_text=true", tokenizer=tokenizer)
    assert not found.tally.notes and [ids.count(tiny.EOS) for ids in sequences(found.kept)] == [1, 1]
    assert tokenizer.decode(sequences(found.kept)[0][1:-1]) == "a</s>b</s>a"


def test_a_share_of_one_long_document_can_be_held_out(tmp_path, small_parts):
    (file := tmp_path / "a.txt").write_text(words(random.Random(0), 2000))
    found, whole = opened(file, share=0.2), opened(file)
    kept, held_out, total = (
        Counter(token for ids in sequences(rows) for token in ids[1:]) for rows in (*found[:2], whole.kept)
    )
    assert kept + held_out == total
    assert 0.12 < held_out.total() / total.total() < 0.28


def test_the_cache_follows_content_tokenizer_and_settings(tmp_path, monkeypatch):
    builds, build = [], corpus.tokenised
    monkeypatch.setattr(corpus, "tokenised", lambda *arguments: builds.append(1) or build(*arguments))

    def is_built(*arguments, **options):
        builds.clear()
        opened(*arguments, **options)
        return bool(builds)

    file, transform = tmp_path / "a.jsonl", f"data.transform={tmp_path}/t.py:keep"
    assert is_built(tiny.write_rows(file, [{"text": "ab", "title": "c"}]))
    assert not is_built(file := file.rename(tmp_path / "b.jsonl"), "run.seed=1")
    assert is_built(tiny.write_rows(file, [{"text": "ba", "title": "c"}]))
    assert is_built(file, max_tokens=17) and is_built(file, share=0.5) and is_built(file, "data.columns.text=title")
    assert is_built(file, tokenizer=tiny.tokenizer(merges=[("b", "a")]))
    assert is_built(file, tokenizer=tiny.tokenizer(eos_token="<unk>"))
    (tmp_path / "t.py").write_text(f"def keep(row): return {{'text': open('{tmp_path}/word').read()}}")
    for word in ("ca", "cb"):  # the transform's own file stays as it is
        (tmp_path / "word").write_text(word)
        assert is_built(file, transform) and not is_built(file, transform)
        assert sequences(opened(file, transform).kept) == [[*tiny.tokenizer().encode(word), tiny.EOS]]


def test_an_interrupted_or_damaged_cache_is_never_used(tmp_path, small_parts, monkeypatch):
    (file := tmp_path / "a.txt").write_text(words(random.Random(0), 500))
    expected = sequences(opened(file, f"data.cache_dir={tmp_path}/whole").kept)
    setting, write = f"data.cache_dir={tmp_path}/cache", corpus._Writer.write

    def killed(writer, row):
        write(writer, row)
        if writer.tokens > 500:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(corpus._Writer, "write", killed)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # as after SIGKILL
        opened(file, setting)
    assert list(tmp_path.glob("cache/*.partial/kept.tokens"))
    assert sequences(opened(file, setting).kept) == expected
    (tokens,) = tmp_path.glob("cache/*/kept.tokens")
    tokens.write_bytes(tokens.read_bytes()[:40])
    assert sequences(opened(file, setting).kept) == expected
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        opened(file, f"data.cache_dir={file}")
