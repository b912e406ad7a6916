"""The whole tree of settings, and their dotted keys. Other packages import the groups from here."""

from collections.abc import Iterator

from pydantic.fields import FieldInfo

from framework.settings.deprecated import DEPRECATED
from framework.settings.groups.agent import AgentSettings
from framework.settings.groups.algorithm import LOSSES, Aggregation, AlgorithmSettings
from framework.settings.groups.cluster import ClusterSettings, PoolSettings
from framework.settings.groups.data import ColumnSettings, DataSettings
from framework.settings.groups.model import LoraSettings, ModelSettings
from framework.settings.groups.reward import (
    RESERVED_REWARD_NAMES,
    RewardModelSettings,
    RewardSettings,
    RewardTerm,
    named_terms,
)
from framework.settings.groups.rollout import RolloutSettings, ValSettings
from framework.settings.groups.run import RunSettings
from framework.settings.groups.training import CriticSettings, OtherModelSettings, ReferenceSettings, TrainingSettings
from framework.settings.types import Group

__all__ = [
    "FREE_FORM",
    "LOSSES",
    "RESERVED_REWARD_NAMES",
    "AgentSettings",
    "Aggregation",
    "AlgorithmSettings",
    "ClusterSettings",
    "ColumnSettings",
    "CriticSettings",
    "DataSettings",
    "LoraSettings",
    "ModelSettings",
    "OtherModelSettings",
    "PoolSettings",
    "ReferenceSettings",
    "RewardModelSettings",
    "RewardSettings",
    "RewardTerm",
    "RolloutSettings",
    "RunSettings",
    "Settings",
    "TrainingSettings",
    "ValSettings",
    "group_of",
    "holds_a_value",
    "is_group",
    "is_setting",
    "named_terms",
    "setting_fields",
    "setting_keys",
]


class Settings(Group):
    model: ModelSettings
    data: DataSettings
    rollout: RolloutSettings
    val: ValSettings
    agent: AgentSettings
    reward: RewardSettings
    algorithm: AlgorithmSettings
    actor: TrainingSettings
    critic: CriticSettings
    reference: ReferenceSettings
    cluster: ClusterSettings
    run: RunSettings

    @property
    def scores_by_source(self) -> bool:
        """Return whether each row's data source picks a built-in reward, since nothing else gives one."""
        return self.reward.is_by_source and not (self.agent.environment or self.agent.program)


def group_of(field: FieldInfo) -> type[Group] | None:
    """Return the class of a field that is a group, or None for a single setting."""
    return field.annotation if isinstance(field.annotation, type) and issubclass(field.annotation, Group) else None


def setting_fields(group: type[Group] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every group and setting with its dotted key."""
    for name, field in group.model_fields.items():
        yield prefix + name, field
        if inner := group_of(field):
            yield from setting_fields(inner, f"{prefix}{name}.")


def setting_keys(group: type[Group] = Settings, prefix: str = "") -> Iterator[str]:
    """Yield every key that a user may give, which includes the deprecated spellings."""
    yield from (key for key, _ in setting_fields(group, prefix))
    yield from DEPRECATED if group is Settings else ()


# The user chooses the keys within these groups.
FREE_FORM = (
    "model.chat_template_kwargs.",
    "data.revision.",
    "cluster.pools.",
    "cluster.label_selector.",
    "rollout.vllm.",
    "reward.kwargs.",
    "reward.functions.",
)
_KEYS = frozenset(setting_keys())

_GROUPS = frozenset(key.rpartition(".")[0] for key in _KEYS)


def is_group(key: str) -> bool:
    return key in _GROUPS


def holds_a_value(key: str) -> bool:
    """Return whether the key is that of a single setting, or lies within one whose keys users name."""
    return key in _KEYS - _GROUPS or key.startswith(FREE_FORM)


def is_setting(key: str) -> bool:
    return key in _KEYS or key == "recipe" or key.startswith(("hydra", *FREE_FORM))
