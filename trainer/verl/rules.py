"""The translations that combine several of verl's keys, or change a value. Each function returns some of our settings.

Under a named recipe, a function applies only if the first key that it reads was given, or if the other given keys
change its result.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Protocol

from engine.sampler.backend import has_vllm
from framework.errors import InputError


class Get(Protocol):
    def __call__(self, key: str) -> Any:
        """Return a key's value, or verl's default."""

    def is_given(self, key: str) -> bool: ...


Ours = dict[str, Any]

_ADVANTAGES = {name: name for name in ("gae", "grpo", "rloo", "remax")} | {
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_KL_NAMES = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_KL = {name + mark: ours + mark for name, ours in _KL_NAMES.items() for mark in ("", "+")}
_UNLIMITED_REFILL_ROUNDS = 10


def one_of(get: Get, key: str, choices: Mapping[Any, Any], advice: str = "") -> Any:
    if isinstance(value := get(key), list | dict) or value not in choices:
        raise InputError(f"{key}={value}: Windlass has only {', '.join(map(str, choices))}. {advice}".strip())
    return choices[value]


def lora(get: Get) -> Ours:
    if not get("MODEL.lora_rank") or get("MODEL.lora_adapter_path"):
        return {}
    targets = get("MODEL.target_modules")
    return {
        "model.lora.alpha": get("MODEL.lora_alpha"),
        "model.lora.target_modules": None if targets == "all-linear" else targets,
    }


def warm_up(get: Get) -> Ours:
    return {"actor.warmup_steps": max(get("ACTOR.optim.lr_warmup_steps") or 0, 0)}


def saving(get: Get) -> Ours:
    every = get("trainer.save_freq")
    return {"run.save_every": "auto" if every == "after_each_epoch" else max(every, 0)}


def exporting(get: Get) -> Ours:
    """Export as often as verl saves `hf_model`. After the last step, Windlass exports anyway."""
    if "hf_model" not in (get("ACTOR.checkpoint.save_contents") or ()):
        return {}
    every = get("trainer.save_freq")
    return {"run.export_every": every} if every != "after_each_epoch" and every > 0 else {}


def training_rows(get: Get) -> Ours:
    return {"data.max_rows": most} if (most := get("data.train_max_samples") or 0) > 0 else {}


def validation_rows(get: Get) -> Ours:
    most = get("data.val_max_samples") or 0
    return {"data.max_val_rows": most} if most > 0 and get("data.val_files") else {}


def thinking_column(get: Get) -> Ours:
    """Name the column only if it is not the default, which is recognised anyway and need not exist."""
    name = get("data.enable_thinking_key")
    return {} if name in (None, "enable_thinking") else {"data.columns.enable_thinking": name}


def validating(get: Get) -> Ours:
    every = get("trainer.test_freq")
    return {"run.val_every": max(every, 0) if every != "after_each_epoch" and get("data.val_files") else 0}


def directory(get: Get) -> Ours:
    named = (
        get("trainer.default_local_dir")
        or f"checkpoints/{get('trainer.project_name')}/{get('trainer.experiment_name')}"
    )
    fresh = {"run.dir": f"{named}/${{now:%Y-%m-%d_%H-%M-%S}}"}
    from_path = {"run.dir": named, "run.resume_from": get("trainer.resume_from_path")}
    return one_of(get, "trainer.resume_mode", {"auto": {"run.dir": named}, "disable": fresh, "resume_path": from_path})


def trackers(get: Get) -> Ours:
    """Keep those of verl's loggers that Windlass has and that are installed."""
    given = [logger] if isinstance(logger := get("trainer.logger") or [], str) else logger
    if not (names := [name for name in ("tensorboard", "wandb", "mlflow") if name in given and find_spec(name)]):
        return {}
    return {
        "run.trackers": names,
        "run.project": str(get("trainer.project_name")),
        "run.name": str(get("trainer.experiment_name")),
    }


