"""The user's tools, environments and program, as the episodes' loop calls them. They run in other processes."""

import asyncio
import copy
import os
import sys
import tokenize
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Self

from framework.agents.host.wire import Request
from framework.agents.interface import (
    CallContext,
    Ending,
    EnvironmentKind,
    EpisodeBroken,
    Lease,
    Opening,
    ProgramRaised,
    Step,
    ToolResult,
)
from framework.agents.processes import LocalProcesses, Processes, Setup, Worker
from framework.agents.slots import Slots
from framework.agents.tool_schemas import schema_of
from framework.data.messages import Message, Messages
from framework.errors import InputError, brief, suggest
from framework.given import GIVEN, given_object, is_given, name_of, pickled
from framework.masking import scrubbed
from framework.settings.groups.agent import AgentSettings
from framework.user_code import locate, refuse_run_within_import

_LONGEST_ERROR_FOR_MODEL, _LONGEST_FAILURE = 1000, 6000  # in characters


def open_hosts(settings: AgentSettings) -> "ProcessHosts":
    """Load the user's code at once, so that wrong code is refused before any model loads."""
    named = [("tool", "agent.tools", value) for value in settings.tools if not value.startswith("mcp:")]
    named += [
        (role, f"agent.{role}", value) for role in ("environment", "program") if (value := getattr(settings, role))
    ]
    entries = [_entry(role, f"{key}={value}", value, settings) for role, key, value in named]
    setup = Setup(entries=entries, folder=os.getcwd(), start_method=settings.start_method, processes=settings.processes)
    if not entries:
        return ProcessHosts(settings, setup, None, {"tools": [], "environments": {}})
    refuse_run_within_import()
    processes = LocalProcesses(setup)
    try:
        return ProcessHosts(settings, setup, processes, processes.describe())
    except BaseException as error:
        processes.close()
        if isinstance(error, EpisodeBroken):
            raise InputError(load_failure(setup, str(error))) from None
        raise


def load_failure(setup: Setup, cause: str) -> str:
    """Return the message for code that did not load. A process that died or hung has not said in which entry."""
    keys = [entry["key"] for entry in setup.entries]
    message = cause if cause.startswith(tuple(keys)) else f"{' or '.join(keys)} cannot be loaded: {cause}"
    return _presentable(message, _LONGEST_FAILURE)


def _entry(role: str, key: str, value: str, settings: AgentSettings) -> dict[str, Any]:
    """Return where a process finds what one setting names, and the folders that go before and after its import path."""
    entry: dict[str, Any] = {"role": role, "key": key, "first_folders": [], "last_folders": []}
    if role == "tool" and value == "python":
        if settings.sandbox.timeout_s >= settings.call_timeout_s:
            raise InputError(
                f"agent.sandbox.timeout_s={settings.sandbox.timeout_s:g} has to be below agent.call_timeout_s="
                f"{settings.call_timeout_s:g}, or slow code would break its episode instead of being cut off."
            )
        return entry | {"sandbox": settings.sandbox.model_dump(), "name": value}
    if role == "tool" and value.startswith("verl:"):
        return entry | {"verl": os.path.abspath(os.path.expanduser(value.removeprefix("verl:")))}
    if role == "tool" and ":" not in value:
        raise InputError(
            f"{key} is none of file.py:name, package.module:name, python, mcp:URL, mcp:COMMAND and verl:FILE."
            f"{suggest(value, ['python'])}"
        )
    if is_given(value):  # its modules are found on the caller's import path
        given = given_object(value)
        is_named = getattr(getattr(given, "func", given), "__name__", "").isidentifier()
        name = name_of(given) if is_named else value.removeprefix(GIVEN)
        return entry | {"pickle": pickled(key, given), "name": name, "first_folders": list(sys.path)}
    source, name = locate(key, value)
    if isinstance(source, str):
        return entry | {"module": source, "name": name, "first_folders": [os.getcwd()], "last_folders": list(sys.path)}
    try:
        with tokenize.open(source) as file:
            text = file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{key} cannot be read. {brief(error)}") from None
    return entry | {"file": str(source), "text": text, "name": name, "first_folders": [str(source.parent), os.getcwd()]}


def _presentable(text: str, longest: int) -> str:
    """Take the secrets out of a message, and then shorten it. A secret that was cut would not be recognised."""
    text = scrubbed(text)
    return text if len(text) <= longest else f"{text[: longest // 2]} [...] {text[-longest // 2 :]}"


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except EpisodeBroken as error:
        raise type(error)(_presentable(f"{what} failed: {error}", _LONGEST_FAILURE)) from None


def _tool_result(fields: dict[str, Any]) -> ToolResult:
    if fields.get("is_error"):
        fields["text"] = _presentable(fields["text"], _LONGEST_ERROR_FOR_MODEL)
    return ToolResult(**fields)


def _sandbox_slots(nodes: int) -> Slots:
    """Allow one sandbox for each core, since correct code that waits for a core would run out of time."""
    return Slots(nodes * len(os.sched_getaffinity(0)))


