"""The run directory: everything that a run stores."""

import json
import math
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import yaml

from framework.errors import InputError, brief
from framework.settings import Settings
from framework.versions import versions
from trainer.experience import Sample
from workers.placement import Plan

_RESULTS = ("metrics.jsonl", "model", "adapter", "rollouts", "validation")


def require_lasting(path: Path) -> None:
    if "working_dir_files" in path.parts and "runtime_resources" in path.parts:
        raise InputError(
            "run.dir lies in the Ray job's working directory, which each node has its own copy of, and which Ray "
            "deletes. Set run.dir to an absolute path on a file system that all nodes share."
        )


class RunDirectory:
    def __init__(self, name: str | None) -> None:
        """A named directory may exist, as long as nothing in it would be overwritten."""
        require_lasting(Path(name or "outputs").expanduser().absolute())
        try:
            if name is None:
                Path("outputs").mkdir(exist_ok=True)
                name = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir="outputs")
                shutil.copymode("outputs", name)
            self.path = Path(name).expanduser().absolute()
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise InputError(f"run.dir={name}: cannot write there. {brief(error)}") from None
        # A run that failed to start leaves only its settings, and the corrected command may replace those.
        is_ours = (self.path / "environment.yaml").exists()
        for taken in (*_RESULTS, *(() if is_ours else ("config.yaml",))):
            if (self.path / taken).exists():
                raise InputError(f"run.dir={name} already holds {taken}, which would be lost. Name another directory.")

    def write_settings(self, settings: Settings, plan: Plan, device_models: Sequence[str]) -> None:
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
        environment = {"packages": versions(), "hardware": hardware}
        for name, tree in (("environment.yaml", environment), ("config.yaml", settings.model_dump(mode="json"))):
            (self.path / name).write_text(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | finite(dict(sorted(metrics.items())))) + "\n")

    def dump(self, folder: str, step: int, results: Sequence[Sample | Mapping[str, Any]]) -> Path:
        (self.path / folder).mkdir(exist_ok=True)
        path = self.path / folder / f"step_{step}.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for result in results:
                file.write(json.dumps(finite(_record(result) if isinstance(result, Sample) else result)) + "\n")
        return path

    @contextmanager
    def whole_folder(self, name: str) -> Iterator[Path]:
        """A folder to fill, which gets this name only once it is whole."""
        partial = self.path / f"{name}.partial"
        partial.mkdir(exist_ok=True)
        yield partial
        partial.rename(self.path / name)


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so such a value becomes null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }


def _record(sample: Sample) -> dict[str, Any]:
    return {
        "group": sample.group,
        "row": sample.prompt.row.place,
        "prompt": sample.prompt.text,
        "response": sample.text,
        "prompt_ids": sample.prompt.ids,
        "response_ids": sample.completion.ids,
        "score": sample.score,
        "finish_reason": sample.completion.finish_reason,
    }
