"""LoRA against peft's own models."""

import math

import offline_rows
import peft
import plain
import pytest
import tiny
import torch
import transformers
from harness import (
    assert_near,
    gradient_error,
    ids_in,
    load,
    log_probs_in,
    offline_run,
    paths_of,
    recipe_on,
    record_updates,
    settings_of,
    tiny_run,
    weights_of,
)
from meta_device import META

import windlass
from engine.model.export import Destination, write_model
from engine.model.lora import Adapter
from engine.model.pretrained import Pretrained
from framework.errors import InputError
from framework.models.adapters import find_adapter
from framework.models.sources import find_model
from framework.roles import roles_of
from trainer.startup.compose import compose
from workers.pool import broadcast

CLASSIFIER = transformers.AutoModelForSequenceClassification
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]


def save_adapter(folder, base, **options):
    """One that peft made, and that changes the model."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        tiny.eager(base), peft.LoraConfig(**{"r": 3, "target_modules": "all-linear"} | options)
    )
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(folder)
    return folder


def with_adapter(base, adapter, *auto, **options):
    return peft.PeftModel.from_pretrained(tiny.eager(base, *auto, **options), adapter).eval()


@pytest.mark.parametrize(
    ("recipe", "family", "continues"),
    [
        ("dpo", "llama", True),
        ("reward_model", "llama", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("dpo", "qwen3", False), ("sft", "gpt2", True), ("pretrain", "gemma2", False)]
        ),
    ],
)
def test_gradients_are_pefts_and_the_reference_is_the_start(ranks, model, tmp_path, recipe, family, continues):
    base = model(family)
    start = save_adapter(tmp_path / "start", base, use_rslora=True, lora_dropout=0.5) if continues else None
    overrides = [f"model.lora.path={start}" if continues else "model.lora.rank=3", "actor.lr=1e-2"]
    overrides += ["actor.max_grad_norm=null", "actor.tokens_per_micro_batch=30", "data.max_tokens=100"]
    overrides.append(f"actor.activation_checkpointing={continues}")
    file, rows = offline_rows.write(tmp_path, recipe), [0] if recipe == "pretrain" else [0, 1, 2]
    with recipe_on(ranks, offline_run(recipe, base, file, *overrides)) as (offline, _, settings):
        before, first = weights_of(ranks, "actor"), offline.step(1, rows)[1]
        recorded, second = record_updates(ranks, "actor"), offline.step(2, rows)[1]
    assert roles_of(settings) == ["actor"] and paths_of(ranks, "actor")[0]
    ((weights, gradients),) = recorded()
    assert all(torch.equal(weights[name], before[name]) for name in weights.keys() - gradients.keys())

    config = peft.LoraConfig(r=3, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS")
    config = peft.LoraConfig.from_pretrained(start) if continues else config
    config.inference_mode = False
    expected = tiny.eager(base, CLASSIFIER, num_labels=1) if recipe == "reward_model" else tiny.eager(base)
    expected = load(peft.inject_adapter_in_model(config, expected).eval(), weights, "model.")
    if recipe == "reward_model":
        expected.score.requires_grad_(True)
    loss = offline_rows.loss(recipe, expected, with_adapter(base, start) if continues else tiny.eager(base))
    loss.backward()
    assert gradient_error(expected, gradients, "model.") < 2e-4
    assert second["train/loss"] == pytest.approx(loss.item(), rel=1e-3)
    if recipe == "dpo":
        assert first["train/loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_ppo_samples_from_the_adapted_model_and_keeps_its_reference(ranks, model, tmp_path):
    start = save_adapter(tmp_path / "start", model())
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    overrides = ["recipe=ppo", f"model.lora.path={start}", "algorithm.kl_loss_coef=0.1", "actor.lr=1e-2"]
    with recipe_on(ranks, tiny_run(model(), rows, *overrides)) as (online, _, settings):
        (samples, first, _), recorded = online.step(1, [0]), record_updates(ranks, "critic")
        second = online.step(2, [0])[1]
    pairs = [(sample.prompt.ids, ids_in(sample)) for sample in samples]
    sampled = [log_prob for sample in samples for log_prob in log_probs_in(sample)]
    assert_near(sampled, plain.log_probs(with_adapter(model(), start), pairs))
    assert "reference" not in roles_of(settings)
    assert first["actor/kl_loss"] < 1e-9 and second["actor/kl_loss"] > 1e-3
    assert second["training/rollout_log_probs_diff_mean"] < 1e-4
    assert {"lora" in name or name for name in recorded()[0][1]} == {True, "head.weight", "head.bias"}


@pytest.mark.parametrize(("stored", "computed"), [(torch.float32, "bf16"), (torch.bfloat16, "fp32")])
def test_frozen_weights_are_kept_in_bf16(ranks, model, tmp_path, stored, computed):
    folder, overrides = model(dtype=stored), ["model.lora.rank=2", f"model.dtype={computed}"]
    with recipe_on(ranks, offline_run("sft", folder, offline_rows.write(tmp_path, "sft"), *overrides)) as (sft, _, _):
        loss = sft.step(1, [0, 1, 2])[1]["train/loss"]
    assert loss == pytest.approx(
        offline_rows.loss("sft", tiny.eager(folder)).item(), rel=0.02 if computed == "bf16" else 1e-5
    )
    kinds = broadcast(
        ranks, lambda w: {(p.requires_grad, p.dtype) for p in w.models["actor"].engine.network.parameters()}
    )
    assert kinds[0] == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"),
    [
        ("sft", "qwen2_moe"),
        ("sft", "gpt2"),
        ("reward_model", "qwen3"),
        pytest.param("sft", "gpt_oss", marks=pytest.mark.slow),
    ],
)
def test_the_merged_model_and_the_adapter_are_the_trained_model(model, tmp_path, recipe, family):
    base, file = model(family), offline_rows.write(tmp_path, recipe)
    common = offline_run(recipe, base, file, f"data.val_files={file}", "actor.lr=3e-3", "cluster.launcher=inline")
    run = windlass.train([*common, "model.lora.rank=2", "run.steps=3", f"run.dir={tmp_path}/run"])
    untrained, *_, trained = (step.get("val/loss") for step in tiny.read_rows(run / "metrics.jsonl"))
    auto, options = ([CLASSIFIER], {"num_labels": 1}) if recipe == "reward_model" else ([], {})
    for loaded in (tiny.eager(run / "model", *auto), with_adapter(base, run / "adapter", *auto, **options)):
        assert offline_rows.loss(recipe, loaded).item() == pytest.approx(trained, rel=1e-4)
    assert trained < untrained - 0.02
    again = windlass.train([*common, f"model.lora.path={run}/adapter", f"run.dir={tmp_path}/again"])
    assert tiny.read_rows(again / "metrics.jsonl")[0]["val/loss"] == pytest.approx(trained, rel=1e-5)


def test_the_default_learning_rates_suit_lora():
    assert (settings_of().actor.lr, settings_of("model.lora.rank=8").actor.lr) == (1e-6, 1e-5)
    assert compose(offline_run("sft", "m", "f", "model.lora.path=a")).actor.lr == 2e-4
    assert settings_of("model.lora.rank=8", "actor.lr=3e-6").actor.lr == 3e-6


@pytest.mark.parametrize(
    ("overrides", "adapter", "complaint"),
    [
        (["model.lora.rank=2", "model.lora.target_modules=[q_proj,vproj]"], None, "no layer called vproj"),
        (["model.lora.rank=2", "model.lora.target_modules=lm_head"], None, "lm_head is not a linear layer in a block"),
        (["model.lora.rank=2", "model.lora.target_modules=nothing"], None, "peft cannot adapt"),
        (["model.lora.rank=2"], {}, "has rank 3"),
        ([], {"use_dora": True}, "use_dora"),
        ([], {"modules_to_save": ["norm"]}, "does not fit the model"),
        (["model.path={other}"], {}, "does not fit the model"),
        (["model.path={adapter}"], {}, r"model\.lora\.path"),
        (["model.lora.path={other}"], None, "not a peft adapter"),
    ],
)
def test_an_adapter_that_cannot_be_used(pool, model, tmp_path, overrides, adapter, complaint):
    names = {"other": model(intermediate_size=16), "adapter": tmp_path / "adapter"}
    if adapter is not None:
        overrides = [f"model.lora.path={save_adapter(names['adapter'], model(), **adapter)}", *overrides]
    overrides = offline_run(
        "sft", model(), offline_rows.write(tmp_path, "sft"), *(o.format(**names) for o in overrides)
    )
    with pytest.raises(InputError, match=complaint), recipe_on(pool, overrides):
        pass


def test_an_export_merges_and_rounds_only_the_adapted_weights_and_does_so_on_the_device(model, tmp_path, monkeypatch):
    pretrained = Pretrained(find_model("model.path", str(model(dtype=torch.bfloat16))))
    spec = find_adapter(settings_of("model.lora.rank=2", "model.lora.target_modules=[q_proj]").model.lora, 0)
    adapter, rounded = Adapter(pretrained.skeleton(torch.float32), spec), []

    def note(name, weight, dtype):
        rounded.append(weight.device.type)
        return torch.zeros(weight.shape, dtype=dtype)

    monkeypatch.setattr("engine.model.pretrained.rounded_without_bias", note)
    write_model(pretrained, adapter.initial_weights().items(), adapter, torch.bfloat16, Destination(tmp_path), META)
    assert rounded == ["meta"] * 2
    source = dict(tiny.eager(model(dtype=torch.bfloat16)).named_parameters())
    changed = [name for name, weight in tiny.eager(tmp_path).named_parameters() if not weight.equal(source[name])]
    assert changed == adapter.adapted_weights
