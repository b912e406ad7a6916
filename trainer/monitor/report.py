"""`report.html`: curves, times, settings and samples of one run or several, in one file that needs no network."""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any

from framework.errors import InputError, brief
from framework.settings.checks import refuse_url
from trainer.callbacks import Callback, Event
from trainer.monitor.display import printable, spoken
from trainer.store.history import History, json_lines
from trainer.store.write_errors import explaining_write_errors

log = logging.getLogger("windlass")

SAMPLES_FILE = "samples.jsonl"
_POINTS = 1000  # the most points in a curve; beyond that, consecutive steps are averaged
_LARGEST = 1e300  # beyond it, a sum or a rounded value may be infinite, which JSON cannot hold
_STEPS_WITH_SAMPLES, _SAMPLES, _CHARACTERS = 200, 4, 2000
_MESSAGES = 24  # a longer conversation loses its middle


class Reporter(Callback):
    """The reporter keeps a few samples of each step, and writes the report after each save and at the end."""

    def on_step_end(self, event: Event) -> None:
        with explaining_write_errors(event.directory), (event.directory / SAMPLES_FILE).open("a") as file:
            for sample in event.samples[:: max(-(-len(event.samples) // _SAMPLES), 1)]:
                texts: dict[str, Any] = {name: _shortened(sample[name]) for name in ("prompt", "response")}
                texts |= _conversation(sample) if "messages" in sample else {}
                file.write(json.dumps({"step": event.step, "score": sample["score"]} | texts) + "\n")

    def on_save_end(self, event: Event) -> None:
        try:
            if (metrics := event.directory / "metrics.jsonl").exists() and metrics.stat().st_size:
                write_report([History.read(str(event.directory))], event.directory / "report.html")
        except (InputError, OSError) as error:
            log.warning("There is no new report.html. %s", error)

    on_run_end = on_save_end


def report(arguments: Sequence[str]) -> None:
    """Run the `report` command."""
    parser = argparse.ArgumentParser("report", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output", help="a file or folder; default: the run, or for several this folder")
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise InputError(f"{unknown[0]} is not a flag of report. Usage: report RUN... [--output FILE]")
    runs = [History.read(name) for name in parsed.runs]
    refuse_url("--output", parsed.output or "")
    place = Path(parsed.output) if parsed.output else (runs[0].folder if len(runs) == 1 else Path())
    write_report(runs, file := place / "report.html" if place.is_dir() else place)
    print(printable(f"The report is in {file.absolute()}"))


def write_report(runs: Sequence[History], file: Path) -> None:
    data = json.dumps([_described(run) for run in runs], default=str).replace("<", "\\u003c")
    if find_spec("plotly") is None:
        raise InputError("The report needs plotly, which is not installed.")
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    before, between, after = Path(__file__).with_name("report_page.html").read_text("utf-8").split("/*SLOT*/")
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.write_text("".join([before, plotly, between, data, after]), "utf-8")
        partial.replace(file)
    except OSError as error:
        raise InputError(f"{file} cannot be written. {brief(error)}") from None


def _described(run: History) -> dict[str, Any]:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in run.lines:
        for name, value in line.items():
            if name != "step" and isinstance(value, int | float) and abs(value) < _LARGEST:
                curves[name][line["step"]] = value
    return {
        "name": run.name,
        "steps": run.lines[-1]["step"],
        "curves": {name: _thinned(curve) for name, curve in sorted(curves.items())},
        "seconds": {name[9:]: sum(curve.values()) for name, curve in curves.items() if name.startswith("timing_s/")},
        "settings": {key: json.dumps(value, ensure_ascii=False, default=str) for key, value in run.settings().items()},
        "samples": _samples(run),
    }


def _thinned(curve: Mapping[int, float]) -> dict[str, list[float]]:
    steps, values, size = list(curve), list(curve.values()), -(-len(curve) // _POINTS)
    firsts = range(0, len(steps), size)
    return {
        "x": [steps[first : first + size][-1] for first in firsts],
        "y": [float(f"{mean(values[first : first + size]):.5g}") for first in firsts],
    }


def _samples(run: History) -> dict[int, list[dict[str, Any]]]:
    """Return the samples of evenly spaced steps, the last included. A step that was redone has its later ones."""
    if not (file := run.folder / SAMPLES_FILE).exists():
        return {}
    last = run.lines[-1]["step"]
    wanted = set(range(last, 0, -max(-(-last // _STEPS_WITH_SAMPLES), 1)))
    steps = groupby(json_lines(file), key=lambda sample: sample.get("step"))
    try:
        return {step: list(samples)[-_SAMPLES:] for step, samples in steps if isinstance(step, int) and step in wanted}
    except OSError as error:
        raise InputError(f"{file} cannot be read. {brief(error)}") from None


def _conversation(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return an agent's episode as a list of speakers and their texts, with the reason why it ended."""
    said = (
        [["error", sample["error"]]]
        if "error" in sample
        else [[one["role"], spoken(one)] for one in sample["messages"]]
    )
    if (hidden := len(said) - _MESSAGES) > 1:
        said[_MESSAGES // 2 : -_MESSAGES // 2] = [["", f"[{hidden} more messages]"]]
    size = min(_CHARACTERS, 4 * _CHARACTERS // max(len(said), 1))
    return {"conversation": [[speaker, _shortened(text, size)] for speaker, text in said], "end": sample["end"]}


def _shortened(text: str, size: int = _CHARACTERS) -> str:
    return text if len(text) <= size else f"{text[: size // 2]} [...] {text[-size // 2 :]}"
