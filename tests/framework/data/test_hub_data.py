"""Data sets from the Hub, which a server on the loopback stands in for, and from `save_to_disk` folders."""

import hashlib
import json
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from harness import settings_of
from hub_server import HubHandler

from framework.data.readers.hub import pin
from framework.data.rows import files_of
from framework.errors import InputError

ROWS = [{"prompt": "one", "answer": "1"}, {"prompt": "two", "answer": "2"}]
NAME = "hub:owner/sums"


class Hub(HubHandler):
    """A Hub with one repository. The server has its `commits`, each with its files, and its `branches`."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").removeprefix("api/").split("/")[3:]
        verb, revision, file = [*parts, "", "", ""][:3]
        commit = self.server.branches.get(revision or "main", revision)
        files = self.server.commits.get(commit)
        if files is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if file and file not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "resolve":
            return self.reply(200, files[file], {"X-Repo-Commit": commit, "ETag": sha1(files[file])})
        listed = [{"type": "file", "path": name, "size": len(data), "oid": sha1(data)} for name, data in files.items()]
        if verb == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            listed = [entry for entry in listed if entry["path"] in asked]
        answer = listed if verb in ("tree", "paths-info") else {"id": "owner/sums", "sha": commit}
        return self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_POST = do_GET


def sha1(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Return a function that commits rows and a README to the main branch."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.branches, address = {}, {}, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for setting, value in {
        "datasets.config.HF_ENDPOINT": address,
        "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
        "datasets.config.DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
        "datasets.config.HF_HUB_OFFLINE": False,
        "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
        "datasets.config.USE_PARQUET_EXPORT": False,
        "huggingface_hub.constants.ENDPOINT": address,
        "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
        "huggingface_hub.constants.HF_HUB_OFFLINE": False,
        "huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
        "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
    }.items():
        monkeypatch.setattr(setting, value)

    def commit(rows, readme, *tags):
        files = {"README.md": readme.encode(), "train.jsonl": "\n".join(map(json.dumps, rows)).encode()}
        server.commits[name := sha1(repr(files).encode())] = files
        server.branches |= dict.fromkeys(["main", *tags], name)
        return name

    yield commit
    server.shutdown()
    server.server_close()


def data_of(*names, **others):
    return settings_of().data.model_copy(update={"train_files": tuple(map(str, names)), "val_files": ()} | others)


def rows_of(data, key="data.train_files"):
    return [record.values for record in files_of(key, data).records()]


@pytest.mark.slow
def test_a_run_keeps_its_commit_and_the_digest_follows_the_rows(commit, monkeypatch):
    import datasets

    first = commit(ROWS, "Sums", "v1")
    data, stored = pin(data_of(NAME))
    files = files_of("data.train_files", data)
    assert stored == {"owner/sums@main": first} and rows_of(data) == ROWS
    # This is how release 0.1.0 made the digest.
    former = [None, datasets.load_dataset("owner/sums")["train"]._fingerprint]
    assert files.former_digest == hashlib.sha256(json.dumps(former).encode()).hexdigest()

    commit(ROWS, "Sums, with a better README")
    assert files_of("data.train_files", pin(data_of(NAME))[0]).digest == files.digest

    commit(ROWS[:1], "Fewer sums")
    changed = files_of("data.train_files", pin(data_of(NAME))[0])
    assert changed.digest != files.digest and changed.content_key != files.content_key
    assert pin(data_of(NAME), stored) == (data, stored) and rows_of(data) == ROWS
    for revision in ("v1", first, {"owner/sums": "v1"}):
        assert pin(data_of(NAME, revision=revision), {"owner/sums@main": "0" * 40})[0] == data
    with pytest.raises(InputError, match=r"data\.revision=v2"):
        pin(data_of(NAME, revision="v2"))

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert rows_of(data_of(NAME, revision="v1")) == ROWS  # although the cache has a newer commit
    assert rows_of(pin(data_of(NAME))[0]) == ROWS[:1]
    with pytest.raises(InputError, match="at commit 1111"):
        rows_of(data_of(NAME, revision="1" * 40))


@pytest.mark.parametrize(
    ("names", "revision", "complaint"),
    [
        (["a.jsonl"], "v1", "name none"),
        ([NAME, "hub:owner/other@test"], "v1", "which of owner/sums, owner/other"),
        ([NAME], {"owner/sum": "v1"}, "Did you mean owner/sums"),
    ],
)
def test_a_revision_of_no_one_data_set_is_refused(names, revision, complaint):
    with pytest.raises(InputError, match=complaint):
        pin(data_of(*names, revision=revision))


@pytest.mark.slow
def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    train.with_format("numpy", columns=["answer"]).save_to_disk(one := tmp_path / "all" / "one", num_shards=2)
    datasets.DatasetDict(test=test, train=train).save_to_disk(both := tmp_path / "all" / "both")
    datasets.DatasetDict(dev=test).save_to_disk(other := tmp_path / "other")
    for name in (one, one / "*", both, both / "*", both / "**/*.json", both / "train"):
        assert rows_of(data_of(name)) == ROWS, name
    assert rows_of(data_of(both / "t*")) == ROWS[:1] + ROWS
    assert rows_of(data_of(both, val_files=(str(both),)), "data.val_files") == ROWS[:1]
    records = files_of("data.train_files", data_of(tmp_path / "all", both / "test")).records()
    assert [record.source for record in records] == ["both", "both", "one", "one", "both"]
    digests = [files_of("data.train_files", data_of(name)).digest for name in (one, both, both / "test")]
    assert digests[0] == digests[1] != digests[2]
    with pytest.raises(InputError, match=f"has the splits dev.*{other}/dev"):
        rows_of(data_of(other))
    next(one.glob("*.arrow")).write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"{one} cannot be loaded"):
        rows_of(data_of(one))


@pytest.mark.slow
def test_values_that_the_library_stores_as_json_are_decoded(tmp_path):
    import datasets

    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [{"arguments": {"x": None}}]}]
    rows = [{"messages": turns, "meta": {"n": 1}}, {"messages": turns[:1], "meta": {"n": "one"}}]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.save_to_disk(tmp_path / "saved"), dataset.to_parquet(tmp_path / "a.parquet")
    assert rows_of(data_of(tmp_path / "saved")) == rows_of(data_of(tmp_path / "a.parquet")) == rows
