"""Keeping a run on the Hub commits that it began with, whatever is pushed to their repositories later."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.dotted import changed, value_of
from framework.settings import Settings
from framework.sources import ModelSource, is_folder
from trainer.checkpoints import STATE_FILE

IDENTITY_FILE = "identity.json"
COMMITS = "commits"  # the part of an identity that holds {"models" or "data": {"NAME@REVISION": commit}}

_MODEL_GROUPS = ("model", "model.lora", "critic.model", "reference.model", "reward.model")


def as_begun(settings: Settings) -> tuple[Settings, dict[str, str]]:
    """Return settings that name the models' commits in the run that these resume, and that run's commits of data."""
    identity = _earlier_identity(settings)
    return with_stored_models(settings, identity), identity.get(COMMITS, {}).get("data", {})


def with_stored_models(settings: Settings, identity: Mapping[str, Any]) -> Settings:
    """Replace each model's revision by the commit that it stood for in that run. Another revision is followed."""
    stored = identity.get(COMMITS, {}).get("models", {})
    commits = {f"{group}.revision": stored[key] for group, key in _hub_models(settings) if key in stored}
    return changed(settings, commits)


def model_commits(settings: Settings, found: Mapping[str, str | None]) -> dict[str, str]:
    """Return what a run stores, given the commit that was found for each group of settings."""
    return {key: commit for group, key in _hub_models(settings) if (commit := found[group])}


def revision_hint(identity: Mapping[str, Any], policy: ModelSource) -> str:
    """Return a sentence to append if the model is not that of a run which is too old to have stored its commit."""
    if COMMITS in identity or policy.revision is None or identity.get("model") == policy.fingerprint:
        return ""
    return " If the model has changed on the Hub since, give its earlier commit as model.revision."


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
                return dict(json.loads((folder / STATE_FILE).read_bytes())["identity"])
            if (folder / "metrics.jsonl").exists() or (folder / "checkpoints").exists():
                return dict(json.loads((folder / IDENTITY_FILE).read_bytes()))
        except (OSError, ValueError, LookupError, TypeError):
            break  # `find_start` reads the same file, and says what is wrong with it
    return {}
