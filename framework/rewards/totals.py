"""A sample's total score and its parts, and the metrics that are computed from them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, mean

from framework.metrics import Metrics

Vote = tuple[float, float | str | None]  # a sample's value of one metric, and its predicted answer


@dataclass(frozen=True)
class Score:
    total: float
    before_penalty: float
    parts: dict[str, float] = field(default_factory=dict)  # each reward's score, before weighting
    fields: dict[str, float | str] = field(default_factory=dict)  # the other fields that the functions returned

    def figures(self) -> dict[str, float]:
        numbers = {name: v for name, v in self.fields.items() if isinstance(v, float) and math.isfinite(v)}
        return numbers | (self.parts if len(self.parts) > 1 or "function" not in self.parts else {})


def overlong_penalty(tokens: int, limit_tokens: int, buffer_tokens: int) -> float:
    """Return a penalty that falls from 0 where the buffer begins to -1 at the limit (DAPO, Yu et al. 2025)."""
    buffer_tokens = min(buffer_tokens, limit_tokens)
    return min((limit_tokens - buffer_tokens - tokens) / buffer_tokens, 0.0)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Estimate without bias the chance that at least one of k samples passes (Chen et al. 2021)."""
    k = min(k, samples)  # some may have been skipped
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _mean(values: Sequence[float]) -> float:
    """Return the mean. Huge values take the slower, exact `mean`, because their sum could overflow."""
    return fmean(values) if max(map(abs, values)) < 1e290 else mean(values)


def score_metrics(scores: Sequence[Score]) -> Metrics:
    values = defaultdict(list)
    for score in scores:
        for name, value in score.figures().items():
            values[name].append(value)
    return {f"reward/{name}/mean": _mean(own) for name, own in values.items()}


def validation_metrics(groups_by_source: Mapping[str, Sequence[Sequence[Score]]], samples: int) -> Metrics:
    """Return the validation metrics under verl's names. best@k and maj@k use each prompt's own samples."""
    metrics = Metrics()
    for source, groups in groups_by_source.items():
        votes_by_name: dict[str, list[list[Vote]]] = defaultdict(list)
        for group in groups:
            figures = [(score.figures() | {"reward": score.total}, score.fields.get("pred")) for score in group]
            for name in dict.fromkeys(name for own, _ in figures for name in own):
                votes_by_name[name].append([(own[name], answer) for own, answer in figures if name in own])
        core = "acc" if "acc" in votes_by_name else "reward"
        for name, prompts in votes_by_name.items():
            found = _statistics(prompts, samples)
            if name == core == "reward":
                found |= _passes(_verdicts(groups), samples)
            elif name.rpartition("/")[2] == "acc":
                found |= _passes([[value for value, _ in votes] for votes in prompts], samples)
            prefix = f"val-{'core' if name == core else 'aux'}/{source}/{name}"
            metrics |= {f"{prefix}/{statistic}": _mean(values) for statistic, values in found.items() if values}
    return metrics


def _statistics(prompts: Sequence[Sequence[Vote]], samples: int) -> dict[str, list[float]]:
    """Return each prompt's mean of one metric and, with several samples, its best and its majority value."""
    groups = [[value for value, _ in votes] for votes in prompts]
    found = {f"mean@{samples}": [_mean(group) for group in groups]}
    if samples == 1:
        return found
    found[f"best@{samples}/mean"] = [max(group) for group in groups]
    found[f"maj@{samples}/mean"] = [_majority(votes) for votes in prompts if all(a is not None for _, a in votes)]
    return found


def _verdicts(groups: Sequence[Sequence[Score]]) -> list[list[float]]:
    """Return the unweighted scores of the main or only function, or nothing if they are not pass-or-fail scores."""
    names = {name for group in groups for score in group for name in score.parts} - {"overlong"}
    main = names.pop() if len(names) == 1 and "model" not in names else "function"
    scores = [own for group in groups if (own := [score.parts[main] for score in group if main in score.parts])]
    values = {value for own in scores for value in own}
    return scores if 1 in values or values <= {0, -1} else []


def _passes(groups: Sequence[Sequence[float]], samples: int) -> dict[str, list[float]]:
    """Return each prompt's pass@k for several k. A score of 1 is a pass, and any higher score means no pass@k."""
    if samples == 1 or any(max(group) > 1 for group in groups):
        return {}
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {f"pass@{k}": [pass_at_k(len(group), group.count(1), k) for group in groups] for k in ks}


def _majority(votes: Sequence[Vote]) -> float:
    """Return the score of the most frequent answer, averaged over ties. Empty answers count only if all are."""
    counts = Counter(answer for _, answer in votes if answer != "")
    most = max(counts.values(), default=0)
    return _mean([value for value, answer in votes if counts[answer] == most])
