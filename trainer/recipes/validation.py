"""Validation in the online recipes."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from framework.metrics import Metrics, timed
from framework.rewards.totals import validation_metrics
from trainer.recipes.experience import Experience, Sample, grouped

log = logging.getLogger("windlass")


@dataclass(frozen=True)
class OnlineValidation:
    experience: Experience

    def validate(self, step: int = 0) -> tuple[list[Sample], Metrics]:
        """Sample and score the validation prompts with the model as it is after this step."""
        val, metrics = self.experience.settings.val, Metrics()
        own = val.model_dump(exclude={"samples_per_prompt"}, exclude_none=True)
        params, prompts = replace(self.experience.sampling_params(), **own), dict(enumerate(self.experience.inputs.val))
        if val.samples_per_prompt > 1 and (params.temperature == 0 or params.top_k == 1):
            log.warning(
                "val.samples_per_prompt=%d draws identical samples, since validation is greedy. For best@N, maj@N and "
                "pass@k to mean anything, set val.temperature above 0%s.",
                val.samples_per_prompt,
                " and val.top_k to other than 1" * (params.top_k == 1),
            )
        with timed(metrics, "testing"):
            with self.experience.stop.abandonable():
                draw = self.experience.draw(prompts, val.samples_per_prompt, params, step, validates=True)
            samples, counts = self.experience.score(draw)
        if scores := [sample.score for sample in samples if sample.score is not None]:
            metrics["val/score"] = fmean(scores)
        metrics["val/response_length"] = fmean(len(sample.completion.tokens) for sample in samples)
        by_source = defaultdict(list)
        for group in grouped(samples):
            by_source[group[0].prompt.row.data_source].append([sample.scored for sample in group if sample.scored])
        metrics |= validation_metrics(by_source, val.samples_per_prompt)
        return samples, metrics | {name.replace("reward/", "val/"): value for name, value in counts.items()}
