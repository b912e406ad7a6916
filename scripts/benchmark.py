"""Time Windlass and its peers on the same work, one after the other. docs/performance.md has the method."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import benchmark_workload as workload
import psutil
import transformers
from benchmark_process import HERE, Cost, run_python, timed_steps
from benchmark_workload import WORKLOADS, Workload

from engine.registry import find_device
from framework.errors import InputError
from framework.models.sources import find_model, quiet_transformers
from trainer.startup.compose import compose
from trainer.startup.inputs import read_inputs

# Without these, page faults on fresh tensors cost TRL a third of its time on a CPU.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
VLLM = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
VLLM |= {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}  # otherwise vLLM leaves a core idle
LAST_TRL_WITH_PPO = "1.12.0"
VARIANTS = {
    "grpo": ["4", "8"],
    "grpo-long": ["1", "2"],
    "ppo": ["4", "8"],
    "sft": ["1", "2", "packed"],
    "sampling": ["eager", "compiled"],
}
PARTS = [*VARIANTS, "memory", "growth"]


@dataclass(frozen=True)
class Side:
    steps: list[dict[str, Any]]
    cost: Cost

    def ms_per_token(self, phase: str = "step") -> float:
        return 1000 * sum(step[f"timing_s/{phase}"] for step in self.steps) / sum(step["tokens"] for step in self.steps)

    def spread(self, phase: str = "step") -> tuple[float, float]:
        rates = [1000 * step[f"timing_s/{phase}"] / step["tokens"] for step in self.steps]
        return min(rates), max(rates)

    def step_s(self) -> float:
        return sum(step["timing_s/step"] for step in self.steps) / len(self.steps)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch, self._steps = arguments, scratch, arguments.steps + 1
        self._device, self._model = find_device("auto"), find_model("model", workload.MODEL).folder
        self._dtype = arguments.dtype or ("bf16" if self._device.has_bf16() else "fp32")
        self._ours: dict[tuple[Workload, tuple[str, ...]], Side] = {}
        versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "ray"))
        print(f"{self._device.describe(0)}, {psutil.cpu_count()} cores, {self._dtype}, {versions}", flush=True)

    def against_trl(self, name: str) -> None:
        ours, environment, release = self.windlass(name, WORKLOADS[name]), TUNED, version("trl")
        if name == "ppo":
            release, folder = LAST_TRL_WITH_PPO, HERE.parent / f".venv-trl-{LAST_TRL_WITH_PPO}"
            if not folder.exists():
                _run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, f"trl=={release}")
            environment = environment | {"PYTHONPATH": str(folder)}
        theirs = [self._trl(name, variant, release, environment) for variant in self._variants(name)]
        _ratio(name, ours, "step", theirs, "tuned TRL")

    def sampling(self) -> None:
        ours, theirs = self.windlass("grpo", WORKLOADS["grpo"]), []
        _run(HERE / "test_vllm.sh", "--install-only")
        for variant in self._variants("sampling"):
            folder, rows = self._scratch / f"vllm_{variant}", self._rows(WORKLOADS["grpo"])
            command = [HERE / "benchmark_vllm.py", variant, self._model, rows, folder, self._dtype]
            cost = run_python(command, folder, TUNED | VLLM, python=HERE.parent / ".venv-vllm" / "bin" / "python")
            theirs.append(_shown(f"sampling: vLLM, {variant}", Side(timed_steps(folder), cost)))
        _ratio("sampling", ours, "gen", theirs, "vLLM")

    def memory(self) -> None:
        """Compare peak memory and speed with TRL's defaults.

        TRL checkpoints its activations by default, which Windlass does only when it has to.
        """
        theirs = self._trl("grpo", "defaults", version("trl"), {})
        for name, *changes in (["grpo"], ["checkpointed", "actor.activation_checkpointing=true"]):
            ours = self.windlass(name, WORKLOADS["grpo"], *changes)
            print(
                f"=> {name}: {ours.cost.peak_gib / theirs.cost.peak_gib:.2f} of the memory of TRL as installed, "
                f"and {theirs.ms_per_token() / ours.ms_per_token():.2f} times as fast",
                flush=True,
            )

    def growth(self) -> None:
        work = WORKLOADS["grpo"]
        base = self.windlass("grpo", work)
        for label, larger in (
            ("10 times the rows", work._replace(rows=10 * work.rows)),
            ("4 times the length limit", work._replace(new_tokens=4 * work.new_tokens)),
        ):
            side = self.windlass(label, larger)
            print(
                f"=> {label}: {side.step_s() / base.step_s():.2f} times the time, "
                f"{side.ms_per_token() / base.ms_per_token():.2f} times per token, "
                f"{side.cost.peak_gib / base.cost.peak_gib:.2f} times the memory",
                flush=True,
            )

    def windlass(self, name: str, work: Workload, *changes: str) -> Side:
        if (work, changes) not in self._ours:
            folder = self._scratch / f"windlass_{len(self._ours)}"
            cost = run_python(["-m", "trainer", *self._settings(work), *changes, f"run.dir={folder}"], folder)
            steps = timed_steps(folder)
            for step in steps:
                step["tokens"] = step.get("train/tokens") or step["response_length/mean"] * step["perf/samples"]
            side = self._ours[work, changes] = _shown(f"{name}: Windlass", Side(steps, cost))
            phases = [key[len("timing_s/") :] for key in steps[0] if key.startswith("timing_s/")]
            shares = {phase: side.ms_per_token(phase) / side.ms_per_token() for phase in phases if phase != "step"}
            outside = 1 - sum(step["perf/device_s"] for step in steps) / len(steps) / side.step_s()
            print("   " + ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items() if share >= 0.005))
            print(f"=> {name}: driver, Ray, rewards and weight transfer take {outside:.1%} of the step", flush=True)
        return self._ours[work, changes]

    def _trl(self, name: str, variant: str, release: str, environment: Mapping[str, str]) -> Side:
        work, folder = WORKLOADS[name], self._scratch / f"trl_{name}_{variant}"
        rows = self._tokenised(work) if work.recipe == "sft" else self._rows(work)
        command = [name, variant, self._model, rows, folder, self._dtype, self._device.name, self._steps]
        cost = run_python([HERE / "benchmark_trl.py", *command], folder, environment)
        return _shown(f"{name}: TRL {release}, {variant}", Side(timed_steps(folder), cost))

    def _variants(self, name: str) -> list[str]:
        return dict(self._arguments.variants).get(name, VARIANTS[name])

    def _settings(self, work: Workload) -> list[str]:
        settings = {"recipe": work.recipe, "model.path": self._model, "model.dtype": self._dtype}
        settings |= {"data.train_files": self._rows(work), "data.rows_per_step": work.rows, "data.shuffle": "false"}
        settings |= {"actor.lr": workload.LR, "run.save_every": 0}
        settings |= {"cluster.launcher": self._arguments.launcher, "cluster.devices_per_node": 1}
        if work.recipe != "sft":
            settings |= {"rollout.samples_per_prompt": work.samples, "rollout.max_new_tokens": work.new_tokens}
        if work.recipe == "grpo":
            settings["reward.function"] = f"{workload.__file__}:reward"
            settings["algorithm.kl_loss_coef"] = workload.KL_LOSS_COEF
        if work.recipe == "ppo":
            settings["reward.model.path"] = self._reward_model()
            settings["algorithm.kl_reward_coef"] = workload.KL_REWARD_COEF
        return [f"{key}={value}" for key, value in settings.items()]

    def _reward_model(self) -> Path:
        """Save the policy with a random score head as a reward model, and return its folder."""
        if not (folder := self._scratch / "reward_model").exists():
            transformers.set_seed(0)
            loader = transformers.AutoModelForSequenceClassification
            loader.from_pretrained(self._model, num_labels=1).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(self._model).save_pretrained(folder)
        return folder

    def _rows(self, work: Workload) -> Path:
        source = self._arguments.conversations if work.recipe == "sft" else self._arguments.gsm8k
        rows = [json.loads(line) for line in source.read_text().splitlines()]
        if work.recipe != "sft":
            examples = rows[len(rows) - work.solved_examples :]
            solved = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
            rows = [{"prompt": [{"role": "user", "content": solved + row["question"]}]} for row in rows]
        return self._written("rows", rows[: work.rows * self._steps])

    def _tokenised(self, work: Workload) -> Path:
        """Write our token ids and masks for TRL, since the model's chat template does not mark assistant tokens."""
        rows = []
        for (example,) in read_inputs(compose(self._settings(work))).train:
            prompt, response, trained = example.prompt_ids.tolist(), example.responses[0], example.trained[0]
            masks = [0] * len(prompt) + trained.astype(int).tolist()
            rows.append({"input_ids": prompt + response.tolist(), "assistant_masks": masks})
        return self._written("tokens", rows)

    def _written(self, name: str, rows: list[Any]) -> Path:
        (file := self._scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file


def _run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True)


