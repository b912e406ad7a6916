"""Checking a composed tree of settings: each value, and then the values against each other."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from framework.errors import InputError, suggest
from framework.settings import LOSSES, ClusterSettings, PoolSettings, Settings, setting_keys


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


def parse_settings(tree: Any, command: str | None = None) -> Settings:
    """Check a composed tree of plain values for what the command needs. One error lists everything that is wrong."""
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(error))) from None
    conflicts = list(_cluster_conflicts(settings.cluster))
    if command != "doctor":
        conflicts[:0] = [*_input_conflicts(settings, command), *_algorithm_conflicts(settings, command)]
        conflicts += _rollout_conflicts(settings)
    if conflicts:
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


def _input_conflicts(settings: Settings, command: str | None) -> Iterator[str]:
    data, lora = settings.data, settings.model.lora
    if settings.model.path is None:
        yield "model.path is not set. Give a Hub name or a folder, or try recipe=quickstart."
    if command == "eval" and not (data.val_files or (data.train_files and data.val_share)):
        yield "There is nothing to evaluate on. Set data.val_files, or data.train_files with data.val_share."
    if command not in ("eval", "plan") and not data.train_files:
        yield "data.train_files is not set. Give a file, a folder, a pattern or hub:OWNER/NAME."
    if data.val_files and data.val_share:
        yield "data.val_files and data.val_share both give the validation rows. Set one."
    for name in ("val_every", "keep_best"):
        if getattr(settings.run, name) and not data.has_validation:
            yield f"run.{name} is set, but neither data.val_files nor data.val_share is."
    if command == "eval" and settings.run.resume_from:
        yield "run.resume_from is for training. To evaluate a checkpoint, export it first."
    if data.columns.prompt and data.columns.messages:
        yield "data.columns.prompt and data.columns.messages both name the prompt. Set one."
    if (lora.alpha or lora.target_modules) and not lora.is_on:
        yield "model.lora has settings, but is off. Set model.lora.rank, such as to 16."
    if lora.target_modules and lora.path:
        yield "model.lora.path brings its own targets. Leave model.lora.target_modules out."


def _algorithm_conflicts(settings: Settings, command: str | None) -> Iterator[str]:
    algorithm = settings.algorithm
    if algorithm.loss not in LOSSES[algorithm.objective]:
        choices = " or ".join(LOSSES[algorithm.objective])
        yield f"algorithm.loss={algorithm.loss!r}: this recipe takes {choices}."
    if algorithm.label_smoothing and algorithm.loss not in ("sigmoid", "bradley_terry"):
        yield f"algorithm.label_smoothing does not apply to algorithm.loss={algorithm.loss}."
    if settings.critic.model.path is not None and not algorithm.needs_critic:
        yield "critic.model.path is set, but this recipe has no critic. Use recipe=ppo."
    if settings.reference.model.path is not None and not algorithm.needs_reference:
        yield "reference.model.path is set, but nothing needs a reference: that takes recipe=dpo or a KL coefficient."
    if not algorithm.is_online:
        online_only = {
            "reward.function": settings.reward.function,
            "reward.model.path": settings.reward.model.path,
            "algorithm.kl_loss_coef": algorithm.kl_loss_coef,
            "algorithm.kl_reward_coef": algorithm.kl_reward_coef,
            "algorithm.entropy_coef": algorithm.entropy_coef,
            "actor.rows_per_update": settings.actor.rows_per_update,
            "actor.epochs_per_step": settings.actor.epochs_per_step > 1,
        }
        for key in (key for key, is_set in online_only.items() if is_set):
            yield f"{key} is for the online recipes. A step of {algorithm.objective} is one update on its rows."
    elif command not in ("inspect", "eval"):
        if settings.reward.function is None and settings.reward.model.path is None and command != "plan":
            yield "There is no reward. Set reward.function (gsm8k, or file.py:name) or reward.model.path."
        if algorithm.advantage == "grpo" and settings.rollout.samples_per_prompt == 1:
            yield "rollout.samples_per_prompt=1: grpo compares the samples of a prompt, so it needs at least 2."
    if algorithm.kl_target is not None and algorithm.kl_reward_coef == 0:
        yield "algorithm.kl_target adapts algorithm.kl_reward_coef, which is 0. Raise it, or set the target to null."


def _rollout_conflicts(settings: Settings) -> Iterator[str]:
    rollout = settings.rollout
    if rollout.backend == "native" and rollout.needing_vllm:
        yield f"{rollout.needing_vllm} is for vLLM, and rollout.backend is native."
    pools = [set(pool.roles) & set(settings.roles) for pool in settings.cluster.pools.values()]
    if rollout.max_staleness and {"rollout"} not in pools:
        yield (
            "rollout.max_staleness=1 samples while the actor trains, so it needs an online recipe and a pool for the "
            "rollout alone, such as cluster.pools.sampling.roles=rollout."
        )


def _cluster_conflicts(cluster: ClusterSettings) -> Iterator[str]:
    is_spread = cluster.nodes > 1 or (cluster.devices_per_node or 1) > 1 or cluster.pools or cluster.address
    if cluster.launcher == "inline" and is_spread:
        yield "cluster.launcher=inline is one local process. For several devices, pools or an address, use ray."
    if (cluster.min_nodes or 0) > cluster.nodes:
        yield f"cluster.min_nodes={cluster.min_nodes} is more than cluster.nodes={cluster.nodes}."
    if "main" in cluster.pools:
        yield "cluster.pools.main: that is the actor's pool, which cluster.nodes and cluster.devices_per_node describe."
    placed = [role for pool in cluster.pools.values() for role in set(pool.roles)]
    for role in sorted({role for role in placed if placed.count(role) > 1}):
        yield f"cluster.pools: {role} is in more than one pool."
    if len(set(cluster.cache_choices.values())) > 1:
        given = " and ".join(f"{key}={str(value).lower()}" for key, value in cluster.cache_choices.items())
        yield f"{given} are spellings of one setting, and disagree. Give only cluster.optimize_device_cache."
