"""`eval`: a recipe's validation on any model, without training."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from framework.planning.memory import MicroBatchPlan
from framework.settings.schema import Settings
from trainer.callbacks import Callback, Event, Hooks
from trainer.monitor.display import Display
from trainer.recipes.choose import validator_for
from trainer.recipes.interface import Validation
from trainer.session import Session, open_session
from trainer.stopping import Stop
from trainer.store.records import Records, finite
from workers.roles.model import NeedsLeanerWorkers

log = logging.getLogger("windlass")


def evaluate(settings: Settings, as_json: bool = False, callbacks: Sequence[Callback] = ()) -> dict[str, float]:
    """Validate, print and store the results, and return the metrics."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout), Display().open() as display:
        if settings.algorithm.objective == "dpo" and not (settings.reference.model.path or settings.model.lora.path):
            log.warning("Every pair will tie: the model is its own reference. Set reference.model.path.")
        with open_session(settings, Stop(), trains=False) as session:
            session.directory.require_unused()
            log.info("%d validation rows.", len(session.inputs.val))
            hooks = Hooks(callbacks, Event(0, 0, session.directory.path, settings.model_dump(mode="json")))
            hooks.fire("validation_start")
            results, metrics = _validate(session)
            file = session.directory.dump("validation", 0, results)
            try:
                hooks.fire("validation_end", metrics=metrics, samples=Records(results))
            finally:
                session.directory.append_metrics(0, metrics)
        width = max(map(len, metrics), default=0)
        for name, value in metrics.items():
            display.line(f"{name:<{width}}  {value:.4f}", "bold" if name.startswith("val/") else "")
        display.line(f"The result for each row is in {file}")
    if as_json:
        report = {"rows": len(session.inputs.val), "metrics": finite(metrics), "results": str(file)}
        print(json.dumps(report, indent=2))
    return dict(metrics)


def _validate(session: Session) -> Validation:
    """Validate, and after running out of memory retry on new workers for as long as there is a leaner plan."""
    leaner: dict[str, MicroBatchPlan] = {}
    while True:
        with session.workers(leaner) as roles:
            try:
                return validator_for(session, roles).validate()
            except NeedsLeanerWorkers as error:
                log.warning("%s", error)
                leaner |= roles.leaner_plans()
