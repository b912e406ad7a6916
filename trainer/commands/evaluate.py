"""`eval`: a recipe's validation on any model, without training."""

import json
import logging
import sys
from contextlib import redirect_stdout
from typing import Any

from framework.metrics import Metrics
from framework.settings.schema import Settings
from trainer.monitor.display import Display
from trainer.session import Prepared, prepared_session
from trainer.stopping import Stop
from trainer.store.rundir import finite
from workers.roles.model import NeedsLeanerWorkers

log = logging.getLogger("windlass")


def evaluate(settings: Settings, as_json: bool) -> None:
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Display().open() as display:
        if settings.algorithm.objective == "dpo" and not (settings.reference.model.path or settings.model.lora.path):
            log.warning("Every pair will tie: the model is its own reference. Set reference.model.path.")
        with prepared_session(settings, trains=False) as prepared:
            prepared.directory.require_unused()
            log.info("%d validation rows.", len(prepared.inputs.val))
            results, metrics = _validate(prepared)
            file = prepared.directory.dump("validation", 0, results)
            prepared.directory.append_metrics(0, metrics)
        width = max(map(len, metrics), default=0)
        for name, value in metrics.items():
            display.line(f"{name:<{width}}  {value:.4f}", "bold" if name.startswith("val/") else "")
        display.line(f"The result for each row is in {file}")
    if as_json:
        report = {"rows": len(prepared.inputs.val), "metrics": finite(metrics), "results": str(file)}
        print(json.dumps(report, indent=2))


def _validate(prepared: Prepared) -> tuple[list[Any], Metrics]:
    while True:
        try:
            with prepared.with_workers(Stop()) as session:
                return session.validation().validate()
        except NeedsLeanerWorkers as error:
            log.warning("%s", error)
