"""The messages between the driver and these processes. Each is a pickle of built-in types, after its length.

A request is `(method, keyword arguments)`. A reply is `(True, result)`, or `(False, why it failed)`.
"""

import asyncio
import pickle
import socket
from typing import Any

_HEADER_BYTES = 8

Request = tuple[str, dict[str, Any]]


def framed(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def receive(connection: socket.socket) -> bytearray:
    """Wait for one message, and return its pickle."""

    def read(size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            rest = _after(rest, connection.recv_into(rest))
        return data

    return read(int.from_bytes(read(_HEADER_BYTES)))


async def receive_async(connection: socket.socket) -> bytearray:
    async def read(size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            rest = _after(rest, await asyncio.get_running_loop().sock_recv_into(connection, rest))
        return data

    return await read(int.from_bytes(await read(_HEADER_BYTES)))


def _after(buffer: memoryview, count: int) -> memoryview:
    if not count:
        raise EOFError
    return buffer[count:]
