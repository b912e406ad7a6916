"""Measure how much of sampling and scoring rollout.max_staleness=1 hides. docs/performance.md has the method."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from benchmark_process import run_python, timed_steps

REWARD = """import time
def score(solution_str, **_):
    time.sleep({seconds})
    return sum(map(ord, solution_str)) % 100 / 100
"""


def mean_seconds(settings: list[str], folder: Path) -> dict[str, float]:
    """Train, and return each phase's mean seconds.

    The first and last steps are left out, since they can't overlap fully.
    """
    run_python(["-m", "trainer", *settings, f"run.dir={folder}"], folder)
    steps = timed_steps(folder)[:-1]
    return {
        phase: fmean(step[f"timing_s/{phase}"] for step in steps) for phase in ("step", "gen", "reward", "update_actor")
    }


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward-s", type=float, default=0.4, help="how long one call of the reward takes")
    parser.add_argument("overrides", nargs="*", help="such as rollout.backend=vllm")
    arguments = parser.parse_args()
    (scratch / "slow.py").write_text(REWARD.format(seconds=arguments.reward_s))
    settings = ["recipe=quickstart", "data.val_files=null", "run.steps=8", "run.save_every=0", "actor.lr=1e-6"]
    settings += [f"reward.function={scratch}/slow.py:score", "cluster.pools.sampling.roles=rollout"]
    in_turn, ahead = (
        mean_seconds([*settings, f"rollout.max_staleness={steps}", *arguments.overrides], scratch / f"stale_{steps}")
        for steps in (0, 1)
    )
    experience, learning = in_turn["gen"] + in_turn["reward"], in_turn["update_actor"]
    # Measure the wait itself, not a difference between the two runs, because the machine's speed drifts.
    waited = ahead["gen"] + ahead["reward"]
    print(
        f"In turn: {in_turn['step']:.1f} s per step, {experience:.1f} for experience and {learning:.1f} for learning."
    )
    print(f"Overlapped: {ahead['step']:.1f} s per step, of which it waits {waited:.1f} for experience.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
