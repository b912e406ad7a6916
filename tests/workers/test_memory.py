"""Offload, and going on after running out of memory."""

import random
from functools import partial

import offline_rows
import pytest
import torch
from harness import (
    Group,
    assert_near,
    generate,
    offline_run,
    random_batch,
    recipe_on,
    running_out,
    sampler_on,
    tiny_run,
    weights_of,
)
from meta_device import watched

from engine.devices import offload
from engine.sampler.native import steps
from framework.errors import RunError
from framework.packing import halved_budget, pack
from framework.sampling import SamplingParams
from workers.pool import broadcast

PPO = ["recipe=ppo", "algorithm.kl_reward_coef=0.1", "actor.lr=1e-3", "critic.lr=1e-3", "data.rows_per_step=3"]


def two_steps(pool, overrides, trouble=None):
    """The metrics of the second, the weights after it, and the roles."""
    with recipe_on(pool, overrides) as (recipe, roles, _):
        recipe.step(1, [0, 1, 2])
        if trouble:
            broadcast(pool, trouble)
        metrics = recipe.step(2, [0, 1, 2])[1]
        weights = [weights_of(pool, role.name) for role in roles.trained]
        return metrics, torch.cat([weight.flatten() for own in weights for weight in own.values()]), roles


@pytest.fixture
def rows(tmp_path):
    return offline_rows.write(tmp_path, "sft")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "where", "more"),
    [
        ("actor", "backward", []),
        ("critic", "forward", ["actor.activation_checkpointing=true"]),
        ("actor", "backward", ["model.lora.rank=2", "cluster.offload=true", "actor.activation_checkpointing=true"]),
        ("reference", "inference", []),
    ],
)
def test_an_update_is_redone_and_no_gradient_counts_twice(pool, model, rows, role, where, more):
    """A later micro-batch fails, when earlier ones have left their gradients."""
    overrides = tiny_run(model("qwen3"), rows, *PPO, "actor.tokens_per_micro_batch=100", *more)
    expected, weights, _ = two_steps(pool, overrides)
    struck = []

    def second_pass(number, tokens, engine):
        struck.append(number)
        return len(struck) == 2

    found, redone, roles = two_steps(pool, overrides, running_out(role, where, second_pass))
    assert getattr(roles, role).spec.micro_batch.budget_tokens < 100
    for name in ("actor/grad_norm", "critic/grad_norm", "actor/pg_loss", "critic/vf_loss", "actor/reward_kl_penalty"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6)
    assert_near(redone, weights)


@pytest.mark.slow
def test_checkpointing_is_the_last_resort(pool, model, rows):
    overrides = offline_run("sft", model(), rows)
    trouble = running_out(
        "actor", "backward", lambda number, tokens, engine: not engine._spec.micro_batch.checkpointing
    )
    found, _, roles = two_steps(pool, overrides, trouble)
    assert roles.actor.spec.micro_batch.checkpointing
    assert found["actor/grad_norm"] == pytest.approx(two_steps(pool, overrides)[0]["actor/grad_norm"], rel=1e-4)
    with pytest.raises(RunError, match=r"smaller pieces.*`plan`.*in a test"):
        two_steps(pool, [*overrides, "actor.activation_checkpointing=false"], trouble)


def test_an_optimizer_step_that_runs_out_is_not_repeated(pool, model, rows):
    def trouble(worker):
        def fail(*_):
            raise RuntimeError("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY")

        worker.models["actor"].engine.optimizer.register_step_post_hook(fail)

    with pytest.raises(RunError, match="actor's optimizer does not fit"):
        two_steps(pool, offline_run("sft", model(), rows), trouble)


def test_halving_ends_with_micro_batches_that_cannot_be_divided():
    for seed in range(30):
        batch, budget = random_batch(seed), 2048
        while (smaller := halved_budget(batch, budget)) is not None:
            assert smaller < budget
            budget = smaller
        longest = int((batch.prompt_lengths_P[batch.prompt_of_S] + batch.response_lengths_S).max())
        parts = [batch.select(sequences) for sequences in pack(batch, budget)]
        assert max(len(part.prompt_ids) + len(part.response_ids_T) for part in parts) == longest


