"""Where a run starts: at the beginning, at its own newest checkpoint, or at another run's."""

import hashlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import yaml

from framework.algorithms.schedules import RowOrder
from framework.data.mixing import choice_of
from framework.dotted import value_of
from framework.errors import InputError, brief
from framework.masking import masked
from framework.settings.schema import Settings
from trainer.startup.inputs import Inputs
from trainer.startup.revisions import (
    COMMITS,
    IDENTITY_FILE,
    checked_identity,
    merged_commits,
    model_commits,
    revision_hint,
)
from trainer.store.checkpoints import (
    Checkpoint,
    checkpoint_paths,
    find_checkpoint,
    newest_whole,
    remove_checkpoint,
    step_of,
)
from trainer.store.rundir import RunDirectory
from trainer.store.unfinished import complete_whole_saves

log = logging.getLogger("windlass")

# If one of these parts of the identity differs, a checkpoint's weights don't fit the run's model.
_OF_THE_WEIGHTS = ("model", "adapter", "head")
_DATA = "data (the content of the files and of the transform)"
_CHOICE = "choice of rows (data.weights and data.max_rows)"
# These settings were added after format 1. The values are what older runs behaved as having.
_LATER = {"data.special_tokens_as_text": False, "data.columns.enable_thinking": None}
_LATER |= {"reward.keep_special_tokens": False}
_LAST_ROWS = 8
# Messages show the values of these parts of an identity. Most other parts are digests.
_READABLE = ("recipe", "number of training rows", _CHOICE, *_LATER)


@dataclass(frozen=True)
class Start:
    identity: dict[str, Any]
    order: RowOrder
    checkpoint: Checkpoint | None = None
    # whether the optimizers, step and row position are restored too, or only the actor's weights
    continues: bool = False
    is_own: bool = False  # whether the checkpoint is in this run's directory

    @property
    def step(self) -> int:
        return self.order.start_step


def identity_of(settings: Settings, inputs: Inputs) -> dict[str, Any]:
    """Return the run's identity: what must not change on a resume, and its Hub commits. The keys appear in messages."""
    algorithm, adapter = settings.algorithm, inputs.adapter
    found = {f"{role}.model": inputs.source_of(role).revision for role in ("critic", "reference", "reward")}
    found |= {"model": inputs.policy.revision, "model.lora": adapter.revision if adapter else None}
    identity = {
        "recipe": f"{algorithm.objective} with {algorithm.advantage.rpartition(':')[2]}"
        if algorithm.is_online
        else algorithm.objective,
        "model": inputs.policy.fingerprint,
        "vocabulary": hashlib.sha256(json.dumps(sorted(inputs.tokenizer.get_vocab().items())).encode()).hexdigest(),
        "head": "score" if algorithm.objective == "reward_model" else "language model",
        "adapter": adapter and [adapter.config, hashlib.sha256(safetensors.torch.save(adapter.weights)).hexdigest()],
        "critic model": inputs.critic and inputs.critic.fingerprint,
        "reference model": inputs.reference.fingerprint,
        "reward model": inputs.reward_model and inputs.reward_model.source.fingerprint,
        _DATA: inputs.data_digests,
        "number of training rows": len(inputs.train),
        "order of the rows (run.seed and data.shuffle)": [settings.run.seed, settings.data.shuffle],
        _CHOICE: choice_of(settings.data),
        "selection of the rows within data.max_rows": settings.data.max_rows and _capped_rows(settings, inputs),
        **{key: value_of(settings, key) for key in _LATER},
        COMMITS: {"models": model_commits(settings, found), "data": inputs.data_commits},
    }
    return json.loads(json.dumps(identity))


def _capped_rows(settings: Settings, inputs: Inputs) -> list[Any]:
    """Return the positions of each entry's last rows, which reveal changes that data.max_rows would hide."""
    rows = [entry[row] for entry in inputs.train.entries for row in range(len(entry))[-_LAST_ROWS:]]
    places = [row.row.place if settings.algorithm.is_online else row[0].place for row in rows]
    return [settings.data.val_share, [place.rpartition(" ")[2] for place in places]]


