"""Sending a run to MLflow, which can neither change a parameter nor take back a metric."""

import logging
import os
import re
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.errors import InputError, brief
from framework.masking import MASK
from trainer.callbacks import Event
from trainer.store.history import History, flat_settings

log = logging.getLogger("windlass")

_LONGEST_NAME, _LONGEST_VALUE = 250, 500
# Every step has the first of these metrics, and every validation the second. They show which steps and validations
# MLflow already has.
_MARKERS = ("timing_s/step", "timing_s/testing")


def valid_name(name: str) -> str:
    """Return a name that MLflow accepts.

    It requires a normalised relative path, and a `data_source` may be any text.
    """
    name = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
    name = "/".join(f"_{part}" if part == "" or re.match(r"\.($|\.)", part) else part for part in name.split("/"))
    if len(name) > _LONGEST_NAME:
        half = _LONGEST_NAME // 2 - 5
        name = f"{name[:half]}_{zlib.crc32(name.encode()):08x}_{name[-half:]}"
    return name


class MlflowWriter:
    def __init__(self, event: Event, project: str, name: str) -> None:
        # With MLflow's defaults, a server that is down would block for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._client = client = mlflow.MlflowClient(
            os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{event.directory}/mlflow.db"
        )
        if not ((file := event.directory / "mlflow_id").exists() and file.read_text()):
            known = client.get_experiment_by_name(project)
            experiment = known.experiment_id if known else client.create_experiment(project)
            file.write_text(client.create_run(experiment, run_name=name).info.run_id)
        self._id = file.read_text()
        client.update_run(self._id, status="RUNNING")
        self._send_settings(event)
        self._had = {(key, metric.step) for key in _MARKERS for metric in client.get_metric_history(self._id, key)}
        if event.step:
            self._send_missed_steps(event)

    def write(self, step: int, metrics: Mapping[str, float], when: float) -> None:
        from mlflow.exceptions import MlflowException

        prefix = "redone/" if self._has(step, metrics) else ""
        try:
            self._client.log_batch(self._id, _entities(step, metrics, when, prefix))
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            log.warning("mlflow refused step %d, so it is not sent again. %s", step, brief(error))

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")

    def _has(self, step: int, metrics: Mapping[str, float]) -> bool:
        return any((key, step) in self._had for key in _MARKERS if key in metrics)

    def _send_settings(self, event: Event) -> None:
        """Log the settings as parameters at the first start, and as `changed.*` tags if a later start changes them."""
        from mlflow.entities import Param, RunTag

        stored, params, tags = self._client.get_run(self._id).data, [], []
        for key, value in flat_settings(dict(event.settings)).items():
            name, tag, text = valid_name(key), valid_name(f"changed.{key}"), str(value)[:_LONGEST_VALUE]
            if name not in stored.params:
                params.append(Param(name, text))
            if stored.params and stored.tags.get(tag, stored.params.get(name)) != text and MASK not in text:
                tags.append(RunTag(tag, text))
        if stored.params:
            tags.append(RunTag("resumed_after_step", str(event.step)))
        self._client.log_batch(self._id, params=params, tags=tags)

    def _send_missed_steps(self, event: Event) -> None:
        """Send the steps that the run had not yet delivered when it last stopped."""
        entities = []
        with suppress(InputError):  # a run that starts from another's checkpoint has no history
            for line in History.read(str(event.directory)).lines:
                if line["step"] <= event.step and not self._has(line["step"], line):
                    metrics = {key: v for key, v in line.items() if key != "step" and isinstance(v, int | float)}
                    entities += _entities(line["step"], metrics, time.time())
        self._client.log_batch(self._id, entities)


def _entities(step: int, metrics: Mapping[str, float], when: float, prefix: str = "") -> list[Any]:
    from mlflow.entities import Metric

    return [Metric(valid_name(prefix + name), float(value), int(1000 * when), step) for name, value in metrics.items()]
