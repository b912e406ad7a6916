"""The summary that ends an online run, which compares its last validation with its first, even across resumes."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.episodes import Episode
from trainer.monitor.display import Display, excerpt, spoken
from trainer.store.history import json_lines
from trainer.store.rundir import FIRST_VALIDATION_FILE, write_atomically

_EXAMPLES = 4
_FIELDS: dict[str, Any] = {"step": int, "prompt": str, "score": int | float | None, "response": str}


def keep_if_first(directory: Path, step: int, episodes: Sequence[Episode]) -> None:
    """Store this validation's responses and scores for the summary, unless an earlier step's are stored already."""
    if episodes and (not (first := _first(directory)) or first[0]["step"] >= step):
        lines = (json.dumps({"step": step} | _record(episode)) + "\n" for episode in episodes if episode.index == 0)
        write_atomically(directory / FIRST_VALIDATION_FILE, "".join(lines))


def show_before_and_after(display: Display, directory: Path, step: int, episodes: Sequence[Episode]) -> None:
    """Print how many prompts score higher and lower than at the first validation, and examples, mostly of gains."""
    before = {record["prompt"]: record for record in _first(directory) if record["step"] < step}
    pairs = [(before[key], new) for new in episodes if new.index == 0 and (key := _key(new)) in before]
    if not pairs:
        return
    gains = [0 if old["score"] is None or new.score is None else new.score - old["score"] for old, new in pairs]
    better, worse = ([index for index, gain in enumerate(gains) if sign * gain > 0] for sign in (1, -1))
    first_step = pairs[0][0]["step"]
    when, label = (f"at step {first_step}", f"step {first_step}") if first_step else ("before", "before")
    display.line(
        f"\nOf {len(pairs)} validation prompts, {len(better)} score higher than {when}, and {len(worse)} lower."
    )
    chosen = dict.fromkeys([*better[: _EXAMPLES - 1], *worse[:1], *range(len(pairs))])
    for old, new in (pairs[index] for index in list(chosen)[:_EXAMPLES]):
        messages = new.prompt.messages
        display.line(f"\n{excerpt((messages[-1].get('content') or '') if messages else new.prompt.text)}", "bold")
        for name, record in ((label, old), ("after ", _record(new))):
            score = "skipped" if record["score"] is None else f"{record['score']:.2f}"
            display.line(f"  {name} ({score}): {record['response']}")


def _key(episode: Episode) -> str:
    """Identify a prompt by its position and its text, since a resume may have changed which rows are validated."""
    return f"{episode.group}-{zlib.crc32(ascii(episode.prompt.text).encode()):08x}"


def _record(episode: Episode) -> dict[str, Any]:
    text = episode.shown_text
    if talk := episode.conversation:
        text = " | ".join(map(spoken, talk.messages[talk.prompt_messages :]))
    return {"prompt": _key(episode), "score": episode.score, "response": excerpt(text)}


def _first(directory: Path) -> list[dict[str, Any]]:
    """Return the stored records, without damaged ones."""
    records = json_lines(file) if (file := directory / FIRST_VALIDATION_FILE).exists() else ()
    return [record for record in records if all(isinstance(record.get(key, ...), _FIELDS[key]) for key in _FIELDS)]
