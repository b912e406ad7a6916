"""Device records, claims on devices, and what the engine asks of a device."""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import tiny
import torch
from harness import ROOT, recipe_on, settings_of, tiny_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import windlass
from engine import registry, selftest
from engine.attention.interface import visible
from engine.devices import CPU, XPU
from engine.sampler.tokens import choose
from framework.errors import InputError
from workers.inline import InlinePool
from workers.pool import broadcast
from workers.process import claims

pytestmark = pytest.mark.long


def test_each_device_has_a_process_group_that_torch_reads_for_it_and_for_the_host_and_an_engine():
    for device in registry.known_devices():
        backends = torch.distributed.BackendConfig(device.process_group).get_device_backend_map()
        assert set(backends) == {"cpu", device.name} and torch.distributed.is_backend_available(backends["cpu"])
        if expected := torch.distributed.Backend.default_device_backend_map.get(device.name):
            assert backends[device.name] == expected
        assert registry.find_device(device.name) is device
        assert callable(registry.find_engine("fsdp2", device))
    with pytest.raises(InputError, match="Did you mean cuda"):
        registry.find_device("cdua")


def test_every_record_can_be_sent_to_a_worker():
    from ray import cloudpickle

    for device in registry.known_devices():
        assert pickle.loads(cloudpickle.dumps(device)).count() == device.count()


def test_only_the_device_records_name_a_vendor():
    vendor = re.compile(r"torch\.(cuda|xpu|npu)\b|[\"'](nccl|xccl|hccl|gloo)[\"']")
    files = [file for name in ("trainer", "workers", "engine", "framework") for file in (ROOT / name).rglob("*.py")]
    assert {file.parent for file in files if vendor.search(file.read_text())} == {ROOT / "engine" / "devices"}


def test_claims_give_no_device_out_twice(monkeypatch):
    monkeypatch.setattr(claims, "_PATIENCE_S", 0.1)
    three = replace(XPU, count=lambda: 3, uuid=CPU.uuid)
    held = [claims.Claim(three, preferred=1) for _ in range(2)]
    assert [claim.index for claim in held] == [1, 2]

    monkeypatch.setenv("ZE_AFFINITY_MASK", "2,0")  # another run, which has other numbers for the same devices
    masked = replace(three, count=lambda: 2)
    held.append(claims.Claim(masked, preferred=0))
    assert held[-1].index == 1
    with pytest.raises(InputError, match="It has 2, and other Windlass workers hold them all"):
        claims.Claim(masked, preferred=0)
    held.append(claims.Claim(replace(masked, uuid=lambda index: "in another container"), preferred=0))
    held.pop(1).release()
    held.append(claims.Claim(masked, preferred=1))
    assert held[-1].index == 0
    for claim in held:
        claim.release()


class DeviceLimits(TorchFunctionMode):
    """Notes fp64, which some XPUs lack."""

    def __init__(self):
        super().__init__()
        self.faults = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.faults.append(f"fp64 in {function}")
        return result


def fp64_in_a_step(pool, folder, tmp_path, monkeypatch):
    """The driver may use fp64, so only the workers' calls are watched."""
    limits, call, receive = DeviceLimits(), pool.map, pool.receive

    def watched(function, *arguments, **options):
        with limits:
            return function(*arguments, **options)

    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "a longer one"}])
    with recipe_on(pool, tiny_run(folder, rows, "recipe=ppo", "algorithm.kl_loss_coef=0.1")) as (recipe, _, _):
        monkeypatch.setattr(pool, "map", partial(watched, call))
        monkeypatch.setattr(pool, "receive", partial(watched, receive))
        recipe.step(1, [0, 1])
    return limits.faults


@pytest.mark.parametrize("as_on_xpu", [False, True])
def test_workers_use_no_fp64_and_no_empty_mask_row(pool, model, tmp_path, monkeypatch, as_on_xpu):
    masks, paths = [], ("attention", "decodes_by_prompt", "pack_linear") if as_on_xpu else ()
    pool.worker.world.device = replace(pool.device, **{path: getattr(XPU, path) for path in paths})

    def spy(*arguments):
        masks.append(visible(*arguments))
        return masks[-1]

    for module in ("engine.attention.interface", "engine.sampler.native.tiers"):
        monkeypatch.setattr(f"{module}.visible", spy)
    assert fp64_in_a_step(pool, model("qwen3"), tmp_path, monkeypatch) == []
    assert masks and all(mask.any(-1).all() for mask in masks)


