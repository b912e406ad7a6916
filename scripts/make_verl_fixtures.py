"""Write tests/support/verl_numbers.json: what verl's own functions give on seeded random batches.

Run it in an environment with verl==0.9.1. It does not import Windlass, and the tests do not import verl.
"""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos as verl
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

GROUPS, WIDTH = [0, 0, 0, 1, 1, 2, 2, 2], 6
MODES = ("token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
KL_NAMES = {"k1": "kl", "k2": "mse", "k3": "low_var_kl", "abs": "abs", "k1+": "k1+", "k3+": "k3+"}


def case(seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    lengths = torch.randint(1, WIDTH + 1, (len(GROUPS),))
    mask = (torch.arange(WIDTH) < lengths[:, None]).float()

    def random(scale: float) -> torch.Tensor:
        return (scale * torch.randn(len(GROUPS), WIDTH)).round(decimals=3) * mask

    def flat(tensor: torch.Tensor) -> list[float]:
        return [round(value, 7) for value in tensor.detach()[mask.bool()].tolist()]

    def with_gradient(loss: torch.Tensor, of: torch.Tensor) -> list[float]:
        return [round(loss.item(), 7), *flat(torch.autograd.grad(loss, of, retain_graph=True)[0])]

    rewards, values, advantages, old, greedy = random(1), random(1), random(1), -random(1).abs(), random(1)[:, 0]
    now, sampler = (old + random(0.8)).requires_grad_(), old + random(0.5)
    inputs = {
        "rewards": rewards,
        "values": values,
        "advantages": advantages,
        "old": old,
        "now": now,
        "sampler": sampler,
    }
    index, discount = np.array(GROUPS), OmegaConf.create({"gamma": 0.9})
    estimates = {
        "gae": verl.compute_gae_advantage_return(rewards, values, mask, 0.9, 0.8),
        "grpo": verl.compute_grpo_outcome_advantage(rewards, mask, index),
        "dr_grpo": verl.compute_grpo_outcome_advantage(rewards, mask, index, norm_adv_by_std_in_grpo=False),
        "rloo": verl.compute_rloo_outcome_advantage(rewards, mask, index),
        "reinforce_pp": verl.compute_reinforce_plus_plus_outcome_advantage(rewards, mask, config=discount),
        "reinforce_pp_baseline": verl.compute_reinforce_plus_plus_baseline_outcome_advantage(rewards, mask, index),
        "remax": verl.compute_remax_outcome_advantage(rewards, greedy, mask),
    }
    clips = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.28, "clip_ratio_c": 1.5}
    config, losses = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, **clips), {}
    runs = [("ppo", mode, "none") for mode in MODES] + [("ppo", "token-mean", level) for level in ("token", "sequence")]
    for name, mode, level in [*runs, ("gspo", "seq-mean-token-mean", "none"), ("cispo", "token-mean", "none")]:
        weights = None if level == "none" else compute_rollout_correction_weights(old - sampler, mask, level, 2.0)[0]
        function = verl.get_policy_loss_fn("vanilla" if name == "ppo" else name)
        loss, metrics = function(old, now, advantages, mask, mode, config, weights)
        losses[f"{name} {mode} {level}"] = [metrics["actor/pg_clipfrac"], *with_gradient(loss, now)]
    kl = {ours: verl.kl_penalty(now, sampler, theirs) for ours, theirs in KL_NAMES.items()}
    return {
        "groups": GROUPS,
        "lengths": lengths.tolist(),
        "greedy": greedy.tolist(),
        "inputs": {name: flat(tensor) for name, tensor in inputs.items()},
        "advantages": {name: [flat(part) for part in pair] for name, pair in estimates.items()},
        "losses": losses,
        "kl": {name: with_gradient(verl.agg_loss(value, mask, "token-mean"), now) for name, value in kl.items()},
        "value_loss": with_gradient(verl.compute_value_loss(now, rewards, old, mask, 0.5)[0], now),
    }


if __name__ == "__main__":
    numbers = {"verl": metadata.version("verl"), "cases": [case(seed) for seed in range(4)]}
    (Path(__file__).resolve().parents[1] / "tests/support/verl_numbers.json").write_text(json.dumps(numbers) + "\n")
