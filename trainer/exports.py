"""Writing what a run trained, with all that the next stage needs to know of it: at its end, and every N steps."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from engine.model.export import Destination
from engine.progress import slow_work
from framework.errors import InputError, brief
from framework.models.sources import PROCESSORS_TEMPLATE, ModelSource
from framework.rewards.classifier import ScoreScale, describe_reward_model
from framework.settings.schema import Settings
from trainer.recipes.interface import Recipe
from trainer.session import Session
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")

_FOLDER, _REDONE_FOLDER = "exports", "exports_redone"


def export_run(session: Session, actor: ModelRole, recipe: Recipe, step: int) -> None:
    session.directory.make_room_for_export(step)
    write_export(session, actor, recipe, session.directory.path)
    announce_export(session.directory.path, session.settings)


def write_export(session: Session, actor: ModelRole, recipe: Recipe, parent: Path) -> None:
    """Write `model`, and with LoRA `adapter`, into this folder. Training can go on afterwards."""
    settings, inputs = session.settings, session.inputs
    scale = recipe.score_scale()
    with export_destination(parent, settings) as destination:
        actor.export(destination)
        describe_export(destination, settings, inputs.policy, inputs.tokenizer, inputs.end_ids, scale)


@contextmanager
def export_destination(parent: Path, settings: Settings) -> Iterator[Destination]:
    """Yield temporary folders to fill, and give them their final names once they are complete."""
    names = ["adapter", "model"] if settings.model.lora.is_on else ["model"]
    partials = {name: parent / f"{name}.partial" for name in names}
    with ExitStack() as stack:
        try:
            for partial in partials.values():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                stack.callback(shutil.rmtree, partial, ignore_errors=True)
            yield Destination(partials["model"], partials.get("adapter"), settings.model.export_dtype == "fp32")
        except OSError as error:
            raise InputError(f"The model cannot be written to {parent}. {brief(error)}") from None
        for name, partial in partials.items():
            partial.rename(parent / name)


def announce_export(parent: Path, settings: Settings) -> None:
    log.info("\nThe trained model is in %s", parent / "model")
    if settings.model.lora.is_on:
        log.info("Its adapter alone is in %s", parent / "adapter")


def describe_export(
    destination: Destination,
    settings: Settings,
    policy: ModelSource,
    tokenizer: Any,
    end_ids: frozenset[int],
    scale: ScoreScale | None,
) -> None:
    folder = destination.model
    if settings.algorithm.objective == "reward_model":
        describe_reward_model(folder, policy, tokenizer, settings, scale)
    elif end_ids != policy.end_ids(tokenizer):
        # A base model that learned to end its turns with the template's token has to stop there in `generate` too.
        file = folder / "generation_config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        file.write_text(json.dumps(config | {"eos_token_id": sorted(end_ids)}, indent=2))
    if (policy.folder / PROCESSORS_TEMPLATE).is_file() and isinstance(tokenizer.chat_template, str):
        (folder / PROCESSORS_TEMPLATE).write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    for place in filter(None, (folder, destination.adapter)):
        tokenizer.save_pretrained(place)


def export_if_due(session: Session, actor: ModelRole, recipe: Recipe, step: int) -> None:
    every, run = session.settings.run.export_every, session.directory.path
    folder, partial = run / _FOLDER / f"step_{step}", run / _FOLDER / f".step_{step}.partial"
    if not (every and step and step % every == 0) or folder.exists():
        return
    for path in (folder.parent, partial):  # without parents, so as not to recreate a run directory that was moved
        path.mkdir(exist_ok=True)
    try:
        write_export(session, actor, recipe, partial)
        partial.rename(folder)
    finally:
        _remove(partial)
    _remove(run / _REDONE_FOLDER / folder.name)
    log.info("The model of step %d is in %s", step, folder / "model")


def set_aside_exports_after(run: Path, step: int) -> None:
    """Move the exports of later steps aside, since those steps will be trained again.

    They are not deleted yet, because they may be all that is left of those steps.
    """
    for path in list(run.glob(f"{_FOLDER}/.step_*.partial")):
        _remove(path)
    for path in list(run.glob(f"{_FOLDER}/step_*")):
        if (number := path.name.removeprefix("step_")).isdecimal() and int(number) > step:
            (run / _REDONE_FOLDER).mkdir(exist_ok=True)
            _remove(run / _REDONE_FOLDER / path.name)
            path.rename(run / _REDONE_FOLDER / path.name)


def _remove(path: Path) -> None:
    with slow_work():
        shutil.rmtree(path, ignore_errors=True)
