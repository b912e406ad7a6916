"""Settings, and the devices that they name."""

import re
from dataclasses import replace

import pytest
from harness import ROOT, settings_of

import windlass
from engine import registry
from engine.devices import CPU
from framework.errors import InputError
from trainer.compose import compose
from trainer.display import Display
from workers.pool import PoolShape


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("actor.lrr=1", r"actor\.lrr is not a setting\. Did you mean actor\.lr\?"),
        ("+actor.lrr=1", r"Did you mean actor\.lr\?"),
        ("lr=1", r"actor\.lr or critic\.lr"),
        ("+extra=1", "extra is not a setting"),
        ("recipe=gpro", "Did you mean grpo"),
        ("actor.lr=fast", r"actor\.lr='fast'"),
        ("actor.lr=nan", r"actor\.lr=nan"),
        ("data.rows_per_step=true", r"data\.rows_per_step=True"),
        ("rollout.top_p=1.5", r"rollout\.top_p=1\.5"),
        ("rollout.temperature=0", r"rollout\.temperature=0"),
        ("algorithm.advantage=best", "'grpo' or 'gae'"),
        ("rollout.samples_per_prompt=1", "at least 2"),
        ("reward.function=null", "no reward"),
        ("run.val_every=5", r"data\.val_files"),
        ("algorithm.kl_target=0.1", "kl_reward_coef"),
        ("data.system_prompt=Be (very) brief!", "quotes"),
        ("train", "not key=value"),
    ],
)
def test_a_wrong_setting_is_named(override, complaint):
    with pytest.raises(InputError, match=complaint):
        settings_of(override)


def test_files_are_one_path_or_a_list():
    assert settings_of("data.val_files=a.jsonl").data.val_files == ("a.jsonl",)
    assert settings_of("data.val_files=[a.jsonl,b.parquet]").data.val_files == ("a.jsonl", "b.parquet")


def test_the_presets_need_no_further_settings():
    assert compose(["recipe=quickstart"]).algorithm.advantage == "grpo"
    sentiment = compose(["recipe=sentiment"])
    assert sentiment.algorithm.needs_critic and sentiment.algorithm.needs_reference and sentiment.reward.model.path


def test_each_device_has_its_composite_process_group_and_an_engine():
    groups = {"cpu": "cpu:gloo", "cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl", "npu": "cpu:gloo,npu:hccl"}
    for name, group in groups.items():
        assert registry.find_device(name).process_group == group
        assert registry.find_engine("fsdp2", registry.find_device(name)).__name__ == "FsdpEngine"


def test_a_third_party_adds_a_device(monkeypatch):
    monkeypatch.setattr(registry, "_DEVICES", dict(registry._DEVICES))
    windlass.register_device(replace(CPU, name="abacus", ray_resource="beads", count=lambda: 3))
    shape = PoolShape.of(settings_of().cluster)
    assert (shape.device.name, shape.size) == ("abacus", 3)
    with pytest.raises(InputError, match="asked for 4, and torch finds 3"):
        PoolShape.of(settings_of("cluster.devices_per_node=4").cluster)
    with pytest.raises(InputError, match="Did you mean cuda"):
        registry.find_device("cdua")


def test_only_the_device_records_name_a_vendor():
    vendor = re.compile(r"torch\.(cuda|xpu|npu)\b|[\"'](nccl|xccl|hccl|gloo)[\"']")
    files = [file for name in ("trainer", "workers", "engine", "framework") for file in (ROOT / name).rglob("*.py")]
    assert [file.name for file in files if vendor.search(file.read_text())] == ["devices.py"]


def test_the_public_surface():
    assert windlass.__all__ == ["Device", "InputError", "RunError", "register_device", "train"]


def test_text_cannot_steer_the_terminal(capsys):
    Display().line("[bold]x[/bold] :smile: \x1b[2J\r\x07")
    assert capsys.readouterr().out == "[bold]x[/bold] :smile: \\x1b[2J\\r\\x07\n"
