"""Choosing the sampler, sampling ahead, and correcting for a sampler that is not quite the actor."""

import random
import signal
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
from harness import assert_near, ids_in, load, log_probs_in, random_batch, recipe_on, settings_of, tiny_run, weights_of

import trainer.startup.roles
from engine.devices import CPU, CUDA, XPU
from engine.sampler.backend import choose_backend
from framework.algorithms.losses import PolicyOutput, actor_loss, loss_weights
from framework.algorithms.policy_losses import ppo
from framework.errors import InputError, RunError
from framework.models.buckets import bucketed, layer_of

pytestmark = pytest.mark.long

AHEAD = ["rollout.max_staleness=1", "cluster.pools.sampling.roles=rollout"]


@pytest.fixture
def overrides(model, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {number}"} for number in range(8)])
    return tiny_run(model(), rows)


@pytest.mark.parametrize(
    ("kind", "versions", "is_alone", "expected"),
    [
        (CUDA, ["0.32.0", "0.35.1+cu130"], False, ("vllm", True, "since it is installed")),
        (CUDA, ["0.35.0"], True, ("vllm", False, "vLLM 0.35.0")),
        (CUDA, ["0.32.0", None], False, ("native", False, "not installed")),
        (CUDA, ["0.36.0"], False, ("vllm", True, "vLLM 0.36.0")),
        (CUDA, ["0.37.0"], False, ("native", False, "supports 0.32 to 0.36 (rollout.backend=vllm tries it)")),
        (CPU, ["0.32.0"], False, ("native", False, "native sampler")),
    ],
)
def test_auto_takes_vllm_on_an_accelerator_and_says_why(kind, versions, is_alone, expected):
    backend, why = choose_backend(settings_of().rollout, kind, versions, 1, is_alone=is_alone)
    assert (backend.name, backend.sleeps) == expected[:2] and expected[2] in why


@pytest.mark.parametrize(
    ("override", "version", "complaint"),
    [
        ("rollout.backend=vllm", None, "rollout.backend=vllm: vLLM is not installed"),
        ("rollout.backend=vllm", "0.9.2", "vLLM 0.9.2 is installed, and Windlass supports 0.32 to 0.36"),
        ("rollout.tensor_parallel_size=2", None, "tensor_parallel_size=2: vLLM is not installed"),
        ("rollout.tensor_parallel_size=3", "0.32.0", "does not divide the 4 device"),
    ],
)
def test_a_vllm_that_cannot_be_had_is_refused(override, version, complaint):
    with pytest.raises(InputError, match=complaint):
        choose_backend(settings_of(override).rollout, CUDA, [version], 4, is_alone=True)


@pytest.mark.parametrize(
    ("version", "warns"), [("0.37.0", True), ("0.1.dev9+g1a2b", True), ("dev", True), ("0.36.1", False)]
)
def test_a_newer_or_unknown_vllm_that_is_asked_for_is_only_warned_of(version, warns, caplog):
    pool = SimpleNamespace(device=CUDA, size=1, devices_per_node=1, map=lambda *_, **__: [version])
    assert trainer.startup.roles._backend({"rollout": pool}, settings_of("rollout.backend=vllm"))[0].name == "vllm"
    assert (f"not checked against vLLM {version}" in caplog.text) == warns


@pytest.mark.parametrize(("kind", "is_alone", "warns"), [(XPU, False, True), (XPU, True, False), (CUDA, False, False)])
def test_a_sleeping_vllm_on_several_xpus_is_warned_of(kind, is_alone, warns, caplog):
    pool = SimpleNamespace(device=kind, size=2, devices_per_node=2, map=lambda *_, **__: ["0.32.0"] * 2)
    trainer.startup.roles._backend({"rollout": pool, "actor": None if is_alone else pool}, settings_of())
    assert ("can leak memory" in caplog.text) == warns


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(InputError, match=r"needs .* a pool for the rollout alone"):
        settings_of("rollout.max_staleness=1")
    with pytest.raises(InputError, match=r"rollout\.vllm is for vLLM"):
        settings_of("rollout.backend=native", "rollout.vllm.enforce_eager=true")


@pytest.mark.parametrize("seed", range(20))
def test_buckets_hold_whole_layers_within_their_limit(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("framework.models.buckets.BUCKET_BYTES", 100)
    names = [f"model.layers.{n}.{part}.weight" for n in range(12) for part in ("q", "mlp.experts.1.up")]
    sizes = {name: rng.randint(1, 70) for name in ["embed.weight", *names, "head.weight", "head.bias"]}
    buckets = bucketed(sizes)
    assert [name for bucket in buckets for name in bucket] == list(sizes)
    layers = [set(map(layer_of, bucket)) for bucket in buckets]
    assert sum(map(len, layers)) == 14
    assert all(len(own) == 1 or sum(map(sizes.get, b)) <= 100 for b, own in zip(buckets, layers, strict=True))


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights_are_truncated_and_carry_no_gradient(level):
    torch.manual_seed(0)
    batch = random_batch(1)
    tokens = len(batch.trained_T)
    log_probs, shift = -torch.rand(tokens), 0.6 * torch.randn(tokens)
    batch = replace(batch, advantages_T=torch.randn(tokens), sampler_log_probs_T=log_probs - shift)
    batch = replace(batch, loss_weights_T=loss_weights(batch, "token-sum"))
    settings = settings_of(f"algorithm.correction={level}", "algorithm.correction_cap=1.5").algorithm
    actor_loss(settings, ppo, PolicyOutput(log_probs.requires_grad_(), shift), batch).total.backward()
    parts = shift.split(batch.response_lengths_S.tolist())
    ratios = (shift if level == "token" else torch.cat([part.sum().expand(len(part)) for part in parts])).exp()
    assert (ratios > 1.5).any() and (ratios < 1).any()
    assert_near(log_probs.grad, -batch.advantages_T * ratios.clamp(max=1.5))


def test_each_step_trains_on_its_own_rows_as_the_weights_before_the_last_step_wrote_them(pool, model, overrides):
    with recipe_on(pool, [*overrides, *AHEAD, "actor.lr=2e-3"]) as (recipe, _, _), closing(recipe):
        history = []
        for step in (1, 2, 3, 4):
            history.append(weights_of(pool, "actor"))
            samples, metrics, _ = recipe.step(step, [step], [step + 1] if step < 4 else None)
            assert {sample.prompt.row.prompt for sample in samples} == {f"row {step}"}
            writer = load(tiny.eager(model()), history[max(step - 2, 0)], "model.")
            expected = plain.log_probs(writer, [(sample.prompt.ids, ids_in(sample)) for sample in samples], 1.0)
            assert_near([value for sample in samples for value in log_probs_in(sample)], expected)
            assert metrics["training/staleness"] == (step > 1)
            assert (abs(metrics["rollout_corr/rollout_is_mean"] - 1) > 1e-4) == (step > 1)


def test_the_next_step_is_sampled_and_scored_while_this_one_trains(pool, overrides):
    with recipe_on(pool, [*overrides, *AHEAD]) as (recipe, roles, _), closing(recipe):
        function, update, scored = (
            recipe._scorer.functions.running["function"],
            roles.actor.update,
            threading.Semaphore(0),
        )
        submit = function.submit

        def watched(calls):
            for future in (futures := submit(calls)):
                future.add_done_callback(lambda _: scored.release())
            return futures

        def update_once_both_steps_are_scored(*arguments):
            assert all(scored.acquire(timeout=60) for _ in range(8))
            return update(*arguments)

        function.submit, roles.actor.update = watched, update_once_both_steps_are_scored
        assert recipe.step(1, [0], [1])[1]["actor/skipped_updates"] == 0


def test_a_group_is_scored_while_others_are_still_sampled(pool, overrides):
    with recipe_on(pool, [*overrides, "rollout.stop=[a,b,c]", "rollout.max_new_tokens=60"]) as (recipe, _, _):
        function, events = recipe._scorer.functions.running["function"], []
        submit, pool.worker.world.device = function.submit, replace(pool.device, tokens_between_syncs=1)
        function.submit = lambda call: events.append("reward") or submit(call)
        pool.worker.rollout.sampler.model.register_forward_hook(lambda *_: events.append("token"))
        recipe.step(1, list(range(8)))
    assert "token" in events[events.index("reward") :]


def test_a_sampler_with_other_weights_stops_the_run(pool, overrides):
    with recipe_on(pool, [*overrides, "actor.lr=3e-2"]) as (recipe, roles, _):
        roles.rollout.load_weights = lambda actor: None
        recipe.step(1, [0, 1])
        with pytest.raises(RunError, match=r"After step 2, the sampler's log-probs differ.*other weights"):
            recipe.step(2, [0, 1])


def test_a_difference_that_staleness_explains_is_a_warning(pool, overrides, caplog):
    with recipe_on(pool, [*overrides, *AHEAD, "actor.lr=3e-2"]) as (recipe, _, _), closing(recipe):
        differences = [recipe.step(step, [0], [0])[1]["training/rollout_log_probs_diff_mean"] for step in (1, 2)]
    assert differences[0] < 1e-4 and differences[1] > 0.15
    assert "but by 0.00 with the same weights" in caplog.text


def test_a_signal_during_the_update_does_not_abandon_the_step(pool, overrides):
    """If it did, the loop would save the new weights under the number of the step before."""
    with recipe_on(pool, [*overrides, *AHEAD]) as (recipe, roles, _), closing(recipe):
        stop, update, source = recipe._scorer.stop, roles.actor.update, recipe._source
        recipe._check.is_doubtful = lambda difference: True

        def update_and_signal(*arguments):
            source._ahead.result()
            source._ahead, stop.signal = Future(), signal.SIGTERM  # as if the next step were still being sampled
            return update(*arguments)

        roles.actor.update = update_and_signal
        try:
            metrics = recipe.step(1, [0], [1])[1]
        except KeyboardInterrupt:
            pytest.fail("The step was abandoned after its update.")
        source._ahead = None
    assert "actor/grad_norm" in metrics and not stop.is_abandonable


@pytest.mark.vllm
def test_a_vllm_that_computes_something_else_is_found_before_training(pool, model, overrides):
    if pool.device.name != "cpu":
        pytest.skip("it is on the CPU that vLLM does not repack new experts")
    folder = model("qwen2_moe", **tiny.WIDE | {"hidden_size": 128}, moe_intermediate_size=64)
    more = [f"model.path={folder}", "rollout.backend=vllm", "data.max_prompt_tokens=40"]
    with recipe_on(pool, [*overrides, *more]) as (recipe, _, _), pytest.raises(RunError, match="Before training, the"):
        recipe.begin()
