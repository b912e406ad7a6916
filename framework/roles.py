"""The table of roles. Each row says what a role's model is and when a run needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from framework.algorithms.needs import Needs, needs_of
from framework.dotted import value_of
from framework.settings.schema import Settings

Head = Literal["policy", "value", "score", "classifier"]


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    head: Head
    trains_with: Callable[[Settings, Needs], bool]  # whether training needs the role
    evaluates_with: Callable[[Settings], bool]  # whether the `eval` command needs it
    is_trained: bool = False  # if so, its optimizer's settings are in the group of the same name
    model_key: str | None = None  # the group of settings that may name a model other than the policy
    budget_key: str | None = None  # the setting that sizes its micro-batches

    def own_path(self, settings: Settings) -> str | None:
        """Return the path of the role's own model, or None if it starts from the policy."""
        return value_of(settings, f"{self.model_key}.path") if self.model_key else None


def _has_own_reference(settings: Settings, needs: Needs) -> bool:
    """Return whether the reference needs a model of its own. With LoRA, the actor can serve as its own reference."""
    return "reference" in needs and (settings.reference.model.path is not None or not settings.model.lora.is_on)


ROLES = {
    "actor": RoleSpec(
        head="policy",
        trains_with=lambda settings, needs: True,
        # The actor is what merges an adapter into the sampler's weights.
        evaluates_with=lambda settings: not settings.algorithm.is_online or settings.model.lora.path is not None,
        is_trained=True,
        budget_key="actor.tokens_per_micro_batch",
    ),
    "critic": RoleSpec(
        head="value",
        trains_with=lambda settings, needs: "values" in needs,
        evaluates_with=lambda settings: False,
        is_trained=True,
        model_key="critic.model",
        budget_key="critic.tokens_per_micro_batch",
    ),
    "reference": RoleSpec(
        head="policy",
        trains_with=_has_own_reference,
        evaluates_with=lambda settings: settings.algorithm.objective == "dpo",
        model_key="reference.model",
        budget_key="actor.tokens_per_micro_batch",
    ),
    "reward": RoleSpec(
        head="classifier",
        trains_with=lambda settings, needs: settings.reward.model.path is not None,
        evaluates_with=lambda settings: settings.reward.model.path is not None,
        model_key="reward.model",
        budget_key="reward.model.tokens_per_micro_batch",
    ),
    "rollout": RoleSpec(
        head="policy",
        trains_with=lambda settings, needs: settings.algorithm.is_online,
        evaluates_with=lambda settings: settings.algorithm.is_online,
    ),
}


def roles_of(settings: Settings, *, trains: bool = True) -> list[str]:
    """Return the roles that training, or else evaluation, has to build."""
    if not trains:
        return [name for name, role in ROLES.items() if role.evaluates_with(settings)]
    needs = needs_of(settings.algorithm)
    return [name for name, role in ROLES.items() if role.trains_with(settings, needs)]
