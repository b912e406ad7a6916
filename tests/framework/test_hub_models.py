"""Models from the Hub, which a server on the loopback stands in for, and what is checked before their weights come."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import offline_rows
import pytest
import safetensors.torch
import tiny
import torch
from harness import offline_run, role_on, settings_of, tiny_run
from hub_server import HubHandler

import windlass
from engine.model.export import Destination
from engine.model.pretrained import Pretrained
from framework.errors import InputError
from framework.models.adapters import find_adapter
from framework.models.sources import find_model, find_policy
from trainer.commands.export import export_checkpoint
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs
from trainer.startup.resume import identity_of
from trainer.startup.revisions import as_begun


class Hub(HubHandler):
    """Like many mirrors, it serves files and a model's description, and no tree listing."""

    def do_GET(self):
        owner, name, verb, revision, *file = (
            unquote(urlsplit(self.path).path)[1:].removeprefix("api/models/").split("/")
        )
        commit = self.server.branches.get((f"{owner}/{name}", revision), revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            described = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": one} for one in files]}
            return self.reply(200, json.dumps(described).encode(), {})
        self.server.asked.extend(file)
        if (data := files.get("/".join(file))) is None:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def push(self, name, folder, *tags):
        """Commit a folder's files to the main branch."""
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.commits[commit := f"{len(self.commits) + 1:a>40}"] = files
        self.branches |= {(name, branch): commit for branch in ("main", *tags)}
        return commit


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Server(("127.0.0.1", 0), Hub) as server:
        server.commits, server.branches, server.asked, address = {}, {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.model_info.__self__, "endpoint", address)
        for name, value in {
            "ENDPOINT": address,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_later_commit_strands_neither_a_resume_nor_an_export(hub, model, tmp_path, caplog):
    first, run = hub.push("owner/model", model(), "v1"), tmp_path / "run"
    command = offline_run("sft", "owner/model", offline_rows.write(tmp_path, "sft"), "model.lora.rank=2")
    command += ["cluster.launcher=inline", "cluster.device=cpu", f"run.dir={run}"]
    windlass.train([*command, "run.steps=1"])
    windlass.train([*command, "run.steps=2", "model.revision=v1"])
    second = hub.push("owner/model", model(seed=1))
    shutil.rmtree(tmp_path / "hub")  # as on another machine

    with pytest.raises(InputError, match=f"holds a run with another model.* had model.revision={first}"):
        windlass.train([*command, "run.steps=3", f"model.revision={second}"])
    windlass.train([*command, "run.steps=3"])
    identity = json.loads((run / "identity.json").read_text())
    assert identity["commits"] == {"models": {"owner/model@main": first, "owner/model@v1": first}, "data": {}}
    export_checkpoint([str(run), str(tmp_path / "exported")])
    assert json.loads((tmp_path / "exported/adapter/adapter_config.json").read_text())["revision"] == first
    for start in (run, run / "checkpoints/step_3"):
        settings, _ = as_begun(compose([*command, f"run.dir={tmp_path}/other", f"run.resume_from={start}"]))
        assert settings.model.revision == first

    next_stage = [*command, f"model.lora.path={run}/adapter", f"run.dir={tmp_path}/next"]
    assert read_inputs(compose(next_stage)).policy.revision == first and "was trained on" not in caplog.text
    assert read_inputs(compose([*next_stage, "model.revision=main"])).policy.revision == second
    assert f"was trained on owner/model at {first}, and is loaded onto owner/model at {second}" in caplog.text

    del identity["commits"]  # as release 0.1.0 stored it
    (run / "identity.json").write_text(json.dumps(identity))
    with pytest.raises(InputError, match=r"give its earlier commit as model\.revision"):
        windlass.train([*command, "run.steps=4"])
    assert as_begun(compose([*next_stage, f"run.dir={run}"]))[0].model.revision == "main"


def test_every_roles_commit_is_stored_and_reused_once_the_run_has_results(hub, pool, model, tmp_path):
    adapted = role_on(
        pool,
        model(),
        training=settings_of().actor,
        adapter=find_adapter(settings_of("model.lora.rank=2").model.lora, 0),
    )
    adapted.export(Destination(tmp_path / "merged", tmp_path / "adapter"))
    folders = {
        "model": model(),
        "model.lora": tmp_path / "adapter",
        "critic.model": model(),
        "reference.model": model(),
    }
    folders["reward.model"] = model(classifier=True, num_labels=1)
    command = tiny_run(model(), tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi"}]), "recipe=ppo")
    command += [f"{group}.path=owner/{group}" for group in folders]
    settings = compose([*command, "critic.model.revision=v1", "algorithm.kl_loss_coef=0.1", f"run.dir={tmp_path}"])

    def push_all(*tags):
        return {hub.push(f"owner/{group}", folder, *tags) for group, folder in folders.items()}

    def commits_at_a_start():
        identity = identity_of(settings, read_inputs(as_begun(settings)[0]))
        (tmp_path / "identity.json").write_text(json.dumps(identity))
        return set(identity["commits"]["models"].values())

    assert push_all("v1") == commits_at_a_start()
    assert (kept := push_all("v1")) == commits_at_a_start()  # the first start had no results
    (tmp_path / "metrics.jsonl").touch()
    assert push_all("v1") != kept == commits_at_a_start()


def test_a_revision_is_followed_by_workers_too_and_offline(hub, model, tmp_path, monkeypatch):
    first = hub.push("owner/model", model(), "v1")
    hub.push("owner/model", model(seed=1))
    source = find_model("model.path", "owner/model", revision="v1")
    assert source.revision == first and source.fingerprint == find_model("", str(model())).fingerprint
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "node"))
    there = replace(source, folder=tmp_path / "absent").on_this_node()
    assert there.folder.name == first and tmp_path / "node" in there.folder.parents
    with pytest.raises(InputError, match=r"at v2 \(critic.model.revision can name another\)"):
        find_model("critic.model.path", "owner/model", revision="v2")
    with pytest.raises(InputError, match=r"model.revision is for a Hub name"):
        find_model("model.path", str(model()), revision="v1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_model("model.path", "owner/model", revision=first) == there


def test_an_interrupted_download_is_named_offline_and_completed_online(hub, model, tmp_path, monkeypatch):
    tiny.eager(model()).save_pretrained(tmp_path / "model", max_shard_size="40KB")
    hub.push("owner/model", tmp_path / "model")
    source = find_model("model.path", "owner/model")
    next(source.folder.glob("model-00002*")).unlink()
    with monkeypatch.context() as offline, pytest.raises(InputError, match=r"lacks 1 .* model-00002.*Only the cache"):
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        find_model("model.path", "owner/model")
    assert find_model("model.path", "owner/model") == source


@pytest.mark.parametrize("place", ["top", "text_config"])
def test_a_quantised_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, place):
    quantised = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    (folder := tmp_path / "model").mkdir()
    config = {"model_type": "gemma3"} | (quantised if place == "top" else {place: quantised})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_text("hundreds of gigabytes")
    hub.push("owner/model", folder)
    with pytest.raises(InputError, match=r"is quantised \(gptq\)"):
        find_model("model.path", "owner/model")
    assert set(hub.asked) == {"config.json"}


def as_fp8(name, weight):
    """Return what stands for a weight in the files, all of whose numbers are then 1.5."""
    scales = torch.full([size // 16 for size in weight.shape], 0.5)
    return {name: torch.full_like(weight, 3).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def as_mxfp4(name, weight):
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    threes, halves = (torch.full(size, byte, dtype=torch.uint8) for size, byte in [((*shape, 16), 0x55), (shape, 126)])
    return {f"{name}_blocks": threes, f"{name}_scales": halves}


@pytest.mark.parametrize(
    ("family", "ending", "quantise", "config"),
    [
        ("qwen2_moe", "proj.weight", as_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        ("gpt_oss", "_proj", as_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_the_program_in_the_refusal_dequantises(tmp_path, monkeypatch, family, ending, quantise, config):
    folder = tiny.save_model(tmp_path / "it's", family, dtype=torch.bfloat16, intermediate_size=32)
    weights, stored = safetensors.torch.load((folder / "model.safetensors").read_bytes()), {}
    for name, weight in weights.items():
        stored |= quantise(name, weight) if name.endswith(ending) else {name: weight}
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tiny.edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(InputError, match=r"then set model\.path=dequantised") as refusal:
        find_model("model.path", str(folder))
    monkeypatch.chdir(tmp_path)
    exec(str(refusal.value).partition("\n")[2], {})
    source = find_model("model.path", "dequantised")
    found = safetensors.torch.load_file(source.folder / "model.safetensors")
    assert found.keys() == weights.keys() != stored.keys() and source.tokenizer().chat_template
    assert all((found[name] == (1.5 if name.endswith(ending) else weight)).all() for name, weight in weights.items())


def test_another_context_reaches_the_limits_and_the_export(model, tmp_path):
    source = find_policy(settings_of(f"model.path={model()}", "model.max_position_embeddings=512").model)
    assert source.context_tokens() == source.on_this_node().context_tokens() == 512
    Pretrained(source, to_save=True).save_with([], tmp_path, torch.float32, as_fp32=False)
    assert find_model("model.path", str(tmp_path)).context_tokens() == 512
    with pytest.raises(InputError, match="has no rotary positions"):
        find_policy(settings_of(f"model.path={model('gpt2')}", "model.max_position_embeddings=512").model)
