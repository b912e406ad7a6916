"""Rolling out a set of rows to completion, for both training and validation."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from framework.data.prompts import Prompt
from framework.episodes import Episode, Play
from framework.errors import RunError
from framework.rewards.processes import RunProgress
from framework.sampling import SamplingParams, sample_seed
from trainer.recipes.player import Game, Player
from trainer.recipes.scoring import Played, Scorer
from trainer.session import Session
from trainer.startup.roles import Roles
from workers.roles.rollout import RolloutRole


@dataclass(frozen=True, kw_only=True)
class Collector:
    rollout: RolloutRole
    play: Play
    scorer: Scorer
    run_seed: int
    total_steps: int = 0  # passed on to reward functions
    most_running: int | None = None  # the most episodes at once
    is_closed: threading.Event = field(default_factory=threading.Event)  # ends a collection in another thread

    def collect(
        self, prompts: Mapping[int, Prompt], count: int, params: SamplingParams, step: int, *, validates: bool = False
    ) -> Played:
        """Run `count` episodes of each prompt. `prompts` is keyed by row number.

        A group goes to the reward functions as soon as it has ended. Only the rollout's pool is called.
        Validation has the same seeds after every step, so that a change in the score is a change in the model.
        """
        began, scoring = time.perf_counter(), self.scorer.begin()
        progress = RunProgress(step, steps_done=step if validates else step - 1, total_steps=self.total_steps)
        shows_special = self.scorer.settings.keep_special_tokens
        groups: dict[int, list[Episode]] = defaultdict(list)
        with closing(Player(self.rollout, self.most_running)) as player:
            for group, (row, prompt) in enumerate(prompts.items()):
                seed_of = partial(sample_seed, self.run_seed, 0 if validates else step, row)
                group_seed = seed_of(-1) % 2**31  # some libraries take no larger seed
                for index in range(count):
                    player.start((group, index), Game(self.play, prompt, params, partial(seed_of, index), group_seed))
            while player.unfinished:
                if self.is_closed.is_set():
                    raise RunError("The run is ending.")
                for (group, index), episode in player.advance():
                    groups[group].append(replace(episode, group=group, index=index, shows_special_tokens=shows_special))
                    if len(groups[group]) == count:
                        groups[group].sort(key=lambda episode: episode.index)
                        whole = [episode for episode in groups[group] if not episode.failure]
                        scoring.add(group, [self.scorer.reward_call(episode, progress) for episode in whole])
        scoring.finish()
        return Played(
            episodes=[episode for group in sorted(groups) for episode in groups[group]],
            scoring=scoring,
            seconds=time.perf_counter() - began,
            cost=player.cost,
            max_new_tokens=params.max_new_tokens,
        )


def collector_for(session: Session, roles: Roles, total_steps: int = 0) -> Collector:
    settings = session.settings
    scorer = Scorer(
        settings=settings.reward,
        functions=session.rewards,
        model=roles.reward,
        inputs=session.inputs,
        stop=session.stop,
        has_agent=settings.agent.is_on,
    )
    return Collector(
        rollout=roles.rollout,
        play=session.inputs.play,
        scorer=scorer,
        run_seed=settings.run.seed,
        total_steps=total_steps,
        most_running=settings.agent.concurrency if settings.agent.is_on else None,
    )
