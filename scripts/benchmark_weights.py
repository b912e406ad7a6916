"""Measure what it costs to move a model's weights from the actor's pool to the sampler's, through Ray."""

import argparse
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
import yaml
from benchmark_model import QWEN_1_5B, save_random_model

from framework.memory import GIB, Choice
from framework.sampling import Backend, CacheSize
from framework.sources import find_model, quiet_transformers
from trainer.compose import compose
from workers.launch import open_site
from workers.roles import ModelRole
from workers.rollout import RolloutRole
from workers.worker import ModelSpec


def cpu_seconds() -> float:
    """Return the CPU time so far of the driver, the workers and Ray's own processes."""
    total = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shape", type=yaml.safe_load, default={"num_hidden_layers": 17}, help="changes to 1.5B's")
    parser.add_argument("overrides", nargs="*", help="such as cluster.device=cpu")
    given = parser.parse_args()
    quiet_transformers()
    _, parameters = save_random_model(folder, QWEN_1_5B | given.shape)
    layout = ["cluster.devices_per_node=1", "cluster.pools.sampling.roles=rollout"]
    settings = compose([*layout, *given.overrides], "doctor")
    spec = ModelSpec(find_model("model", str(folder)), "policy", "bf16", False, Choice(2048))
    with open_site(settings.cluster, ["actor", "rollout"]) as site:
        pools = site.start(site.plan())
        actor = ModelRole("actor", pools["main"], replace(spec, training=settings.actor))
        rollout = RolloutRole(pools["sampling"], spec, CacheSize(GIB), Backend("native"))
        costs = []
        for _ in range(1 + given.repeats):
            cpu_s, wall_s = cpu_seconds(), time.perf_counter()
            rollout.load_weights(actor)
            costs.append((cpu_seconds() - cpu_s, time.perf_counter() - wall_s))
    print(f"{parameters / 1e9:.2f} billion weights in bf16. The first transfer took {costs[0][0]:.2f} s of CPU time.")
    for name, seconds in zip(("CPU time", "Wall time"), zip(*costs[1:], strict=True), strict=True):
        print(f"{name} of a later one: {median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