def find_start(settings: Settings, inputs: Inputs, directory: RunDirectory) -> Start:
    """Decide where the run starts. The only change to the directory is to finalise saves that were fully written."""
    identity, data = identity_of(settings, inputs), settings.data
    checkpoint = None
    if directory.has_results():
        stored, before = _last_start(settings, directory)
        _require_same_run(stored, identity, settings, inputs)
        checkpoint = _own_checkpoint(before, settings, directory)
        identity[COMMITS] = merged_commits(stored, identity)
    is_own = continues = checkpoint is not None
    if checkpoint is None and (name := settings.run.resume_from) is not None:
        checkpoint = find_checkpoint("run.resume_from=", name)
        differing = _differing(checkpoint.state.identity, identity, inputs)
        if fatal := [key for key in differing if key in _OF_THE_WEIGHTS]:
            hint = revision_hint(checkpoint.state.identity, inputs.policy)
            raise InputError(
                f"run.resume_from={name} was made with another {' and '.join(fatal)}. Give its run's model settings, "
                f"or export it and use the result as model.path.{hint}"
            )
        continues = not differing
        if differing:
            log.info("Taking only the actor's weights of %s, which had another %s.", checkpoint.path, differing[0])
    position = (checkpoint.state.step, checkpoint.state.rows_done) if checkpoint and continues else (0, 0)
    order = RowOrder(
        len(inputs.train), data.rows_per_step, data.shuffle, settings.run.seed, *position, bool(data.weights)
    )
    if (last := order.total_steps(settings.run)) < (reached := max(order.start_step, directory.exported_step() or 0)):
        raise InputError(f"run.steps and run.epochs end the run at step {last}, and it is at step {reached} already.")
    if checkpoint and continues:
        log.info("Resuming from %s", checkpoint.path)
    return Start(identity, order, checkpoint, continues, is_own)


def rewind(directory: RunDirectory, start: Start) -> None:
    """Discard what the directory holds from after the starting step, so that each later step is recorded once."""
    for path in checkpoint_paths(directory.path):
        if step_of(path) > start.step:
            try:
                path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged"))
            except OSError:  # not every file system can rename a folder
                remove_checkpoint(path)
    for path in set(directory.path.glob("checkpoints/*.partial")) - set(checkpoint_paths(directory.path)):
        shutil.rmtree(path, ignore_errors=True)
    directory.drop_steps_after(start.step if start.is_own else -1)


def _last_start(settings: Settings, directory: RunDirectory) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the identity and the flattened settings that the run's last start stored."""
    if not (directory.path / IDENTITY_FILE).exists():
        directory.require_unused()
    try:
        stored = checked_identity(json.loads((directory.path / IDENTITY_FILE).read_bytes()))
        return stored, dict(_flat(masked(yaml.safe_load((directory.path / "config.yaml").read_bytes()))))
    except (OSError, ValueError, AttributeError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"run.dir={settings.run.dir}: its {IDENTITY_FILE} or config.yaml cannot be read. To go on from one of its "
            f"checkpoints, give that as run.resume_from, with another run.dir. {brief(error)}"
        ) from None


def _require_same_run(stored: dict[str, Any], identity: dict[str, Any], settings: Settings, inputs: Inputs) -> None:
    if differing := _differing(stored, identity, inputs):
        stored = _with_later_parts(stored)
        changes = [f"{key} ({stored[key]}, not {identity[key]})" if key in _READABLE else key for key in differing]
        raise InputError(
            f"run.dir={settings.run.dir} holds a run with another {', and another '.join(changes)}. Name another "
            f"directory; run.resume_from can start it from this one's checkpoint.{revision_hint(stored, inputs.policy)}"
        )


def _own_checkpoint(before: dict[str, Any], settings: Settings, directory: RunDirectory) -> Checkpoint | None:
    name = f"run.dir={settings.run.dir}"
    complete_whole_saves(directory.path)
    checkpoint = newest_whole(directory.path)
    if checkpoint is None and directory.exported_step() is not None:
        raise InputError(f"{name} holds a finished run without a checkpoint to go on from. Name another directory.")
    if checkpoint is not None and settings.run.resume_from not in (None, before.get("run.resume_from")):
        raise InputError(f"run.resume_from starts a new run, and {name} has checkpoints. Name another directory.")
    if checkpoint is None:
        log.info("The run in this directory saved no checkpoint, so it starts again.")
    for key, value in _flat(masked(settings.model_dump(mode="json"))):
        if key != "run.dir" and before.get(key, value) != value:
            log.info("Changed since the last start: %s, from %r to %r.", key, before[key], value)
    return checkpoint


def _with_later_parts(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {_CHOICE: None, **_LATER, **stored}


def _differing(stored: Mapping[str, Any], identity: Mapping[str, Any], inputs: Inputs) -> list[str]:
    """Return the parts of the identity that changed. Commits do not count, since two may hold the same files."""
    stored = _with_later_parts(stored)
    differing = [key for key, value in identity.items() if key != COMMITS and stored.get(key, value) != value]
    if _DATA in differing and COMMITS not in stored and stored[_DATA] == inputs.former_data_digests():
        differing.remove(_DATA)
    return [key for key in differing if not (key.endswith(" model") and {"model", "recipe"} & set(differing))]


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and key not in ("chat_template_kwargs", "pools", "vllm", "kwargs", "functions"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
