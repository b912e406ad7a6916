"""Measure how well sampling overlaps with slow tools. docs/performance.md has the method."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmark_process import run_python, timed_steps

ENVIRONMENT = """import random, time
class Slow:
    def reset(self, longest_s, **row):
        self.longest_s, self.turns = longest_s, 0
        return "", {}
    def step(self, text):
        time.sleep(random.uniform(0, self.longest_s))
        self.turns += 1
        return "And another?", 0.0, self.turns == 4, False, {}
"""
THINGS = ["colour", "fruit", "country", "bird", "metal", "river", "sport", "tree"]


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest-s", type=float, default=2.0, help="the longest wait after a turn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="such as rollout.backend=vllm")
    arguments = parser.parse_args()
    # Steps without and with waits take turns, after one that warms up.
    waits = [0.0, *[0.0, arguments.longest_s] * arguments.repeats]
    rows = [{"prompt": f"Name a {thing}.", "longest_s": longest_s} for longest_s in waits for thing in THINGS]
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (scratch / "slow.py").write_text(ENVIRONMENT)
    settings = ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.train_files={scratch}/rows.jsonl"]
    settings += ["data.shuffle=false", f"data.rows_per_step={len(THINGS)}", "rollout.samples_per_prompt=8"]
    settings += [f"agent.environment={scratch}/slow.py:Slow", "rollout.stop=['.','!','?',':',',']"]
    settings += ["run.save_every=0", f"run.dir={scratch}/run", *arguments.overrides]
    run_python(["-m", "trainer", *settings], scratch / "run")
    steps, ratios = timed_steps(scratch / "run"), []
    for instant, slow in zip(steps[::2], steps[1::2], strict=True):
        sampling_s, waited_s, both_s = instant["perf/sampling_s"], slow["agent/waited_s/max"], slow["perf/sampling_s"]
        ratios.append(both_s / max(sampling_s, waited_s))
        print(
            f"Sampling alone {sampling_s:.1f} s, the slowest episode's waits {waited_s:.1f} s, both {both_s:.1f} s: "
            f"{ratios[-1]:.2f} times the longer. Turns {slow['agent/turns/mean']:.2f}, "
            f"tokens {instant['response_length/mean']:.0f} and {slow['response_length/mean']:.0f}."
        )
    print(f"Mean: {fmean(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
