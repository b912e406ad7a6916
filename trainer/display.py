"""What a run shows: a line per step, with a progress bar below on a terminal."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

if TYPE_CHECKING:
    from trainer.experience import Sample

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STEP_COLUMNS = {
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.2f}",
    "critic/score/mean": "score {:.3f}",
    "response_length/mean": "length {:.1f}",
    "actor/kl_loss": "KL {:.4f}",
    "actor/reward_kl_penalty": "KL {:.4f}",
    "actor/entropy": "entropy {:.2f}",
    "actor/grad_norm": "grad norm {:.2f}",
    "timing_s/step": "{:.1f} s",
}
_VALIDATION_COLUMNS = {
    "val/score": "val/score {:.3f}",
    "val/loss": "val/loss {:.4f}",
    "val/perplexity": "perplexity {:.2f}",
    "val/accuracy": "accuracy {:.3f}",
    "val/longer_accuracy": "(picking the longer answer: {:.3f})",
}
_EXAMPLES = 4


def printable(text: str) -> str:
    """Text that cannot steer a terminal: control characters other than newline and tab are spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _excerpt(text: str) -> str:
    text = text.replace("\n", "\\n")
    return text if len(text) <= 200 else f"{text[:120]} [...] {text[-70:]}"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit. But the Ctrl-C that ended `tee` is also the run's cue to save."""
        self.quiet = True


class Display(logging.Handler):
    """While open, it also prints what the rest of Windlass logs."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._console = _Console(soft_wrap=True)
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
        logger.addHandler(self)
        try:
            yield self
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
        """One line, of texts with their styles."""
        encoding = self._console.encoding
        safe = [(printable(text).encode(encoding, "backslashreplace").decode(encoding), style) for text, style in parts]
        with suppress(OSError):  # a closed terminal or a full disk must not keep the run from saving
            self._console.print(Text.assemble(*safe))

    def begin(self, total_steps: int) -> None:
        self._total_steps = total_steps
        for task in self._progress.task_ids:  # of workers that were lost
            self._progress.remove_task(task)
        self._task = self._progress.add_task("", total=total_steps)
        self._progress.start()

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        def formatted(columns: Mapping[str, str]) -> list[str]:
            return [pattern.format(metrics[name]) for name, pattern in columns.items() if name in metrics]

        if parts := formatted(_STEP_COLUMNS):
            self.line("  ".join([f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}", *parts]))
        if parts := formatted(_VALIDATION_COLUMNS):
            self.line(f"validation at step {step}: {'  '.join(parts)}", "bold")
        self._progress.update(self._task, completed=step)

    def before_and_after(self, before: Sequence["Sample"], after: Sequence["Sample"]) -> None:
        """Examples, mostly of improvement, after the counts that say how typical they are."""
        pairs = [(old, new) for old, new in zip(before, after, strict=True) if old.index == 0]
        scored = [
            (new.score - old.score, (old, new)) for old, new in pairs if old.score is not None and new.score is not None
        ]
        better, worse = ([pair for gain, pair in scored if sign * gain > 0] for sign in (1, -1))
        if pairs:
            self.line(
                f"\nOf {len(pairs)} validation prompts, {len(better)} score higher than before, and {len(worse)} lower."
            )
        chosen = better[: _EXAMPLES - 1] + worse[:1]
        chosen += [pair for pair in pairs[: 2 * _EXAMPLES] if pair not in chosen]
        for old, new in chosen[:_EXAMPLES]:
            messages = old.prompt.messages
            self.line(f"\n{_excerpt(messages[-1].get('content', '') if messages else old.prompt.text)}", "bold")
            for label, sample in (("before", old), ("after ", new)):
                score = "skipped" if sample.score is None else f"{sample.score:.2f}"
                self.line(f"  {label} ({score}): {_excerpt(sample.text)}")
