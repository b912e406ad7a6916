"""Serve the same tool over MCP, on standard input and output."""

from directory import lookup
from mcp.server import MCPServer

server = MCPServer("staff")
server.add_tool(lookup)
server.run()
