"""The settings of the algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from framework.settings.types import Count, Group, Natural, NonNegative, Positive, Share, Text, setting

KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+"]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]

# The losses that each objective can have.
LOSSES = {
    "rl": ("ppo", "gspo", "cispo"),
    "pretrain": ("cross_entropy",),
    "sft": ("cross_entropy",),
    "reward_model": ("bradley_terry",),
    "dpo": ("sigmoid", "ipo"),
}


class AlgorithmSettings(Group):
    """Advantages, losses and KL terms. A recipe sets those that define its algorithm."""

    objective: Literal["rl", "pretrain", "sft", "reward_model", "dpo"] = setting(
        "rl", "The kind of training. Choose it with a recipe, such as recipe=sft."
    )
    advantage: Text = setting(
        "grpo",
        "The advantage estimator: grpo, dr_grpo, rloo, reinforce_pp, reinforce_pp_baseline, remax, gae (which trains "
        "a critic), or your own as file.py:name.",
    )
    loss: Text = setting(
        "ppo", "The loss. RL takes ppo, gspo, cispo, or your own as file.py:name. DPO takes sigmoid or ipo."
    )
    loss_aggregation: Aggregation = setting(
        "token-mean", "How the tokens' losses become one number, as in verl's loss_agg_mode."
    )
    loss_scale_tokens: Count | None = setting(
        None, "The constant by which seq-mean-token-sum-norm divides. null means the length limit."
    )
    clip_low: NonNegative = setting(0.2, "The probability ratio is clipped from below at 1 - clip_low.")
    clip_high: NonNegative = setting(0.2, "The probability ratio is clipped from above at 1 + clip_high.")
    dual_clip: Annotated[float, Field(strict=True, gt=1)] = setting(
        3.0, "Dual-clip PPO's bound on the ratio, for tokens with a negative advantage."
    )
    value_clip: Positive = setting(
        0.5, "How far a value may move from its estimate at the start of the step before the value loss is clipped."
    )
    gamma: Share = setting(1.0, "The discount factor per token.")
    lam: Share = setting(1.0, "GAE's lambda.")
    entropy_coef: NonNegative = setting(0.0, "The weight of the entropy bonus in the loss.")
    kl_loss_coef: NonNegative = setting(
        0.0,
        "The weight of the KL divergence from the reference model in the loss, as in GRPO. Above 0, the run needs a "
        "reference.",
    )
    kl_loss_estimator: KlEstimator = setting(
        "k3",
        "The estimator of that KL term. A name that ends in + has the value of that estimator and the gradient of k2.",
    )
    kl_reward_coef: NonNegative = setting(
        0.0,
        "The weight of the KL penalty that is subtracted from each token's reward, as in classic PPO. Above 0, the "
        "run needs a reference.",
    )
    kl_reward_estimator: KlEstimator = setting("k1", "The estimator of that KL penalty.")
    kl_target: Positive | None = setting(
        None, "The KL per token to aim for, by adapting algorithm.kl_reward_coef. null keeps the coefficient fixed."
    )
    kl_horizon_sequences: Count = setting(
        10000, "The adaptive coefficient moves by at most 20% over this many sequences."
    )
    correction: Literal["auto", "none", "token", "sequence"] = setting(
        "auto",
        "Truncated importance sampling, which corrects for the difference between the sampler and the actor, per "
        "token or per sequence. auto means token with vLLM or rollout.max_staleness, and otherwise none.",
    )
    correction_cap: Annotated[float, Field(strict=True, ge=1)] = setting(
        2.0, "The largest of those importance weights."
    )
    truncated: Literal["keep", "mask", "penalise"] = setting(
        "keep",
        "What to do with a response that was cut off at rollout.max_new_tokens: train on it as it is (keep), leave it"
        " out of the loss (mask), or lower its reward (penalise).",
    )
    truncated_penalty: NonNegative = setting(1.0, "What penalise subtracts from the reward.")
    critic_only_steps: Natural = setting(0, "The critic's warm-up: the first steps, in which the actor is not updated.")
    refill_rounds: Natural = setting(
        0,
        "DAPO's dynamic sampling. Groups whose samples all score the same are dropped, and a step samples more "
        "prompts in their place up to this many times. 0 turns that off.",
    )
    refill_by: Text = setting(
        "acc",
        "The field of the reward function's result by which dynamic sampling compares samples. If the function "
        "returns no acc, that means the score before the overlong penalty.",
    )
    beta: Positive = setting(0.1, "DPO's beta. A higher one keeps the model closer to the reference.")
    label_smoothing: Annotated[float, Field(strict=True, ge=0, lt=0.5)] = setting(
        0.0, "In DPO and reward modelling, the share of preference labels that are assumed to be wrong."
    )

    @property
    def is_online(self) -> bool:
        return self.objective == "rl"