def advantage(get: Get) -> Ours:
    name = one_of(get, "algorithm.adv_estimator", _ADVANTAGES, "algorithm.advantage=file.py:name adds your own.")
    return {
        "algorithm.advantage": "dr_grpo" if name == "grpo" and not get("algorithm.norm_adv_by_std_in_grpo") else name
    }


def critic(get: Get) -> Ours:
    """Translate the critic's keys. verl already updates the actor in step `critic_warmup`, so ours is one less."""
    has_critic, warm_up_steps = get("algorithm.adv_estimator") == "gae", get("trainer.critic_warmup")
    one_of(get, "critic.enable", dict.fromkeys([None, has_critic]), "The advantage decides whether there is a critic.")
    if not has_critic:
        one_of(get, "trainer.critic_warmup", dict.fromkeys([0, 1]), "This advantage has no critic.")
        return {"critic.model.path": None}
    one_of(get, "critic.loss_agg_mode", dict.fromkeys([None, get("ACTOR.loss_agg_mode")]), "It follows the actor's.")
    one_of(get, "critic.model.lora_rank", {get("MODEL.lora_rank"): None}, "The critic has the actor's LoRA rank.")
    return {
        "algorithm.critic_only_steps": max(warm_up_steps - 1, 0),
        "critic.warmup_steps": max(get("critic.optim.lr_warmup_steps") or 0, 0),
    }


def loss(get: Get) -> Ours:
    choices = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
    return {
        "algorithm.loss": one_of(
            get, "ACTOR.policy_loss.loss_mode", choices, "algorithm.loss=file.py:name adds your own."
        )
    }


def aggregation(get: Get) -> Ours:
    mode, is_gspo = get("ACTOR.loss_agg_mode"), get("ACTOR.policy_loss.loss_mode") == "gspo"
    return {"algorithm.loss_aggregation": "seq-mean-token-mean" if is_gspo else mode}


def clip_low(get: Get) -> Ours:
    return {"algorithm.clip_low": get("ACTOR.clip_ratio") if (own := get("ACTOR.clip_ratio_low")) is None else own}


def clip_high(get: Get) -> Ours:
    return {"algorithm.clip_high": get("ACTOR.clip_ratio") if (own := get("ACTOR.clip_ratio_high")) is None else own}


def kl_loss(get: Get) -> Ours:
    if not get("ACTOR.use_kl_loss"):
        return {"algorithm.kl_loss_coef": 0.0}
    estimator = one_of(get, "ACTOR.kl_loss_type", _KL)
    return {"algorithm.kl_loss_coef": get("ACTOR.kl_loss_coef"), "algorithm.kl_loss_estimator": estimator}


def kl_reward(get: Get) -> Ours:
    if not (get("algorithm.use_kl_in_reward") and (coef := get("algorithm.kl_ctrl.kl_coef"))):
        return {"algorithm.kl_reward_coef": 0.0, "algorithm.kl_target": None}
    targets = {"fixed": None, "adaptive": get("algorithm.kl_ctrl.target_kl")}
    return {
        "algorithm.kl_reward_coef": coef,
        "algorithm.kl_reward_estimator": one_of(get, "algorithm.kl_penalty", _KL),
        "algorithm.kl_target": one_of(get, "algorithm.kl_ctrl.type", targets),
        "algorithm.kl_horizon_sequences": get("algorithm.kl_ctrl.horizon"),
    }


def correction(get: Get) -> Ours:
    level = get("algorithm.rollout_correction.rollout_is")
    return {"algorithm.correction": level or ("auto" if get("rollout.max_staleness") else "none")}


def response_length(get: Get) -> Ours:
    return {"rollout.max_new_tokens": tokens} if (tokens := get("ROLLOUT.response_length")) else {}


def refilling(get: Get) -> Ours:
    if not get("algorithm.filter_groups.enable"):
        return {"algorithm.refill_rounds": 0}
    batches, metric = get("algorithm.filter_groups.max_num_gen_batches"), get("algorithm.filter_groups.metric") or "acc"
    return {
        "algorithm.refill_rounds": max(batches - 1, 1) if batches > 0 else _UNLIMITED_REFILL_ROUNDS,
        "algorithm.refill_by": "reward" if metric in ("seq_reward", "seq_final_reward") else metric,
    }


