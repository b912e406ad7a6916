"""The parts of the hardware check. `hardware_parts.py PART DEVICE` runs one, and writes result.json where it runs."""

import faulthandler
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from xml.etree import ElementTree

import benchmark_plain
import torch
import transformers
from benchmark_model import QWEN_1_5B, save_random_model

import windlass
from engine.devices import Device
from engine.devices.host_limits import usable_cores
from engine.registry import find_device, known_devices, unusable_accelerators
from engine.training.shards import saved_weights
from framework.errors import InputError, brief
from framework.models.sources import quiet_transformers
from framework.planning.fitting import USABLE_SHARE, Fit
from framework.planning.memory import GIB
from framework.versions import versions
from trainer.commands.doctor import run_checks
from trainer.commands.forecast import Forecaster
from trainer.startup.compose import compose
from trainer.store.history import json_lines

ROOT = Path(__file__).resolve().parents[1]
Result = dict[str, Any]

_TOY = {"vocab_size": 26, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_REWARD = """import random
def share_of_a(solution_str, **_):
    return solution_str.count("a") / max(len(solution_str), 1)
def varied(**_):
    return random.random()
"""
_DEVICE_TESTS: tuple[str, ...] = ("devices", "kernels", "probe", "forward", "exactness", "memory")
_DEVICE_TESTS += ("sampler", "sampler_contract", "decoding", "blocks")


class Workload(NamedTuple):
    shape: dict[str, Any]
    rows: int
    tokens: int  # the length of a prompt, and of a response
    plain_micro_batch: int


def workload(device: Device) -> Workload:
    """Return the largest workload that the plain loop has the memory for or, on the CPU, the time for."""
    if not device.ray_resources:
        small = {"vocab_size": 32000, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
        return Workload(QWEN_1_5B | small | {"num_hidden_layers": 8}, 2, 64, 8)
    gib = device.free_bytes(1) / GIB
    layers, plain_micro_batch = (28, 8) if gib > 70 else (14, 4) if gib > 35 else (6, 2) if gib > 20 else (2, 1)
    return Workload(QWEN_1_5B | {"num_hidden_layers": layers}, 16, 512, plain_micro_batch)


def overrides_for(device: Device, prompts: list[str], reward: str) -> list[str]:
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    Path("reward.py").write_text(_REWARD)
    files = ["model.path=model", "data.train_files=rows.jsonl", f"reward.function=reward.py:{reward}"]
    return [*files, "cluster.launcher=inline", f"cluster.device={device.name}", "rollout.backend=native"]


def toy_overrides(device: Device, recipe: str) -> list[str]:
    save_random_model(Path("model"), _TOY)
    common = overrides_for(device, [letter * (1 + n) for n, letter in enumerate("bcdefghi")], "share_of_a")
    sizes = ["data.rows_per_step=4", "rollout.samples_per_prompt=16", "rollout.max_new_tokens=6"]
    return [f"recipe={recipe}", *common, *sizes, "actor.lr=3e-3", "critic.lr=1e-3"]


def workload_overrides(device: Device) -> list[str]:
    """Return the workload's overrides. Every text reaches its length limit, as `plan` assumes."""
    work = workload(device)
    prompts = [chr(ord("a") + row) * work.tokens for row in range(work.rows)]
    sizes = [f"data.rows_per_step={work.rows}", f"data.max_prompt_tokens={work.tokens}"]
    sizes += [f"rollout.max_new_tokens={work.tokens}", "algorithm.kl_loss_coef=0.001"]
    return [*overrides_for(device, prompts, "varied"), *sizes, "run.steps=2", "run.save_every=0"]


def planned(overrides: list[str]) -> Fit:
    settings = compose(overrides, "plan")
    return Forecaster(settings).forecast(settings).pools[0].fit


def machine(device: Device) -> Result:
    model, dtype = device.describe(0), "bf16" if device.has_bf16() else "fp32"
    commit = (
        shutil.which("git") and subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True).stdout
    )
    return {
        "ok": True,
        "summary": f"{model}, {dtype}, torch {torch.__version__}",
        "device": device.name,
        "model": model,
        "driver": device.driver(0),
        "dtype": dtype,
        "free_gib": round(device.free_bytes(1) / GIB, 1),
        "cores": usable_cores(),
        "versions": versions(),
        "commit": commit.decode().strip() if commit else None,
        "variables": dict(device.environment),
        "fallbacks": unusable_accelerators(known_devices()),
    }


def doctor(device: Device) -> Result:
    checks = list(run_checks(compose(["cluster.launcher=inline", f"cluster.device={device.name}"], "doctor")))
    failed = [f"{check.name}: {check.detail}" for check in checks if not check.ok]
    return {
        "ok": not failed,
        "summary": "; ".join(failed) or f"{len(checks)} checks passed",
        "checks": list(map(asdict, checks)),
        "fallbacks": [text for text in failed if _is_fallback(text)],
    }


def tests(device: Device) -> Result:
    files = [file for name in _DEVICE_TESTS for file in (ROOT / "tests").rglob(f"test_{name}.py")]
    options = ["--device-only", f"--device={device.name}", "-m", "not slow and not vllm", "--junitxml=tests.xml"]
    options += ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp=tmp", "-o", "junit_logging=no"]
    options += [f"--numprocesses={min(max(usable_cores() // 3, 2), 4)}"] if find_spec("xdist") else []
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *files]).returncode
    if not Path("tests.xml").exists():
        raise InputError("The device tests need pytest.")
    cases = list(ElementTree.parse("tests.xml").iter("testcase"))
    faults = ((case, fault) for case in cases for fault in case if fault.tag in ("failure", "error"))
    failed = {case.attrib["name"]: (fault.text or "")[-1500:] for case, fault in faults}
    skipped = sum(case.find("skipped") is not None for case in cases)
    summary = f"{len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped"
    return {"ok": status == 0, "summary": summary, "failed": failed}


