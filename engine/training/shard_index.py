"""Reading the index of a torch.distributed.checkpoint folder, which is a pickle, without running code from it."""

import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

_INDEX_FILE = ".metadata"
# BytesStorageMetadata is left out on purpose: torch would unpickle such an entry's data without any check.
_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # Python 3.13 uses the latter
            return PurePath
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(
                f"Its index {_INDEX_FILE} names {f'{module}.{name}'!r}, which does not belong there and might run code."
            )
        return super().find_class(module, name)


class IndexedReader(FileSystemReader):
    """A checkpoint reader that loads the index safely up front. torch reads the tensors with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / _INDEX_FILE).open("rb") as file:
            self._index = _IndexUnpickler(file).load()

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._index