def test_fp64_in_the_sampler_or_in_the_update_is_noticed(pool, model, tmp_path, monkeypatch):
    def with_fp64(function, factory):
        def changed(*arguments, **options):
            factory(1, dtype=torch.float64)
            return function(*arguments, **options)

        return changed

    monkeypatch.setattr("engine.sampler.tokens.choose", with_fp64(choose, torch.hann_window))
    monkeypatch.setattr(torch.Tensor, "backward", with_fp64(torch.Tensor.backward, torch.eye))
    faults = " ".join(fp64_in_a_step(pool, model("qwen3"), tmp_path, monkeypatch))
    assert "hann_window" in faults and "eye" in faults


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_doctors_checks_pass_on_the_device(ranks, dtype, require_flash):
    if dtype == "bf16":
        require_flash(ranks.device.name)
    training, limit = settings_of().actor, {"fp32": 1e-3, "bf16": 3e-2}[dtype]
    assert broadcast(ranks, lambda worker: selftest.wrong_collectives(worker.world, dtype)) == [[]] * ranks.size
    assert max(broadcast(ranks, lambda worker: selftest.attention_error(worker.world, dtype))) < limit
    results = broadcast(ranks, lambda worker: selftest.update_error(worker.world, dtype, training))
    for error, notes in results + broadcast(ranks, lambda worker: selftest.sampling_error(worker.world, dtype)):
        assert error < limit
        assert notes == []


@pytest.mark.slow
def test_the_doctor_measures_attentions_memory(pool, monkeypatch):
    monkeypatch.setattr(selftest, "LONG_TOKENS", 4096)
    pool.worker.world.device = replace(pool.device, attention="padded")
    peak, scores = selftest.long_attention_bytes(pool.worker.world, "auto")
    assert peak < scores
    monkeypatch.setattr("engine.attention.interface.has_fused_kernel", lambda *_: True)
    with sdpa_kernel(SDPBackend.MATH):
        assert selftest.long_attention_bytes(pool.worker.world, "auto")[0] > scores
    pool.device.empty_cache()


def test_a_cpu_whose_onednn_lacks_bf16_multiplies_unpacked():
    code = (
        "import torch; from engine.devices import CPU\n"
        "weight, bias = torch.arange(6).view(2, 3).bfloat16(), torch.ones(2).bfloat16()\n"
        "print(CPU.pack_linear(weight, bias)(torch.ones(1, 3).bfloat16()).tolist())"
    )
    old_cpu = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([sys.executable, "-c", code], env=old_cpu, capture_output=True, text=True)
    assert result.stdout == "[[4.0, 13.0]]\n", result.stderr


def test_a_torch_without_onednn_multiplies_unpacked(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert CPU.pack_linear(torch.arange(6.0).view(2, 3), None)(torch.ones(1, 3)).tolist() == [[3, 12]]


@pytest.mark.parametrize(
    ("dtype", "has_bf16", "warns"), [("bf16", False, True), ("bf16", True, False), ("auto", False, False)]
)
def test_emulated_bf16_is_warned_of(model, tmp_path, monkeypatch, capsys, dtype, has_bf16, warns):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
    overrides = ["cluster.launcher=inline", "cluster.device=cpu", f"model.dtype={dtype}", "run.steps=1"]
    windlass.train(tiny_run(model(), rows, *overrides, f"run.dir={tmp_path}/run"))
    assert ("Warning: model.dtype=bf16" in capsys.readouterr().out) == warns


@pytest.mark.slow
def test_an_unusable_accelerator_is_refused_if_named_and_else_warned_of(model, tmp_path, monkeypatch, capsys):
    stranded = replace(XPU, count=lambda: 0, why_absent=lambda: "It needs driver 580.")
    monkeypatch.setattr(registry, "_DEVICES", {"cpu": CPU, "xpu": stranded})
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one"}])
    overrides = tiny_run(model(), rows, "cluster.launcher=inline", f"run.dir={tmp_path}/run")
    with pytest.raises(InputError, match="It needs driver 580"):
        windlass.train([*overrides, "cluster.device=xpu"])
    windlass.train(overrides)
    assert "Warning: The run uses the CPU. It needs driver 580." in capsys.readouterr().out


def test_the_doctor_finds_attention_that_ignores_the_prompt(pool, monkeypatch):
    monkeypatch.setattr("engine.attention.interface.causal_lower_right", lambda queries, keys: None)
    monkeypatch.setattr(
        "engine.attention.interface.has_fused_kernel", lambda *_: True
    )  # in fp32, accelerators have none
    assert selftest.attention_error(pool.worker.world, "fp32") > 0.1
    assert "plain attention" in selftest.update_error(pool.worker.world, "fp32", settings_of().actor)[1][0]


@pytest.mark.parametrize("key", [None, "optimize_device_cache", "optimize_cuda_cache", "optimize_xpu_cache"])
@pytest.mark.slow
def test_the_cache_is_freed_after_each_phase(model, tmp_path, monkeypatch, capsys, device, key):
    record, events = windlass.find_device(device), []
    phases = ["advance", "infer", "update", "load_sampler_from"]

    def noting(call):
        def noted(pool, *arguments, **options):
            method = next(argument for argument in arguments if callable(argument))
            if method.__name__ in phases and not (method.__name__ == "advance" and not arguments[2][0]):
                events.append(method.__name__)  # sampling is one phase, however many calls it takes
            return call(pool, *arguments, **options)

        return noted

    freeing = replace(record, empty_cache=lambda: events.append("freed") or record.empty_cache())
    monkeypatch.setitem(registry._DEVICES, device, freeing)
    for name in ("map", "send"):
        monkeypatch.setattr(InlinePool, name, noting(getattr(InlinePool, name)))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}])
    overrides = [
        "cluster.launcher=inline",
        f"cluster.device={device}",
        f"run.dir={tmp_path}/run",
        "algorithm.kl_loss_coef=0.1",
        "run.steps=2",
    ]
    windlass.train(tiny_run(model(), rows, *overrides, *([f"cluster.{key}=true"] if key else [])))
    calls = [event for event in events if event != "freed"]
    assert set(calls) == set(phases)
    assert events == ([event for call in calls for event in (call, "freed")] if key else calls)
    assert (f"Warning: cluster.{key} is deprecated" in capsys.readouterr().out) == (
        key not in (None, "optimize_device_cache")
    )