def learning(recipe: str, device: Device) -> Result:
    run = windlass.train([*toy_overrides(device, recipe), "run.steps=20", "run.dir=run"])
    steps = list(json_lines(run / "metrics.jsonl"))
    before, after = (fmean(step["critic/score/mean"] for step in part) for part in (steps[:2], steps[-2:]))
    difference = max(step["training/rollout_log_probs_diff_mean"] for step in steps)
    return {
        "ok": after > before + 0.3 and difference < 0.1,
        "summary": f"the reward went from {before:.2f} to {after:.2f}; sampler and actor differ by {difference:.1g}",
        "rewards": [round(step["critic/score/mean"], 3) for step in steps],
    }


def resume(device: Device) -> Result:
    """Redo a run's last step from its checkpoint, with offload, and compare the weights.

    The comparison has a tolerance, since a device's sums differ in their last bits.
    """
    overrides = [*toy_overrides(device, "ppo"), "run.steps=3", "run.save_every=1"]
    whole = windlass.train([*overrides, "run.dir=whole"])
    shutil.copytree(whole, "resumed", ignore=shutil.ignore_patterns("step_3", "model", "exported_step"))
    resumed = windlass.train([*overrides, "run.dir=resumed", "cluster.offload=true"])

    def weights(run: Path, step: int) -> torch.Tensor:
        folders = (run / "checkpoints" / f"step_{step}" / role for role in ("actor", "critic"))
        return torch.cat([weight.flatten() for folder in folders for _, weight in sorted(saved_weights(folder, ""))])

    expected = weights(whole, 3)
    error = float((weights(resumed, 3) - expected).norm() / (expected - weights(whole, 2)).norm())
    return {"ok": error < 0.05, "summary": f"the redone step differs by {error:.1g} of its size", "difference": error}


def plan(device: Device) -> Result:
    """Compare the predicted peak memory with a real run's. It may be too low by the tenth that a plan keeps free."""
    shape, overrides = workload(device).shape, workload_overrides(device)
    save_random_model(Path("model"), shape, device.name)
    device.empty_cache()
    fit = planned(overrides)
    steps = list(json_lines(windlass.train([*overrides, *fit.settings(), "run.dir=run"]) / "metrics.jsonl"))
    # An accelerator's measured peak is that of its tensors alone.
    predicted = (fit.peak_bytes - fit.hardware.runtime_bytes * (not fit.hardware.is_host)) / GIB
    measured = steps[-1]["perf/max_memory_allocated_gb"]
    return {
        "ok": measured <= predicted / USABLE_SHARE,
        "summary": f"{predicted:.2f} GiB predicted, {measured:.2f} measured",
        "predicted_gib": predicted,
        "measured_gib": measured,
        "shape": shape,
        "settings": fit.settings(),
        "last_step": {name: value for name, value in steps[-1].items() if name.startswith(("timing_s/", "perf/"))},
    }


def benchmark(device: Device) -> Result:
    work = workload(device)
    transformers.Qwen2Config(**work.shape, dtype="bfloat16").save_pretrained("model")
    budget = planned([*workload_overrides(device), "cluster.offload=false"]).choices["actor"].budget_tokens
    options = {"device": device.name, "shape": json.dumps(work.shape), "rows": work.rows, "steps": 1}
    options |= {"prompt-tokens": work.tokens, "new-tokens": work.tokens, "plain-micro-batch": work.plain_micro_batch}
    options |= {"tokens-per-micro-batch": budget}
    figures = benchmark_plain.main("model", [f"--{name}={value}" for name, value in options.items()])
    summary = (
        f"{figures['times_as_fast']:.1f} times the plain loop, {figures['update_tflops']:.3g} TFLOP/s in the update"
    )
    return {"ok": True, "summary": summary, "options": options} | figures


PARTS: dict[str, Callable[[Device], Result]] = {
    **{part.__name__: part for part in (machine, doctor, tests, resume, plan, benchmark)},
    **{recipe: partial(learning, recipe) for recipe in ("grpo", "ppo")},
}


def _is_fallback(text: str) -> bool:
    """Return whether a log message reports a fallback. All of the probe's notes contain ", because "."""
    return ", because " in text or "out of memory" in text.lower()


class Notes(logging.Handler):
    """Writes each fallback and warning down at once, since the part may still crash or hang."""

    def __init__(self) -> None:
        super().__init__()
        self.noted: dict[str, list[str]] = {"fallbacks": [], "warnings": []}

    def emit(self, record: logging.LogRecord) -> None:
        if _is_fallback(text := record.getMessage()) or (
            record.levelno >= logging.WARNING and text not in self.noted["warnings"]
        ):
            self.noted["fallbacks" if _is_fallback(text) else "warnings"].append(text)
            self.write({})

    def write(self, result: Result) -> None:
        Path("result.partial").write_text(json.dumps(self.noted | result))
        os.replace("result.partial", "result.json")


def main(part: str, device_name: str) -> None:
    faulthandler.register(signal.SIGUSR1)
    quiet_transformers()
    began, log = time.monotonic(), logging.getLogger("windlass")
    log.addHandler(notes := Notes())
    log.setLevel(logging.INFO)
    try:
        if not (device := find_device(device_name)).count():
            raise InputError(f"torch finds no {device.name} device. {device.why_absent() or ''}")
        result = PARTS[part](device)
    except Exception as error:  # any error is this part's result
        traceback.print_exc()
        result = {"ok": False, "error": brief(error)}
    notes.write(result | {"seconds": round(time.monotonic() - began, 1)})


if __name__ == "__main__":
    main(*sys.argv[1:])
