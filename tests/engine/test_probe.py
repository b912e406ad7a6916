"""The start-up probe on the accelerators' records: what it has to accept, and how it gives way."""

import gc

import pytest
import tiny
import torch
from harness import random_batch, role_on, sampler_on, settings_of, spec_of, wait_for, with_record
from test_kernels import compiling_with, trained_on, varlen_by_its_documentation

from engine.attention import interface as attention
from engine.model import probe
from engine.model.networks import Network
from engine.registry import find_device
from engine.training import fsdp
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.planning.memory import MicroBatchPlan
from workers.roles.model import ModelRole

pytestmark = pytest.mark.long

_WAYS = (
    "attention",
    "decodes_by_prompt",
    "pack_linear",
    "tokens_between_syncs",
    "head_chunk_logits",
    "cache_block_tokens",
)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return tiny.save_biased_model(tmp_path_factory.mktemp("biased"))


def notes_on(pool, folder, kind, monkeypatch, **changes):
    """Return the notes of an actor, a critic and a sampler that compute in bf16 as this kind of device does."""
    if kind == "cuda" and pool.device.name != "cuda":
        varlen = pytest.importorskip("torch.nn.attention.varlen")
        monkeypatch.setattr(varlen, "varlen_attn", varlen_by_its_documentation([]))
    if kind != pool.device.name:
        with_record(pool, capture=None, **{name: getattr(find_device(kind), name) for name in _WAYS})
    notes = []
    for head in ("policy", "value"):
        role_on(pool, folder, head, dtype="bf16", training=settings_of().actor, **changes)
        notes += pool.worker.models["actor"].engine.notes
    sampler_on(pool, folder, dtype="bf16")
    return notes + pool.worker.rollout.sampler.notes


@pytest.mark.parametrize("kind", ["cpu", "cuda", "xpu"])
def test_a_model_with_huge_scores_stays_on_the_fast_path(pool, biased, kind, monkeypatch, require_flash):
    require_flash(pool.device.name)
    if kind == "cpu" != pool.device.name:
        pytest.skip("the CPU's ways run only there")
    assert notes_on(pool, biased, kind, monkeypatch) == []


@pytest.mark.slow
@pytest.mark.thorough
def test_a_model_with_huge_scores_is_compiled(pool, biased, monkeypatch):
    torch.compiler.reset()
    assert notes_on(pool, biased, "xpu", monkeypatch, compiles=True) == []


def test_those_tests_fail_if_eager_attention_is_the_reference(pool, biased, monkeypatch):
    for module in ("engine.model.networks", "engine.sampler.native.sampler"):
        monkeypatch.setattr(f"{module}.plain_attention", lambda model: "eager")
    notes = [note.partition(",")[0] for note in notes_on(pool, biased, "xpu", monkeypatch)]
    assert notes == ["plain attention", "plain attention", "plain decoding"]


def test_a_device_without_flash_attention_is_named(pool, model, monkeypatch):
    monkeypatch.setattr(probe, "has_fused_kernel", lambda *_: False)
    assert notes_on(pool, model(), "xpu", monkeypatch)[0].startswith("attention in blocks, because torch has no flash")


def failing_in_backward(monkeypatch, fail):
    real = attention._sdpa

    def sdpa(*arguments):
        if (output := real(*arguments)).requires_grad:
            output.register_hook(fail)
        return output

    monkeypatch.setattr(attention, "_sdpa", sdpa)
    monkeypatch.setattr(attention, "has_fused_kernel", lambda *_: True)  # in fp32, accelerators have none


@pytest.mark.parametrize(
    ("fail", "reason"),
    [
        (lambda gradient: 1 / 0, "it raised ZeroDivisionError"),
        (lambda g: g * torch.nan, "its gradients are not finite"),
    ],
)
def test_a_first_backward_pass_that_fails_gives_plain_attention(pool, model, monkeypatch, fail, reason):
    expected = trained_on(pool, model())[2]
    failing_in_backward(monkeypatch, fail)
    path, (note,), norm = trained_on(pool, model())
    assert not path.packed and note.startswith(f"plain attention, because {reason}")
    assert norm == pytest.approx(expected, rel=1e-4)


def test_a_failed_trial_neither_loads_nor_holds_the_weights_twice(pool, model, monkeypatch):
    def networks():
        return sum(issubclass(type(thing), Network) for thing in gc.get_objects())

    fills, fill = [], fsdp.fill
    monkeypatch.setattr(fsdp, "fill", lambda *arguments: fills.append(fill(*arguments)))
    failing_in_backward(monkeypatch, lambda gradient: 1 / 0)
    gc.collect()
    before = networks()
    role_on(pool, model(), training=settings_of().actor)
    assert (len(fills), networks() - before) == (1, 1)


def test_a_rank_that_fails_alone_says_why_while_it_waits(pool, monkeypatch, caplog):
    world = pool.worker.world
    monkeypatch.setattr(probe, "_LONG_WAIT_S", 0)
    monkeypatch.setattr(world, "gather", lambda reason: wait_for(lambda: caplog.text, 30) and [reason])
    assert probe.objection(world, lambda: 1 / 0).startswith("it raised ZeroDivisionError")
    assert "Rank 0 failed a start-up trial: it raised ZeroDivisionError" in caplog.text


@pytest.mark.slow
@pytest.mark.thorough
def test_four_roles_compile_nothing_after_their_start(pool, model, monkeypatch):
    compiling_with(monkeypatch, "aot_eager")
    common, training = {"compiles": True, "tuning_tokens": 256}, settings_of().actor
    specs = {
        "actor": spec_of(model(), training=training, micro_batch=MicroBatchPlan(256, checkpointing=True), **common),
        "critic": spec_of(model(), "value", training=training, **common),
        "reference": spec_of(model(), **common),
        "reward": spec_of(model(classifier=True, num_labels=1), "classifier", **common),
    }
    roles = [ModelRole(name, pool, spec) for name, spec in specs.items()]
    assert all(model.engine.network.path.compiled for model in pool.worker.models.values())
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(3):
            for role in roles[:3]:
                role.infer(random_batch(seed))
            roles[3].infer(Batch.of(texts := random_batch(seed).prompts(), [[[0]]] * len(texts)))
            for role in roles[:2]:
                role.update(random_batch(seed), lambda output, _: Loss(output[0].sum(), {}, {}), 0.0)
