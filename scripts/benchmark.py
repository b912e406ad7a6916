"""Time GRPO steps of Windlass and of tuned TRL, one after the other. docs/performance.md has the method."""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import benchmark_workload as workload
import psutil
from benchmark_process import HERE, run_python, timed_steps

from engine.registry import find_device
from framework.errors import InputError
from framework.sources import find_model

# Without these, page faults on fresh tensors cost TRL a third of its time on a CPU.
TRL_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def measure(name: str, arguments: list[object], folder: Path, environment: dict[str, str]) -> float:
    """Milliseconds per response token of one side, which writes `folder/metrics.jsonl`. Its first step warms up."""
    peak_gib = run_python(arguments, folder, environment).peak_gib
    steps = timed_steps(folder)
    step_s = [step["timing_s/step"] for step in steps]
    tokens = sum(step["response_length/mean"] for step in steps) * workload.ROWS_PER_STEP * workload.SAMPLES_PER_PROMPT
    ms_per_token = 1000 * sum(step_s) / tokens
    print(
        f"{name:<28}{ms_per_token:7.2f} ms per response token, {tokens:.0f} tokens, "
        f"steps of {', '.join(f'{s:.1f}' for s in step_s)} s, peak host memory {peak_gib:.1f} GiB",
        flush=True,
    )
    return ms_per_token


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="measured steps, after one to warm up")
    parser.add_argument("--dtype", choices=["auto", "bf16", "fp32"], default="auto", help="of both sides' computation")
    parser.add_argument("--launcher", choices=["ray", "inline"], default="ray")
    parser.add_argument(
        "--trl-micro-batches",
        type=int,
        nargs="*",
        choices=[1, 2, 4, 8, 16, 32],
        default=[4, 8, 16],
        help="sizes to try, in sequences; the fastest is the baseline; give none to time Windlass alone",
    )
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps has to be at least 1")
    if arguments.trl_micro_batches and find_spec("trl") is None:
        parser.error("TRL is not installed. Run scripts/setup.sh benchmark")
    return arguments


def main(scratch: Path) -> None:
    arguments = parse_arguments()
    device = find_device("auto")
    dtype = arguments.dtype if arguments.dtype != "auto" else "bf16" if device.has_bf16() else "fp32"
    lines = Path(arguments.gsm8k).read_text().splitlines()[: workload.ROWS_PER_STEP * (arguments.steps + 1)]
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": json.loads(line)["question"]}) + "\n" for line in lines))
    model = find_model("model", workload.MODEL).folder
    print(f"{device.name}, {psutil.cpu_count()} cores, {dtype}, torch {version('torch')}", flush=True)

    overrides = {
        "model.path": model,
        "model.dtype": dtype,
        "data.train_files": rows,
        "data.rows_per_step": workload.ROWS_PER_STEP,
        "data.shuffle": "false",
        "rollout.samples_per_prompt": workload.SAMPLES_PER_PROMPT,
        "rollout.max_new_tokens": workload.MAX_NEW_TOKENS,
        "reward.function": f"{workload.__file__}:reward",
        "algorithm.kl_loss_coef": workload.KL_LOSS_COEF,
        "actor.lr": workload.LR,
        "cluster.launcher": arguments.launcher,
        "cluster.devices_per_node": 1,
        "run.dir": scratch / "windlass",
    }
    ours = measure("Windlass", ["-m", "trainer", *(f"{k}={v}" for k, v in overrides.items())], scratch / "windlass", {})
    theirs = []
    for size in arguments.trl_micro_batches:
        folder = scratch / f"trl_{size}"
        command = [HERE / "benchmark_trl.py", model, rows, folder, dtype, device.name, size]
        theirs.append(measure(f"TRL {version('trl')}, {size} at a time", command, folder, TRL_ENVIRONMENT))
    if theirs:
        print(f"Windlass is {min(theirs) / ours:.2f} times as fast as the best TRL.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        try:
            main(Path(name))
        except InputError as error:
            sys.exit(f"Error: {error}")
