"""Which rows a run trains on: the caps `data.max_rows` and `data.max_val_rows`, and the shares of `data.weights`."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from framework.data.cache.store import locate
from framework.settings.schema import DataSettings


def quotas(sizes: Sequence[int], cap: int | None, weights: Sequence[float] = ()) -> list[int]:
    """Divide a cap among entries by their weights, or else their sizes. What one cannot fill goes to the others."""
    if cap is None or cap >= sum(sizes):
        return list(sizes)
    turns = []
    for size, weight in zip(sizes, _shares(weights or sizes), strict=True):
        rows = np.arange(min(size, cap))
        turns.append(np.where(rows, (rows + 0.5) / weight, 0))  # every entry gets one row before any gets a second
    entries = np.repeat(range(len(sizes)), list(map(len, turns)))
    return np.bincount(entries[np.concatenate(turns).argsort(kind="stable")[:cap]], minlength=len(sizes)).tolist()


def candidates(numbers: np.ndarray, wanted: int, shuffle: bool) -> np.ndarray:
    """Return the order in which a cap takes rows. It is the same for every run.seed, so that runs can be compared."""
    return np.random.default_rng(0).permutation(numbers) if shuffle and wanted < len(numbers) else numbers


def apportioned(weights: Sequence[float], rows: int) -> np.ndarray:
    """Return how many of the first `rows` rows each entry gives, by Sainte-Laguë's method."""
    shares = _shares(weights)
    counts = np.floor(max(rows - 2 * len(shares), 0) * shares + 0.5).astype(np.int64)  # start a few rows short
    for _ in range(rows - counts.sum()):
        counts[_next_entry(shares, counts)] += 1
    return counts


def _shares(weights: Sequence[float]) -> np.ndarray:
    scaled = np.array(weights, float) / max(weights)
    return scaled / scaled.sum()


def _next_entry(shares: np.ndarray, counts: np.ndarray) -> int:
    return int(((counts + 0.5) / shares).argmin())


class Selected(Sequence[Any]):
    def __init__(self, rows: Sequence[Any], numbers: np.ndarray) -> None:
        self._rows, self._numbers = rows, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, row: Any) -> Any:
        return self._rows[int(self._numbers[row])]


class Joined(Sequence[Any]):
    """The rows of several entries, one entry after the other."""

    def __init__(self, entries: Sequence[Sequence[Any]]) -> None:
        self.entries, self._starts = entries, [0, *accumulate(map(len, entries))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return map(self._row, range(len(self)))

    def __getitem__(self, row: Any) -> Any:
        return list(map(self._row, range(len(self))[row])) if isinstance(row, slice) else self._row(row)

    def _row(self, row: int) -> Any:
        entry, index = locate(self._starts, row)
        return self.entries[entry][index]


class Mixture(Joined):
    """An endless stream in which the entries take turns by their weights. Its length is that of one epoch.

    Each entry gives all its rows before any comes again, and with a seed is shuffled anew for each pass. An index
    past the length is a place in a later epoch, where each entry goes on from where it was.
    """

    def __init__(self, entries: Sequence[Sequence[Any]], weights: Sequence[float], seed: int | None) -> None:
        super().__init__(entries)
        self._weights, self._seed = weights, seed
        self._pass = lru_cache(3 * len(weights))(self._order_of_pass)

    def _row(self, row: int) -> Any:
        counts = apportioned(self._weights, row if row >= 0 else range(len(self))[row])
        entry = _next_entry(_shares(self._weights), counts)
        passes, index = divmod(int(counts[entry]), len(self.entries[entry]))
        return self.entries[entry][index if self._seed is None else int(self._pass(entry, passes)[index])]

    def _order_of_pass(self, entry: int, passes: int) -> np.ndarray:
        return np.random.default_rng([self._seed or 0, passes, entry]).permutation(len(self.entries[entry]))


def choice_of(data: DataSettings) -> str | None:
    """Return a description of the weights and the cap, which a resumed run has to match, or None if neither is set."""
    weights = ":".join(f"{share:.9g}" for share in _shares(data.weights)) if data.weights else None
    given = {"weights": weights, "max_rows": data.max_rows}
    return ", ".join(f"{name} {value}" for name, value in given.items() if value) or None


def mix_of(data: DataSettings) -> list[dict[str, Any]]:
    """Return each entry of data.train_files with its share, or nothing without data.weights."""
    shares = _shares(data.weights).tolist() if data.weights else []
    return [{"entry": name, "share": share} for name, share in zip(data.train_files, shares, strict=False)]


def planned(data: DataSettings) -> dict[str, Any]:
    """Return what `plan` can say of the rows without reading a file."""
    rows_per_step = min(data.rows_per_step, data.max_rows or data.rows_per_step)
    return {
        "max_rows": data.max_rows,
        "max_steps_per_epoch": data.max_rows and math.ceil(data.max_rows / rows_per_step),
        "max_val_rows": data.max_val_rows,
        "mix": [one | {"rows_per_step": one["share"] * rows_per_step} for one in mix_of(data)],
    }


def planned_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"  {one['rows_per_step']:.4g} rows ({one['share']:.1%}) from {one['entry']}" for one in report["mix"]]
    if report["max_rows"]:
        lines.append(f"An epoch: at most {report['max_rows']:,} rows in {report['max_steps_per_epoch']:,} step(s).")
    if report["max_val_rows"]:
        lines.append(f"A validation: at most {report['max_val_rows']:,} rows.")
    return lines
