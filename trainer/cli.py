"""The command line: Hydra's flags, plain messages and exit statuses."""

import os
import signal
import sys
from types import FrameType

import hydra
from hydra._internal.utils import get_args_parser
from omegaconf import DictConfig

from framework.errors import InputError, RunError
from trainer.compose import CONFIG_DIR, checked_override, config_errors, settings_from
from trainer.display import printable


@hydra.main(config_path=str(CONFIG_DIR), config_name="config", version_base="1.3")
def _job(config: DictConfig) -> None:
    settings = settings_from(config)
    from trainer.loop import run  # only now: importing torch takes seconds, and a typo should not

    run(settings)


def _terminate(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)  # unwinding is what ends Ray and the reward processes


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    try:
        checked = {text: checked_override(text) for text in get_args_parser().parse_intermixed_args().overrides}
        # Flags first, because Hydra's parser stops reading overrides at a flag that stands between them.
        sys.argv[1:] = [text for text in sys.argv[1:] if text not in checked] + [
            checked[text] for text in sys.argv[1:] if text in checked
        ]
        with config_errors():
            _job()
    except (InputError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
