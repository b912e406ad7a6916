"""Reading back what a run recorded, for `report` and `compare`. It needs no torch."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from framework.errors import InputError, brief
from framework.masking import masked
from framework.settings.checks import refuse_url


def json_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSON Lines file, skipping broken lines.

    A kill or a full disk may cut the last one short.
    """
    with file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def flat_settings(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not (isinstance(tree, dict) and tree):
        return {prefix[:-1]: tree} if prefix else {}
    return {key: leaf for name, value in tree.items() for key, leaf in flat_settings(value, f"{prefix}{name}.").items()}


@dataclass(frozen=True)
class History:
    name: str
    file: Path
    lines: list[dict[str, Any]]

    @classmethod
    def read(cls, name: str) -> "History":
        """Read the history from a run directory or a metrics file."""
        refuse_url("The run", name)
        path = Path(name).expanduser()
        file = path / "metrics.jsonl" if path.is_dir() else path
        try:
            lines = [line for line in json_lines(file) if type(line.get("step")) is int]
        except OSError as error:
            raise InputError(f"{name} is not a run directory or its metrics.jsonl. {brief(error)}") from None
        if not lines:
            raise InputError(f"{file} holds no step's metrics.")
        return cls(name, file, lines)

    @property
    def folder(self) -> Path:
        return self.file.parent

    def curve(self, metric: str) -> dict[int, float]:
        """Return a metric's values by step. A value that was not finite is NaN."""
        values = {line["step"]: line[metric] for line in self.lines if metric in line}
        return {step: value if isinstance(value, int | float) else math.nan for step, value in values.items()}

    def settings(self) -> dict[str, Any]:
        if not (file := self.folder / "config.yaml").exists():
            return {}
        try:
            return flat_settings(masked(yaml.safe_load(file.read_bytes())))  # older runs stored their secrets unmasked
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{file} cannot be read. {brief(error)}") from None