def prompts(get: Get) -> Ours:
    choices, advice = {"error": "error", "left": "truncate"}, "data.filter_overlong_prompts=True drops them."
    drops = get("data.filter_overlong_prompts")
    return {"data.long_prompts": "drop" if drops else one_of(get, "data.truncation", choices, advice)}


def prompt_column(get: Get) -> Ours:
    return {"data.columns.prompt": get("data.prompt_key")}


def validation_sampling(get: Get) -> Ours:
    return {"val.temperature": get("ROLLOUT.val_kwargs.temperature") if get("ROLLOUT.val_kwargs.do_sample") else 0.0}


def replicas(get: Get) -> Ours:
    """Keep tensor parallelism only for vLLM. The native sampler has a whole model on each device."""
    return (
        {"rollout.tensor_parallel_size": get("ROLLOUT.tensor_model_parallel_size")}
        if has_vllm() and get("rollout.backend") != "native"
        else {}
    )


def reward(get: Get) -> Ours:
    file, has_model = get("reward.custom_reward_function.path"), get("reward.reward_model.enable")
    if has_model:
        advice = "To add a function's score to the model's, give it as reward.function."
        one_of(get, "reward.custom_reward_function.path", {None: None}, advice)
        if not (path := get("reward.reward_model.model_path")):
            raise InputError("reward.reward_model.enable=True needs reward.reward_model.model_path.")
        return {"reward.model.path": path}
    return {"reward.function": f"{file}:{get('reward.custom_reward_function.name')}"} if file else {}


def overlong(get: Get) -> Ours:
    """Translate the overlong penalty, which only verl's `dapo` reward manager applies."""
    group, managers = (
        "reward.reward_kwargs.overlong_buffer_cfg",
        {"naive": False, "batch": False, "prime": False, "dapo": True},
    )
    if not get(f"{group}.enable") & one_of(get, "reward.reward_manager.name", managers):
        return {"reward.overlong_tokens": 0}
    one_of(get, "reward.reward_kwargs.max_resp_len", dict.fromkeys([None, get("data.max_response_length")]))
    return {"reward.overlong_tokens": get(f"{group}.len"), "reward.overlong_penalty": get(f"{group}.penalty_factor")}


def dumps(get: Get) -> Ours:
    return {"run.dump_rollouts": any([get("trainer.rollout_data_dir"), get("trainer.validation_data_dir")])}


def long_rows(get: Get) -> Ours:
    return {"data.long_rows": one_of(get, "data.truncation", {"error": "error", "right": "truncate"})}


def sft_columns(get: Get) -> Ours:
    paths = {role: [get(f"data.{role}_key"), *(get(f"data.{role}_dict_keys") or ())] for role in ("prompt", "response")}
    return {f"data.columns.{role}": ".".join(path) for role, path in paths.items() if path[0]}


def implied_by(recipe: str) -> dict[str, Any]:
    """Return the values that replace verl's defaults under one of our recipes."""
    estimators = {ours: theirs for theirs, ours in _ADVANTAGES.items()} | dict.fromkeys(
        ["ppo", "ppo_1b", "sentiment"], "gae"
    )
    return {"algorithm.adv_estimator": estimators.get(recipe, "grpo"), "reward.reward_manager.name": "dapo"}


_SHARED = (
    *(lora, warm_up, saving, exporting, validating, directory, trackers),
    *(training_rows, validation_rows, thinking_column),
)
SFT_RULES = (*_SHARED, long_rows, sft_columns)
ONLINE_RULES = (
    *_SHARED,
    *(advantage, critic, loss, aggregation, clip_low, clip_high, kl_loss, kl_reward, correction, refilling),
    *(prompts, response_length, prompt_column, validation_sampling, replicas, reward, overlong, dumps),
)
