"""Building the roles that the settings need, and no others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from framework.settings import Settings
from trainer.inputs import Inputs
from workers.pool import Pool, broadcast
from workers.roles import ModelRole, RolloutRole
from workers.worker import ModelSpec, Worker


@dataclass(frozen=True)
class Roles:
    actor: ModelRole
    critic: ModelRole | None
    reference: ModelRole | None
    reward: ModelRole | None
    rollout: RolloutRole


def build_roles(pools: Mapping[str, Pool], settings: Settings, inputs: Inputs) -> Roles:
    """Each in the pool given for it. Roles in one pool share its processes, and take turns on its devices."""
    for role, pool in pools.items():  # before any model loads, which may take minutes
        broadcast(pool, Worker.require_model, inputs.source_of(role))
        broadcast(pool, Worker.seed, settings.run.seed)
    policy = ModelSpec(
        source=inputs.policy,
        head="policy",
        dtype=settings.model.dtype,
        fast_path=settings.model.fast_path,
        budget_tokens=settings.actor.tokens_per_micro_batch,
        temperature=settings.rollout.temperature,
    )
    actor = ModelRole("actor", pools["actor"], replace(policy, training=settings.actor))
    critic = reference = reward = None
    if inputs.critic is not None:
        budget = settings.critic.tokens_per_micro_batch
        spec = replace(policy, source=inputs.critic, head="value", budget_tokens=budget, training=settings.critic)
        critic = ModelRole("critic", pools["critic"], spec)
    if settings.algorithm.needs_reference:
        reference = ModelRole("reference", pools["reference"], policy)
    if inputs.reward_model is not None:
        budget = settings.reward.model.tokens_per_micro_batch
        spec = replace(policy, source=inputs.reward_model.source, head="classifier", budget_tokens=budget)
        reward = ModelRole("reward", pools["reward"], spec)
    cache_gib = settings.rollout.cache_gib
    rollout = RolloutRole(pools["rollout"], policy, None if cache_gib == "auto" else max(int(cache_gib * 2**30), 1))
    return Roles(actor, critic, reference, reward, rollout)
