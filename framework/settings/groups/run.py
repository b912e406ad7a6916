"""The settings of a run's length, checkpoints and trackers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from framework.settings.types import Count, Group, Natural, Positive, Text, Texts, as_list, setting


class RunSettings(Group):
    """The length of the run, and what it saves and reports."""

    dir: Text | None = setting(
        None,
        "The folder for metrics, checkpoints and the trained model. If it already holds this run, the run resumes. "
        "null makes a new one under outputs/.",
    )
    steps: Count | None = setting(
        None,
        "The steps to train for. With run.epochs too, the run ends at whichever comes first. With neither, it takes "
        "one epoch.",
    )
    epochs: Count | None = setting(None, "The passes over the training data.")
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = setting(
        0, "The random seed, for the order of the rows, sampling and new weights."
    )
    val_every: Natural = setting(
        0, "Validate every so many steps. Validation also runs after the last step, and with 0 only then."
    )
    val_before_train: bool = setting(True, "Validate before the first step too.")
    save_every: Natural | Literal["auto"] = setting(
        "auto",
        "Save a checkpoint every so many steps, and after the last. auto saves every 10 minutes. 0 saves only if the "
        "run is stopped early.",
    )
    keep_checkpoints: Count | None = setting(2, "How many of the newest checkpoints to keep. null keeps all.")
    keep_best: bool = setting(False, "Also save and keep the checkpoint with the best validation result.")
    export_every: Natural = setting(
        0, "Also export the model in Hugging Face's format every so many steps. With 0, it is exported only at the end."
    )
    resume_from: Text | None = setting(None, "A checkpoint, or another run's directory, from which to start a new run.")
    time_limit_s: Positive | None = setting(
        None, "Save and exit with status 75 before a step that would take the run past this many seconds."
    )
    max_restarts: Natural = setting(3, "How many times lost workers are replaced without a new checkpoint in between.")
    dump_rollouts: bool = setting(False, "Write each step's samples to rollouts/ in the run directory.")
    plugins: Texts = setting([], "Modules to import first on every node, such as one that registers a device.")
    callbacks: Texts = setting([], "Subclasses of windlass.Callback, each as file.py:Name or package.module:Name.")
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(as_list)] = setting(
        [], "Where to send the metrics, besides the run directory."
    )
    project: Text = setting("windlass", "The project in W&B, or the experiment in MLflow.")
    name: Text | None = setting(None, "The run's name in W&B and MLflow. null means the name of the run directory.")
    profile_steps: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = setting(
        [], "The steps for which to write a trace with torch's profiler."
    )
    max_skipped_updates: Count = setting(
        3, "An update whose gradient is not finite is skipped. This many in a row end the run."
    )
