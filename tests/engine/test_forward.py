"""The fast path's forward pass, and the probe that guards it."""

import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
import transformers
from harness import assert_near, pairs_of, paths_of, random_batch, role_on, sampler_is_batched, sampler_on

from engine.attention import interface as attention
from engine.model.layout import packed_layout
from engine.model.logits import ChunkedHead, LogitTransform
from framework.batch import Batch
from framework.errors import InputError

FAST = ["llama", "qwen3", "gemma2", "gpt2", "mistral", "granite", "cohere", "gpt_oss"]


@pytest.mark.parametrize("family", FAST)
def test_windows_caps_scales_and_sinks_give_the_models_own_log_probs(pool, model, family):
    role = role_on(pool, model(family), temperature=0.7, budget_tokens=50)
    assert paths_of(pool, "actor") == (True, True)
    for seed in range(3):
        batch = random_batch(seed, opening=5 * seed)
        assert_near(role.infer(batch), plain.log_probs(tiny.eager(model(family)), pairs_of(batch), 0.7))


@pytest.mark.parametrize("fast_path", [True, False])
def test_changing_one_sequence_changes_no_other(pool, model, fast_path):
    role = role_on(pool, model("gemma2"), fast_path=fast_path)
    first = role.infer(Batch.of([[5, 6], [7, 8, 9]], [[[10, 11, 12], [13, 14]], [[15, 16]]]))
    longer = role.infer(Batch.of([[5, 6], [7, 8, 9]], [[[20, 21, 22, 23, 24], [13, 14]], [[15, 16]]]))
    other_prompt = role.infer(Batch.of([[30, 31, 32], [7, 8, 9]], [[[10, 11, 12], [13, 14]], [[15, 16]]]))
    assert_near(longer[-4:], first[-4:], 1e-5)
    assert_near(other_prompt[-2:], first[-2:], 1e-5)
    assert (other_prompt[:-2] - first[:-2]).abs().min() > 1e-3


@pytest.mark.parametrize("fast_path", [True, False])
def test_untrained_stretches_are_context_but_are_not_scored(pool, model, fast_path):
    batch = random_batch(1)
    trained = torch.arange(len(batch.trained_T)) % 5 < 3
    found = role_on(pool, model(), fast_path=fast_path, budget_tokens=40).infer(replace(batch, trained_T=trained))
    assert_near(found, plain.log_probs(tiny.eager(model()), pairs_of(batch)) * trained)


@pytest.mark.parametrize(("family", "passes"), [("llama", 1), ("gemma2", 2)])
def test_an_opening_is_free_only_where_attention_keeps_one_copy_of_it(pool, model, family, passes):
    pool.worker.world.device = replace(pool.device, attention="tiles")
    role_on(pool, model(family))
    batch = Batch.of([[*range(3, 33), last] for last in range(4)], [[[5, 6]]] * 4)
    assert len(pool.worker.models["actor"].engine.network.micro_batches(batch, 50)) == passes


def test_a_prompt_is_computed_once_and_nothing_is_padded():
    layout = packed_layout(Batch.of([[1] * 8, [4]], [[[5, 6], [7, 8, 9]], [[10]]]), torch.device("cpu"))
    assert layout.inputs["input_ids"].tolist() == [[*[1] * 8, 5, 7, 8, 4]]
    assert layout.inputs["position_ids"].tolist() == [[*range(8), 8, 8, 9, 0]]
    assert layout.per_token(layout.positions_N).tolist() == [7, 8, 7, 9, 10, 11]


