"""Keeping a run on the Hub commits that it began with, whatever is pushed to their repositories later."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from framework.dotted import changed, value_of
from framework.models.sources import ModelSource, is_folder
from framework.settings.schema import Settings
from trainer.store.checkpoints import STATE_FILE
from trainer.store.rundir import IDENTITY_FILE

COMMITS = "commits"  # the part of an identity that holds {"models" or "data": {"NAME@REVISION": commit}}

_MODEL_GROUPS = ("model", "model.lora", "critic.model", "reference.model", "reward.model")


class _Identity(BaseModel):
    """The fields of a stored identity that the code reads. The other fields are only compared for equality."""

    recipe: str
    model: str
    commits: dict[str, dict[str, str]] = {}


def checked_identity(tree: Any) -> dict[str, Any]:
    """Return a stored identity, or raise ValueError if it lacks the expected fields."""
    try:
        _Identity.model_validate(tree)
    except ValidationError:
        raise ValueError(f"{IDENTITY_FILE} is not what a run stores.") from None
    return tree


def merged_commits(earlier: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Merge the stored commits with this start's.

    Those of revisions that this start does not name are kept, since a later start may name them again.
    """
    return {kind: earlier.get(COMMITS, {}).get(kind, {}) | commits for kind, commits in identity[COMMITS].items()}


def as_begun(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Return the settings with the models pinned to the resumed run's commits, and that run's data set commits."""
    identity = _earlier_identity(settings)
    return with_stored_models(settings, identity), identity.get(COMMITS, {}).get("data", {})


def with_stored_models(settings: Settings, identity: Mapping[str, Any]) -> Settings:
    """Replace each model's revision with the commit that it had in the stored run. Other revisions are left alone."""
    stored = identity.get(COMMITS, {}).get("models", {})
    # Runs that stored no commits used the main branch, whichever commit their adapter named.
    if identity and COMMITS not in identity:
        stored = {f"{settings.model.path}@main": "main"}
    commits = {f"{group}.revision": stored[key] for group, key in _hub_models(settings) if key in stored}
    return changed(settings, commits)


def model_commits(settings: Settings, found: Mapping[str, str | None]) -> dict[str, str]:
    """Map each Hub model's NAME@REVISION to its commit, given the commit found for each group of settings."""
    return {key: commit for group, key in _hub_models(settings) if (commit := found[group])}


def revision_hint(identity: Mapping[str, Any], policy: ModelSource) -> str:
    """Return a hint to append to an error if the model may be the stored run's model at another commit."""
    if policy.revision is None or identity.get("model") == policy.fingerprint:
        return ""
    if COMMITS not in identity:
        return " If the model has changed on the Hub since, give its earlier commit as model.revision."
    stored = identity[COMMITS].get("models", {})
    commit = next((stored[key] for key in stored if key.startswith(f"{policy.name}@")), None)
    return f" That run had model.revision={commit}." if commit else ""


def _hub_models(settings: Settings) -> Iterator[tuple[str, str]]:
    for group in _MODEL_GROUPS:
        if (own := value_of(settings, group)).path is not None and not is_folder(own.path):
            yield group, f"{own.path}@{own.revision or 'main'}"


def _earlier_identity(settings: Settings) -> dict[str, Any]:
    """Return the identity of the run in `run.dir`, or else that of `run.resume_from`.

    A start that failed before it had any result is ignored.
    """
    for folder in (Path(name).expanduser() for name in (settings.run.dir, settings.run.resume_from) if name):
        try:
            if (folder / STATE_FILE).exists():
                return checked_identity(json.loads((folder / STATE_FILE).read_bytes())["identity"])
            if (folder / "metrics.jsonl").exists() or (folder / "checkpoints").exists():
                return checked_identity(json.loads((folder / IDENTITY_FILE).read_bytes()))
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            break  # `find_start` reads the same file, and says what is wrong with it
    return {}
