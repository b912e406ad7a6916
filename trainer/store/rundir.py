"""The run directory: everything that a run stores."""

import json
import math
import os
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import yaml

from framework.episodes import Episode
from framework.errors import InputError, RunError, brief
from framework.locks import Held, Lock
from framework.masking import masked
from framework.settings.schema import Settings
from framework.versions import versions
from trainer.store.history import json_lines
from trainer.store.records import Records, finite
from workers.placement import Placement

_RESULTS = ("metrics.jsonl", "model", "adapter", "rollouts", "validation", "checkpoints", "exports")
IDENTITY_FILE = "identity.json"
FIRST_VALIDATION_FILE = "first_validation.jsonl"
_EXPORT_FILE = "exported_step"


def require_lasting(path: Path) -> None:
    if "working_dir_files" in path.parts and "runtime_resources" in path.parts:
        raise InputError(
            "run.dir lies in the Ray job's working directory, which each node has its own copy of, and which Ray "
            "deletes. Set run.dir to an absolute path on a file system that all nodes share."
        )


class RunDirectory:
    def __init__(self, name: str | None) -> None:
        """Create or open the directory, and lock it until it is closed or this process ends in any way."""
        require_lasting(Path(name or "outputs").expanduser().absolute())
        try:
            if name is None:
                Path("outputs").mkdir(exist_ok=True)
                name = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir="outputs")
                shutil.copymode("outputs", name)
            self.path = Path(name).expanduser().absolute()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self.path / ".lock")
        except Held as holder:
            raise InputError(f"run.dir={name} is in use by a run that is still going: {holder}.") from None
        except OSError as error:
            raise InputError(f"run.dir={name}: cannot write there. {brief(error)}") from None
        self._name, self._metrics = name, self.path / "metrics.jsonl"

    def close(self) -> None:
        self._lock.close()

    def has_results(self) -> bool:
        return bool(self._taken())

    def require_unused(self) -> None:
        if taken := self._taken():
            raise InputError(
                f"run.dir={self._name} already holds {taken[0]}, which would be lost. Name another directory."
            )

    def _taken(self) -> list[str]:
        # A run that failed to start leaves only its settings, and the corrected command may replace those.
        is_ours = (self.path / "environment.yaml").exists()
        return [name for name in (*_RESULTS, *(() if is_ours else ("config.yaml",))) if (self.path / name).exists()]

    def write_settings(
        self, settings: Settings, plan: Placement, device_models: Sequence[str], identity: dict[str, Any] | None
    ) -> None:
        hardware = {
            "device": plan.device.name,
            "device_models": list(device_models),
            "pools": {
                pool.name: {"roles": list(pool.roles), "nodes": pool.nodes, "devices_per_node": pool.devices_per_node}
                for pool in plan.pools
            },
            "driver": {
                "platform": platform.platform(),
                "cores": psutil.cpu_count(),
                "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
            },
        }
        stored = masked(settings.model_dump(mode="json"))
        environment = {"packages": versions(), "hardware": hardware}
        for name, tree in (("environment.yaml", environment), ("config.yaml", stored)):
            write_atomically(self.path / name, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
        if identity is None:
            (self.path / IDENTITY_FILE).unlink(missing_ok=True)  # left by a run that failed to start
        else:
            write_atomically(self.path / IDENTITY_FILE, json.dumps(identity, indent=1))

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._lock.lost_to:
            raise RunError(f"run.dir={self._name} was taken over by {self._lock.lost_to}, so this run ends.")
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_as_lines([_metric_line(step, metrics)]))

    def replace_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Overwrite the last step's line of metrics."""
        earlier = (line for line in self._metric_lines() if _step_of(line) < step)
        write_atomically(self._metrics, _as_lines([*earlier, _metric_line(step, metrics)]))

    def sync_metrics(self) -> None:
        with self._metrics.open("a") as file:
            os.fsync(file.fileno())

    def metrics_of(self, step: int) -> dict[str, float]:
        found = next((line for line in self._metric_lines() if _step_of(line) == step), {})
        numbers = {name: value for name, value in found.items() if isinstance(value, int | float | None)}
        return {name: math.nan if value is None else value for name, value in numbers.items() if name != "step"}

    def has_validation(self, step: int) -> bool:
        """Return whether a validation of this step is recorded. Every validation has one of these two metrics."""
        return not {"val/response_length", "val/loss"}.isdisjoint(self.metrics_of(step))

    def drop_steps_after(self, step: int) -> None:
        """Remove the records of later steps.

        Their metrics move to metrics_redone.jsonl, since they may show what went wrong.
        """
        lines = list(self._metric_lines())
        if dropped := [line for line in lines if _step_of(line) > step]:
            with (self.path / "metrics_redone.jsonl").open("a", encoding="utf-8") as redone:
                redone.write(_as_lines(dropped))
        if self._metrics.exists():
            write_atomically(self._metrics, _as_lines([line for line in lines if _step_of(line) <= step]))
        if step < 0:
            (self.path / FIRST_VALIDATION_FILE).unlink(missing_ok=True)
        for folder in ("rollouts", "validation"):
            for file in (self.path / folder).glob("step_*.jsonl"):
                if (number := file.stem.removeprefix("step_")).isdigit() and int(number) > step:
                    file.unlink()

    def _metric_lines(self) -> Iterator[dict[str, Any]]:
        return json_lines(self._metrics) if self._metrics.exists() else iter(())

    def dump(self, folder: str, step: int, results: Sequence[Episode | Mapping[str, Any]]) -> Path:
        (self.path / folder).mkdir(exist_ok=True)
        path = self.path / folder / f"step_{step}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            file.write(_as_lines(Records(results)))
        return path

    def exported_step(self) -> int | None:
        """Return the step at which the run last finished, or None if it never has."""
        file = self.path / _EXPORT_FILE
        try:
            return int(file.read_bytes()) if file.exists() else None
        except (OSError, ValueError):
            raise InputError(
                f"{file} is damaged: it should hold the step at which the run last finished. Write that number into "
                "it, or delete it to go on from the newest checkpoint."
            ) from None

    def make_room_for_export(self, step: int) -> None:
        """Rename an earlier export to a name with its step, and record this step as the exported one."""
        earlier = self.exported_step()
        for name in ("adapter", "model"):
            if (self.path / name).exists():
                target = self.path / f"{name}_step_{earlier}"
                is_free = earlier is not None and not target.exists()
                (self.path / name).rename(target if is_free else self.path / f"{name}_{uuid.uuid4().hex[:8]}")
        write_atomically(self.path / _EXPORT_FILE, str(step))


def _step_of(line: Mapping[str, Any]) -> int:
    """Return a metrics line's step. A line without one, which something else added, gets -1 and so is kept."""
    return step if type(step := line.get("step")) is int else -1


def _metric_line(step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
    return {"step": step} | finite({name: v if isinstance(v, int) else float(v) for name, v in sorted(metrics.items())})


def _as_lines(records: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def write_atomically(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