@pytest.mark.parametrize(("softcap", "has_bias"), list(itertools.product([None, 2.0], [False, True])))
def test_the_chunked_head_equals_autograd_on_whole_logits(softcap, has_bias):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in [(11, 8), (20, 8), (20,)])
    inputs = [hidden, weight, bias] if has_bias else [hidden, weight]
    targets, upstream = torch.randint(20, (11,)), list(torch.randn(2, 11))
    logits = 0.5 * torch.nn.functional.linear(*inputs)
    distribution = torch.distributions.Categorical(
        logits=(softcap * (logits / softcap).tanh() if softcap else logits) / 0.7
    )
    expected = distribution.log_prob(targets), distribution.entropy()
    found = ChunkedHead.apply(
        hidden, weight, bias if has_bias else None, targets, LogitTransform(0.5, softcap, 0.7), 60
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


def test_no_tensor_of_tokens_by_vocabulary_exists():
    hidden, weight = torch.randn(301, 4, requires_grad=True), torch.randn(503, 4, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        output = ChunkedHead.apply(hidden, weight, None, torch.zeros(301).long(), LogitTransform(1, None, 1), 5030)
        sum(output).sum().backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [301, 16] in shapes
    assert not [shape for shape in shapes if 301 in shape and 503 in shape]


def test_a_hybrid_model_says_why_it_is_on_the_plain_path(pool, model, caplog):
    with caplog.at_level("INFO", "windlass"):
        role_on(pool, model("lfm2"))
    assert "plain attention, because it has conv layers" in caplog.text
    assert "plain decoding, because it has conv layers" in sampler_on(pool, model("lfm2")).summary


def test_the_probe_catches_attention_that_gives_other_numbers(pool, model, monkeypatch):
    real = attention.LayerAttention
    monkeypatch.setattr(
        attention, "LayerAttention", lambda scale, window, softcap, sinks: real(scale, window, None, sinks)
    )
    role, batch = role_on(pool, model("gemma2")), random_batch(0)
    sampler_on(pool, model("gemma2"))
    assert paths_of(pool, "actor") == (False, True)
    assert not sampler_is_batched(pool)
    assert_near(role.infer(batch), plain.log_probs(tiny.eager(model("gemma2")), pairs_of(batch)))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_probe_catches_an_unusual_head(pool, model, monkeypatch, dtype):
    monkeypatch.setattr(LogitTransform, "of", lambda config, temperature: LogitTransform(1.0, None, temperature))
    role, batch = role_on(pool, model("granite"), dtype=dtype), random_batch(0)
    assert paths_of(pool, "actor") == (True, False)
    assert_near(
        role.infer(batch),
        plain.log_probs(tiny.eager(model("granite")), pairs_of(batch)),
        1e-4 if dtype == "fp32" else 0.2,
    )


def test_an_unknown_attention_argument_declines_the_model(pool, model, monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaAttention
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, *args, **kwargs: forward(self, *args, novelty=3, **kwargs))
    role, batch = role_on(pool, model()), random_batch(0)
    assert pool.worker.models["actor"].engine.notes == ["plain attention, because its attention takes novelty"]
    assert_near(role.infer(batch), plain.log_probs(tiny.eager(model()), pairs_of(batch)))


@pytest.mark.parametrize(("head", "classifier"), [("policy", False), ("value", True)])
def test_an_encoder_is_refused_as_actor_and_as_critic(pool, model, head, classifier):
    with pytest.raises(InputError, match="not a causal language model"):
        role_on(pool, model("bert", classifier=classifier), head)


def test_missing_weights_are_refused_not_made_up(pool, tmp_path):
    tiny.edit_json(tiny.save_model(tmp_path) / "config.json", num_hidden_layers=3)
    with pytest.raises(InputError, match="lacks 9 of its weights"):
        role_on(pool, tmp_path)


def test_a_critic_starts_from_a_reward_models_head(pool, model):
    folder = model(classifier=True, num_labels=1)
    values = role_on(pool, folder, "value").infer(Batch.of([[5, 6, 7]], [[[8, 9]]]))
    scorer = tiny.eager(folder, transformers.AutoModelForSequenceClassification)
    assert_near(values, [scorer(torch.tensor([ids])).logits.item() for ids in ([5, 6, 7], [5, 6, 7, 8])])


def test_a_critic_on_a_model_that_misnames_its_backbone(pool, model):
    role_on(pool, model("llama4_text"))
    assert paths_of(pool, "actor") == (False, True)
    assert role_on(pool, model("llama4_text"), "value").infer(Batch.of([[5, 6]], [[[8, 9]]])).tolist() == [0, 0]


def test_a_forward_pass_is_sent_bare_tokens_a_share_at_a_time(pool, model):
    role, batch, sent = role_on(pool, model()), random_batch(0, prompts=6), []
    expected = role.infer(batch)

    def in_turn(method, calls, role):
        answers = []
        for call in calls:
            assert call[0].values_T is None and all(share() is None for share in sent)
            sent.append(weakref.ref(call[0]))
            answers += pool.map(method, [call], role=role)
        return answers

    role.pool = SimpleNamespace(size=3, map=in_turn)
    assert_near(role.infer(replace(batch, values_T=expected)), expected)
    assert len(sent) == 3