def test_sampling_goes_on_with_fewer_sequences_at_a_time(pool, model, monkeypatch):
    sampler, step, sizes = sampler_on(pool, model()), steps._step, []
    arguments = [Group([3, 4, 5], list(range(8)))], SamplingParams(6)
    expected = generate(sampler, *arguments)[0]

    def limited(network, cache, tiers, inputs, tables):
        sizes.append(inputs.shape[1])
        if sizes[-1] > 2:
            raise torch.OutOfMemoryError
        return step(network, cache, tiers, inputs, tables)

    monkeypatch.setattr(steps, "_step", limited)
    for _ in range(2):
        assert [found.ids for found in generate(sampler, *arguments)[0]] == [found.ids for found in expected]
    assert [size for size in sizes if size > 2] == [8, 4]
    monkeypatch.setattr(steps, "_step", lambda *_: torch.empty(2**60))
    with pytest.raises(RunError, match="Sampling does not fit"):
        generate(sampler, *arguments)


def test_offloaded_tensors_of_any_size_come_back_from_full_slabs(monkeypatch):
    monkeypatch.setattr(offload, "_SLAB_BYTES", 64)
    for seed in range(20):
        rng, waits = random.Random(seed), []
        dtypes = [rng.choice([torch.float32, torch.bfloat16]) for _ in range(rng.randint(1, 6))]
        tensors = [torch.randn(rng.choice([(), (0,), (16,), (rng.randint(1, 70),)]), dtype=dtype) for dtype in dtypes]
        expected, parking = [tensor.clone() for tensor in tensors], offload.Offload(partial(waits.append, None))
        parking.is_on = True
        parking.add("a", lambda tensors=tensors: [*tensors, tensors[0]])
        for _ in range(2):
            parking.keep_only([])
            assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
            parking.keep_only(["a"])
            assert all(map(torch.equal, tensors, expected))
            torch._foreach_add_([*tensors, *expected], 1)
        sizes = [len(slab) for slab in parking._sets["a"]._slabs]
        assert sum(sizes) == sum(tensor.nbytes for tensor in tensors) and set(sizes[:-1]) <= {64}
        assert len(waits) == 2 * bool(sizes)


def test_offload_pins_its_copies_of_an_accelerators_tensors(monkeypatch):
    pinned, empty, tensor = [], torch.empty, torch.ones(9, device="meta")
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=None, **k: pinned.append(pin_memory) or empty(*a, **k))
    parking = offload.Offload(lambda: None)
    parking.is_on = True
    parking.add("a", lambda: [tensor])
    with watched():  # which raises on a copy that blocks
        parking.keep_only([])
        parking.keep_only(["a"])
    assert True in pinned and False not in pinned


def test_offload_leaves_only_the_busy_role_on_the_device(ranks, model, rows):
    def watch(worker):
        engines, worker.seen = {name: model.engine for name, model in worker.models.items()}, []

        def note(*_):
            held = {name: engines[name].weight_tensors() for name in ("actor", "critic", "reference")}
            held |= {f"{name} optimizer": engines[name].optimizer_tensors() for name in ("actor", "critic")}
            held["rollout"] = list(worker.rollout.sampler.model.parameters())
            sizes = {n: [getattr(t, "_local_tensor", t).untyped_storage().nbytes() for t in held[n]] for n in held}
            worker.seen.append(tuple(name for name in sizes if any(sizes[name])))

        for module in (
            *(engines[name].network for name in ("actor", "critic", "reference")),
            worker.rollout.sampler.model,
        ):
            module.register_forward_hook(note)
        engines["critic"].optimizer.register_step_pre_hook(note)

    overrides = tiny_run(model("qwen3"), rows, *PPO)
    results = []
    for is_on in ("false", "true"):
        with recipe_on(ranks, [*overrides, f"cluster.offload={is_on}"]) as (recipe, _, _):
            recipe.step(1, [0, 1, 2])
            broadcast(ranks, watch)
            results.append({k: v for k, v in recipe.step(2, [0, 1, 2])[1].items() if not k.startswith(("tim", "perf"))})
    is_exact = ranks.device.name == "cpu"  # an accelerator adds gradients up in any order
    assert results[0] == (results[1] if is_exact else pytest.approx(results[1], rel=1e-4, abs=1e-6))
    alone = {("actor",), ("critic",), ("reference",), ("rollout",), ("critic", "critic optimizer")}
    assert broadcast(ranks, lambda worker: set(worker.seen)) == [alone] * ranks.size
