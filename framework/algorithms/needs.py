"""What an algorithm needs besides rewards. The checks of the settings use this module, so it does not import torch."""

from collections.abc import Iterator
from typing import Literal

from framework.settings.schema import AlgorithmSettings, Settings
from framework.user_code import UserCode

Need = Literal[
    "group",  # several samples of each prompt
    "greedy",  # the score of each prompt's greedy response
    "old",  # the actor's log-probs before the step's first update
    "reference",  # the reference model's log-probs
    "values",  # the critic's values
]
Needs = frozenset[Need]

ADVANTAGE_NEEDS: dict[str, Needs] = {
    "grpo": frozenset({"group"}),
    "dr_grpo": frozenset({"group"}),
    "rloo": frozenset({"group"}),
    "reinforce_pp_baseline": frozenset({"group"}),
    "reinforce_pp": frozenset(),
    "remax": frozenset({"greedy"}),
    "gae": frozenset({"values"}),
}
# A user's function requests one of these by having a parameter of that name without a default.
_ASKED_FOR: dict[str, dict[str, Need]] = {
    "advantage": {"greedy_scores": "greedy", "old_log_probs": "old", "ref_log_probs": "reference", "values": "values"},
    "loss": {"ref_log_probs": "reference"},
}


def users_functions(settings: AlgorithmSettings) -> dict[str, str]:
    """Map `advantage` and `loss` to their settings' values, where those name a user's function."""
    named = {part: getattr(settings, part) for part in _ASKED_FOR} if settings.is_online else {}
    return {part: setting for part, setting in named.items() if ":" in setting}


def needs_of(settings: AlgorithmSettings) -> Needs:
    """Return the algorithm's needs. This imports a user's advantage or loss, to read its signature."""
    needs = set(ADVANTAGE_NEEDS.get(settings.advantage, ())) if settings.is_online else set[Need]()
    if settings.objective == "dpo" or settings.kl_loss_coef or settings.kl_reward_coef:
        needs.add("reference")
    if settings.kl_reward_coef:
        needs.add("old")
    for part, setting in users_functions(settings).items():
        asked = UserCode(f"algorithm.{part}", setting).required_parameters()
        needs |= {need for name, need in _ASKED_FOR[part].items() if name in asked}
    return frozenset(needs)


def unneeded_settings(settings: Settings, needs: Needs) -> Iterator[str]:
    """Yield an error message for each setting that configures a role which the algorithm does not need."""
    if settings.critic.model.path is not None and "values" not in needs:
        yield "critic.model.path is set, but this recipe has no critic. Use recipe=ppo."
    if settings.algorithm.critic_only_steps and "values" not in needs:
        yield "algorithm.critic_only_steps is set, but this recipe has no critic. Use recipe=ppo."
    if settings.reference.model.path is not None and "reference" not in needs:
        yield "reference.model.path is set, but nothing needs a reference: that takes recipe=dpo or a KL coefficient."
