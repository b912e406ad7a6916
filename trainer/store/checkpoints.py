"""The format of a checkpoint, and finding one that is intact. docs/checkpoints.md describes the format."""

import json
import logging
import re
import shutil
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from framework.checksums import checksum
from framework.errors import InputError, brief

log = logging.getLogger("windlass")

FORMAT = 1
STATE_FILE = "state.json"


class State(BaseModel):
    """Everything that a checkpoint holds except its tensors."""

    format: int = FORMAT
    step: int
    rows_done: int  # over all epochs
    recipe: dict[str, Any]  # what the recipe carries from step to step
    merit: float | None  # the result of this step's validation; higher is better
    identity: dict[str, Any]
    settings: dict[str, Any]
    adapter: dict[str, Any] | None  # the shape of the actor's LoRA adapter
    compute_dtype: str
    chat_template: str | dict[str, str] | None
    files: dict[str, dict[str, int]] = {}  # by path within the checkpoint, with size and checksum

    def sealed(self) -> dict[str, Any]:
        """Return the tree to store, with a checksum of its other fields."""
        tree = json.loads(self.model_dump_json())
        return tree | {"checksum": _crc32(tree)}

    @classmethod
    def unsealed(cls, tree: dict[str, Any]) -> "State":
        """Parse a stored state, and raise ValueError if its checksum does not match. Older ones have no checksum."""
        fields = {name: value for name, value in tree.items() if name != "checksum"}
        if "checksum" in tree and tree["checksum"] != _crc32(fields):
            raise ValueError("it is not what was written")
        return cls.model_validate(fields)


def _crc32(tree: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(tree, sort_keys=True).encode())


class Damaged(InputError):
    pass


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            tree = json.loads((path / STATE_FILE).read_bytes())
            if tree["format"] > FORMAT:
                raise InputError(f"{path} has format {tree['format']}, which needs a newer Windlass.")
            self.state = State.unsealed(tree)
        except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise Damaged(f"{path} is damaged: its {STATE_FILE} is unusable ({brief(error)}).") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read. {brief(error)}") from None

    def verified(self) -> "Checkpoint":
        def is_whole(name: str) -> bool:
            try:
                return checksum(self.path / name) == self.state.files[name]
            except FileNotFoundError:
                return False
            except OSError as error:
                raise InputError(f"{self.path / name} cannot be read. {brief(error)}") from None

        with ThreadPoolExecutor(8) as threads:
            for name, whole in zip(self.state.files, threads.map(is_whole, self.state.files), strict=True):
                if not whole:
                    raise Damaged(f"{self.path} is damaged: {name} is not what was written.")
        return self


def checkpoint_paths(run: Path) -> list[Path]:
    """Return a run's checkpoints, newest first. A folder that could not be renamed counts if it has its state file."""
    paths = [path for path in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    unnamed = [file.parent for file in run.glob(f"checkpoints/step_*.partial/{STATE_FILE}")]
    paths += [path for path in unnamed if re.fullmatch(r"step_\d+\.\w+\.partial", path.name)]
    return sorted(paths, key=lambda path: -step_of(path))


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_").partition(".")[0])


def remove_checkpoint(path: Path) -> None:
    """Remove a checkpoint so that, if the process is killed midway, the remains are not taken for a checkpoint."""
    with suppress(OSError):  # not every file system can rename a folder
        path = path.rename(path.with_name(f"pruned.{uuid.uuid4().hex[:8]}.partial"))
    with suppress(OSError):
        (path / STATE_FILE).unlink()
    shutil.rmtree(path, ignore_errors=True)


def newest_whole(run: Path) -> Checkpoint | None:
    """Return the run's newest intact checkpoint, or None if it has none. Raise an error if all of them are damaged."""
    paths = checkpoint_paths(run)
    for path in paths:
        try:
            return Checkpoint(path).verified()
        except Damaged as error:
            log.warning("%s", error)
    if paths:
        raise InputError(f"No checkpoint in {paths[0].parent} is whole. To start again, name another run.dir.")
    return None


def find_checkpoint(key: str, name: str) -> Checkpoint:
    """Return the checkpoint at this path or, for a run directory, its newest intact checkpoint."""
    path = Path(name).expanduser().absolute()
    if found := Checkpoint(path).verified() if (path / STATE_FILE).exists() else newest_whole(path):
        return found
    raise InputError(f"{key}{name} is neither a checkpoint nor a run directory that has one.")
