"""The account of what reading did to a user's rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypedDict


class Count(TypedDict):
    rows: int
    first: str  # where the first such row is


@dataclass
class Tally:
    """Counts of the rows that were read, dropped or changed, each keyed by the phrase that reports it."""

    layouts: dict[str, Count] = field(default_factory=dict)
    dropped: dict[str, Count] = field(default_factory=dict)
    changed: dict[str, Count] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # about whole files

    def recognise(self, layout: str, place: str) -> None:
        _add(self.layouts, layout, place)

    def drop(self, reason: str, place: str) -> None:
        _add(self.dropped, reason, place)

    def change(self, how: str, place: str) -> None:
        _add(self.changed, how, place)

    def change_in(self, ways: Iterable[str], place: str) -> None:
        """Count a row once for each of these ways, however often it comes up."""
        for how in dict.fromkeys(ways):
            self.change(how, place)

    def lines(self) -> Iterator[str]:
        """Yield the warnings for the user."""
        yield from self.notes
        for verb, counts in (("dropped", self.dropped), ("changed", self.changed)):
            for reason, count in counts.items():
                yield f"{count['rows']} row(s) {verb}: {reason}. The first is {count['first']}."


def _add(counts: dict[str, Count], key: str, place: str) -> None:
    counts.setdefault(key, Count(rows=0, first=place))["rows"] += 1
