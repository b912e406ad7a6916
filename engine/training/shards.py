"""One rank's part of saving and loading what an engine trains, with torch.distributed.checkpoint."""

import json
import pickle
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from engine.model.lora import plain_name
from engine.training.shard_index import IndexedReader
from framework.checksums import Checksum, checksum
from framework.errors import InputError, RunError, brief

if TYPE_CHECKING:
    from engine.devices.world import World
    from engine.training.fsdp import FsdpEngine

_WEIGHTS = "weights/"
_BYTES_AT_A_TIME = 2**30


class Shards:
    """Saves and loads this rank's shards. All ranks have to call `begin_save` and `load` together."""

    def __init__(self, engine: "FsdpEngine", world: "World") -> None:
        self._engine, self._world = engine, world
        self._group = world.new_host_group()  # a separate group, since a save runs alongside training
        self._saving: Future[dict[str, Checksum]] = Future()

    def begin_save(self, folder: Path) -> None:
        """Copy the state to the host and write it in the background.

        If the host lacks the memory for a copy, write it before returning.
        """
        state, writer = self._state(), dcp.FileSystemWriter(folder)
        size = sum(tensor.nbytes for tensor in state.values()) // self._world.shards
        self._saving = Future()
        if all(self._world.gather(2 * size < self._world.free_host_bytes())):
            threading.Thread(target=self._save, args=(writer.stage(state), writer, folder), daemon=True).start()
        else:
            self._save(state, writer, folder)

    def saved_files(self, wait: bool) -> dict[str, Checksum] | None:
        """Return the checksums of this rank's files, or None if it is still writing and `wait` is not set."""
        return self._saving.result() if wait or self._saving.done() else None

    def load(self, folder: Path, with_optimizer: bool) -> None:
        state = {key: tensor for key, tensor in self._state().items() if with_optimizer or key.startswith(_WEIGHTS)}
        with _reported(f"{folder} cannot be loaded"):
            dcp.load(state, storage_reader=IndexedReader(folder), process_group=self._group)

    def _save(self, state: dict[str, Any], writer: Any, folder: Path) -> None:
        try:
            with _reported(f"{folder} cannot be written"):
                dcp.save(state, storage_writer=writer, process_group=self._group)
                rank = self._world.rank
                files = [*folder.glob(f"__{rank}_*"), *([folder / ".metadata"] if rank == 0 else [])]
                checksums = {file.name: checksum(file) for file in files}
                receipt_file(folder, rank).write_text(json.dumps(checksums))
                self._saving.set_result(checksums)
        except RunError as error:
            self._saving.set_exception(error)

    def _state(self) -> dict[str, Tensor]:
        """Return the trained weights and Adam's state, without copying them.

        A parameter that has had no step yet is given Adam's initial state.
        """
        optimizer, state = self._engine.optimizer, {}
        for name, parameter in self._engine.network.named_parameters():
            if not parameter.requires_grad:
                continue
            if not (own := optimizer.state[parameter]):
                own["step"] = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")
                own["exp_avg"], own["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            state[_WEIGHTS + plain_name(name)] = parameter.detach()
            state |= {f"{kind}/{plain_name(name)}": tensor for kind, tensor in own.items()}
        return state


def receipt_file(folder: Path, rank: int) -> Path:
    """Return the file that a rank writes last, with the checksums of its other files."""
    return folder / f"receipt_{rank}.json"


def saved_weights(folder: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the saved weights whose names have this prefix, with the prefix removed.

    One process reads them, about a gibibyte at a time.
    """
    with _reported(f"{folder} cannot be loaded"):
        reader = IndexedReader(folder)
        entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    order = [key for key in entries if key.startswith(_WEIGHTS + prefix)]
    bucket: dict[str, Tensor] = {}
    for key in order:
        bucket[key] = torch.empty(entries[key].size, dtype=entries[key].properties.dtype)
        if key == order[-1] or sum(tensor.nbytes for tensor in bucket.values()) > _BYTES_AT_A_TIME:
            with _reported(f"{folder} cannot be loaded"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns that there is no process group
                dcp.load(bucket, storage_reader=reader, no_dist=True)
            yield from ((name.removeprefix(_WEIGHTS + prefix), tensor) for name, tensor in bucket.items())
            bucket = {}


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # it holds every rank's failure, and does not derive from Exception
        cause = next(iter(error.failures.values()))[0]
        raise RunError(f"{what}. {brief(cause.__context__ or cause)}") from None
    except pickle.UnpicklingError as error:
        raise InputError(f"{what}. {brief(error)} Use a checkpoint that Windlass wrote.") from None
    except Exception as error:
        raise RunError(f"{what}. {brief(error)}") from None
