"""Choosing the recipe that the settings name."""

from trainer.callbacks import Hooks
from trainer.recipes.collect import collector_for
from trainer.recipes.interface import Recipe, Validator
from trainer.recipes.offline import OfflineRecipe
from trainer.recipes.online import OnlineRecipe
from trainer.recipes.validation import OnlineValidation
from trainer.session import Session
from trainer.startup.roles import Roles


def recipe_for(session: Session, roles: Roles, hooks: Hooks, total_steps: int) -> Recipe:
    kind = OnlineRecipe if session.settings.algorithm.is_online else OfflineRecipe
    return kind(session, roles, hooks, total_steps)


def validator_for(session: Session, roles: Roles) -> Validator:
    """Return the recipe's validation alone, which needs only the roles that evaluation builds."""
    if session.settings.algorithm.is_online:
        return OnlineValidation(session, collector_for(session, roles))
    return OfflineRecipe(session, roles, Hooks(), total_steps=0)
