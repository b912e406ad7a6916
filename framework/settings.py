"""Types and limits of the settings. Their defaults and meanings are in config/config.yaml."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from framework.errors import InputError, suggest


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


# Numbers are strict, or `true` would pass for 1.
Count = Annotated[int, Field(strict=True, ge=1)]
Natural = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[float, Field(strict=True, gt=0)]
NonNegative = Annotated[float, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=10**6)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
Beta = Annotated[float, Field(strict=True, ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
KlEstimator = Literal["k1", "k2", "k3", "abs"]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"]


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(_Group):
    path: Text | None
    dtype: Literal["auto", "bf16", "fp32"]
    export_dtype: Literal["source", "fp32"]
    chat_template: Text | None
    chat_template_kwargs: dict[str, Any]
    trust_remote_code: bool
    fast_path: bool


class ColumnSettings(_Group):
    prompt: Text | None
    messages: Text | None
    answer: Text | None


class DataSettings(_Group):
    train_files: Texts
    val_files: Texts
    rows_per_step: Count
    max_prompt_tokens: Count
    long_prompts: Literal["error", "drop", "truncate"]
    shuffle: bool
    system_prompt: str | None
    columns: ColumnSettings


class RolloutSettings(_Group):
    backend: Literal["auto", "native"]
    samples_per_prompt: Count
    max_new_tokens: Count
    temperature: Positive
    top_p: Annotated[float, Field(strict=True, gt=0, le=1)]
    top_k: Annotated[int, Field(strict=True, ge=-1)]  # -1 is how vLLM and verl say "off"
    stop: Texts
    cache_gib: Positive | Literal["auto"]


class ValSettings(_Group):
    samples_per_prompt: Count
    temperature: NonNegative
    max_new_tokens: Count | None


class RewardModelSettings(_Group):
    path: Text | None
    label: Natural | Text | None
    output: Literal["logit", "probability"]
    tokens_per_micro_batch: Count


class RewardSettings(_Group):
    function: Text | None
    timeout_s: Seconds
    on_error: Literal["stop", "skip"]
    processes: Count
    model: RewardModelSettings


class AlgorithmSettings(_Group):
    advantage: Literal["grpo", "gae"]
    loss: Literal["ppo"]
    loss_aggregation: Aggregation
    clip_low: Share
    clip_high: NonNegative
    dual_clip: Annotated[float, Field(strict=True, gt=1)]
    value_clip: Positive
    gamma: Share
    lam: Share
    entropy_coef: NonNegative
    kl_loss_coef: NonNegative
    kl_loss_estimator: KlEstimator
    kl_reward_coef: NonNegative
    kl_reward_estimator: KlEstimator
    kl_target: Positive | None
    kl_horizon_sequences: Count
    truncated: Literal["keep", "mask", "penalise"]
    truncated_penalty: NonNegative

    @property
    def needs_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def needs_reference(self) -> bool:
        return self.kl_loss_coef > 0 or self.kl_reward_coef > 0


class TrainingSettings(_Group):
    """How one model is updated."""

    lr: NonNegative
    lr_schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: Natural
    min_lr_ratio: Share
    betas: tuple[Beta, Beta]
    weight_decay: NonNegative
    max_grad_norm: Positive | None
    rows_per_update: Count | None
    epochs_per_step: Count
    tokens_per_micro_batch: Count
    activation_checkpointing: bool


class CriticModelSettings(_Group):
    path: Text | None


class CriticSettings(TrainingSettings):
    model: CriticModelSettings


class PoolSettings(_Group):
    roles: Annotated[
        tuple[Literal["critic", "reference", "reward", "rollout"], ...], BeforeValidator(_as_list), Field(min_length=1)
    ]
    nodes: Count = 1
    devices_per_node: Count = 1


class ClusterSettings(_Group):
    launcher: Literal["ray", "inline"]
    address: Text | None
    device: Text
    nodes: Count
    devices_per_node: Count | None
    sharding: Literal["full", "hybrid"]
    pools: dict[str, PoolSettings]
    start_timeout_s: Seconds
    optimize_device_cache: bool | None
    optimize_cuda_cache: bool | None
    optimize_xpu_cache: bool | None
    force_compile: bool

    @property
    def cache_choices(self) -> dict[str, bool]:
        """The spellings of `optimize_device_cache` that were given, with their values."""
        names = ("optimize_device_cache", "optimize_cuda_cache", "optimize_xpu_cache")
        return {f"cluster.{name}": value for name in names if (value := getattr(self, name)) is not None}


class RunSettings(_Group):
    dir: Text | None
    steps: Count | None
    epochs: Count | None
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)]
    val_every: Natural
    dump_rollouts: bool
    plugins: Texts
    max_skipped_updates: Count


class Settings(_Group):
    model: ModelSettings
    data: DataSettings
    rollout: RolloutSettings
    val: ValSettings
    reward: RewardSettings
    algorithm: AlgorithmSettings
    actor: TrainingSettings
    critic: CriticSettings
    cluster: ClusterSettings
    run: RunSettings

    @property
    def roles(self) -> list[str]:
        """Those that the run needs."""
        optional = {
            "critic": self.algorithm.needs_critic,
            "reference": self.algorithm.needs_reference,
            "reward": self.reward.model.path is not None,
        }
        return ["actor", *(role for role, needed in optional.items() if needed), "rollout"]


def setting_keys(group: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    """The dotted name of every group and setting."""
    for name, field in group.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Group):
            yield from setting_keys(field.annotation, f"{prefix}{name}.")


def _pool_keys(key: str) -> list[str]:
    """If `key` lies in a named pool, that pool's settings."""
    parts = key.split(".")
    is_in_pool = parts[:2] == ["cluster", "pools"] and len(parts) > 2
    return list(setting_keys(PoolSettings, f"cluster.pools.{parts[2]}.")) if is_in_pool else []


