"""The tools of an MCP server, which is reached at a URL or started as a command."""

import asyncio
import json
import logging
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from framework.agents.background import BackgroundLoop, run_on
from framework.agents.interface import CallContext, EpisodeBroken, ToolResult
from framework.data.messages import Message
from framework.errors import InputError, brief
from framework.guardian import Guardian
from framework.masking import masked, remember_secrets, scrubbed

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, ContentBlock

_START_TIMEOUT_S = 120.0  # npx and uvx download a server when they first start it
_CHECK_TIMEOUT_S = 10.0  # for a server to show that it still answers
_END_TIMEOUT_S = 5.0
_MOST_STDERR_BYTES = 2**20
_FREE_TEXT = "kwargs.mcp"  # under this key, masking also looks for secrets in queries and among arguments

# The package logs tracebacks that may quote the URL. The errors that matter are raised, and are reported from here.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpTools:
    """One connection serves all episodes at once. If it is lost, the next call opens another."""

    def __init__(self, entry: str, call_timeout_s: float) -> None:
        """Connect to `mcp:URL` or start `mcp:COMMAND`, and list the tools."""
        remember_secrets(entry, _FREE_TEXT)
        self._target, self._name = _read_entry(entry)
        self._timeout_s = call_timeout_s
        _require_package()
        self._connection: _Connection | None = None
        self._is_doubtful = False  # whether a call has failed on the connection since it was last checked
        self._connecting: asyncio.Task[_Connection] | None = None
        self._background = BackgroundLoop("mcp")
        try:
            self.schemas: list[Message] = self._background.run(self._list_tools())
        except BaseException:
            self.close()
            raise

    async def call(self, name: str, arguments: Mapping[str, Any], context: CallContext) -> ToolResult:
        try:
            json.dumps(dict(arguments), ensure_ascii=False).encode()
        except UnicodeEncodeError:  # sending this would end the connection for all episodes
            return ToolResult("Error: the arguments hold half a Unicode character.", is_error=True)
        return await run_on(self._background.loop, self._call(name, dict(arguments)))

    def close(self) -> None:
        self._background.close(self._disconnect())

    # The methods below run on the connection's event loop.

    async def _list_tools(self) -> list[Message]:
        try:
            connection = await self._connected()
        except EpisodeBroken as error:
            raise InputError(f"agent.tools: {error}") from None
        tools, cursor = [], None
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                while True:
                    page = await connection.client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise InputError(f"agent.tools: {self._name} does not list its tools. {connection.why(error)}") from None
        if not tools:
            raise InputError(f"agent.tools: {self._name} has no tools.")
        functions = ({"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in tools)
        return [{"type": "function", "function": function} for function in functions]

    async def _call(self, name: str, arguments: dict[str, Any], *, may_repeat: bool = True) -> ToolResult:
        from mcp.shared.exceptions import MCPError, SessionNotFoundError

        connection = await self._connected()
        try:
            async with asyncio.timeout(self._timeout_s):
                return _result(await connection.client.call_tool(name, arguments))
        except TimeoutError:
            problem = f"took longer than agent.call_timeout_s={self._timeout_s:g}."
        except Exception as error:
            if isinstance(error, SessionNotFoundError) and may_repeat:
                # A session may expire while the model trains. The server has not run the call.
                self._is_doubtful |= connection is self._connection
                return await self._call(name, arguments, may_repeat=False)
            # A server may refuse a call with the protocol's own error, but an HTTP error arrives as one too.
            if type(error) is MCPError and await connection.answers(self._timeout_s):
                return ToolResult(scrubbed(f"Error: {error}"), is_error=True)
            problem = f"failed. {connection.why(error)}"
        finally:
            connection.limit_stderr()
        self._is_doubtful |= connection is self._connection
        raise EpisodeBroken(f"The tool {name} of {self._name} {problem}")

    async def _connected(self) -> "_Connection":
        """Return a connection that is not known to be broken. Calls that come meanwhile share one check and restart."""
        if self._connecting is None or self._connecting.done():
            if self._connection and not self._is_doubtful:
                return self._connection
            self._connecting = asyncio.create_task(self._connect())
            # All callers may be cancelled before it fails, and asyncio logs an error that nobody has looked at.
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def _connect(self) -> "_Connection":
        if old := self._connection:
            # One slow tool is no reason to end the other episodes' calls.
            if await old.answers(self._timeout_s):
                self._is_doubtful = False
                return old
            await old.close(kills=True)
        self._connection = connection = _Connection(self._target)
        try:
            await connection.open()
        except Exception as error:
            verb = "reached" if isinstance(self._target, str) else "started"
            message = f"{self._name} cannot be {verb}. {connection.why(error)}"
            await connection.close(kills=True)
            self._connection = None
            raise EpisodeBroken(message) from None
        self._is_doubtful = False
        return connection

    async def _disconnect(self) -> None:
        is_sound = not self._is_doubtful
        if self._connecting and self._connecting.cancel():
            is_sound = False
            await asyncio.wait([self._connecting])
        if self._connection:
            await self._connection.close(kills=not is_sound)


class _Connection:
    """One session with a server and, for a command, the server's process."""

    client: "Client"

    def __init__(self, target: str | list[str]) -> None:
        self._target = target
        self._guardian = None if isinstance(target, str) else Guardian()
        # Servers log every request, so their output is kept from the terminal and quoted if they fail.
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._is_open, self._is_ending = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._session = asyncio.create_task(self._hold())

    async def open(self) -> None:
        await asyncio.wait_for(self._is_open.wait(), _START_TIMEOUT_S)
        if self._error:
            raise self._error

    async def answers(self, timeout_s: float) -> bool:
        """Return whether the server still answers a request. The protocol's newer versions have no ping."""
        try:
            async with asyncio.timeout(min(timeout_s, _CHECK_TIMEOUT_S)):
                await self.client.list_tools()
        except Exception:
            return False
        return True

    def why(self, error: BaseException) -> str:
        """Describe an error, with the end of what the server has written to stderr."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        reason = f"It gave no answer in {_START_TIMEOUT_S:g} s." if isinstance(error, TimeoutError) else brief(error)
        if not self._stderr.closed and (size := os.fstat(self._stderr.fileno()).st_size):
            output = scrubbed(os.pread(self._stderr.fileno(), 4096, max(size - 4096, 0)).decode(errors="replace"))
            reason += f"\nIts output ends with: {output.strip()[-600:]}"
        return scrubbed(reason)

    def limit_stderr(self) -> None:
        if not self._stderr.closed and os.fstat(self._stderr.fileno()).st_size > _MOST_STDERR_BYTES:
            self._stderr.truncate(0)

    async def close(self, *, kills: bool) -> None:
        """End the session and all of the server's processes. Unless `kills`, it first gets time to end by itself."""
        if kills and self._guardian:
            self._guardian.close()
        self._is_ending.set()
        if self._is_open.is_set():
            await asyncio.wait([self._session], timeout=_END_TIMEOUT_S)
        while self._session.cancel():  # a server that hangs does not answer the request to end its session either
            await asyncio.wait([self._session], timeout=_END_TIMEOUT_S)
        if self._guardian:
            self._guardian.close()
        self._stderr.close()

    async def _hold(self) -> None:
        """Keep the session open. The package requires that one task both opens and closes it."""
        from mcp import Client

        try:
            async with AsyncExitStack() as stack:
                client = Client(await self._transport(stack), cache=None, validate_tool_results=False)
                self.client = await stack.enter_async_context(client)
                self._is_open.set()
                await self._is_ending.wait()
        except Exception as error:  # `open` raises it, or the calls that come later fail
            self._error = error
        self._is_open.set()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if isinstance(self._target, str):
            # The package's own client would allow only 100 calls at once, and cut each off after 5 minutes.
            http = httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=None))
            await stack.enter_async_context(http)
            return streamable_http_client(
                self._target, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        assert self._guardian
        command, *arguments = self._target
        server = StdioServerParameters(command=command, args=arguments, env={**os.environ, **self._guardian.mark})
        return stdio_client(server, errlog=self._stderr)


def _require_package() -> None:
    try:
        from mcp import Client  # noqa: F401
    except ImportError as error:
        raise InputError(
            "agent.tools names an MCP server, which needs version 2 of the package mcp. Install it with "
            f"pip install 'windlass-rl[mcp]'. {brief(error)}"
        ) from None


def _read_entry(entry: str) -> tuple[str | list[str], str]:
    """Return the URL or the command's words, and the name under which messages mention the server."""
    target = entry.removeprefix("mcp:").strip()
    try:
        if target.lower().startswith(("http://", "https://")):
            # Some services put the token in the path, so the name is no more than the host.
            url = urlsplit(target)
            host = f"{url.hostname}:{url.port}" if url.port else url.hostname
            return target, f"the MCP server at {host}"
        if words := shlex.split(target):
            return [os.path.expanduser(words[0]), *words[1:]], f"the MCP server `{masked(target, _FREE_TEXT)}`"
    except ValueError:
        pass  # its message may quote a part of the password
    raise InputError(f"agent.tools: {masked(entry, _FREE_TEXT)!r} must be mcp: and then a valid URL or command line.")


def _result(result: "CallToolResult") -> ToolResult:
    text = "\n".join(map(_block_text, result.content))
    if not result.content and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    return ToolResult(scrubbed(text) if result.is_error else text, is_error=bool(result.is_error))


def _block_text(block: "ContentBlock") -> str:
    """Return the text of a part of a result, or a few words in place of one that the model cannot read."""
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return getattr(block.resource, "text", f"[binary resource: {block.resource.uri}]")
    if block.type == "resource_link":
        return f"[link: {block.uri}]"
    return f"[{block.type}: {block.mime_type}]"
