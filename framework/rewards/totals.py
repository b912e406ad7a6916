"""A sample's score from its parts, and what the logs say of both."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from framework.metrics import Metrics


@dataclass(frozen=True)
class Score:
    total: float
    before_penalty: float
    parts: dict[str, float] = field(default_factory=dict)  # before their weights
    fields: dict[str, float | str] = field(default_factory=dict)  # what the functions said besides

    def figures(self) -> dict[str, float]:
        numbers = {name: v for name, v in self.fields.items() if isinstance(v, float) and math.isfinite(v)}
        return numbers | (self.parts if len(self.parts) > 1 or "function" not in self.parts else {})


def overlong_penalty(tokens: int, limit_tokens: int, buffer_tokens: int) -> float:
    """From 0 where the buffer begins to -1 at the limit (DAPO, Yu et al. 2025)."""
    return min((limit_tokens - buffer_tokens - tokens) / buffer_tokens, 0.0)


def score_metrics(scores: Sequence[Score]) -> Metrics:
    values = defaultdict(list)
    for score in scores:
        for name, value in score.figures().items():
            values[name].append(value)
    return {f"reward/{name}/mean": fmean(own) for name, own in values.items()}


def validation_metrics(groups_by_source: Mapping[str, Sequence[Sequence[Score]]], samples: int) -> Metrics:
    """Under verl's names. The best and the majority are those of a prompt's own samples."""
    metrics = {}
    for source, groups in groups_by_source.items():
        per_prompt: dict[tuple[str, str], list[float]] = defaultdict(list)
        for group in groups:
            figures = [score.figures() | {"reward": score.total} for score in group]
            for name in {name for own in figures for name in own}:
                votes = [
                    (own[name], s.fields.get("pred")) for own, s in zip(figures, group, strict=True) if name in own
                ]
                per_prompt[name, f"mean@{samples}"].append(fmean(value for value, _ in votes))
                if samples > 1:
                    per_prompt[name, f"best@{samples}/mean"].append(max(value for value, _ in votes))
                if samples > 1 and all(answer is not None for _, answer in votes):
                    per_prompt[name, f"maj@{samples}/mean"].append(_majority(votes))
        core = "acc" if any(name == "acc" for name, _ in per_prompt) else "reward"
        for (name, statistic), values in per_prompt.items():
            metrics[f"val-{'core' if name == core else 'aux'}/{source}/{name}/{statistic}"] = fmean(values)
    return metrics


def _majority(votes: Sequence[tuple[float, float | str | None]]) -> float:
    """Answers that tie share the result. An empty one is no vote, unless there is no other."""
    counts = Counter(answer for _, answer in votes if answer != "")
    most = max(counts.values(), default=0)
    return fmean(value for value, answer in votes if counts[answer] == most)
