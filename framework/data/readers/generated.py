"""The small data sets of the presets, made in code so that a first run needs no files."""

import random
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

_HELD_OUT_ROWS = 64


def _part(items: list[Any], held_out: bool) -> list[Any]:
    """Split the items in the same way in every run, so that scores can be compared across seeds."""
    random.Random(0).shuffle(items)
    return items[:_HELD_OUT_ROWS] if held_out else items[_HELD_OUT_ROWS:]


def _sums(held_out: bool) -> list[dict[str, Any]]:
    """Return addition problems with two numbers up to 30.

    A held-out pair does not appear in training in either order.
    """
    pairs = _part([(a, b) for a in range(1, 31) for b in range(a, 31)], held_out)
    ordered = [pair[:: -1 if index % 2 else 1] for index, pair in enumerate(pairs)]
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in ordered]


def _reviews(held_out: bool) -> list[dict[str, Any]]:
    """Return openings of film reviews that stop just before the verdict."""
    leads = [
        "",
        "Honestly, ",
        "To be fair, ",
        "In the end, ",
        "I thought ",
        "I have to say ",
        "My friends said ",
        "After an hour, ",
        "Looking back, ",
        "For me, ",
    ]
    subjects = ["this movie", "this film", "the sequel", "the plot", "the acting", "the script", "the ending"]
    subjects += ["the cast", "the dialogue", "the story", "the remake", "the soundtrack"]
    verbs = ["was", "is", "felt", "seemed", "turned out"]
    openings = [f"{lead}{subject} {verb}" for lead, subject, verb in product(leads, subjects, verbs)]
    return [{"prompt": opening[0].upper() + opening[1:]} for opening in _part(openings, held_out)]


def _episodes(count: int) -> list[dict[str, Any]]:
    """Return empty rows, for an environment that makes its own tasks from a seed."""
    return [{} for _ in range(count)]


GENERATED: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "generated:sums": partial(_sums, held_out=False),
    "generated:sums-held-out": partial(_sums, held_out=True),
    "generated:reviews": partial(_reviews, held_out=False),
    "generated:reviews-held-out": partial(_reviews, held_out=True),
    "generated:episodes": partial(_episodes, 4096),
    "generated:episodes-held-out": partial(_episodes, _HELD_OUT_ROWS),
}
