"""A real MCP server, over stdio or, given a listening socket's descriptor, over HTTP. It lists two tools per page."""

import asyncio
import os
import socket
import subprocess
import sys
import time

import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import INVALID_PARAMS, ListToolsResult


class PagedServer(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        cursor = str(start + 2) if start + 2 < len(tools) else None
        return ListToolsResult(tools=tools[start : start + 2], next_cursor=cursor)


server, arrived = PagedServer("test"), []


@server.tool()
def add(a: int, b: list[int]) -> int:
    """Add numbers."""
    return a + sum(b)


@server.tool()
def fail(in_protocol: bool) -> str:
    raise MCPError(INVALID_PARAMS, "no such city") if in_protocol else ToolError("no such city")


@server.tool(structured_output=False)
def picture() -> list:
    return ["A cat:", Image(data=b"123", format="png")]


@server.tool()
async def meet(count: int) -> str:
    arrived.append(None)
    while len(arrived) < count:
        await asyncio.sleep(0.01)
    return "met"


@server.tool()
def about() -> str:
    return f"{os.getpid()} {os.environ.get('USERS_OWN')} {' '.join(sys.argv[1:])}"


@server.tool()
def start_child() -> int:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet).pid


@server.tool()
async def wait(blocks_all: bool) -> None:
    time.sleep(600) if blocks_all else await asyncio.sleep(600)


@server.tool()
def crash() -> None:
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(3)


if sys.argv[1:2] == ["--socket"]:
    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
else:
    server.run()
