"""A change that is smaller than the gap between two bf16 numbers reaches the sampler and the export."""

import meta_device
import pytest
import tiny
import torch
from harness import random_batch, role_on, sampler_on, settings_of, weights_of

from engine.model.export import Destination
from engine.model.lora import Adapter
from engine.model.pretrained import Pretrained
from engine.model.rounding import rounded_without_bias
from framework.algorithms.losses import Loss
from framework.models.adapters import find_adapter
from framework.models.sources import find_model
from workers.pool import broadcast


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("share_of_gap", [0, 0.01, -0.01, 0.4, -0.7])
def test_rounding_takes_a_neighbour_and_keeps_the_mean(dtype, share_of_gap):
    start = torch.tensor([1.5, -1.5]).repeat(500, 500).T  # not contiguous
    gap = torch.finfo(dtype).eps
    moved = (rounded_without_bias("weight", start + share_of_gap * gap, dtype).float() - start) / gap
    assert set(moved.unique().tolist()) == {0, torch.tensor(share_of_gap).sign().item()}
    assert [moved[row::2].mean().item() for row in (0, 1)] == pytest.approx([share_of_gap] * 2, rel=0.06)


def test_rounding_depends_on_the_name_alone_and_leaves_the_generator_as_it_was():
    weight, state = torch.linspace(-1, 1, 5_000_000), torch.get_rng_state()
    first, other, again = (rounded_without_bias(name, weight, torch.bfloat16) for name in "aba")
    assert first.equal(again) and not first.equal(other) and torch.get_rng_state().equal(state)
    assert ((first - weight).abs() <= weight.abs() * torch.finfo(torch.bfloat16).eps).all()


def test_rounding_does_not_wait_for_the_device():
    with meta_device.watched():
        rounded = rounded_without_bias("weight", torch.empty(12288, 4096, device=meta_device.META), torch.bfloat16)
    assert rounded.is_meta and rounded.dtype == torch.bfloat16


@pytest.mark.parametrize(("family", "name"), [("llama", "layers.0.mlp.up_proj"), ("gpt2", "h.0.mlp.c_fc")])
def test_the_actors_own_layers_keep_a_young_adapter_in_bf16(model, device, family, name):
    """GPT-2's layers are transposed, and have a bias."""
    skeleton = Pretrained(find_model("model.path", str(model(family)))).skeleton(torch.bfloat16)
    Adapter(skeleton, find_adapter(settings_of("model.lora.rank=16").model.lora, 0))
    layer = skeleton.base_model.get_submodule(name).to_empty(device=device).bfloat16().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.normal_()
    inputs, up = torch.randn(2, 2000, 32, device=device).bfloat16(), layer.lora_B["default"].weight.mul_(2**-14)
    expected = 2 * inputs.float() @ layer.lora_A["default"].weight.float().T @ up.float().T
    with_adapter = layer(inputs).float()
    up.zero_()

    def share_kept(after, before):
        return ((after - before.float()) * expected).sum() / expected.square().sum()

    assert share_kept((layer(inputs) + expected).bfloat16().float(), layer(inputs)) < 0.3
    assert share_kept(with_adapter, layer(inputs)).item() == pytest.approx(1, abs=0.05)


def after_one_step(pool, folder, adapter):
    """Return the actor, and the weights of each rank's sampler."""
    actor = role_on(pool, folder, dtype="bf16", training=settings_of().actor, adapter=adapter)
    sampler = sampler_on(pool, folder, dtype="bf16")
    actor.update(random_batch(0), lambda output, _: Loss(-output[0].sum(), {}, {}), 1e-5)
    sampler.load_weights(actor)
    return actor, broadcast(
        pool, lambda worker: {n: p.cpu() for n, p in worker.rollout.sampler.model.named_parameters()}
    )


def test_a_young_adapter_reaches_every_sampler_and_the_export_alike(ranks, model, tmp_path):
    folder = model(dtype=torch.bfloat16, hidden_size=128, intermediate_size=512)
    actor, samplers = after_one_step(ranks, folder, find_adapter(settings_of("model.lora.rank=16").model.lora, 0))
    trained, start = weights_of(ranks, "actor"), tiny.eager(folder).state_dict()
    changes = {
        name.removeprefix("model.").replace("lora_A.default.", ""): 2 * trained[name.replace("_A", "_B")] @ down
        for name, down in trained.items()
        if "lora_A" in name
    }

    def share_kept(weights):
        kept = sum(((weights[name] - start[name]) * change).sum() for name, change in changes.items())
        return (kept / sum(change.square().sum() for change in changes.values())).item()

    assert share_kept({name: (start[name] + change).bfloat16() for name, change in changes.items()}) < 0.2
    assert share_kept(samplers[0]) == pytest.approx(1, abs=0.1)
    actor.export(Destination(tmp_path))
    for other in (*samplers[1:], tiny.eager(tmp_path).state_dict()):
        assert all(other[name].float().equal(weight.float()) for name, weight in samplers[0].items())


def test_without_an_adapter_the_sampler_gets_the_weights_that_the_actor_computes_with(pool, model):
    _, (sampler,) = after_one_step(pool, model(dtype=torch.bfloat16), None)
    trained = weights_of(pool, "actor")
    assert all(weight.equal(trained[f"model.{name}"].bfloat16()) for name, weight in sampler.items())
