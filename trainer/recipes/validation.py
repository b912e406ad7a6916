"""Validation in the online recipes."""

import logging
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from framework.agents.metrics import agent_metrics
from framework.episodes import scored_groups
from framework.rewards.totals import validation_metrics
from trainer.recipes.collect import Collector
from trainer.recipes.interface import Meter, Validation
from trainer.recipes.source import sampling_params
from trainer.session import Session

log = logging.getLogger("windlass")


class OnlineValidation:
    def __init__(self, session: Session, collector: Collector) -> None:
        self._settings, self._prompts, self._stop = session.settings.val, session.inputs.val, session.stop
        self._collector = collector
        own = self._settings.model_dump(exclude={"samples_per_prompt"}, exclude_none=True)
        self._params = replace(sampling_params(session.settings.rollout, session.inputs.end_ids), **own)

    def validate(self, step: int = 0) -> Validation:
        """Sample and score the validation rows with the model as it is after this step."""
        count, params, meter = self._settings.samples_per_prompt, self._params, Meter()
        if count > 1 and (params.temperature == 0 or params.top_k == 1):
            log.warning(
                "val.samples_per_prompt=%d draws identical samples, since validation is greedy. For best@N, maj@N and "
                "pass@k to mean anything, set val.temperature above 0%s.",
                count,
                " and val.top_k to other than 1" * (params.top_k == 1),
            )
        with meter.timed("testing"):
            with self._stop.abandonable():
                played = self._collector.collect(dict(enumerate(self._prompts)), count, params, step, validates=True)
            episodes = self._collector.scorer.score(played, meter)
        metrics = {name.replace("reward/", "val/"): value for name, value in meter.metrics.items()}
        if scores := [episode.score for episode in episodes if episode.score is not None]:
            metrics["val/score"] = fmean(scores)
        if lengths := [episode.response_tokens for episode in episodes if not episode.failure]:
            metrics["val/response_length"] = fmean(lengths)
        metrics |= {f"val-aux/{name}": value for name, value in agent_metrics(episodes).items()}
        by_source = defaultdict(list)
        for group in scored_groups(episodes):
            by_source[group[0].prompt.row.data_source].append([one.scored for one in group if one.scored])
        return Validation(episodes, metrics | validation_metrics(by_source, count))
