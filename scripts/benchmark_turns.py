"""Measure how well sampling overlaps with slow tools. docs/performance.md has the method."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmark_process import run_python, timed_steps

ENVIRONMENT = """import pathlib, random, time
class Slow:
    def reset(self):
        self.longest_s, self.turns = float(pathlib.Path(__file__).with_name("wait").read_text()), 0
        return "", {}
    def step(self, text):
        time.sleep(random.uniform(0, self.longest_s))
        self.turns += 1
        return "And another?", 0.0, self.turns == 4, False, {}
"""
# Validations without and with waits take turns. They have the same seeds, so they sample the same episodes.
CALLBACK = """import pathlib, windlass
class Switch(windlass.Callback):
    def on_validation_start(self, event):
        pathlib.Path(__file__).with_name("wait").write_text(str({longest_s} * (event.step and 1 - event.step % 2)))
    def on_validation_end(self, event):
        pathlib.Path(__file__).with_name("wait").write_text("0")
"""
THINGS = ["colour", "fruit", "country", "bird", "metal", "river", "sport", "tree"]


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest-s", type=float, default=2.0, help="the longest wait after a turn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="such as rollout.backend=vllm")
    arguments = parser.parse_args()
    (rows := scratch / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Name a {t}."}) + "\n" for t in THINGS))
    (scratch / "slow.py").write_text(ENVIRONMENT)
    (scratch / "switch.py").write_text(CALLBACK.format(longest_s=arguments.longest_s))
    settings = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.train_files={rows}", f"data.val_files={rows}"]
    settings += [f"agent.environment={scratch}/slow.py:Slow", f"run.callbacks={scratch}/switch.py:Switch"]
    settings += ["val.samples_per_prompt=8", "val.temperature=1", "rollout.stop=['.','!','?',':',',']"]
    settings += ["data.rows_per_step=1", "rollout.samples_per_prompt=2", "actor.lr=1e-12", "run.save_every=0"]
    settings += [f"run.steps={2 * arguments.repeats}", "run.val_every=1", f"run.dir={scratch}/run"]
    run_python(["-m", "trainer", *settings, *arguments.overrides], scratch / "run")
    steps, ratios = timed_steps(scratch / "run"), []
    for instant, slow in zip(steps[::2], steps[1::2], strict=True):
        sampling_s, both_s = instant["timing_s/testing"], slow["timing_s/testing"]
        ratios.append(both_s / max(sampling_s, waited_s := slow["val-aux/agent/waited_s/max"]))
        print(
            f"Sampling alone {sampling_s:.1f} s, the slowest episode's waits {waited_s:.1f} s, both {both_s:.1f} s: "
            f"{ratios[-1]:.2f} times the longer. Turns {slow['val-aux/agent/turns/mean']:.2f}, "
            f"tokens {instant['val/response_length']:.1f} and {slow['val/response_length']:.1f}."
        )
    print(f"Mean: {fmean(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
