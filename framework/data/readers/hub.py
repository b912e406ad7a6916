"""Data sets that the `datasets` library loads: from the Hub at one commit, or from a `save_to_disk` folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from framework.errors import InputError, brief, suggest
from framework.settings.schema import DataSettings

HUB = "hub:"
SAVED_METADATA = ("dataset_dict.json", "dataset_info.json", "state.json")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubName(NamedTuple):
    repository: str
    config: str | None
    split: str | None


def hub_name(name: str) -> HubName:
    if not (parts := re.fullmatch(r"([^:@]+)(?::([^@]+))?(?:@(.+))?", name.removeprefix(HUB))):
        raise InputError(f"{name} is not hub:OWNER/NAME[:CONFIG][@SPLIT].")
    return HubName(*parts.groups())


def pin(data: DataSettings, stored: Mapping[str, str] | None = None) -> tuple[DataSettings, dict[str, str]]:
    """Return settings whose `revision` is a commit for each Hub data set, and the commits for a run to store.

    A commit is stored under `OWNER/NAME@REVISION`. So a resumed run keeps it while its branch moves, and another
    `data.revision` is still followed.
    """
    pinned, commits = {}, {}
    for repository, revision in _revisions(data).items():
        key = f"{repository}@{revision or 'main'}"
        if commit := (stored or {}).get(key) or _resolve(repository, revision):
            pinned[repository] = commits[key] = commit
    return data.model_copy(update={"revision": pinned or None}), commits


def commit_of(name: str, data: DataSettings) -> str | None:
    """Return the commit of a `hub:` name. With settings from `pin`, this needs no network."""
    repository, revisions = hub_name(name).repository, _revisions(data)
    return _resolve(repository, revisions[repository]) if repository in revisions else None


def is_saved(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder, for a Dataset or a DatasetDict."""
    of_splits, info, state = (os.path.isfile(folder / file) for file in SAVED_METADATA)
    return of_splits or (info and state)


def load_split(name: str, commit: str | None, default_splits: tuple[str, ...]) -> Any:
    """Return the rows of a `hub:` name or a saved folder as a Dataset, which is mapped from its Arrow files."""
    parts = hub_name(name) if name.startswith(HUB) else None
    try:
        import datasets  # importing it takes a second, so runs on files skip it

        found = _from_hub(parts, commit) if parts else datasets.load_from_disk(Path(name).expanduser().absolute())
    except Exception as error:  # the library, the Hub client and the file system raise many types
        at = f" at commit {commit} (data.revision can name another)" if commit else ""
        raise InputError(f"{name} cannot be loaded{at}. {brief(error)}") from None
    if not isinstance(found, dict):
        return found
    if (split := next((split for split in default_splits if split in found), None)) is None:
        example = f"{name}{'@' if parts else '/'}{next(iter(found), 'SPLIT')}"
        raise InputError(f"{name} has the splits {', '.join(found) or 'none'}. Name one, as in {example}.")
    return found[split]


def _from_hub(name: HubName, commit: str | None) -> Any:
    import datasets

    builder = datasets.load_dataset_builder(name.repository, name.config, revision=commit)
    if commit and builder.hash != commit and _COMMIT.fullmatch(builder.hash or ""):
        # Without the Hub, the library takes the newest commit in its cache, whichever was asked for.
        names = {"repo_id": name.repository, "dataset_name": builder.dataset_name, "config_name": builder.config.name}
        builder = type(builder)(**names, version=str(builder.config.version), hash=commit)
    builder.download_and_prepare()
    return builder.as_dataset(name.split)


def _revisions(data: DataSettings) -> dict[str, str | None]:
    """Return the revision that is asked of each repository. The library also loads folders, which have none."""
    names = [hub_name(name).repository for name in (*data.train_files, *data.val_files) if name.startswith(HUB)]
    repositories = [name for name in dict.fromkeys(names) if not Path(name).is_dir()]
    given = data.revision or {}
    if isinstance(given, str):
        if not repositories:
            raise InputError(f"data.revision={given} is for a {HUB} data set, and the data's files name none.")
        if len(repositories) > 1:
            raise InputError(
                f"data.revision={given} does not say which of {', '.join(repositories)} it is for. "
                f"Give a mapping, as in data.revision={{{repositories[0]}: {given}}}."
            )
        given = {repositories[0]: given}
    for name in given.keys() - set(repositories):
        raise InputError(f"data.revision names {name}, which is none of the data sets.{suggest(name, repositories)}")
    return {repository: given.get(repository) for repository in repositories}


def _resolve(repository: str, revision: str | None) -> str | None:
    """Return the commit of a revision.

    If the Hub is unreachable and no revision was asked for, return None, since the `datasets` cache may have the rows.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RevisionResolutionError

    try:
        return HfApi().resolve_revision(repository, repo_type="dataset", revision=revision).resolved
    except Exception as error:  # the Hub client and the network raise many types
        if revision is None and isinstance(error, RevisionResolutionError):
            return None
        at = f" at data.revision={revision}" if revision else ""
        raise InputError(f"{HUB}{repository} cannot be loaded{at}. {brief(error)}") from None
