"""Time GRPO steps of Windlass's workers against a plain padded transformers loop, on a model with random weights.

It needs no Ray, Hydra, data or download, and so runs from a bare checkout. The shape is that of Qwen2.5-1.5B.
"""

import argparse
import gc
import logging
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from benchmark_model import QWEN_1_5B, save_random_model
from benchmark_workload import KL_LOSS_COEF, LR

from engine.devices.meter import mean_seconds
from engine.devices.world import World
from engine.model.spec import ModelSpec
from engine.registry import find_device
from framework.algorithms.kl import kl_estimate
from framework.algorithms.losses import actor_loss, loss_weights
from framework.algorithms.policy_losses import POLICY_LOSSES
from framework.batch import Batch
from framework.models.sources import find_model, quiet_transformers
from framework.planning.memory import MicroBatchPlan
from framework.sampling import Backend, CacheSize, Request, SamplingParams
from framework.settings.schema import AlgorithmSettings, ClusterSettings, TrainingSettings
from workers.launch import open_site
from workers.roles.cost import Cost
from workers.roles.model import ModelRole
from workers.roles.rollout import RolloutRole

log = logging.getLogger("windlass")

Step = Callable[["Clock"], None]


class Clock(Counter[str]):
    def __init__(self, world: World) -> None:
        self._world = world

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._world.device.synchronize()
        self[name] += time.perf_counter() - began  # type: ignore[assignment]


def windlass_step(pool: Any, folder: str, work: argparse.Namespace, defaults: Any, costs: list[Cost]) -> Step:
    training = TrainingSettings(**defaults["actor"] | {"lr": LR})
    algorithm = AlgorithmSettings(**defaults["algorithm"] | {"kl_loss_coef": KL_LOSS_COEF})
    choice, compiles = (
        MicroBatchPlan(work.tokens_per_micro_batch or pool.device.micro_batch_tokens),
        pool.device.compiles,
    )
    spec = ModelSpec(source=find_model("model", folder), dtype=work.dtype, micro_batch=choice, compiles=compiles)
    spec = replace(spec, tuning_tokens=choice.budget_tokens // 2)
    actor = ModelRole("actor", pool, replace(spec, training=training))
    reference = ModelRole("reference", pool, spec)
    rollout = RolloutRole(pool, spec, CacheSize(pool.worker.world.free_bytes()), Backend("native"))
    log.info("rollout: %s", rollout.summary)

    def step(clock: Clock) -> None:
        seeds, params = (
            torch.randint(2**62, (len(work.prompts), work.samples)).tolist(),
            SamplingParams(work.new_tokens),
        )
        requests = [Request(ids, seed, params) for ids, own in zip(work.prompts, seeds, strict=True) for seed in own]
        with clock.phase("sampling"):
            rollout.follow(actor)
            completions = iter(rollout.generate(requests))
        batch = Batch.of(work.prompts, [[next(completions).tokens for _ in own] for own in seeds])
        with clock.phase("reference"):
            batch = replace(batch, ref_log_probs_T=reference.infer(batch))
        with clock.phase("update"):
            advantages_T, weights_T = batch.spread(work.advantages), loss_weights(batch, "token-mean")
            weighted = replace(batch, advantages_T=advantages_T, loss_weights_T=weights_T)
            costs.append(actor.update(weighted, partial(actor_loss, algorithm, POLICY_LOSSES["ppo"]), LR).cost)

    return step


def plain_step(world: World, folder: str, work: argparse.Namespace) -> Step:
    device, dtype = world.torch_device, world.compute_dtype(work.dtype)
    load = transformers.AutoModelForCausalLM.from_pretrained
    actor, reference, sampler = (load(folder, dtype=kind).to(device) for kind in (torch.float32, dtype, dtype))
    optimizer = torch.optim.AdamW(actor.parameters(), LR, fused=world.device.fused_optimizer)
    rows = [prompt for prompt in work.prompts for _ in range(work.samples)]
    width, new = max(map(len, rows)), work.new_tokens
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * (len(row) + new) for row in rows], device=device)
    parts = torch.arange(len(rows), device=device).split(work.plain_micro_batch)

    def log_probs(model: Any, texts: Any, part: Any) -> Any:
        positions = (mask[part].cumsum(1) - 1).clamp(min=0)
        logits = model(texts[part], mask[part], positions, logits_to_keep=new + 1, use_cache=False).logits[:, :-1]
        return logits.float().log_softmax(-1).gather(2, texts[part, -new:, None])[..., 0]

    def step(clock: Clock) -> None:
        with clock.phase("sampling"):
            sampler.load_state_dict(actor.state_dict())
            texts = sampler.generate(ids, attention_mask=mask[:, :width], do_sample=True, top_k=0, max_new_tokens=new)
        with clock.phase("reference"), torch.no_grad():
            anchors = [log_probs(reference, texts, part) for part in parts]
        with clock.phase("update"):
            for part, anchor in zip(parts, anchors, strict=True):
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    found = log_probs(actor, texts, part)
                gain = work.advantages.to(device)[part, None] * (found - found.detach()).exp()
                ((KL_LOSS_COEF * kl_estimate(found, anchor, "k3") - gain).sum() / (len(rows) * new)).backward()
            torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return step


