"""The command line: Hydra's flags, plain messages and exit statuses."""

import argparse
import os
import signal
import sys
import traceback
from contextlib import nullcontext
from types import FrameType

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from framework.errors import InputError, OutOfTime, RunError, suggest
from trainer.monitor.display import shown
from trainer.startup.compose import CONFIG_DIR, config_errors, in_our_words, settings_from
from trainer.startup.hydra_output import MASKING_OVERRIDE, masked_printing
from trainer.startup.plugins import load_plugins
from trainer.startup.sweeps import job_directory
from trainer.verl.translate import STOCK_CONFIGS

_COMMANDS = ("plan", "inspect", "eval", "prepare", "doctor", "export", "report", "compare")
_WITH_JSON = ("plan", "inspect", "eval", "doctor")


def _job(command: str | None, as_json: bool, config: DictConfig) -> None:
    """Each command is imported only once the settings have passed: torch takes seconds, and a typo should not."""
    settings = settings_from(config, command)
    load_plugins(settings.run.plugins)
    if command == "doctor":
        from trainer.commands.doctor import doctor

        if not doctor(settings, as_json):
            sys.exit(1)
    elif command == "plan":
        from trainer.commands.plan import plan

        plan(settings, as_json)
    elif command == "inspect":
        from trainer.commands.inspect_data import inspect_data

        inspect_data(settings, as_json)
    elif command == "eval":
        from trainer.commands.evaluate import evaluate

        evaluate(settings, as_json)
    elif command == "prepare":
        from trainer.commands.prepare import prepare

        prepare(settings)
    else:
        from trainer.run import run

        run(settings)


def _take_command() -> tuple[str | None, bool]:
    """Remove the command and `--json` from the arguments, which leaves Hydra's."""
    arguments = [text for text in sys.argv[1:] if text != "--json"]
    as_json, command = len(arguments) < len(sys.argv) - 1, None
    if arguments and arguments[0].isalpha():
        command = arguments.pop(0)
        if command not in _COMMANDS:
            raise InputError(
                f"{command} is neither key=value nor a command ({', '.join(_COMMANDS)}).{suggest(command, _COMMANDS)} "
                "To train, give no command."
            )
    if as_json and command not in _WITH_JSON:
        raise InputError(f"--json goes with a command: {', '.join(_WITH_JSON)}.")
    sys.argv[1:] = arguments
    return command, as_json


def _drop_verls_config() -> None:
    """Many of its scripts name the config that it would have taken anyway."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn", default="")
    parser.add_argument("--config-path", "-cp")
    named, rest = parser.parse_known_args()
    if named.config_name.removesuffix(".yaml") in STOCK_CONFIGS:
        sys.argv[1:] = rest
    elif named.config_name and any(text.lstrip("+").startswith("actor_rollout_ref.") for text in rest):
        raise InputError(f"--config-name={named.config_name}: verl's config files are not read. Give its keys here.")


def _reported(error: InputError | RunError) -> int:
    if isinstance(error, OutOfTime):
        print(f"Stopped: {shown(str(error))}", file=sys.stderr)
        return os.EX_TEMPFAIL
    print(f"Error: {shown(str(error))}", file=sys.stderr)
    return 2 if isinstance(error, InputError) else 1


def _terminate(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)  # unwinding is what ends Ray and the reward processes


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    statuses = [0]

    @hydra.main(config_path=str(CONFIG_DIR), config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        try:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                with config_errors():
                    config.run.dir = job_directory(config, HydraConfig.get(), checked)
            _job(command, as_json, config)
        except (InputError, RunError) as error:  # here, so that the other jobs of a sweep still run
            statuses.append(_reported(error))

    try:
        command, as_json = _take_command()
        if command == "export":  # it takes its settings from the checkpoint
            from trainer.store.export import export_checkpoint

            return export_checkpoint(sys.argv[1:])
        if command == "report":
            from trainer.monitor.report import report

            return report(sys.argv[1:])
        if command == "compare":
            from trainer.commands.compare import compare

            sys.exit(0 if compare(sys.argv[1:]) else 1)
        with masked_printing():
            _drop_verls_config()
            parsed, unknown = get_args_parser().parse_known_intermixed_args()
        if unknown:
            raise InputError(f"{unknown[0].partition('=')[0]} is not a flag. Settings are key=value; see --help.")
        checked, only_validates = in_our_words(parsed.overrides, shows_them=bool(parsed.cfg))
        command = command or ("eval" if only_validates else None)
        # Flags first, because Hydra's parser stops reading overrides at a flag that stands between them.
        sys.argv[1:] = [text for text in sys.argv[1:] if text not in parsed.overrides] + checked
        only_shows = parsed.cfg or parsed.info or parsed.help
        if not (only_shows or parsed.shell_completion):
            sys.argv.append(MASKING_OVERRIDE)
        printing = masked_printing(is_yaml=bool(parsed.cfg), package=parsed.package) if only_shows else nullcontext()
        with config_errors(), printing:
            job()
    except (InputError, RunError) as error:
        statuses.append(_reported(error))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        statuses.append(128 + signal.SIGINT)
    except Exception:
        print(shown(traceback.format_exc()), end="", file=sys.stderr)
        statuses.append(1)
    sys.exit(max(statuses))
