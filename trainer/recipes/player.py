"""Running many episodes at once. Each is a coroutine, and the sampler serves their calls to `generate`."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from framework.data.prompts import Prompt
from framework.episodes import Episode, Play
from framework.sampling import Completion, Request, SamplingParams
from workers.roles.rollout import Finished, RolloutRole

Name = tuple[int, int]  # the number of an episode's group, and its place in the group


@dataclass(frozen=True)
class Game:
    """One episode that is to be played."""

    play: Play
    prompt: Prompt
    params: SamplingParams
    seed_of: Callable[[int], int]  # gives the seed for the episode's nth call to `generate`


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


class Player:
    """The episodes run on an event loop in a thread of its own, since a notebook's thread already has one.

    Only the caller's thread uses the sampler, so a signal can interrupt it. Episodes that start together have all
    made their first calls before anything is sampled, which makes a step reproducible to the bit.
    """

    def __init__(self, rollout: RolloutRole) -> None:
        self._rollout, self.cost = rollout, rollout.new_cost()
        self._starting: list[tuple[Name, Game]] = []
        self._sampling: dict[int, _Call] = {}  # by key
        self.unfinished = 0
        self._news, self._has_news, self._tasks = _News(), asyncio.Event(), set[asyncio.Task[None]]()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="episodes", daemon=True)
        self._thread.start()

    def start(self, name: Name, game: Game) -> None:
        self._starting.append((name, game))
        self.unfinished += 1

    def advance(self) -> list[tuple[Name, Episode]]:
        """Sample a few tokens, pass finished responses to their episodes, and return the episodes that have ended."""
        finished = self._rollout.advance(self.cost)
        answers = [(self._sampling.pop(one.key), one) for one in finished if one.key in self._sampling]
        starting, self._starting = self._starting, []
        exchange = self._exchange(starting, answers, waits=not self._rollout.is_busy)
        news = asyncio.run_coroutine_threadsafe(exchange, self._loop).result()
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
        self._loop.call_soon_threadsafe(self._loop.stop)  # first, so that a signal cannot leave the thread running
        for key in self._sampling:
            self._rollout.abort(key)
        self._thread.join()

    # The methods below run on the event loop.

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # on exit, it cancels the remaining tasks
            runner.get_loop().run_forever()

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
            await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, _News()
        return news

    async def _play(self, name: Name, game: Game) -> None:
        calls, replica = count(), None

        async def generate(
            prompt_ids: list[int], *, max_new_tokens: int | None = None, continues_text: bool = False
        ) -> Completion:
            nonlocal replica
            params = game.params if max_new_tokens is None else replace(game.params, max_new_tokens=max_new_tokens)
            request = Request(prompt_ids, game.seed_of(next(calls)), params, continues_text)
            self._news.asked.append(call := _Call(request, replica, self._loop.create_future()))
            self._has_news.set()
            try:
                finished = await call.answer
            except asyncio.CancelledError:
                self._news.cancelled.append(call)
                raise
            replica = finished.replica
            return finished.completion

        outcome: Episode | Exception
        try:
            outcome = await game.play(game.prompt, generate)
        except Exception as error:  # `advance` raises it in the caller's thread
            outcome = error
        self._news.ended.append((name, outcome))
        self._has_news.set()
