"""What the episodes' loop exchanges with tools, environments and programs.

All awaitable methods here work from any event loop, and cancelling one ends the work that it started.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from framework.data.messages import Message, Messages


class EpisodeBroken(Exception):
    """The user's code hung or crashed, or an environment or a program raised an error. The episode has no score."""


class ProgramRaised(EpisodeBroken):
    """A program raised an error, as its client does when a request is refused."""


@dataclass(frozen=True, kw_only=True)
class CallContext:
    """What verl's tool classes get to know of the episode."""

    request_id: str  # differs for each attempt at an episode
    messages: Messages
    tools_kwargs: Mapping[str, Any]
    extra_fields: Mapping[str, Any]


@dataclass(frozen=True)
class ToolResult:
    text: str
    is_error: bool = False  # the tool raised an error or reported one, and the text says so to the model
    reward: float | None = None
    extra_fields: Mapping[str, Any] | None = None  # the episode's fields after the call, if the tool can change them


class Toolset(Protocol):
    schemas: list[Message]  # in OpenAI's form: {"type": "function", "function": {"name": ...}}

    async def call(self, name: str, arguments: Mapping[str, Any], context: CallContext) -> ToolResult:
        """Run one tool. Raise EpisodeBroken if it crashes or exceeds `agent.call_timeout_s`."""


@dataclass(frozen=True, kw_only=True)
class EnvironmentKind:
    """What an environment is known to do before any episode."""

    takes: Literal["calls", "text"]  # TRL's kind takes tool calls, and Gymnasium's takes each turn's text
    schemas: list[Message]  # its methods that are tools
    gives_reward: bool
    columns: Sequence[str] = ()  # those that its `reset` needs


@dataclass(frozen=True)
class Opening:
    """An environment's answer to `reset`."""

    text: str = ""  # follows the last message of the row's prompt
    messages: Messages | None = None  # replaces the row's prompt, for an environment that returns a conversation


@dataclass(frozen=True, kw_only=True)
class Step:
    """An environment's answer to one turn's text."""

    messages: Messages  # usually one user turn
    reward: float
    terminated: bool
    truncated: bool = False


@dataclass(frozen=True)
class Ending:
    """What an environment or a program leaves for scoring."""

    score: float | None = None  # from `get_reward`, or what the program returned
    fields: Mapping[str, float | str] = field(default_factory=dict)  # the other entries of a returned dict
    environment: bytes | None = None  # a pickled copy, for TRL's reward functions that take `environments`


class Lease(Protocol):
    """One process that belongs to one episode. Each method raises EpisodeBroken if the user's code fails."""

    async def reset(self, *, name: str, row: Mapping[str, Any], messages: Messages, seed: int) -> Opening:
        """Create the environment with this name in `Hosts.environments`, and reset it."""

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        """Call one of the environment's methods. An error that it raises is a result, as for any tool."""

    async def step(self, text: str) -> Step: ...

    async def finish(self, *, copies: bool = True) -> Ending:
        """Take the environment's reward, and close it. With `copies`, one of TRL's kind is pickled first."""

    async def run_program(self, *, row: Mapping[str, Any], base_url: str, api_key: str, model: str) -> Ending:
        """Run the program to its end. Only the caller limits its time, by cancelling."""


class Hosts(Toolset, Protocol):
    """The processes that run the user's code. As a toolset, it has the functions, verl's tools and `python`."""

    environments: Mapping[str, EnvironmentKind]  # one under "", or several that a row's `environment` chooses from

    def lease(self) -> AbstractAsyncContextManager[Lease]:
        """Wait for a free process. It is killed if the context ends with an error or is cancelled."""

    def close(self) -> None: ...
