"""The command line: choosing a command, running it under Hydra, and turning errors into exit statuses."""

import os
import signal
import sys
import traceback
from contextlib import nullcontext
from importlib import metadata
from types import FrameType

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from framework.errors import InputError, OutOfTime, RunError, suggest
from trainer.commands.help import help_text, recipes
from trainer.commands.table import COMMANDS
from trainer.monitor.display import shown
from trainer.startup.compose import CONFIG_DIR, config_errors, in_our_words, settings_from
from trainer.startup.flags import Flags, parse_flags
from trainer.startup.hydra_output import MASKING_OVERRIDE, masked_printing
from trainer.startup.plugins import load_plugins
from trainer.startup.sweeps import job_directory


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # an ignored signal stays ignored, as under nohup
            signal.signal(number, _terminate)
    statuses = [0]  # a sweep adds one for each job
    try:
        _dispatch(sys.argv[1:], statuses)
    except (InputError, RunError) as error:
        statuses.append(_reported(error))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        statuses.append(128 + signal.SIGINT)
    except Exception:
        print(shown(traceback.format_exc()), end="", file=sys.stderr)
        statuses.append(1)
    sys.exit(max(statuses))


def _dispatch(arguments: list[str], statuses: list[int]) -> None:
    if "--version" in arguments:
        package = next(iter(metadata.distributions(name="windlass-rl")), None)
        print(f"Windlass {package.version if package else '(a clone that is not installed)'}")
        return
    if {"--help", "-h"} & set(arguments) or arguments[:1] == ["help"]:
        topics = [text for text in arguments if not text.startswith("-") and "=" not in text and text != "help"]
        print(help_text(*topics[-1:]))
        return
    as_json, arguments = "--json" in arguments, [text for text in arguments if text != "--json"]
    name = arguments.pop(0) if arguments and arguments[0].isidentifier() else "train"
    if name not in COMMANDS:
        raise InputError(_unknown_command(name))
    if as_json and not COMMANDS[name].has_json:
        raise InputError(f"--json goes with a command: {', '.join(n for n in COMMANDS if COMMANDS[n].has_json)}.")
    if COMMANDS[name].arguments:
        statuses.append(int(COMMANDS[name].load()(arguments) is False))
    else:
        _run_under_hydra(name, parse_flags(arguments), as_json, statuses)


def _run_under_hydra(name: str, flags: Flags, as_json: bool, statuses: list[int]) -> None:
    """Let Hydra compose the settings, and then print them or run the command, once for each job of a sweep."""
    of_hydra, naming_the_file = flags.of_hydra, flags.file.named_in_errors if flags.file else nullcontext
    overrides, only_validates = in_our_words(flags.overrides, shows_them="cfg" in of_hydra)
    name = "eval" if only_validates and name == "train" else name
    command = COMMANDS[name]

    @hydra.main(config_path=str(CONFIG_DIR), config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        try:
            with naming_the_file(), config_errors():
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    config.run.dir = job_directory(config, HydraConfig.get(), overrides)
                settings = settings_from(config, name)
            load_plugins(settings.run.plugins)
            result = command.load()(settings, as_json) if command.has_json else command.load()(settings)
            statuses.append(int(result is False))
        except (InputError, RunError) as error:  # caught here, so that the other jobs of a sweep still run
            statuses.append(_reported(error))

    only_shows = "cfg" in of_hydra or "info" in of_hydra
    masking = [] if only_shows or "shell-completion" in of_hydra else [MASKING_OVERRIDE]
    printing = masked_printing(is_yaml="cfg" in of_hydra, package=str(of_hydra.get("package", "")))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    sys.argv[1:] = [*flags.for_hydra(), *overrides, *masking]  # hydra.main reads its arguments only from sys.argv
    with naming_the_file(), config_errors(), printing if only_shows else nullcontext():
        job()


def _unknown_command(name: str) -> str:
    if name.lower() in recipes():
        return f"{name} is a recipe, not a command. Did you mean recipe={name.lower()}?"
    hint = suggest(name, [*COMMANDS, *(f"recipe={recipe}" for recipe in recipes())])
    return f"{name} is neither key=value nor a command ({', '.join(COMMANDS)}).{hint}"


def _reported(error: InputError | RunError) -> int:
    """Print the error, and return the exit status for it."""
    if isinstance(error, OutOfTime):
        print(f"Stopped: {shown(str(error))}", file=sys.stderr)
        return os.EX_TEMPFAIL
    print(f"Error: {shown(str(error))}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _terminate(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)  # unwinding the stack shuts down Ray and the reward processes
