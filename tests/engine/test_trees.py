"""Random prefix trees through real models, against their sequences computed one by one with plain transformers."""

from functools import partial

import plain
import pytest
import tiny
import torch
import transformers
from harness import assert_near, gradient_error, load, pairs_of, record_updates, role_on, settings_of, with_record
from meta_device import Unloaded, engine_on_meta, saved_bytes, use_sdpa_of
from test_kernels import varlen_by_its_documentation
from torch.utils.flop_counter import FlopCounterMode
from trees import forked_episode, random_tree

from engine.attention.interface import use_fast_attention
from engine.attention.kernels import KERNELS
from engine.devices import CUDA, XPU
from engine.model.layout import packed_layout
from engine.model.spec import ModelSpec
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.planning.memory import MicroBatchPlan
from framework.prefix_tree import PrefixTree

pytestmark = pytest.mark.long


def one_by_one(compute, batch):
    return torch.cat([compute([pair]) for pair in pairs_of(batch)]) * batch.trained_T


def plain_log_probs(reference, pairs):
    return plain.log_probs_and_entropy(reference, pairs)[0]


def as_tree(model, batch, kernel):
    layout = packed_layout(batch, torch.device("cpu"), kernel)
    log_probs_NV = layout.scored(model(**layout.inputs).logits).float().log_softmax(-1)
    return layout.per_token(log_probs_NV.gather(1, layout.targets_N[:, None])[:, 0])


def errors(folder, kernel, dtype, seeds):
    """Return the largest errors of a log-prob and of a parameter's gradient, with a weight of its own on each token."""
    reference, ours = tiny.eager(folder), tiny.eager(folder).to(dtype)
    use_fast_attention(ours)
    differences = []
    for seed in seeds:
        batch = random_tree(seed)
        assert PrefixTree.of(batch).tokens < 0.8 * batch.sequence_lengths().sum()
        weights_T = torch.randn(len(batch.trained_T), generator=torch.Generator().manual_seed(seed))
        expected, found = one_by_one(partial(plain_log_probs, reference), batch), as_tree(ours, batch, kernel)
        ((expected + found) @ weights_T).backward()
        differences.append((found - expected).abs().max().item())
    return max(differences), gradient_error(reference, {name: p.grad for name, p in ours.named_parameters()})


@pytest.fixture
def varlen_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(
        pytest.importorskip("torch.nn.attention.varlen"), "varlen_attn", varlen_by_its_documentation(calls)
    )
    return calls


@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "varlen"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"], ids=["full", "window", "cap", "sinks"])
def test_a_tree_has_the_outputs_and_gradients_of_its_sequences(model, family, kernel):
    assert max(errors(model(family), kernel, torch.float32, range(3))) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["full", "window"])
def test_so_it_has_with_varlen(model, family, varlen_calls):
    """The kernel is not used in fp32, but its stand-in takes fp64. In bf16 it has to do as well as `segments`."""
    assert max(errors(model(family), "varlen", torch.float64, range(3))) < 1e-4
    ours, theirs = (errors(model(family), kernel, torch.bfloat16, [0]) for kernel in ("varlen", "segments"))
    assert ours[0] < 1.5 * theirs[0] and ours[1] < 1.5 * theirs[1]
    assert len(varlen_calls) == 4 * 2  # one in each layer


@pytest.mark.parametrize(("head", "family"), [("policy", "qwen3"), ("value", "llama")])
def test_an_update_in_micro_batches_has_the_plain_gradient(pool, model, head, family):
    role = role_on(pool, model(family), head, budget_tokens=60, training=settings_of("actor.max_grad_norm=1e9").actor)
    recorded, batch = record_updates(pool, "actor"), random_tree(3, prompts=8)
    assert 1 < len(pool.worker.models["actor"].engine.network.micro_batches(batch, 60)) < len(batch) / 2

    def loss(values_T, batch):
        return ((values_T - batch.response_ids_T / 10).square() * batch.trained_T).sum()

    for _ in range(2):  # a critic's head starts at 0, which lets no gradient through
        found = role.infer(batch)
        role.update(batch, lambda output, batch: Loss(loss(output[0], batch), {}, {}), 1e-2)
    weights, gradients = recorded()[-1]
    reference, prefix = tiny.eager(model(family)), "model."
    compute = partial(plain_log_probs, reference)
    if head == "value":
        compute = reference = plain.Critic(reference)
        prefix = ""
    load(reference, weights, prefix)
    loss(expected := one_by_one(compute, batch), batch).backward()
    assert_near(found, expected)
    assert gradient_error(reference, gradients, prefix) < 1e-4


def test_a_classifier_scores_texts_that_are_prefixes_and_copies_of_each_other(pool, model):
    folder = model(classifier=True, num_labels=1)
    texts = [prompt + response for prompt, response in pairs_of(random_tree(0))]
    texts += [texts[0], texts[1][:-1]]
    found = role_on(pool, folder, "classifier").infer(Batch.of(texts, [[[0]]] * len(texts)))
    assert pool.worker.models["actor"].engine.network.path.packed
    assert_near(found[:, 0], plain.scores(tiny.eager(folder, transformers.AutoModelForSequenceClassification), texts))


def test_the_operations_of_a_tree_are_counted_as_torch_counts_them(pool, model):
    with_record(pool, attention="tiles")
    role, world = role_on(pool, model()), pool.worker.world
    before = world.flops.useful
    with FlopCounterMode(display=False) as counter:
        pool.worker.models[role.name].engine.infer(random_tree(0))
    assert world.flops.useful - before == pytest.approx(counter.get_total_flops(), rel=0.002)


@pytest.mark.parametrize("record", [CUDA, XPU], ids=lambda record: record.name)
@pytest.mark.parametrize("key_heads", [8, 32])
def test_a_forked_episode_keeps_no_more_for_backward_than_a_sequence_that_fills_the_budget(
    record, key_heads, monkeypatch
):
    """At Qwen3-8B's shape, with kernels that copy each branch's context."""
    pytest.importorskip("torch.nn.attention.varlen")
    use_sdpa_of(record.name, monkeypatch)
    plan, training = MicroBatchPlan(16384), settings_of().actor
    spec = ModelSpec(source=None, head="policy", dtype="bf16", micro_batch=plan, training=training)
    engine = engine_on_meta(record, Unloaded(1, num_key_value_heads=key_heads), spec, monkeypatch)
    batch = forked_episode(50, prompt_tokens=500, turn_tokens=150, dropped_tokens=lambda turn: 100)
    parts = engine.network.micro_batches(batch, 16384)
    assert len(parts) <= (3 if key_heads == 8 else 7)  # unshared, its responses would fill 12
    full = saved_bytes(engine, Batch.of([[0]], [[[1] * 16383]]))
    assert max(saved_bytes(engine, batch.select(part)) for part in parts) <= full
