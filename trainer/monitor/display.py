"""What a run shows: a line per step, with a progress bar below on a terminal."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from framework.data.messages import Message, reasoning_of
from framework.errors import OutOfTime
from framework.masking import scrubbed
from trainer.callbacks import Callback, Event

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STEP_COLUMNS = {
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.2f}",
    "critic/score/mean": "score {:.3f}",
    "response_length/mean": "length {:.1f}",
    "agent/turns/mean": "turns {:.1f}",
    "actor/kl_loss": "KL {:.4f}",
    "actor/reward_kl_penalty": "KL {:.4f}",
    "actor/entropy": "entropy {:.2f}",
    "actor/grad_norm": "grad norm {:.2f}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "timing_s/step": "{:.1f} s",
}
_VALIDATION_COLUMNS = {
    "val/score": "val/score {:.3f}",
    "val/loss": "val/loss {:.4f}",
    "val/perplexity": "perplexity {:.2f}",
    "val/accuracy": "accuracy {:.3f}",
    "val/longer_accuracy": "(picking the longer answer: {:.3f})",
}
_SECONDS_BETWEEN_SAMPLES = 60.0


def printable(text: str) -> str:
    """Escape control characters other than newline and tab, so that the text cannot control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shown(text: str) -> str:
    """Return a message as it may be printed or logged: printable, and without the settings' secrets."""
    return printable(scrubbed(text))


def _clean(record: logging.LogRecord) -> bool:
    """Remove secrets from a log record in place, since the caller's own logging handlers get it too."""
    record.msg, record.args = shown(record.getMessage()), None
    return True


@contextmanager
def _printed_once() -> Iterator[None]:
    """Keep our records from the caller's handlers that print, such as Hydra's. Its other handlers still get them."""

    def is_theirs(record: logging.LogRecord) -> bool:
        return record.name != "windlass"

    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    streaming = (handler for handler in logging.root.handlers if isinstance(handler, logging.StreamHandler))
    printing = [handler for handler in streaming if handler.stream in consoles]
    for handler in printing:
        handler.addFilter(is_theirs)
    try:
        yield
    finally:
        for handler in printing:
            handler.removeFilter(is_theirs)


def excerpt(text: str) -> str:
    text = text.replace("\n", "\\n")
    return text if len(text) <= 200 else f"{text[:120]} [...] {text[-70:]}"


def spoken(message: Message) -> str:
    """Return a message's reasoning, text and tool calls as one text."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{one['name']}({json.dumps(one['arguments'], ensure_ascii=False, default=str)})" for one in functions]
    thought = reasoning_of(message) and f"(thinking) {reasoning_of(message)}"
    return "\n".join(filter(None, [thought, message["content"], *calls]))


def _formatted(columns: Mapping[str, str], metrics: Mapping[str, float]) -> list[str]:
    return [pattern.format(metrics[name]) for name, pattern in columns.items() if name in metrics]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stop printing, where rich would exit. The Ctrl-C that ended `tee` also tells the run to save."""
        self.quiet = True


class Display(logging.Handler, Callback):
    """The run's output on the terminal and in log.txt. While it is open, it prints what Windlass logs."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        # A notebook gets plain lines. Its kernel claims to be a terminal, but cannot redraw a progress bar.
        is_terminal = False if Console().is_jupyter else None
        self._console = _Console(soft_wrap=True, force_jupyter=False, force_terminal=is_terminal)
        self._file: Path | None = None
        self._unwritten: list[str] = []
        self._sampled_at = time.monotonic()
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "elapsed,", TimeRemainingColumn(), "left")
        self._progress = Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=1,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )

    @contextmanager
    def open(self) -> Iterator["Display"]:
        logger = logging.getLogger("windlass")
        logger.setLevel(logging.INFO)
        logger.addFilter(_clean)
        logger.addHandler(self)
        try:
            with _printed_once():
                yield self
        except Exception as error:  # only log it here, since whoever catches it prints it
            self._record(f"{'Stopped' if isinstance(error, OutOfTime) else 'Error'}: {error}")
            raise
        finally:
            logger.removeHandler(self)
            if self._progress.live.is_started:
                self._progress.stop()

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        self.line(("Warning: " if is_warning else "") + record.getMessage(), "yellow" if is_warning else "")

    def line(self, text: str, style: str = "") -> None:
        self.parts([(text, style)])

    def parts(self, parts: Sequence[tuple[str, str]]) -> None:
        """Print one line from pairs of a text and its style."""
        encoding = self._console.encoding
        safe = [(shown(text).encode(encoding, "backslashreplace").decode(encoding), style) for text, style in parts]
        with suppress(OSError):  # a closed terminal or a full disk must not keep the run from saving
            self._console.print(Text.assemble(*safe))
        self._record("".join(text for text, _ in parts))

    def _record(self, text: str) -> None:
        self._unwritten.append(f"{time.strftime('%F %T')} {shown(text).strip()}\n")
        if self._file is not None:
            with suppress(OSError), self._file.open("a", encoding="utf-8") as file:
                file.writelines(self._unwritten)
            self._unwritten.clear()

    def also_write(self, file: Path) -> None:
        """Write the lines so far, and all later ones, to this file too."""
        self._file = file

    def on_run_start(self, event: Event) -> None:
        for task in self._progress.task_ids:  # left over from before the workers were replaced
            self._progress.remove_task(task)
        self._task = self._progress.add_task("", total=event.total_steps, completed=event.step)
        self._progress.start()

    def on_step_end(self, event: Event) -> None:
        place = f"step {event.step:>{len(str(event.total_steps))}}/{event.total_steps}"
        rate = {"tokens_per_s": event.metrics.get("perf/total_num_tokens", 0) / event.metrics["timing_s/step"]}
        self.line("  ".join([place, *_formatted(_STEP_COLUMNS, event.metrics | rate)]))
        self._progress.update(self._task, completed=event.step)
        is_due = time.monotonic() - self._sampled_at > _SECONDS_BETWEEN_SAMPLES
        if self._console.is_terminal and is_due and event.samples and (sample := event.samples[0])["score"] is not None:
            self._sampled_at = time.monotonic()
            self.line(f"  {excerpt(sample['prompt'])}\n  ({sample['score']:.2f}) {excerpt(sample['response'])}", "dim")

    def on_validation_end(self, event: Event) -> None:
        if parts := _formatted(_VALIDATION_COLUMNS, event.metrics):
            self.line(f"validation at step {event.step}: {'  '.join(parts)}", "bold")
