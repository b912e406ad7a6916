"""Finds the files and data sets that a name in `data.train_files` or `data.val_files` stands for."""

import glob
import os
from pathlib import Path

from framework.data.readers.generated import GENERATED
from framework.data.readers.hub import HUB, SAVED_METADATA, is_saved
from framework.data.readers.tally import Tally
from framework.errors import InputError, suggest
from framework.given import is_given

FORMATS = {".parquet": "parquet", ".csv": "table", ".tsv": "table"}
FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | dict.fromkeys((".txt", ".text", ".md"), "text")


def is_dataset(name: str) -> bool:
    """Return whether a name is a Hub data set or a `save_to_disk` folder, which the `datasets` library loads."""
    return name.startswith(HUB) or is_saved(Path(name).expanduser())


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix) or ("dataset" if is_dataset(name) else None)


def expand(key: str, name: str, tally: Tally, *, are_documents: bool) -> list[str]:
    """Return the sources of a name that the setting `key` gives, in the order of their own names."""
    if name.startswith("generated:") and name not in GENERATED:
        raise InputError(f"{name} is not a generated data set.{suggest(name, GENERATED)}")
    if name in GENERATED or is_given(name) or is_dataset(name) or (path := Path(name).expanduser()).is_file():
        return [name]
    found = [str(path)] if path.is_dir() else _matches(str(path))
    if not found:
        hint = f" A Hub data set is written {HUB}{name}." if name.count("/") == 1 and not path.suffix else ""
        raise InputError(f"{key}: {name} is not a file or folder, and matches none ({path.absolute()}).{hint}")
    files = [file for one in found for file in (_in_folder(one, tally, are_documents) if os.path.isdir(one) else [one])]
    if not files:
        raise InputError(f"{key}: {name} holds no file that ends in {', '.join(FORMATS)}.")
    return list(dict.fromkeys(files))


def _in_folder(folder: str, tally: Tally, are_documents: bool) -> list[str]:
    files = [file for file in _matches(f"{glob.escape(folder)}/**") if os.path.isfile(file) or is_saved(Path(file))]
    kinds = {format_of(file) for file in files} - {None}
    if len(kinds) > 1 and not are_documents:
        kinds -= {"text"}  # a README beside the data
    if others := [file for file in files if format_of(file) not in kinds]:
        tally.notes.append(f"{len(others)} file(s) with other endings are left out, such as {others[0]}.")
    return [file for file in files if format_of(file) in kinds]


def _matches(pattern: str) -> list[str]:
    """Expand a pattern. A `save_to_disk` folder replaces its files, so that its metadata is not read as rows."""
    paths = sorted(glob.glob(pattern, recursive=True))
    saved = set(filter(is_saved, {Path(path).parent for path in paths if Path(path).name in SAVED_METADATA}))
    saved |= {Path(path) for path in paths if os.path.isdir(path) and is_saved(Path(path))}

    def outermost(path: str) -> str:
        return next((str(at) for at in [*reversed(Path(path).parents), Path(path)] if at in saved), path)

    return list(dict.fromkeys(map(outermost, paths))) if saved else paths
