"""The settings of the actor, the critic and the reference."""

from typing import Literal

from framework.settings.types import (
    BelowOne,
    Count,
    Group,
    Natural,
    NonNegative,
    Positive,
    Revision,
    Share,
    Text,
    setting,
    with_default,
)


class TrainingSettings(Group):
    """The optimizer and the batches of the model that is trained."""

    lr: NonNegative = setting(
        "${x10_with_lora:1.0e-6}", "AdamW's learning rate. With LoRA, the default is ten times as high."
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate changes after the warm-up."
    )
    warmup_steps: Natural = setting(0, "The steps over which the learning rate rises linearly.")
    warmup_share: Share = setting(0.0, "The warm-up as a share of the run's steps. It applies if warmup_steps is 0.")
    min_lr_ratio: Share = setting(
        0.0, "The share of the learning rate towards which the linear and cosine schedules decay."
    )
    betas: tuple[BelowOne, BelowOne] = setting([0.9, 0.999], "AdamW's betas.")
    weight_decay: NonNegative = setting(0.01, "AdamW's weight decay.")
    max_grad_norm: Positive | None = setting(1.0, "The norm to which gradients are clipped. null turns clipping off.")
    rows_per_update: Count | None = setting(
        None, "PPO's mini-batch size: the prompts in one optimizer update. null means all the prompts of a step."
    )
    epochs_per_step: Count = setting(1, "PPO's epochs: the passes over each step's samples.")
    tokens_per_micro_batch: Count | Literal["auto"] = setting(
        "auto",
        "The tokens in one forward pass on one device. It changes memory and speed, not the result. auto takes the "
        "fastest size that fits. The reference uses the actor's.",
    )
    activation_checkpointing: bool | Literal["auto"] = setting(
        "auto",
        "Gradient checkpointing, which saves memory by recomputing activations. auto turns it on where memory needs "
        "it.",
    )


class OtherModelSettings(Group):
    """Another model for this role, with the same vocabulary as the one that is trained."""

    path: Text | None = setting(None, "A Hub name or a folder. null means the model that the run starts from.")
    revision: Revision | None = setting(None, "The branch, tag or commit of that model on the Hub.")


class CriticSettings(TrainingSettings):
    """PPO's value model, with its optimizer and batches."""

    model: OtherModelSettings
    lr: NonNegative = with_default(TrainingSettings, "lr", "${x10_with_lora:1.0e-5}")
    rows_per_update: Count | None = with_default(TrainingSettings, "rows_per_update", "${actor.rows_per_update}")
    epochs_per_step: Count = with_default(TrainingSettings, "epochs_per_step", "${actor.epochs_per_step}")
    tokens_per_micro_batch: Count | Literal["auto"] = with_default(
        TrainingSettings, "tokens_per_micro_batch", "${actor.tokens_per_micro_batch}"
    )
    activation_checkpointing: bool | Literal["auto"] = with_default(
        TrainingSettings, "activation_checkpointing", "${actor.activation_checkpointing}"
    )


class ReferenceSettings(Group):
    """The frozen model that KL terms and DPO compare with."""

    model: OtherModelSettings
