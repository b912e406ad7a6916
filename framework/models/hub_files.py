"""Fetching a model repository's files from the Hub into its cache.

Files are asked for by name, as transformers does. Some mirrors lack the tree listing that `snapshot_download` needs.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from framework.errors import InputError, brief

_AT_A_TIME = 8


def revision_key(key: str) -> str:
    """Return the key of the revision setting that belongs to this path setting."""
    return f"{key.removesuffix('.path')}.revision"


class Snapshot:
    """A repository at one commit. If the Hub does not answer, it consists of the files in the cache."""

    def __init__(self, key: str, name: str, revision: str | None, first_file: str) -> None:
        self._key, self._name, self._revision = key, name, revision
        with self._reported():
            try:
                self.folder = Path(huggingface_hub.hf_hub_download(name, first_file, revision=revision)).parent
            except RemoteEntryNotFoundError as error:
                raise InputError(
                    f"{key}={name} has no {first_file} on the Hub. A transformers model has config.json, and a peft "
                    f"adapter, which goes in model.lora.path, has adapter_config.json. {brief(error)}"
                ) from None
        self.commit, self._files = self.folder.name, list[str]()
        self.unlisted = ""  # why the Hub gave no list of files, as a sentence to append to an error
        try:
            self._files = [
                file.rfilename for file in huggingface_hub.model_info(name, revision=self.commit).siblings or ()
            ]
        except Exception as error:  # the Hub client and its HTTP library raise many types
            self.unlisted = f" Only the cache was searched, since the Hub did not list its files. {brief(error)}"

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the repository's top-level files whose names match these patterns."""
        names = [name for name in self._files if "/" not in name and any(fnmatchcase(name, one) for one in patterns)]
        with self._reported(), ThreadPoolExecutor(_AT_A_TIME) as threads:
            list(threads.map(partial(huggingface_hub.hf_hub_download, self._name, revision=self.commit), names))

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the Hub client, its HTTP library and the file system raise many types
            at = f" at {self._revision} ({revision_key(self._key)} can name another)" if self._revision else ""
            raise InputError(
                f"{self._key}={self._name} is not a folder, and the Hub did not give it{at}. {brief(error)}"
            ) from None
