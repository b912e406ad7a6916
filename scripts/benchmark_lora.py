"""Measure how much of a LoRA adapter's early effect on log-probs the actor and the sampler show in bf16.

The actor takes supervised steps on 8 short texts, at the default learning rate of RL with LoRA. The change in the mean
log-prob of 256 such texts is then read from the actor, from the sampler, from a sampler whose merged weights are
rounded to the nearest bf16 number, and from the merged model in fp32. It takes that many texts for the noise of bf16
to average out. The exit status is 1 if the sampler's change is not within 10% of the actor's.
"""

import argparse
import random
import sys
from dataclasses import replace
from typing import Any

import torch
import transformers

from engine.model.spec import ModelSpec
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.models.adapters import find_adapter
from framework.models.sources import find_model, quiet_transformers
from framework.planning.memory import MicroBatchPlan
from framework.sampling import Backend, CacheSize
from trainer.startup.compose import compose
from workers.launch import open_site
from workers.pool import broadcast
from workers.roles.model import ModelRole
from workers.roles.rollout import RolloutRole

STEPS = (1, 10, 30)
TRAINED, READ = 8, 256
TOLERANCE = 0.1

Text = tuple[list[int], list[int]]  # a prompt and its response


def sums(tokenizer: Any) -> list[Text]:
    """Return tokenised addition problems. They all have one length, since the tokenizer has a token per digit."""
    pairs = random.Random(0).sample([(a, b) for a in range(10, 50) for b in range(10, 50)], READ)
    texts = [(f"{a} + {b} is what?", f" Adding up, I get {a + b}. Final answer: {a + b}") for a, b in pairs]
    return [(tokenizer.encode(prompt), tokenizer.encode(response)) for prompt, response in texts]


def batch_of(texts: list[Text]) -> Batch:
    return Batch.of([prompt for prompt, _ in texts], [[response] for _, response in texts])


@torch.no_grad()
def mean_log_prob(model: Any, texts: list[Text]) -> float:
    model.set_attn_implementation("sdpa")
    start, parts = len(texts[0][0]), []
    for ids in torch.tensor([prompt + response for prompt, response in texts], device=model.device).split(32):
        logits = model(ids, use_cache=False).logits[:, start - 1 : -1].float()
        parts.append(logits.log_softmax(-1).gather(2, ids[:, start:, None]))
    return torch.cat(parts).mean().item()


def unrounded_weights(worker: Any) -> dict[str, torch.Tensor]:
    engine = worker.models["actor"].engine
    engine.dtype = torch.float32
    weights = dict(engine.model_weights(engine.changing_weights(False)))
    engine.dtype = torch.bfloat16
    return weights


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    quiet_transformers()
    settings = compose(["recipe=quickstart", "actor.lr=1e-5", "model.lora.rank=16", "cluster.launcher=inline"])
    source = find_model("model.path", str(settings.model.path))
    texts, shares = sums(source.tokenizer()), []
    trained = batch_of(texts[:TRAINED])
    tokens = len(trained.response_ids_T)
    with open_site(settings.cluster, ["actor"]) as site:
        pool, adapter = site.start(site.plan())["main"], find_adapter(settings.model.lora, 0)
        spec = ModelSpec(source=source, dtype="bf16")
        actor = ModelRole(
            "actor", pool, replace(spec, micro_batch=MicroBatchPlan(2048), training=settings.actor, adapter=adapter)
        )
        cache = CacheSize(2**26, kv_bytes=2**26, sequences=8, sequence_tokens=64)
        sampler = RolloutRole(pool, replace(spec, fast_path=False), cache, Backend("native"))
        (samplers_model,) = broadcast(pool, lambda worker: worker.rollout.sampler.model)
        exact = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)

        def read() -> torch.Tensor:
            sampler.load_weights(actor)
            found = [actor.infer(batch_of(texts)).mean().item(), mean_log_prob(samplers_model, texts)]
            for model in (samplers_model, exact):  # loading into the bf16 model rounds to the nearest
                model.load_state_dict(broadcast(pool, unrounded_weights)[0], strict=False)
                found.append(mean_log_prob(model, texts))
            return torch.tensor(found)

        start = read()
        print("step | change per token in fp32 | in the actor | sampler's share of that | if rounded to the nearest")
        for step in range(1, STEPS[-1] + 1):
            actor.update(trained, lambda output, _: Loss(-output[0].sum() / tokens, {}, {}), settings.actor.lr)
            if step in STEPS:
                in_actor, in_sampler, nearest, in_fp32 = (read() - start).tolist()
                shares.append(in_sampler / in_actor)
                print(
                    f"{step} | {in_fp32:.4f} | {in_actor:.4f} | {shares[-1]:.0%} | {nearest / in_actor:.0%}", flush=True
                )
    sys.exit(any(abs(share - 1) > TOLERANCE for share in shares))


if __name__ == "__main__":
    main()
