"""Warnings for a run that is wasting its time."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import mean

from framework.algorithms.needs import ADVANTAGE_NEEDS
from framework.errors import InputError
from trainer.callbacks import Callback, Event
from trainer.store.history import History

log = logging.getLogger("windlass")

_STEPS = 5  # metrics are averaged over this many steps


class Advice(Callback):
    """Warns about signs of a failing run. A warning is repeated only if its cause went away and came back."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_STEPS))
        self._first: dict[str, float] = {}
        self._given: set[str] = set()

    def on_run_start(self, event: Event) -> None:
        """Read the entropy of the run's first steps, so that a resumed run is still compared with it."""
        with suppress(InputError):  # nothing is recorded yet
            entropies = History.read(str(event.directory)).curve("actor/entropy")
            if len(entropies) >= _STEPS:
                self._first["actor/entropy"] = mean(islice(entropies.values(), _STEPS))

    def on_step_end(self, event: Event) -> None:
        for name, value in event.metrics.items():
            self._recent[name].append(value)
        means = {name: sum(values) / _STEPS for name, values in self._recent.items() if len(values) == _STEPS}
        self._first = means | self._first
        found = dict(self._findings(means, event.settings["algorithm"]["advantage"]))
        for kind in found.keys() - self._given:
            log.warning("In the %d steps up to %d, %s", _STEPS, event.step, found[kind])
        self._given = set(found)

    def _findings(self, means: dict[str, float], advantage: str) -> Iterator[tuple[str, str]]:
        compares = {"group", "greedy"}.intersection(ADVANTAGE_NEEDS.get(advantage, ["group"]))
        if (share := means.get("reward/alike_groups", 0)) >= 0.9 and compares:
            yield (
                "alike",
                (
                    f"all samples of a prompt got the same score for {share:.0%} of the prompts, which teach nothing. "
                    "The task may be too easy or too hard, or the reward may not find the answers."
                ),
            )
        if (share := means.get("response_length/clip_ratio", 0)) > 0.5:
            yield (
                "cut",
                f"{share:.0%} of the responses were cut off. Unless you mean that, raise rollout.max_new_tokens."
                + " Results count towards it, and agent.max_result_tokens shortens them."
                * ("tools/call_frequency" in means),
            )
        if means.get("tools/call_frequency") == 0:
            yield (
                "no calls",
                (
                    "the model never called a tool, so RL cannot teach it to. Check with `inspect` what it sees, and "
                    "agent.call_format. A model that does not know the format needs some SFT first."
                ),
            )
        if (share := means.get("tools/failure_frequency", 0)) > 0.9:
            yield (
                "failed calls",
                f"{share:.0%} of the tool calls got an error. Read the conversations in report.html.",
            )
        if (share := means.get("agent/end/failed", 0)) > 0.05:
            yield (
                "failed episodes",
                (
                    f"{share:.0%} of the episodes hung or crashed and were left out, which biases training toward the "
                    "others. Find the cause, or set agent.retries."
                ),
            )
        if (entropy := means.get("actor/entropy", 1)) < min(0.1 * self._first.get("actor/entropy", 0), 0.1):
            yield (
                "entropy",
                (
                    f"entropy fell to {entropy:.3f} from {self._first['actor/entropy']:.2f}: the model has stopped "
                    "trying other responses. Lower actor.lr, or raise algorithm.entropy_coef."
                ),
            )
        if (kl := max(means.get(name, 0) for name in ("actor/kl_loss", "actor/reward_kl_penalty"))) > 1:
            yield (
                "kl",
                (
                    f"the KL from the reference was {kl:.1f} per token, so the model may be losing its language. Read "
                    "samples, and raise the KL coefficient or lower actor.lr."
                ),
            )
