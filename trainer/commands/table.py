"""The commands of the command line."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple


class Command(NamedTuple):
    target: str  # the command's function, which returns False if a check failed
    summary: str
    arguments: str | None = None  # the usage text, for a command that takes arguments instead of settings
    has_json: bool = False

    def load(self) -> Callable[..., Any]:
        """Import and return the command's function. Importing torch takes seconds, so check the arguments first."""
        return pkgutil.resolve_name(self.target)


COMMANDS = {
    "train": Command("trainer.run:run", "Train a model, or resume the run in run.dir. This is the default"),
    "plan": Command("trainer.commands.plan:plan", "Predict whether the run fits in memory", has_json=True),
    "inspect": Command(
        "trainer.commands.inspect_data:inspect_data", "Show what the model will see of the data", has_json=True
    ),
    "eval": Command("trainer.commands.evaluate:evaluate", "Run the validation without training", has_json=True),
    "prepare": Command("trainer.commands.prepare:prepare", "Fetch the models and data, for a run without a network"),
    "doctor": Command("trainer.commands.doctor:doctor", "Check the nodes, devices and collectives", has_json=True),
    "export": Command(
        "trainer.commands.export:export_checkpoint",
        "Write a checkpoint's model in Hugging Face's format",
        "CHECKPOINT FOLDER [model.export_dtype=fp32] [model.path=...] [model.revision=...] "
        "[model.trust_remote_code=true]",
    ),
    "report": Command(
        "trainer.monitor.report:report", "Write one page with the curves and samples of runs", "RUN... [--output FILE]"
    ),
    "compare": Command(
        "trainer.commands.compare:compare", "Check a run's reward and KL curves against baselines", "RUN BASELINE..."
    ),
}
