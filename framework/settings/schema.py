"""Types and limits of the settings. Their defaults and meanings are in config/config.yaml."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from framework.settings.types import (
    BelowOne,
    Count,
    Gibibytes,
    Natural,
    NonNegative,
    Positive,
    Revision,
    Seconds,
    Share,
    Text,
    Texts,
    TopK,
    TopP,
    Weight,
    as_list,
)

KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+"]
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]

# For each objective, the losses that it can have.
LOSSES = {
    "rl": ("ppo", "gspo", "cispo"),
    "pretrain": ("cross_entropy",),
    "sft": ("cross_entropy",),
    "reward_model": ("bradley_terry",),
    "dpo": ("sigmoid", "ipo"),
}


class _Group(BaseModel):
    """A field has a default here only so that the config.yaml of a run that predates it still loads."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LoraSettings(_Group):
    rank: Natural
    alpha: Positive | None
    target_modules: Texts
    path: Text | None
    revision: Revision | None = None

    @property
    def is_on(self) -> bool:
        return self.rank > 0 or self.path is not None


class ModelSettings(_Group):
    path: Text | None
    revision: Revision | None = None
    dtype: Literal["auto", "bf16", "fp32"]
    export_dtype: Literal["source", "fp32"]
    chat_template: Text | None
    chat_template_kwargs: dict[str, Any]
    max_position_embeddings: Count | None = None
    trust_remote_code: bool
    fast_path: bool
    compile: bool | Literal["auto"]
    lora: LoraSettings


class ColumnSettings(_Group):
    prompt: Text | None
    messages: Text | None
    answer: Text | None
    response: Text | None
    chosen: Text | None
    rejected: Text | None
    text: Text | None
    enable_thinking: Text | None = None


class DataSettings(_Group):
    train_files: Texts
    val_files: Texts
    val_share: BelowOne
    revision: Revision | dict[str, Revision] | None = None
    weights: Annotated[tuple[Positive, ...], BeforeValidator(as_list)] = ()
    max_rows: Count | None = None
    max_val_rows: Count | None = None
    rows_per_step: Count
    max_prompt_tokens: Count
    long_prompts: Literal["error", "drop", "truncate"]
    max_tokens: Annotated[int, Field(strict=True, ge=2)]
    long_rows: Literal["truncate", "drop", "error"]
    max_row_mib: Annotated[float, Field(strict=True, gt=0, le=1024)]
    shuffle: bool
    system_prompt: str | None
    special_tokens_as_text: bool = False
    transform: Text | None
    text_documents: Literal["file", "line"]
    cache_dir: Text | None
    columns: ColumnSettings

    @property
    def has_validation(self) -> bool:
        return bool(self.val_files or self.val_share)


class RolloutSettings(_Group):
    backend: Literal["auto", "native", "vllm"]
    samples_per_prompt: Count
    max_new_tokens: Count
    temperature: Positive
    top_p: TopP
    top_k: TopK
    stop: Texts
    cache_gib: Gibibytes | Literal["auto"]
    tensor_parallel_size: Count
    vllm: dict[str, Any]
    max_staleness: Annotated[int, Field(strict=True, ge=0, le=1)]
    max_log_prob_difference: Positive | None

    @property
    def needing_vllm(self) -> str | None:
        """A setting that does."""
        needs = {
            "rollout.backend=vllm": self.backend == "vllm",
            f"rollout.tensor_parallel_size={self.tensor_parallel_size}": self.tensor_parallel_size > 1,
            "rollout.vllm": bool(self.vllm),
        }
        return next((setting for setting, is_set in needs.items() if is_set), None)


class ValSettings(_Group):
    samples_per_prompt: Count
    temperature: NonNegative
    top_p: TopP | None
    top_k: TopK | None
    max_new_tokens: Count | None


class RewardModelSettings(_Group):
    path: Text | None
    revision: Revision | None = None
    label: Natural | Text | None
    output: Literal["logit", "probability", "standardised"]
    weight: Weight
    tokens_per_micro_batch: Count | Literal["auto"]


class RewardTerm(_Group):
    function: Text
    weight: Weight = 1.0
    kwargs: dict[str, Any] = {}


RESERVED_REWARD_NAMES = frozenset({"function", "model", "overlong", "reward"})  # the logs use them already


def named_terms(value: Any) -> Any:
    """Name each entry of a list after its function, with a number where that name is taken."""
    if isinstance(value, dict):
        return {name: {"function": term} if isinstance(term, str) else term for name, term in value.items()}
    terms: dict[str, Any] = {}
    for entry in as_list(value):
        term = entry if isinstance(entry, dict) else {"function": entry}
        name = stem = str(term.get("function")).rpartition(":")[2]
        number = 1
        while name in terms or name in RESERVED_REWARD_NAMES:
            number += 1
            name = f"{stem}_{number}"
        terms[name] = term
    return terms


