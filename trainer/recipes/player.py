"""Running many episodes at once. Each is a coroutine, and the sampler serves their calls to `generate`."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count

from engine.progress import note_progress
from framework.agents.background import BackgroundLoop
from framework.data.prompts import Prompt
from framework.episodes import Episode, Play
from framework.errors import RunError
from framework.sampling import Completion, Request, SamplingParams
from workers.roles.rollout import Finished, RolloutRole

_LONGEST_WAIT_S = 0.5

Name = tuple[int, int]  # the number of an episode's group, and its place in the group


@dataclass(frozen=True)
class Game:
    """One episode that is to be played."""

    play: Play
    prompt: Prompt
    params: SamplingParams
    seed_of: Callable[[int], int]  # gives the seed for the episode's nth call to `generate`
    group_seed: int


@dataclass
class _Call:
    request: Request
    replica: int | None  # the replica that served the episode's previous call
    answer: "asyncio.Future[Finished]"
    key: int = -1  # set once the sampler has the request


@dataclass
class _News:
    """What the episodes have done since the last `advance`."""

    asked: list[_Call] = field(default_factory=list)
    cancelled: list[_Call] = field(default_factory=list)
    ended: list[tuple[Name, Episode | Exception]] = field(default_factory=list)


class _Generate:
    """One episode's `generate`. Its later calls go to the replica that has the earlier ones in its cache."""

    def __init__(self, game: Game, ask: Callable[[Request, int | None], Awaitable[Finished]]) -> None:
        self.params, self.group_seed = game.params, game.group_seed
        self._seeds, self._ask = map(game.seed_of, count()), ask
        self._replica: int | None = None

    async def __call__(
        self,
        prompt_ids: list[int],
        *,
        max_new_tokens: int | None = None,
        stop: tuple[str, ...] = (),
        continues_text: bool = False,
    ) -> Completion:
        params = self.params
        if max_new_tokens is not None or stop:
            params = replace(params, max_new_tokens=max_new_tokens or params.max_new_tokens, stop=(*params.stop, *stop))
        finished = await self._ask(Request(prompt_ids, next(self._seeds), params, continues_text), self._replica)
        self._replica = finished.replica
        return finished.completion


class Player:
    """The episodes run on an event loop in a thread of its own, since a notebook's thread already has one.

    Only the caller's thread uses the sampler, so a signal can interrupt it. Episodes that start together have all
    made their first calls before anything is sampled, which makes a step reproducible to the bit.
    """

    def __init__(self, rollout: RolloutRole, most_running: int | None = None) -> None:
        self._rollout, self.cost, self._most_running = rollout, rollout.new_cost(), most_running
        self._starting: deque[tuple[Name, Game]] = deque()
        self._sampling: dict[int, _Call] = {}  # by key
        self.unfinished = 0
        self._news, self._has_news, self._tasks = _News(), asyncio.Event(), set[asyncio.Task[None]]()
        self._background = BackgroundLoop("episodes")

    def start(self, name: Name, game: Game) -> None:
        self._starting.append((name, game))
        self.unfinished += 1

    def advance(self) -> list[tuple[Name, Episode]]:
        """Sample a few tokens, pass finished responses to their episodes, and return the episodes that have ended."""
        finished = self._rollout.advance(self.cost)
        answers = [(self._sampling.pop(one.key), one) for one in finished if one.key in self._sampling]
        room = (self._most_running or self.unfinished) - (self.unfinished - len(self._starting))
        starting = [self._starting.popleft() for _ in range(min(room, len(self._starting)))]
        exchange = self._exchange(starting, answers, waits=not self._rollout.is_busy)
        news = self._background.run(exchange)
        for call in news.asked:
            call.key = self._rollout.add(call.request, replica=call.replica)
            self._sampling[call.key] = call
        for call in news.cancelled:
            if call.key in self._sampling:
                del self._sampling[call.key]
                self._rollout.abort(call.key)
        episodes = []
        for name, outcome in news.ended:
            if isinstance(outcome, Exception):
                raise outcome
            episodes.append((name, outcome))
        self.unfinished -= len(episodes)
        return episodes

    def close(self) -> None:
        """Cancel the episodes that are still going, and abort their requests."""
        self._background.stop()  # first, so that a signal cannot leave the thread running
        for key in self._sampling:
            self._rollout.abort(key)
        self._background.join()

    # The methods below run on the event loop.

    async def _exchange(
        self, starting: list[tuple[Name, Game]], answers: list[tuple[_Call, Finished]], *, waits: bool
    ) -> _News:
        for name, game in starting:
            self._tasks.add(task := asyncio.create_task(self._play(name, game)))
            task.add_done_callback(self._tasks.discard)
        for call, finished in answers:
            if not call.answer.cancelled():
                call.answer.set_result(finished)
        await asyncio.sleep(0)  # each of those episodes now runs until it has to wait again
        if waits and self._tasks:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _LONGEST_WAIT_S)
            note_progress()  # waiting for tools is no stall, since agent.timeout_s bounds it
        self._has_news.clear()
        news, self._news = self._news, _News()
        return news

    async def _ask(self, request: Request, replica: int | None) -> Finished:
        self._news.asked.append(call := _Call(request, replica, self._background.loop.create_future()))
        self._has_news.set()
        try:
            return await call.answer
        except asyncio.CancelledError:
            self._news.cancelled.append(call)
            self._has_news.set()
            raise

    async def _play(self, name: Name, game: Game) -> None:
        outcome: Episode | Exception
        try:
            outcome = await game.play(game.prompt, _Generate(game, self._ask))
        except Exception as error:  # `advance` raises it in the caller's thread
            outcome = error
        except asyncio.CancelledError:  # no one reads this after `close`, but a stray one must not lose the episode
            outcome = RunError("An episode was cancelled by a library that it uses.")
        self._news.ended.append((name, outcome))
        self._has_news.set()
