"""`run.export_every`: the model of every Nth step, in exports/step_<n>, which is either complete or absent."""

import logging
import shutil
from pathlib import Path

from engine.progress import slow_work
from trainer.recipes.interface import Recipe
from trainer.session import Session
from trainer.store.export import write_export
from workers.roles.model import ModelRole

log = logging.getLogger("windlass")

_FOLDER, _REDONE_FOLDER = "exports", "exports_redone"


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