class RewardSettings(_Group):
    function: Text | None
    weight: Weight
    kwargs: dict[str, Any]
    functions: Annotated[dict[str, RewardTerm], BeforeValidator(named_terms)]
    timeout_s: Seconds
    on_error: Literal["stop", "skip"]
    max_failed_steps: Count | None = None
    retries: Annotated[int, Field(strict=True, ge=0, le=20)] = 0
    retry_pause_s: Seconds = 1.0
    keep_special_tokens: bool = False
    processes: Count
    concurrency: Annotated[int, Field(strict=True, ge=1, le=512)]
    overlong_tokens: Natural
    overlong_penalty: NonNegative
    model: RewardModelSettings

    @property
    def is_by_source(self) -> bool:
        """No reward is given, so each row's data source has to pick one."""
        return self.function is None and not self.functions and self.model.path is None

    @property
    def terms(self) -> dict[str, RewardTerm]:
        function = "by_source" if self.is_by_source else self.function
        first = {"function": RewardTerm(function=function, weight=self.weight, kwargs=self.kwargs)} if function else {}
        return first | self.functions

    def key_of(self, term: str) -> str:
        return f"reward.functions.{term}.function" if term in self.functions else "reward.function"


class AlgorithmSettings(_Group):
    objective: Literal["rl", "pretrain", "sft", "reward_model", "dpo"]
    advantage: Text
    loss: Text
    loss_aggregation: Aggregation
    loss_scale_tokens: Count | None
    clip_low: NonNegative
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
    correction: Literal["auto", "none", "token", "sequence"]
    correction_cap: Annotated[float, Field(strict=True, ge=1)]
    truncated: Literal["keep", "mask", "penalise"]
    truncated_penalty: NonNegative
    critic_only_steps: Natural
    refill_rounds: Natural
    refill_by: Text
    beta: Positive
    label_smoothing: Annotated[float, Field(strict=True, ge=0, lt=0.5)]

    @property
    def is_online(self) -> bool:
        return self.objective == "rl"


class TrainingSettings(_Group):
    """How one model is updated."""

    lr: NonNegative
    lr_schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: Natural
    warmup_share: Share
    min_lr_ratio: Share
    betas: tuple[BelowOne, BelowOne]
    weight_decay: NonNegative
    max_grad_norm: Positive | None
    rows_per_update: Count | None
    epochs_per_step: Count
    tokens_per_micro_batch: Count | Literal["auto"]
    activation_checkpointing: bool | Literal["auto"]


class OtherModelSettings(_Group):
    path: Text | None
    revision: Revision | None = None


class CriticSettings(TrainingSettings):
    model: OtherModelSettings


class ReferenceSettings(_Group):
    model: OtherModelSettings


class PoolSettings(_Group):
    roles: Annotated[
        tuple[Literal["critic", "reference", "reward", "rollout"], ...], BeforeValidator(as_list), Field(min_length=1)
    ]
    nodes: Count = 1
    devices_per_node: Count = 1
    label_selector: dict[str, str] = {}


class ClusterSettings(_Group):
    launcher: Literal["ray", "inline"]
    address: Text | None
    device: Text
    nodes: Count
    devices_per_node: Count | None
    label_selector: dict[str, str] = {}
    device_memory_gib: Gibibytes | None
    offload: bool | Literal["auto"]
    sharding: Literal["full", "hybrid"]
    pools: dict[str, PoolSettings]
    start_timeout_s: Seconds
    heartbeat_timeout_s: Seconds
    stall_timeout_s: Seconds
    min_nodes: Count | None
    optimize_device_cache: bool | None
    optimize_cuda_cache: bool | None
    optimize_xpu_cache: bool | None
    force_compile: bool
    peak_tflops: Positive | None

    @property
    def label_selectors(self) -> dict[str, dict[str, str]]:
        """The pools' label selectors that are not empty, by the name of their setting."""
        others = {f"cluster.pools.{name}.label_selector": pool.label_selector for name, pool in self.pools.items()}
        return {key: value for key, value in {"cluster.label_selector": self.label_selector, **others}.items() if value}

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
    val_before_train: bool
    save_every: Natural | Literal["auto"]
    keep_checkpoints: Count | None
    keep_best: bool
    export_every: Natural = 0
    resume_from: Text | None
    time_limit_s: Positive | None
    max_restarts: Natural
    dump_rollouts: bool
    plugins: Texts
    callbacks: Texts
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(as_list)]
    project: Text
    name: Text | None
    profile_steps: Annotated[tuple[Count, ...], BeforeValidator(as_list)]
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
    reference: ReferenceSettings
    cluster: ClusterSettings
    run: RunSettings


def setting_keys(group: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    """The dotted name of every group and setting."""
    for name, field in group.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Group):
            yield from setting_keys(field.annotation, f"{prefix}{name}.")


# Groups whose keys users name.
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
