"""A run's tools, environment or program, and playing a row with them within the limits on time and failures."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from framework.agents.chat import AgentChat
from framework.agents.hosts import open_hosts
from framework.agents.interface import EpisodeBroken, Hosts, Lease, Toolset
from framework.agents.offer import Offer, tool_name
from framework.agents.turns import Turns
from framework.data.prompts import Prompt
from framework.episodes import Conversation, EndReason, Episode, Generate, single_turn
from framework.errors import Failure, InputError, RunError
from framework.masking import scrubbed
from framework.rewards.scoring import RewardFunctions
from framework.settings.schema import Settings

if TYPE_CHECKING:
    from framework.agents.endpoint import Endpoint

log = logging.getLogger("windlass")

MCP = "mcp:"
_LIMITS = ("max_turns", "length")


class _LimitWatch:
    """Warns once if running into a limit can score better than playing to the end."""

    def __init__(self, penalty: float) -> None:
        self._penalty, self._lowest, self._has_struck, self._has_warned = penalty, 0.0, False, False

    def note(self, end: EndReason, reward: float) -> None:
        if end in _LIMITS:
            self._has_struck = True
        else:
            self._lowest = min(self._lowest, reward)
        if self._has_struck and self._lowest < -self._penalty and not self._has_warned:
            self._has_warned = True
            log.warning(
                "An episode got the reward %g, and others ended at a limit before they could get theirs. The model may "
                "learn to run into the limit. Raise agent.limit_penalty to at least %g.",
                self._lowest,
                -self._lowest,
            )


class Agent(ExitStack):
    """The user's code and servers. They start at once, so that broken ones are named before any model loads."""

    def __init__(self, settings: Settings, *, copies_environments: bool) -> None:
        super().__init__()
        own, self.copies_environments = settings.agent, copies_environments
        self.limits = _LimitWatch(own.limit_penalty)
        with ExitStack() as stack:
            self.local_hosts = stack.enter_context(closing(open_hosts(own)))
            self.hosts: Hosts = self.local_hosts
            self._servers: list[Toolset] = []
            for entry in (entry for entry in own.tools if entry.startswith(MCP)):
                from framework.agents.mcp import McpTools

                self._servers.append(stack.enter_context(closing(McpTools(entry, own.call_timeout_s))))
            self.endpoint: Endpoint | None = None
            if own.program:
                from framework.agents import endpoint

                self.endpoint = stack.enter_context(closing(endpoint.Endpoint(own)))
            self.offer = Offer(
                schemas=[schema for toolset in (self.hosts, *self._servers) for schema in toolset.schemas],
                environments=dict(self.hosts.environments),
                has_program=bool(own.program),
                default_loop=own.default_loop,
            )
            self.push(stack.pop_all())

    def toolsets(self) -> dict[str, Toolset]:
        """Return the toolset of each tool, by the tool's name."""
        return {tool_name(schema): one for one in (self.hosts, *self._servers) for schema in one.schemas}

    @contextmanager
    def using(self, hosts: Hosts) -> Iterator[None]:
        """Run the user's code on these hosts for a while, instead of on this machine."""
        self.hosts = hosts
        try:
            yield
        finally:
            self.hosts = self.local_hosts

    def require_reward(self) -> None:
        """Refuse an environment that gives no reward, in a run that has no other."""
        if not all(kind.gives_reward for kind in self.offer.environments.values()):
            raise InputError("agent.environment has no get_reward, and no reward is set. Add it, or reward.function.")


def open_agent(settings: Settings, rewards: RewardFunctions | None = None) -> AbstractContextManager[Agent | None]:
    """Start the agent, if there is one. Only reward functions of TRL's kind can ask for copies of its environments."""
    copies = rewards is not None and any(function.form == "trl" for function in rewards.running.values())
    return Agent(settings, copies_environments=copies) if settings.agent.is_on else nullcontext()


@dataclass(frozen=True, kw_only=True)
class AgentPlay:
    """The `Play` of a run with an agent."""

    agent: Agent
    chat: AgentChat
    settings: Settings
    context_tokens: int | None  # the shortest context of the models that read the episodes
    needs_score: bool  # whether an episode is of no use unless the agent itself scores it

    async def __call__(self, prompt: Prompt, generate: Generate) -> Episode:
        """Play a row. An attempt that fails is thrown away whole, and after the last one `reward.on_error` applies."""
        if self.agent.offer.is_single_turn(prompt.row):
            return await single_turn(prompt, generate)
        for retries in range(self.settings.agent.retries + 1):
            try:
                episode = await self._attempt(prompt, generate)
            except EpisodeBroken as error:
                cause = scrubbed(str(error))
            else:
                assert episode.conversation is not None
                talk, rewards = replace(episode.conversation, retries=retries), episode.rewards
                self.agent.limits.note(talk.end, sum(rewards.values()))
                if penalty := self.settings.agent.limit_penalty:
                    rewards = {**rewards, "limit": -penalty if talk.end in _LIMITS else 0.0}
                return replace(episode, conversation=talk, rewards=rewards)
        failure = f"An episode of {prompt.row.place} failed{f' {retries + 1} times' * bool(retries)}: {cause}"
        if self.settings.reward.on_error == "stop":
            raise RunError(
                f"{failure}\nTo leave such episodes out instead, set reward.on_error=skip. "
                "To play them again, set agent.retries."
            )
        return Episode(
            prompt=prompt,
            sequences=(),
            text="",
            text_with_special_tokens="",
            finish_reason="stop",
            conversation=Conversation(
                messages=[], prompt_messages=0, task=[], last_turn=None, turns=0, end="failed", retries=retries
            ),
            failure=Failure(failure),
        )

    async def _attempt(self, prompt: Prompt, generate: Generate) -> Episode:
        agent, timeout_s = self.agent, self.settings.agent.timeout_s
        async with AsyncExitStack() as stack:
            needs_process = agent.offer.has_program or agent.offer.environments
            lease = await stack.enter_async_context(agent.hosts.lease()) if needs_process else None
            try:  # the clock starts only now, since the episode may have waited long for its process
                async with (limit := asyncio.timeout(timeout_s)):
                    return await self._play(prompt, generate, lease)
            except TimeoutError:
                if limit.expired():
                    raise EpisodeBroken(f"it did not end within agent.timeout_s={timeout_s:g}.") from None
                raise

    async def _play(self, prompt: Prompt, generate: Generate, lease: Lease | None) -> Episode:
        agent, settings = self.agent, self.settings
        # The memory plan counts on no sequence being longer.
        most_tokens = settings.data.max_prompt_tokens + generate.params.max_new_tokens
        most_tokens = min(most_tokens, self.context_tokens or most_tokens)
        if agent.endpoint and lease:
            from framework.agents.program import play_program

            episode = await play_program(
                prompt,
                generate,
                chat=self.chat,
                lease=lease,
                endpoint=agent.endpoint,
                settings=settings.agent,
                max_sequence_tokens=most_tokens,
                is_only_reward=settings.reward.is_by_source,
            )
            if self.needs_score and not episode.rewards:
                raise EpisodeBroken("agent.program returned None, and no reward is set. Return a score, or set one.")
            return episode
        messages = prompt.row.prompt_messages(settings.data.system_prompt)
        turns = Turns(prompt, messages, self.chat, agent.toolsets(), settings.agent)
        if lease and (name := agent.offer.environment_of(prompt.row)) is not None:
            kind = agent.offer.environments[name]
            await turns.reset(lease, name, kind, generate.group_seed, copies=agent.copies_environments)
        return await turns.play(generate, most_tokens)