class ProcessHosts:
    """This implements `Hosts`, on the processes of one node or of several."""

    def __init__(
        self, settings: AgentSettings, setup: Setup, processes: Processes | None, description: Mapping[str, Any]
    ) -> None:
        self.setup, self._settings, self._processes = setup, settings, processes
        self._sandboxes = _sandbox_slots(nodes=1) if "python" in settings.tools else None
        self.schemas: list[Message] = []
        self._keys: dict[str, str] = {}  # the setting that gives each tool
        self._verls = {tool["schema"]["function"]["name"] for tool in description["tools"] if "schema" in tool}
        keys = [entry["key"] for entry in setup.entries]
        for tool in sorted(description["tools"], key=lambda tool: keys.index(tool["key"])):
            schema = tool.get("schema") or schema_of(tool["key"], **tool["signature"])
            self._require_new(name := schema["function"]["name"], tool["key"])
            self._keys[name] = tool["key"]
            self.schemas.append(schema)
        kinds = {name: self._kind(**kind) for name, kind in description["environments"].items()}
        self.environments: Mapping[str, EnvironmentKind] = kinds

    def _kind(self, *, key: str, signatures: list[dict[str, Any]], **fields: Any) -> EnvironmentKind:
        for signature in signatures:
            self._require_new(signature["name"], key)
        schemas = [schema_of(key, **signature) for signature in signatures]
        return EnvironmentKind(schemas=schemas, **fields)

    def _require_new(self, name: str, key: str) -> None:
        if name in self._keys:
            raise InputError(f"Two tools are named {name}: one of {self._keys[name]} and one of {key}. Rename one.")

    def on(self, processes: Processes, nodes: int) -> Self:
        """Return the same tools, environments and program on other processes."""
        other = copy.copy(self)
        other._processes, other._sandboxes = processes, self._sandboxes and _sandbox_slots(nodes)
        return other

    async def call(self, name: str, arguments: Mapping[str, Any], context: CallContext) -> ToolResult:
        if name not in self._keys or self._processes is None:
            return ToolResult(f"There is no tool {name}.", is_error=True)
        request: Request = "call_tool", {"name": name, "arguments": dict(arguments)}
        if name in self._verls:
            request = "call_verl_tool", request[1] | {"context": vars(context)}
        async with AsyncExitStack() as stack:
            if name == "python" and self._sandboxes:
                await self._sandboxes.take()
                stack.callback(self._sandboxes.give_back)
            with _blaming(f"The tool {name} ({self._keys[name]})"):
                worker = await self._processes.take(for_episode=False)
                stack.callback(worker.release, kill=False)
                return _tool_result(await worker.ask(request, self._settings.call_timeout_s))

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        assert self._processes is not None, "there is neither an environment nor a program"
        with _blaming("Starting the episode"):
            worker = await self._processes.take(for_episode=True)
        is_clean = False
        try:
            yield (lease := _Lease(worker, self._settings, self.environments))
            await lease.close()
            is_clean = lease.is_reusable
        finally:
            worker.release(kill=not is_clean)

    def close(self) -> None:
        if self._processes is not None:
            self._processes.close()


class _Lease:
    def __init__(self, worker: Worker, settings: AgentSettings, kinds: Mapping[str, EnvironmentKind]) -> None:
        self._worker, self._settings, self._kinds = worker, settings, kinds
        self._key, self._turn, self._is_open = f"agent.environment={settings.environment}", asyncio.Lock(), False
        self.is_reusable = True

    async def reset(self, *, name: str, row: Mapping[str, Any], messages: Messages, seed: int) -> Opening:
        if name not in self._kinds:
            raise InputError(
                f"A row's environment is {name!r}, but {self._key} has {list(self._kinds)}.{suggest(name, self._kinds)}"
            )
        row = {column: value for column, value in row.items() if not name or column != "environment"}
        self._is_open, takes = True, self._kinds[name].takes
        return Opening(
            **await self._ask("reset", "reset", name=name, row=row, messages=messages, seed=seed, takes=takes)
        )

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolResult:
        return _tool_result(await self._ask(name, "call_method", name=name, arguments=dict(arguments)))

    async def step(self, text: str) -> Step:
        return Step(**await self._ask("step", "step", text=text))

    async def finish(self, *, copies: bool = True) -> Ending:
        self._is_open = False
        return Ending(**await self._ask("get_reward or close", "finish", copies=copies))

    async def close(self) -> None:
        """Close an environment that was left without `finish`."""
        if self._is_open:
            await self._ask("close", "close")

    async def run_program(self, *, row: Mapping[str, Any], base_url: str, api_key: str, model: str) -> Ending:
        arguments = {"row": dict(row), "base_url": base_url, "api_key": api_key, "model": model}
        with _blaming(f"agent.program={self._settings.program}"):
            async with self._turn:
                fields = await self._worker.ask(("run_program", arguments), None)
            if "error" in fields:
                self.is_reusable = False
                raise ProgramRaised(fields["error"])
        return Ending(**fields)

    async def _ask(self, users_method: str, method: str, /, **arguments: Any) -> Any:
        async with self._turn:
            try:
                with _blaming(f"{users_method} of {self._key}"):
                    return await self._worker.ask((method, arguments), self._settings.call_timeout_s)
            except BaseException:
                self._is_open = False  # its process has been killed
                raise