def timed(name: str, world: World, step: Step, steps: int) -> Clock:
    clocks = [Clock(world) for _ in range(steps + 1)]
    for clock in clocks:
        step(clock)
    best = min(clocks[1:], key=Counter.total)
    phases = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in best.items())
    print(
        f"{name}: steps of {', '.join(f'{c.total():.2f}' for c in clocks[1:])} s; in the fastest, {phases}", flush=True
    )
    return best


def shares(world: World, work: argparse.Namespace, config: Any, parameters: int, ours: Clock, flops: float) -> Any:
    """Print and return how much of the device's arithmetic and memory bandwidth Windlass uses."""
    tflops, dtype = flops / ours["update"] / 1e12, world.compute_dtype(work.dtype)
    peak = world.device.known_peak_tflops(world.torch_device.index or 0) if dtype == torch.bfloat16 else None
    print(f"Update: {tflops:.3g} TFLOP/s" + (f", {tflops / peak:.0%} of the peak" if peak else ""))
    source = torch.zeros(2**27, device=world.torch_device)
    copying = 2 * source.nbytes / mean_seconds(world, partial(torch.empty_like(source).copy_, source))
    width = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
    cached = work.samples * sum(len(prompt) + work.new_tokens / 2 for prompt in work.prompts)
    read = dtype.itemsize * (parameters + 2 * config.num_hidden_layers * width * cached) * work.new_tokens
    reading = read / ours["sampling"]
    print(
        f"Sampling reads {reading / 1e9:.3g} GB/s of weights and cache, {reading / copying:.0%} of a copy's bandwidth"
    )
    return {
        "update_tflops": tflops,
        "update_share_of_peak": peak and tflops / peak,
        "sampling_share_of_bandwidth": reading / copying,
    }


def main(folder: str, arguments: Sequence[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"rows": 16, "samples": 8, "prompt-tokens": 512, "new-tokens": 512, "steps": 2, "plain-micro-batch": 8}
    for name, default in (sizes | {"tokens-per-micro-batch": None}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="auto", help="as cluster.device")
    parser.add_argument("--dtype", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--shape", type=yaml.safe_load, default={}, help="changes, such as {num_hidden_layers: 2}")
    work = parser.parse_args(arguments)
    quiet_transformers()
    config, parameters = save_random_model(Path(folder), QWEN_1_5B | work.shape, find_device(work.device).name)
    lengths = torch.randint(work.prompt_tokens // 2, work.prompt_tokens + 1, (work.rows,)).tolist()
    work.prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in lengths]
    work.advantages = torch.randn(work.rows * work.samples)

    defaults, costs = yaml.safe_load((ROOT / "config" / "config.yaml").read_text()), list[Cost]()
    cluster = ClusterSettings(**defaults["cluster"] | {"launcher": "inline", "device": work.device})
    with open_site(cluster, ["actor"]) as site:
        pool: Any = site.start(site.plan())["main"]
        world = pool.worker.world
        print(f"{pool.seated[0].device_model}, torch {torch.__version__}, transformers {transformers.__version__}")
        theirs = timed("Plain loop", world, plain_step(world, folder, work), work.steps)
        gc.collect()
        world.device.empty_cache()
        ours = timed("Windlass", world, windlass_step(pool, folder, work, defaults, costs), work.steps)
        print(f"Windlass is {theirs.total() / ours.total():.2f} times as fast.")
        figures = {"plain_s": dict(theirs), "windlass_s": dict(ours), "times_as_fast": theirs.total() / ours.total()}
        return figures | shares(world, work, config, parameters, ours, costs[-1].usages[0].flops.useful)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    log.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as name:
        main(name)
