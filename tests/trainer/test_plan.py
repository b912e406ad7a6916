"""The memory model, and the `plan` command."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from harness import ROOT, role_on, run_trainer, settings_of
from meta_device import QWEN3_8B

from engine.model.footprint import measure
from framework.batch import Batch
from framework.errors import InputError
from framework.models.sources import find_model
from framework.planning.fitting import fit_pool
from framework.planning.memory import GIB, Hardware
from framework.sampling import Backend
from trainer.commands.forecast import Forecaster
from trainer.commands.plan import plan
from trainer.startup.compose import compose

pytestmark = pytest.mark.long

SHAPE = ROOT / "docs" / "llama-3.2-1b"
PRESET = ["recipe=ppo_1b", f"model.path={SHAPE}", f"reward.model.path={SHAPE}"]
NATIVE = Backend("native")
ACCELERATOR = Hardware(48 * GIB, None, False, 1, 1, 2, 16384, 2**27)


def footprint_of(folder, head="policy", dtype=torch.float32):
    return measure(find_model("model.path", str(folder), weights=False), head, dtype, None, True)


@pytest.fixture(scope="module")
def llama():
    return footprint_of(SHAPE, dtype=torch.bfloat16)


@pytest.fixture
def report(capsys):
    def planned(*overrides):
        plan(compose(overrides, "plan"), as_json=True)
        return json.loads(capsys.readouterr().out)

    return planned


def test_the_shape_has_llamas_published_size(llama):
    assert llama.parameters == 1_235_814_400
    assert llama.cached_bytes_per_token == 16 * 2 * 8 * 64 * 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gpt_oss", "lfm2", "bloom"])
def test_a_footprint_agrees_with_the_running_model(pool, model, family):
    footprint, tokens = footprint_of(model(family)), 32
    role_on(pool, model(family), training=settings_of().actor)
    network, kept = pool.worker.models["actor"].engine.network, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        network(network.layout(Batch.of([[3]], [[[4] * tokens]]), pool.worker.world.torch_device))
    weights = {
        parameter.untyped_storage().data_ptr()
        for parameter in network.parameters()
        if type(parameter) is torch.nn.Parameter
    }
    sizes = {(storage := tensor.untyped_storage()).data_ptr(): storage.nbytes() for tensor in kept}
    assert footprint.parameters == sum(parameter.numel() for parameter in tiny.eager(model(family)).parameters())
    assert (footprint.is_packed, footprint.is_guess) == (network.path.packed, False)
    if family != "gpt_oss":  # its attention's scores are counted apart
        saved = sum(size for address, size in sizes.items() if address not in weights)
        assert footprint.saved_bytes_per_token * tokens == pytest.approx(saved, rel=0.1)


def test_auto_gives_up_speed_only_as_memory_shrinks(llama):
    settings = settings_of("recipe=sft", "reward.function=null", "data.rows_per_step=64")
    fits = [
        fit_pool(settings, {"actor": llama}, replace(ACCELERATOR, memory_bytes=gib * GIB), NATIVE, trains=True)
        for gib in (80, 48, 24, 16)
    ]
    assert [fit.fits for fit in fits] == [True, True, True, False]
    assert (fits[0].choices["actor"].budget_tokens, fits[0].choices["actor"].checkpointing) == (16384, False)
    assert [fit.offload for fit in fits[:3]] == [False, False, True]
    assert fits[1].choices["actor"].budget_tokens < 16384


def test_a_plan_that_fits_still_does_with_more_memory_and_keeps_what_was_set(llama):
    rng = random.Random(0)
    settings = settings_of("recipe=ppo", "critic.tokens_per_micro_batch=3000", "actor.activation_checkpointing=false")
    footprints = dict.fromkeys(["actor", "critic", "rollout"], llama)
    verdicts = set()
    for _ in range(40):
        ranks = rng.choice([1, 2, 8])
        hardware = replace(ACCELERATOR, memory_bytes=rng.randint(4, 60) * GIB, ranks=ranks, shards=ranks)
        fit = fit_pool(settings, footprints, hardware, NATIVE, trains=True)
        more = replace(hardware, memory_bytes=hardware.memory_bytes + rng.randint(1, 20) * GIB)
        verdicts.add(fit.fits)
        assert fit_pool(settings, footprints, more, NATIVE, trains=True).fits >= fit.fits
        assert fit.choices["critic"].budget_tokens == 3000 and not fit.choices["actor"].checkpointing
        assert fit.cache_bytes >= fit.sampler.sequence_bytes
    assert verdicts == {True, False}


def test_offload_is_not_chosen_for_a_host_without_room(llama):
    settings, footprints = settings_of("recipe=ppo"), dict.fromkeys(["actor", "critic", "rollout"], llama)
    hardware = replace(ACCELERATOR, memory_bytes=32 * GIB)
    assert fit_pool(settings, footprints, replace(hardware, host_bytes=64 * GIB), NATIVE, trains=True).fits
    cramped = fit_pool(settings, footprints, replace(hardware, host_bytes=31 * GIB), NATIVE, trains=True)
    assert not (cramped.fits or cramped.offload)


def test_offload_is_priced_by_the_bytes_that_each_update_moves(llama):
    def fit(*overrides):
        settings = settings_of("recipe=ppo", "data.rows_per_step=256", *overrides)
        footprints = dict.fromkeys(["actor", "critic", "rollout"], llama)
        return fit_pool(settings, footprints, replace(ACCELERATOR, memory_bytes=56 * GIB), NATIVE, trains=True)

    assert fit().offload and fit("actor.rows_per_update=8").fits and not fit("actor.rows_per_update=8").offload
    forced = fit("cluster.offload=true", "actor.rows_per_update=64", "actor.epochs_per_step=2")
    assert forced.copied_bytes == 2 * llama.parameters * (4 * 4 + 8 * 2 * 8)


@pytest.mark.parametrize("backend", [NATIVE, Backend("vllm", sleeps=True)], ids=["native", "vllm"])
def test_the_samplers_weights_have_a_host_copy_only_if_the_actor_does_not_send_them_all(llama, backend):
    def kept(actor):
        footprints = {"actor": actor, "rollout": llama}
        fit = fit_pool(settings_of("cluster.offload=true"), footprints, ACCELERATOR, backend, trains=True)
        return fit.drops_sampler_weights, fit.offloaded_bytes - fit.models["actor"].idle().total()

    assert kept(llama) == (True, 0)
    assert kept(replace(llama, trained=10**6)) == (False, 2 * llama.parameters)


@pytest.mark.parametrize("gib", [48, 24])
def test_the_1b_preset_fits(report, gib):
    found = report(*PRESET, f"cluster.device_memory_gib={gib}")
    assert found["fits"] and found["peak_gib_per_device"] < gib and found["device"] == "xpu"
    assert found["batch"]["tokens_per_step"] == 64 * 1024
    (pool,) = found["pools"]
    assert pool["roles"] == ["actor", "critic", "reference", "reward", "rollout"]
    assert pool["host_gib_per_node"]["checkpoint_staging"] == pytest.approx(2 * 12 * 1.2358e9 / GIB, rel=1e-3)


@pytest.mark.slow
def test_every_remedy_makes_it_fit():
    overrides = [*PRESET, "cluster.device_memory_gib=24", "cluster.offload=false"]
    forecaster = Forecaster(settings := compose(overrides, "plan"))
    remedies = forecaster.remedies()
    assert not forecaster.forecast(settings).fits
    assert remedies[0] == ["cluster.offload=auto"] and ["model.lora.rank=16"] in remedies
    for remedy in remedies:
        assert forecaster.forecast(compose([*overrides, *remedy], "plan")).fits, remedy


def test_a_remedy_may_be_a_pool_and_is_never_what_the_model_cannot_have(report, tmp_path):
    lora = [f"model.path={SHAPE}", "model.lora.rank=8", "cluster.offload=false", "cluster.device_memory_gib=7"]
    (remedy,) = [found for found in report(*lora)["would_fit_with"] if "cluster.pools.sampling.roles=rollout" in found]
    assert report(*lora, *remedy)["fits"]
    transformers.AutoConfig.for_model("mamba", num_hidden_layers=1, hidden_size=16).save_pretrained(tmp_path)
    assert not report(f"model.path={tmp_path}", "cluster.device_memory_gib=0.5")["fits"]


def test_the_cache_holds_a_sequence_and_grows_for_validation(llama):
    def fit(*overrides, trains=True):
        settings = settings_of("data.rows_per_step=1", *overrides)
        return fit_pool(
            settings, dict.fromkeys(["actor", "rollout"][not trains :], llama), ACCELERATOR, NATIVE, trains=trains
        )

    plain, validating = fit(), fit("data.val_share=0.1")
    assert plain.cache_bytes == 8 * plain.sampler.sequence_bytes
    assert validating.cache_bytes > 5 * plain.cache_bytes and validating.peak_bytes == plain.peak_bytes
    assert fit("data.val_share=0.1", trains=False).cache_bytes > 35 * GIB
    assert not fit("rollout.cache_gib=0.001").fits


def test_long_responses_share_the_cache_by_their_lengths(report, tmp_path, capsys):
    transformers.Qwen3Config(**QWEN3_8B, num_hidden_layers=36).save_pretrained(tmp_path)
    overrides = [
        f"model.path={tmp_path}",
        "model.lora.rank=16",
        "rollout.max_new_tokens=16384",
        "rollout.backend=native",
    ]
    overrides += ["data.rows_per_step=16", "cluster.device=cuda", "cluster.device_memory_gib=80"]
    found = report(*overrides)
    cache, limit = found["pools"][0]["cache"], found["batch"]["tokens_per_sequence"]
    assert found["fits"] and cache["tokens"] * 36 * 2 * 8 * 128 * 2 == pytest.approx(cache["gib"] * GIB, rel=0.02)
    assert cache["most_sequences"] == 128 and 10 < cache["sequences_at_the_limit"] == cache["tokens"] // limit < 32
    plan(compose(overrides, "plan"), as_json=False)
    text = " ".join(capsys.readouterr().out.split())
    assert f"holds {cache['tokens']:,} tokens" in text
    assert f"{cache['sequences_at_the_limit']} sequence(s) at the length limit. Up to 128 run" in text


def test_ranks_share_the_state_and_a_pool_has_only_its_roles(report, model):
    common = ["recipe=ppo", f"model.path={SHAPE}", f"critic.model.path={model('gpt2')}", "cluster.device_memory_gib=80"]
    found = report(*common, "cluster.nodes=2", "cluster.devices_per_node=4", "cluster.pools.sampling.roles=rollout")
    main, sampling = found["pools"]
    assert main["phases"]["actor update"]["actor"]["optimizer"] == pytest.approx(8 * 1.2358e9 / 8 / GIB, rel=1e-3)
    assert list(sampling["phases"]) == ["sampling"] and "sampling" not in main["phases"]
    assert found["batch"]["sequences_per_update_and_device"] == 32 // 8


def test_a_device_that_is_not_here_needs_its_size(report):
    with pytest.raises(InputError, match=r"cluster\.device_memory_gib"):
        report(f"model.path={SHAPE}", "cluster.device=npu")


@pytest.mark.slow
def test_the_command_needs_only_a_config_and_reports_what_does_not_fit(tmp_path):
    shutil.copytree(SHAPE, tmp_path / "shape")
    result = run_trainer("plan", "--json", "model.path=shape", "cluster.device_memory_gib=2", cwd=tmp_path)
    found = json.loads(result.stdout)
    assert (result.returncode, found["fits"]) == (0, False) and found["peak_gib_per_device"] > 2
    assert [path.name for path in tmp_path.iterdir()] == ["shape"]
