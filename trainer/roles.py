"""Building the roles that the settings need, and no others."""

from collections.abc import Mapping
from dataclasses import replace

from framework.rewards.classifier import ScoreScale
from framework.settings import Settings
from trainer.checkpoints import Checkpoint
from trainer.inputs import Inputs
from workers.pool import Pool, broadcast
from workers.roles import ModelRole, RolloutRole, StartingAdapter
from workers.worker import ModelSpec, Worker


class Roles:
    """Each role that has a pool. Roles in one pool share its processes, and take turns on its devices."""

    actor: ModelRole  # missing in an evaluation that only samples
    rollout: RolloutRole  # missing in the offline recipes
    critic: ModelRole | None = None
    reference: ModelRole | StartingAdapter | None = None
    reward: ModelRole | None = None

    def __init__(self, pools: Mapping[str, Pool], settings: Settings, inputs: Inputs, *, trains: bool = True) -> None:
        self._samples = "rollout" in pools
        for role, pool in pools.items():  # before any model loads, which may take minutes
            broadcast(pool, Worker.require_model, inputs.source_of(role))
            broadcast(pool, Worker.seed, settings.run.seed)
        policy = ModelSpec(
            source=inputs.policy,
            head="score" if settings.algorithm.objective == "reward_model" else "policy",
            dtype=settings.model.dtype,
            fast_path=settings.model.fast_path,
            budget_tokens=settings.actor.tokens_per_micro_batch,
            temperature=settings.rollout.temperature if settings.algorithm.is_online else 1.0,
        )
        if "actor" in pools:
            spec = replace(policy, training=settings.actor if trains else None, adapter=inputs.adapter)
            self.actor = ModelRole("actor", pools["actor"], spec)
        if "critic" in pools:
            self.critic = ModelRole("critic", pools["critic"], _critic_spec(policy, settings, inputs))
        if "reference" in pools:
            self.reference = ModelRole("reference", pools["reference"], replace(policy, source=inputs.reference))
        elif trains and settings.algorithm.needs_reference:
            self.reference = StartingAdapter(self.actor)
        if "reward" in pools:
            budget = settings.reward.model.tokens_per_micro_batch
            spec = replace(policy, source=inputs.source_of("reward"), head="classifier", budget_tokens=budget)
            self.reward = ModelRole("reward", pools["reward"], spec)
        if "rollout" in pools:
            gib = settings.rollout.cache_gib
            self.rollout = RolloutRole(pools["rollout"], policy, None if gib == "auto" else max(int(gib * 2**30), 1))
            if settings.model.lora.path is not None:
                self.rollout.load_weights(self.actor)

    @property
    def trained(self) -> list[ModelRole]:
        return [role for role in (self.actor, self.critic) if role is not None]

    def load(self, checkpoint: Checkpoint, *, whole: bool) -> None:
        """All that was trained, or only the actor's weights."""
        for role in self.trained if whole else [self.actor]:
            role.load(checkpoint.path / role.name, with_optimizer=whole)
        if self._samples:
            self.rollout.load_weights(self.actor)


def _critic_spec(policy: ModelSpec, settings: Settings, inputs: Inputs) -> ModelSpec:
    source = inputs.source_of("critic")
    return replace(
        policy,
        source=source,
        head="value",
        budget_tokens=settings.critic.tokens_per_micro_batch,
        training=settings.critic,
        adapter=inputs.adapter and inputs.adapter.for_another_model(),
        score_scale=ScoreScale.of(source) if settings.reward.model.output == "standardised" else None,
    )
