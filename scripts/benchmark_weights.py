"""Measure what it costs to move a model's weights from the actor's pool to the sampler's, through Ray.

With --like-accelerators, CPU workers do only what an accelerator's host would. They hold the weights in bf16, since
the device would cast them, and they have none of the CPU record's settings for glibc's allocator.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
import yaml
from benchmark_model import QWEN_1_5B, save_random_model

from engine.devices import CPU, HOST
from engine.model.spec import ModelSpec
from engine.registry import register_device
from framework.models.sources import find_model, quiet_transformers
from framework.planning.memory import GIB
from framework.sampling import Backend, CacheSize
from trainer.startup.compose import compose
from workers.launch import open_site
from workers.roles.model import ModelRole
from workers.roles.rollout import RolloutRole


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--like-accelerators", action="store_true")
    parser.add_argument(
        "--shape", type=yaml.safe_load, default={"num_hidden_layers": 17}, help="changes to the 1.5B model's config"
    )
    parser.add_argument("overrides", nargs="*", help="such as cluster.device=cpu")
    given = parser.parse_args()
    quiet_transformers()
    _, parameters = save_random_model(folder, QWEN_1_5B | given.shape)
    layout = ["cluster.devices_per_node=1", "cluster.pools.sampling.roles=rollout"]
    if given.like_accelerators:
        register_device(replace(CPU, name="untuned", bind=lambda *_: HOST, environment={}))
        layout.append("cluster.device=untuned")
    settings = compose([*layout, *given.overrides], "doctor")
    spec = ModelSpec(source=find_model("model", str(folder)), dtype="bf16", fast_path=False)
    with open_site(settings.cluster, ["actor", "rollout"]) as site:
        pools = site.start(site.plan())
        actor = ModelRole(
            "actor", pools["main"], replace(spec, training=None if given.like_accelerators else settings.actor)
        )
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]  # Ray's own processes too
        print(f"CPU seconds for {parameters / 1e9:.2f} billion weights in bf16:")
        for place, pool in (("To another pool", pools["sampling"]), ("Within one pool", pools["main"])):
            rollout, costs = RolloutRole(pool, spec, CacheSize(GIB), Backend("native")), []
            for _ in range(1 + given.repeats):
                before = cpu_seconds(family)
                rollout.load_weights(actor)
                costs.append(cpu_seconds(family) - before)
            first, *later = costs
            print(f"{place}: {median(later):.2f}, from {min(later):.2f} to {max(later):.2f}; at first {first:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
