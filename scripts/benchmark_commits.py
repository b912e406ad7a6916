"""Time this checkout and another on the same training command. They take turns, so both meet the same machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import windlass

_WAITING = "This run waits for its turn."
_PHASES = ("step", "gen", "ref", "update_actor")


class TakingTurns(windlass.Callback):
    def on_step_start(self, event: Any) -> None:
        os.write(1, f"{_WAITING}\n".encode())
        sys.stdin.readline()

    on_run_end = on_step_start  # so that the export does not slow the other run's last step


def start(checkout: Path, folder: Path, overrides: list[str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "trainer", *overrides, f"run.dir={folder}", "run.save_every=0"]
    command += [f"run.callbacks={Path(__file__).resolve()}:TakingTurns", "run.dump_rollouts=true"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(
        command, cwd=checkout, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def wait_for_turn(run: subprocess.Popen[str]) -> None:
    if not any(_WAITING in line for line in run.stdout or ()):
        sys.exit("A run has ended early.")


def lines_of(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def report(folders: list[Path], steps: int) -> None:
    timed = [[line for line in lines_of(folder / "metrics.jsonl") if line["step"] > 1] for folder in folders]
    for phase in _PHASES:
        theirs, ours = ([line.get(f"timing_s/{phase}", 0) for line in lines] for lines in timed)
        if all(theirs):
            ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
            print(
                f"{phase:<13}{sum(theirs) / steps:7.2f} s there, {sum(ours) / steps:7.2f} s here: "
                f"{sum(ours) / sum(theirs):.3f} of the time ({min(ratios):.2f} to {max(ratios):.2f})"
            )
    files = [sorted(folder.glob("rollouts/*")) for folder in folders]
    before, now = ([line["response_ids"] for file in own for line in lines_of(file)] for own in files)
    print(f"{sum(old == new for old, new in zip(before, now, strict=False))} of {len(now)} responses are the same.")


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder with another commit, such as from `git archive`")
    parser.add_argument("--steps", type=int, default=4, help="measured steps, after one to warm up")
    parser.add_argument("overrides", nargs="+", help="the run's settings, with absolute paths")
    given = parser.parse_args()
    folders, runs = [scratch / "theirs", scratch / "ours"], []
    try:
        for checkout, folder in zip((given.other.resolve(), Path(__file__).resolve().parents[1]), folders, strict=True):
            runs.append(start(checkout, folder, [*given.overrides, f"run.steps={given.steps + 1}"]))
            wait_for_turn(runs[-1])
        for step in range(given.steps + 1):
            for run in runs if step % 2 else reversed(runs):
                print(file=run.stdin, flush=True)
                wait_for_turn(run)
        for run in runs:
            run.communicate("\n")
    finally:
        for run in runs:
            run.terminate()
    report(folders, given.steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