def test_spellings_of_the_cache_setting_have_to_agree():
    agreeing = settings_of("cluster.optimize_device_cache=true", "cluster.optimize_xpu_cache=true")
    assert agreeing.cluster.optimize_device_cache is True
    with pytest.raises(InputError, match=r"optimize_device_cache=false and cluster\.optimize_cuda_cache=true"):
        settings_of("cluster.optimize_device_cache=false", "cluster.optimize_cuda_cache=true")


@pytest.mark.parametrize(
    ("version", "code", "note"),
    [
        ("{torch}", "", "is loaded"),
        ("{torch}", "raise OSError('no libsycl')", "goes on without it. OSError: no libsycl"),
        ("2.1.40+xpu", "raise SystemExit(127)", "2.1.40+xpu does not match torch"),
    ],
)
def test_ipex_is_imported_only_if_it_matches(tmp_path, monkeypatch, version, code, note):
    version = version.format(torch=".".join(torch.__version__.split(".")[:2]) + ".10+xpu")
    (tmp_path / "intel_extension_for_pytorch.py").write_text(code)
    (info := tmp_path / f"intel_extension_for_pytorch-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: intel_extension_for_pytorch\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert note in XPU.load_extensions()
    assert bool(sys.modules.pop("intel_extension_for_pytorch", None)) == (note == "is loaded")


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ([], ""),
        (["8086"], "xpu"),
        (["8086", "10de"], ""),
        (["10de", "8086"], ""),
        (["1a03", "8086"], "xpu"),
        (["1002"], ""),
    ],
)
def test_the_set_up_picks_the_xpu_build_for_an_intel_gpu(tmp_path, cards, build):
    for number, (vendor, kind) in enumerate([("8086", "0x020000"), *((card, "0x038000") for card in cards)]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "vendor").write_text(f"0x{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")
    (folder := tmp_path / "0000:00:02.0").mkdir()  # integrated graphics
    (folder / "vendor").write_text("0x8086\n")
    (folder / "class").write_text("0x030000\n")
    index = subprocess.check_output(
        [ROOT / "scripts/torch_index.sh", tmp_path], text=True, env=os.environ | {"WINDLASS_TORCH": ""}
    )
    assert index.strip().rpartition("/")[2] == build


def test_the_real_ipex_loads_beside_its_torch():
    if find_spec("intel_extension_for_pytorch") is None or not torch.__version__.startswith("2.8."):
        pytest.skip("needs the ipex extra and torch 2.8, as in scripts/test_oldest.sh")
    script = "from engine.devices import XPU; print(XPU.load_extensions())"  # it changes torch, so not in this process
    assert "is loaded" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.slow
def test_the_stand_in_refuses_every_reduction_but_sum():
    """The cluster tests run PPO on it, so they fail if a step reduces in another way. FSDP2's default would."""
    script = """if True:
        import pytest, stand_in, torch, torch.distributed as dist
        dist.init_process_group("cpu:strict", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(2))
        for op in (dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.MIN):
            with pytest.raises(RuntimeError, match="refuses"):
                dist.all_reduce(torch.ones(2), op)
            with pytest.raises(RuntimeError, match="refuses"):
                dist.reduce_scatter_tensor(torch.ones(2), torch.ones(2), op)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests/cluster", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
