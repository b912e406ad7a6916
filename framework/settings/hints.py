"""What to tell someone who gives a key that is not a setting."""

from typing import Any

from framework.errors import suggest
from framework.settings.schema import PoolSettings, RewardTerm, holds_a_value, setting_fields, setting_keys

# The names in TRL's and peft's configs, where ours differ.
TRL_NAMES = {
    "model_name_or_path": "model.path",
    "model_revision": "model.revision",
    "bf16": "model.dtype",
    "torch_compile": "model.compile",
    "chat_template_path": "model.chat_template",
    **dict.fromkeys(("r", "lora_r", "lora_rank", "use_peft", "peft_config"), "model.lora.rank"),
    "lora_alpha": "model.lora.alpha",
    "lora_target_modules": "model.lora.target_modules",
    **dict.fromkeys(("dataset_name", "train_dataset"), "data.train_files"),
    "eval_dataset": "data.val_files",
    "dataset_text_field": "data.columns.text",
    "shuffle_dataset": "data.shuffle",
    "max_length": "data.max_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    **dict.fromkeys(
        ("per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "batch_size"),
        "data.rows_per_step (the rows in a step, over all devices; micro-batches are chosen for you)",
    ),
    "num_generations": "rollout.samples_per_prompt",
    "num_generations_eval": "val.samples_per_prompt",
    "max_completion_length": "rollout.max_new_tokens",
    "use_vllm": "rollout.backend",
    "vllm_tensor_parallel_size": "rollout.tensor_parallel_size",
    "vllm_gpu_memory_utilization": "rollout.cache_gib",
    "tools": "agent.tools",
    "environment_factory": "agent.environment",
    "rollout_func": "agent.program (a function that calls the model through chat completions)",
    "max_tool_calling_iterations": "agent.max_turns (one more, since it also counts the turn after the last result)",
    "reward_funcs": "reward.functions",
    "reward_weights": "reward.functions.NAME.weight",
    "beta": "algorithm.kl_loss_coef (in RLOO algorithm.kl_reward_coef, and in DPO algorithm.beta)",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "loss_type": "algorithm.loss or algorithm.loss_aggregation",
    "scale_rewards": "algorithm.advantage (dr_grpo does not scale)",
    "importance_sampling_level": "recipe=gspo",
    "mask_truncated_completions": "algorithm.truncated=mask",
    "vllm_importance_sampling_correction": "algorithm.correction",
    "learning_rate": "actor.lr",
    "lr_scheduler_type": "actor.lr_schedule",
    "warmup_ratio": "actor.warmup_share",
    **dict.fromkeys(("adam_beta1", "adam_beta2"), "actor.betas"),
    "num_iterations": "actor.epochs_per_step",
    "steps_per_generation": "actor.rows_per_update",
    "gradient_checkpointing": "actor.activation_checkpointing",
    "output_dir": "run.dir",
    "max_steps": "run.steps",
    "num_train_epochs": "run.epochs",
    "eval_steps": "run.val_every",
    "eval_on_start": "run.val_before_train",
    "save_steps": "run.save_every",
    "save_total_limit": "run.keep_checkpoints",
    "resume_from_checkpoint": "run.resume_from",
    "log_completions": "run.dump_rollouts",
    "report_to": "run.trackers",
    "run_name": "run.name",
}


def named_keys(key: str) -> list[str]:
    """Return the settings of the user-named pool or reward function that `key` lies in."""
    parts = key.split(".")
    group: Any = {"cluster.pools": PoolSettings, "reward.functions": RewardTerm}.get(".".join(parts[:2]))
    return list(setting_keys(group, ".".join(parts[:3]) + ".")) if group and len(parts) > 2 else []


def hint_for(key: str) -> str:
    """Return a sentence that suggests the setting which was probably meant, or an empty string."""
    name, named = key.rpartition(".")[2], named_keys(key)
    if name in TRL_NAMES and not named:
        return f" Did you mean {TRL_NAMES[name]}?"
    keys = named or [*dict(setting_fields()), "recipe"]
    same_name = [known for known in keys if known.rpartition(".")[2] == name]
    return f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(key, keys)


def unknown_key(key: str) -> str:
    return f"{key} is not a setting.{hint_for(key)}"


def not_a_single_setting(group: str) -> str:
    example = next(key for key in setting_keys() if key.startswith(f"{group}.") and holds_a_value(key))
    return f"{group} is a group of settings, such as {example}. `--help {group}` lists them."