def unknown_key(key: str) -> str:
    keys = _pool_keys(key) or [*setting_keys(), "recipe"]
    same_name = [known for known in keys if known.split(".")[-1] == key.split(".")[-1]]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, keys)
    return f"{key} is not a setting.{hint}"


def parse_settings(tree: Any, *, cluster_only: bool = False) -> Settings:
    """Check a composed tree of plain values. One error lists everything that is wrong.

    With `cluster_only`, the settings need not describe a whole run.
    """
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(error))) from None
    if conflicts := [*(() if cluster_only else _run_conflicts(settings)), *_cluster_conflicts(settings.cluster)]:
        raise InputError("\n".join(conflicts))
    return settings


def _explain(error: ValidationError) -> Iterator[str]:
    keys = set(setting_keys())
    complaints: dict[str, list[str]] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            yield unknown_key(key)
            continue
        # pydantic appends list indices and the names of a union's members.
        while key and key not in keys and key not in _pool_keys(key):
            key = key.rpartition(".")[0]
        subject = key if problem["type"] == "missing" else f"{key}={problem['input']!r}"
        message = problem["msg"][0].lower() + problem["msg"][1:]
        if problem["type"] == "string_type":  # turning it back would make 20261225 of 2026_12_25
            message += " (text that looks like a number needs two pairs of quotes: \"key='1.50'\")"
        complaints.setdefault(subject, []).append(message)
    for subject, messages in complaints.items():
        yield f"{subject}: {', or '.join(messages)}."


def _run_conflicts(settings: Settings) -> Iterator[str]:
    algorithm, data = settings.algorithm, settings.data
    if settings.model.path is None:
        yield "model.path is not set. Give a Hub name or a folder, or try recipe=quickstart."
    if not data.train_files:
        yield "data.train_files is not set. Give a JSON Lines or Parquet file."
    if settings.reward.function is None and settings.reward.model.path is None:
        yield "There is no reward. Set reward.function (gsm8k, or file.py:name) or reward.model.path."
    if data.columns.prompt and data.columns.messages:
        yield "data.columns.prompt and data.columns.messages both name the prompt. Set one."
    if algorithm.advantage == "grpo" and settings.rollout.samples_per_prompt == 1:
        yield "rollout.samples_per_prompt=1: grpo compares the samples of a prompt, so it needs at least 2."
    if algorithm.kl_target is not None and algorithm.kl_reward_coef == 0:
        yield "algorithm.kl_target adapts algorithm.kl_reward_coef, which is 0. Raise it, or set the target to null."
    if settings.critic.model.path is not None and not algorithm.needs_critic:
        yield f"critic.model.path is set, but {algorithm.advantage} has no critic. Use recipe=ppo."
    if settings.run.val_every and not data.val_files:
        yield "run.val_every is set, but data.val_files is not."


def _cluster_conflicts(cluster: ClusterSettings) -> Iterator[str]:
    is_spread = cluster.nodes > 1 or (cluster.devices_per_node or 1) > 1 or cluster.pools or cluster.address
    if cluster.launcher == "inline" and is_spread:
        yield "cluster.launcher=inline is one local process. For several devices, pools or an address, use ray."
    if "main" in cluster.pools:
        yield "cluster.pools.main: that is the actor's pool, which cluster.nodes and cluster.devices_per_node describe."
    placed = [role for pool in cluster.pools.values() for role in set(pool.roles)]
    for role in sorted({role for role in placed if placed.count(role) > 1}):
        yield f"cluster.pools: {role} is in more than one pool."
    if len(set(cluster.cache_choices.values())) > 1:
        given = " and ".join(f"{key}={str(value).lower()}" for key, value in cluster.cache_choices.items())
        yield f"{given} are spellings of one setting, and disagree. Give only cluster.optimize_device_cache."
