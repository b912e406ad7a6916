"""The metrics of agents' episodes."""

from collections.abc import Sequence
from statistics import fmean
from typing import get_args

import torch

from framework.episodes import EndReason, Episode
from framework.metrics import Metrics, describe


def agent_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Count turns, calls, failures and forks. `num_turns` is verl's name, and the two frequencies are TRL's."""
    talks = [episode.conversation for episode in episodes if episode.conversation]
    if not talks:
        return {}
    metrics = {f"agent/end/{end}": fmean(talk.end == end for talk in talks) for end in get_args(EndReason)}
    metrics["agent/retries"] = sum(talk.retries for talk in talks)
    if not (whole := [talk for talk in talks if talk.end != "failed"]):
        return metrics
    metrics |= describe("agent/turns", torch.tensor([talk.turns for talk in whole]))
    metrics |= describe("num_turns", torch.tensor([one.verl_turns for one in episodes if not one.failure]))
    metrics |= describe("agent/waited_s", torch.tensor([talk.waited_s for talk in whole]))
    metrics["agent/forks"] = fmean(len(one.sequences) - 1 for one in episodes if one.conversation and one.sequences)
    if offered := [talk for talk in whole if talk.has_tools]:
        calls = sum(talk.calls for talk in offered)
        metrics["tools/call_frequency"] = calls / len(offered)
        metrics["tools/failure_frequency"] = sum(talk.failed_calls for talk in offered) / max(calls, 1)
        metrics["tools/malformed_frequency"] = sum(talk.malformed_calls for talk in offered) / max(calls, 1)
    return metrics
