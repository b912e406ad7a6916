"""`--help` and its topics: a command, a group of settings, one setting, or the recipes."""

import re
import shutil
import textwrap

from framework.errors import InputError, suggest
from framework.settings.hints import hint_for
from framework.settings.reference import entries
from framework.settings.schema import Settings
from trainer.commands.table import COMMANDS
from trainer.startup.compose import CONFIG_DIR

_SETTINGS = "[recipe=NAME] [--config FILE] [key=value ...]"
_OVERVIEW = """\
Windlass: RL post-training of language models.

Usage: windlass [COMMAND] {settings}
Try:   windlass recipe=quickstart rollout.samples_per_prompt=4

Commands:
{commands}

Options:
  --config FILE  Read settings from a YAML file. Those on the command line win
  --cfg job      Print the settings instead of running
  --multirun     Run once for each value, as in run.seed=0,1,2
  --version      Print the version

More help:
  --help GROUP    The settings of {groups}
  --help COMMAND  A command's usage
  --help recipes  The algorithms and presets
  --hydra-help    Hydra's other options"""


def recipes() -> dict[str, str]:
    """Return each recipe's description, which is the comment at the top of its file."""
    files = sorted((CONFIG_DIR / "recipe").glob("*.yaml"))
    return {file.stem: " ".join(re.findall(r"(?m)^# (?!@)(.*)", file.read_text("utf-8"))) for file in files}


def help_text(topic: str = "") -> str:
    if not topic:
        commands = "\n".join(f"  {name:<9}{command.summary}" for name, command in COMMANDS.items())
        groups = textwrap.fill(
            ", ".join(Settings.model_fields), 80, initial_indent=" " * 34, subsequent_indent=" " * 18
        )
        return _OVERVIEW.format(settings=_SETTINGS, commands=commands, groups=groups.lstrip())
    if command := COMMANDS.get(topic):
        usage = command.arguments or "[--json] " * command.has_json + _SETTINGS
        more = "" if command.arguments else " It takes a run's settings, to which --help leads."
        return f"Usage: windlass {topic} {usage}\n\n{_wrapped(f'{command.summary}.{more}')}"
    if topic in ("recipe", "recipes", *recipes()):
        lines = [_wrapped(f"{name:<23}{text}", "  ", " " * 25) for name, text in recipes().items()]
        return "\n".join(["Choose one with recipe=NAME. Add --cfg job to see its settings.\n", *lines])
    if not (found := entries(topic)):
        raise InputError(f"There is no help on {topic}.{hint_for(topic) or suggest(topic, COMMANDS)} See --help.")
    return "\n".join(
        "\n" * (key != topic) + _wrapped(f"{key}: {meaning}") + "\n"
        if default is None
        else f"{_wrapped(f'{key}={default}  ({takes})', '  ', ' ' * 8)}\n{_wrapped(meaning, ' ' * 6, ' ' * 6)}"
        for key, meaning, default, takes in found
    )


def _wrapped(text: str, first: str = "", later: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 120)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
