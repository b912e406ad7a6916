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

IDENTITY_FILE = "identity.json"
COMMITS = "commits"  # the part of an identity that holds {"models" or "data": {"NAME@REVISION": commit}}

_MODEL_GROUPS = ("model", "model.lora", "critic.model", "reference.model", "reward.model")


class _Identity(BaseModel):
    """The parts of a stored identity that are read. The others are only compared."""

    recipe: str
    model: str
    commits: dict[str, dict[str, str]] = {}


def checked_identity(tree: Any) -> dict[str, Any]:
    """Raise ValueError for a tree that no run has stored."""
    try:
        _Identity.model_validate(tree)
    except ValidationError:
        raise ValueError(f"{IDENTITY_FILE} is not what a run stores.") from None
    return tree


def merged_commits(earlier: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Keep the commits of revisions that this start does not name, since a later one may name them again."""
    return {kind: earlier.get(COMMITS, {}).get(kind, {}) | commits for kind, commits in identity[COMMITS].items()}


def as_begun(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Return settings that name the models' commits in the run that these resume, and that run's commits of data."""
    identity = _earlier_identity(settings)
    return with_stored_models(settings, identity), identity.get(COMMITS, {}).get("data", {})


def with_stored_models(settings: Settings, identity: Mapping[str, Any]) -> Settings:
    """Replace each model's revision by the commit that it stood for in that run. Another revision is followed."""
    stored = identity.get(COMMITS, {}).get("models", {})
    if identity and COMMITS not in identity:  # such a run took the main branch, whichever commit its adapter named
        stored = {f"{settings.model.path}@main": "main"}
    commits = {f"{group}.revision": stored[key] for group, key in _hub_models(settings) if key in stored}
    return changed(settings, commits)


def model_commits(settings: Settings, found: Mapping[str, str | None]) -> dict[str, str]:
    """Return what a run stores, given the commit that was found for each group of settings."""
    return {key: commit for group, key in _hub_models(settings) if (commit := found[group])}


def revision_hint(identity: Mapping[str, Any], policy: ModelSource) -> str:
    """Return a sentence to append if the model may be that of the run, at another commit."""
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

    A start that failed before it had any result binds nothing.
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
