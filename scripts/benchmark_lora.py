"""Measure how much of a young LoRA adapter's effect reaches the sampler in bf16.

The actor takes supervised steps on a few short texts, at the default learning rate of RL with LoRA. The change in
those texts' summed log-probs is then read from the actor, from the sampler, and from a sampler whose merged weights
are rounded to the nearest bf16 number. The exit status is 1 if the sampler shows less than 90% of the actor's change.
"""

import argparse
import sys
from typing import Any

import torch

from framework.adapters import find_adapter
from framework.batch import Batch
from framework.losses import Loss
from framework.memory import Choice
from framework.sampling import Backend, CacheSize
from framework.sources import find_model, quiet_transformers
from trainer.compose import compose
from workers.launch import open_site
from workers.pool import broadcast
from workers.roles import ModelRole
from workers.rollout import RolloutRole
from workers.worker import ModelSpec

STEPS = (1, 10, 30)
LEAST_SHARE = 0.9
SUMS = [(17, 25), (48, 9), (63, 31), (5, 86), (72, 14), (39, 39), (21, 58), (94, 3)]


def samplers_log_prob(worker: Any, texts: list[tuple[list[int], list[int]]]) -> float:
    model, total = worker.sampler.model, 0.0
    model.set_attn_implementation("sdpa")
    with torch.no_grad():
        for prompt, response in texts:
            ids = torch.tensor(prompt + response, device=model.device)
            logits = model(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1].float()
            total += logits.log_softmax(-1).gather(1, ids[len(prompt) :, None]).sum().item()
    return total


def round_to_nearest(worker: Any) -> None:
    engine = worker.engines["actor"]
    engine.dtype = torch.float32  # so that the merged weights arrive unrounded, and the sampler's copy rounds them
    worker.sampler.load_weights([engine.model_weights(engine.changing_weights(False))], True)
    engine.dtype = torch.bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    quiet_transformers()
    source = find_model("--model", parser.parse_args().model)
    settings = compose(["recipe=quickstart", "actor.lr=1e-5", "model.lora.rank=16", "cluster.launcher=inline"])
    encode = source.tokenizer().encode
    texts = [
        (encode(f"What is {a} + {b}?"), encode(f" Adding up, I get {a + b}. Final answer: {a + b}")) for a, b in SUMS
    ]
    batch = Batch.of([prompt for prompt, _ in texts], [[response] for _, response in texts])
    tokens, shares = len(batch.response_ids_T), []
    with open_site(settings.cluster, ["actor"]) as site:
        pool, adapter = site.start(site.plan())["main"], find_adapter(settings.model.lora, 0)
        actor = ModelRole(
            "actor", pool, ModelSpec(source, "policy", "bf16", True, Choice(2048), settings.actor, 1, adapter)
        )
        cache = CacheSize(2**26, kv_bytes=2**26, sequences=8, sequence_tokens=64)
        sampler = RolloutRole(pool, ModelSpec(source, "policy", "bf16", False), cache, Backend("native"))
        actors_start, (samplers_start,) = actor.infer(batch).sum().item(), broadcast(pool, samplers_log_prob, texts)
        print("step | actor's change per token | share in the sampler | share if rounded to the nearest")
        for step in range(1, STEPS[-1] + 1):
            actor.update(batch, lambda output, _: Loss(-output[0].sum() / tokens, {}, {}), settings.actor.lr)
            if step in STEPS:
                change = actor.infer(batch).sum().item() - actors_start
                sampler.load_weights(actor)
                shares.append((broadcast(pool, samplers_log_prob, texts)[0] - samplers_start) / change)
                broadcast(pool, round_to_nearest)
                nearest = (broadcast(pool, samplers_log_prob, texts)[0] - samplers_start) / change
                print(f"{step} | {change / tokens:.4f} | {shares[-1]:.0%} | {nearest:.0%}", flush=True)
    sys.exit(min(shares) < LEAST_SHARE)


if __name__ == "__main__":
    main()