def _shown(label: str, side: Side) -> Side:
    print(
        f"{label:<38}{side.ms_per_token():6.2f} ms per token ({'{:.2f} to {:.2f}'.format(*side.spread())}), "
        f"{side.step_s():.1f} s per step, {side.cost.peak_gib:.2f} GiB ({side.cost.resident_gib:.2f} resident)",
        flush=True,
    )
    return side


def _ratio(name: str, ours: Side, phase: str, theirs: Sequence[Side], peer: str) -> None:
    """Print the speed-up over the peer's fastest variant.

    Its range pairs each side's slowest step with the other's fastest.
    """
    if theirs:
        best = min(theirs, key=Side.ms_per_token)
        (our_low, our_high), (low, high) = ours.spread(phase), best.spread()
        ratio = best.ms_per_token() / ours.ms_per_token(phase)
        print(
            f"=> {name}: {ratio:.2f} times as fast as {peer} ({low / our_high:.2f} to {high / our_low:.2f})", flush=True
        )


def _part_and_variants(text: str) -> tuple[str, list[str]]:
    part, _, variants = text.partition("=")
    if part not in VARIANTS:
        raise argparse.ArgumentTypeError(f"{part!r} is none of {', '.join(VARIANTS)}")
    return part, variants.split(",") if variants else []


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("conversations", type=Path, nargs="?", help="for sft: JSON Lines with `messages`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=3, help="measured steps, after one to warm up")
    parser.add_argument(
        "--dtype", choices=["bf16", "fp32"], help="both sides' dtype; default: bf16 where the device has it"
    )
    parser.add_argument("--launcher", choices=["ray", "inline"], default="ray")
    defaults = " ".join(f"{part}={','.join(variants)}" for part, variants in VARIANTS.items())
    about = f"the peer's variants, of which the fastest counts; PART= leaves the peer out. Default: {defaults}"
    parser.add_argument("--variants", nargs="+", type=_part_and_variants, default=[], metavar="PART=A,B", help=about)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps has to be at least 1")
    if "sft" in arguments.parts and arguments.conversations is None:
        parser.error("sft needs a file of conversations. Give one, or leave sft out with --parts")
    for file in filter(None, (arguments.gsm8k, arguments.conversations)):
        if not file.is_file():
            parser.error(f"there is no file {file}")
    if find_spec("trl") is None:
        parser.error("TRL is not installed. Run scripts/setup.sh benchmark")
    return arguments


def main(scratch: Path) -> None:
    quiet_transformers()
    benchmark = Benchmark(arguments := parse_arguments(), scratch)
    for part in arguments.parts:
        if part in WORKLOADS:
            benchmark.against_trl(part)
        else:
            getattr(benchmark, part)()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        try:
            main(Path(name))
        except InputError as error:
            sys.exit(f"Error: {error}")
