"""Kill a tiny PPO run's workers and driver at seeded moments, or watch its memory. docs/checkpoints.md has results.

Run it under scripts/loopback.sh.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

FIXTURE = Path(__file__).resolve().parents[1] / "tests" / "support" / "format_1"
PHASES = {"sampling": "advance", "an update": "update", "a save": "begin_save"}  # each with its worker method
KILLS_PER_RUN, STEPS_PER_KILL = 5, 4
GONE_WITHIN_S = 15.0


def settings(folder: Path, ranks: int, steps: int, save_every: int) -> list[str]:
    return [
        *("recipe=ppo", f"model.path={FIXTURE}/model", f"data.train_files={FIXTURE}/rows.jsonl"),
        *(f"reward.function={FIXTURE}/reward.py:score", "reward.processes=1", "data.rows_per_step=2"),
        *("rollout.samples_per_prompt=2", "rollout.max_new_tokens=12", "actor.lr=1e-3", "actor.lr_schedule=linear"),
        *("algorithm.kl_reward_coef=0.1", "algorithm.kl_target=0.01", "model.export_dtype=fp32", "cluster.device=cpu"),
        *(f"cluster.devices_per_node={ranks}", f"run.steps={steps}", f"run.save_every={save_every}"),
        *(f"run.dir={folder}", f"run.max_restarts={KILLS_PER_RUN}"),
    ]


def drive(job: Path) -> None:
    """Run as the driver, and carry out those of the job's kills that are not in its log yet."""
    import windlass
    from workers.ray.pool import RayPool

    overrides, kills = json.loads(job.read_text())
    log, calls, armed, under_way = job.with_suffix(".log"), 0, False, None
    call, send = RayPool.map, RayPool.send

    def strike(kill: dict[str, Any], pid: int) -> None:
        nonlocal calls, armed
        is_writing = any(job.with_suffix("").glob("checkpoints/*.partial"))
        with log.open("a") as file:
            print(
                f"{kill['victim']}, aimed at {kill['phase']}: in {under_way}{', a save open' * is_writing}", file=file
            )
        os.kill(pid, signal.SIGKILL)
        calls, armed = 0, False

    def aim(pool: RayPool, method: Callable[..., Any]) -> None:
        nonlocal calls, armed, under_way
        kill = next(iter(kills[len(log.read_text().splitlines()) :]), None)
        if kill and not armed and method.__name__ == PHASES[kill["phase"]] and (calls := calls + 1) == kill["call"]:
            pids = dict(enumerate(call(pool, lambda worker: os.getpid(), [()] * pool.size)))
            family = [process.pid for process in psutil.Process().children(recursive=True)]
            job.with_suffix(".pids").write_text(json.dumps(family))
            armed, pid = True, os.getpid() if kill["victim"] == "driver" else pids[int(kill["victim"].split()[1])]
            threading.Timer(kill["delay_s"], strike, (kill, pid)).start()
        under_way = method.__name__

    def watched(pool: RayPool, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal under_way
        aim(pool, method)
        try:
            return call(pool, method, *arguments, **options)
        finally:
            under_way = "the driver"

    def watched_send(pool: RayPool, rank: int, method: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        if rank == 0:
            aim(pool, method)
        send(pool, rank, method, *arguments, **options)

    RayPool.map, RayPool.send = watched, watched_send  # type: ignore[assignment,method-assign]
    windlass.train(overrides)


def require_gone(pids: list[int]) -> None:
    def is_alive(pid: int) -> bool:
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + GONE_WITHIN_S
    while left := list(filter(is_alive, pids)):
        if time.monotonic() > deadline:
            sys.exit(f"The processes {left} outlived their driver by {GONE_WITHIN_S:g} s.")
        time.sleep(0.1)


def run_to_the_end(folder: Path, overrides: list[str], kills: list[dict[str, Any]]) -> tuple[bytes, list[str]]:
    """Repeat the command after each death of the driver. Return the weights, and the kills as they fell."""
    (job := folder.with_suffix(".json")).write_text(json.dumps([overrides, kills]))
    (log := folder.with_suffix(".log")).touch()
    groups = []
    try:
        with (output := folder.with_suffix(".out")).open("w") as file:
            for _ in range(len(kills) + 1):
                command = [sys.executable, __file__, "drive", str(job)]
                groups.append(subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, process_group=0))
                if groups[-1].wait() != -signal.SIGKILL:
                    break
                require_gone(json.loads(job.with_suffix(".pids").read_text()))
    finally:
        for driver in groups:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
    if groups[-1].returncode:
        sys.exit(f"{folder.name} failed:\n{output.read_text()[-3000:]}")
    steps = [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if steps != list(range(1, len(steps) + 1)):
        sys.exit(f"{folder.name} recorded the steps {steps}.")
    return (folder / "model" / "model.safetensors").read_bytes(), log.read_text().splitlines()


def soak(scratch: Path, count: int, ranks: int, seed: int) -> None:
    rng, steps = random.Random(seed), STEPS_PER_KILL * min(count, KILLS_PER_RUN) + 1
    kills = [
        {
            "victim": "driver" if number % 2 else f"rank {rng.randrange(ranks)}",
            "phase": list(PHASES)[number % 3],
            "call": rng.randint(1, STEPS_PER_KILL),
            "delay_s": rng.uniform(0, 0.02),
        }
        for number in range(count)
    ]
    rng.shuffle(kills)
    whole = [*settings(scratch / "whole", ranks, steps, 0), f"cluster.launcher={'inline' if ranks == 1 else 'ray'}"]
    expected, _ = run_to_the_end(scratch / "whole", whole, [])
    for first in range(0, count, KILLS_PER_RUN):
        folder, own = scratch / f"run_{first // KILLS_PER_RUN}", kills[first : first + KILLS_PER_RUN]
        weights, fallen = run_to_the_end(folder, settings(folder, ranks, steps, 1), own)
        print("\n".join(fallen), flush=True)
        if len(fallen) < len(own) or weights != expected:
            sys.exit(f"{folder.name}: {len(fallen)} of {len(own)} kills fell; same weights: {weights == expected}.")
    print(f"After {count} kills, every run has the uninterrupted run's weights, bit for bit.")


def watch_memory(scratch: Path, steps: int, ranks: int) -> None:
    metrics, sizes = scratch / "run" / "metrics.jsonl", {}
    command = [sys.executable, "-m", "trainer", *settings(metrics.parent, ranks, steps, 50)]
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(OSError, psutil.Error):
            total = sum(process.memory_info().rss for process in [driver, *driver.children(recursive=True)])
            if (done := metrics.read_bytes().count(b"\n")) < steps:
                sizes[done * 10 // steps] = (done, total / 2**20)  # keep the last reading in each tenth of the run
        time.sleep(0.5)
    for done, size in sizes.values():
        print(f"step {done:>5}: {size:.0f} MiB in all processes")
    if driver.returncode or sizes[9][1] > 1.03 * sizes[1][1]:
        sys.exit("The run failed, or its memory grew by more than 3% after the first fifth.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "memory"])
    parser.add_argument("count", type=int, help="the number of kills, or of steps")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.what == "kills":
            soak(Path(name), arguments.count, arguments.ranks, arguments.seed)
        else:
            watch_memory(Path(name), arguments.count, arguments.ranks)


if __name__ == "__main__":
    if sys.argv[1:2] == ["drive"]:
        drive(Path(sys.argv[2]))
    else:
        main()
