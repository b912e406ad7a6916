"""A worker, which answers the driver's requests one at a time."""

import os
import pickle
import random
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from . import environments, programs, tools
from .code import Code, blaming
from .errors import Unusable, explained
from .wire import framed, receive


class _Requests:
    """Each public method is a request."""

    def __init__(self, code: Code) -> None:
        self._code, self._tools = code, {name: tool for _, name, tool in code.tools}
        self._verl_tools = {tool.schema["function"]["name"]: tool for _, tool in code.verl_tools}
        self._environment: Any = None

    def describe(self) -> dict[str, Any]:
        described_tools, kinds = [], {}
        for key, name, tool in self._code.tools:
            with blaming(key):
                described_tools.append({"key": key, "signature": tools.signature_of(name, tool)})
        described_tools += [{"key": key, "schema": tool.schema} for key, tool in self._code.verl_tools]
        for name, factory in self._code.environments.items():
            key = self._code.environment_key + (f"[{name!r}]" if name else "")
            with blaming(key):
                kinds[name] = {"key": key} | environments.described(factory)
        return {"tools": described_tools, "environments": kinds}

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return tools.called(self._tools[name], arguments)

    def call_verl_tool(self, name: str, arguments: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
        return tools.called_as_in_verl(self._verl_tools[name], arguments, context)

    def reset(self, name: str, row: Mapping[str, Any], messages: list[Any], seed: int, takes: str) -> dict[str, Any]:
        self.close()
        self._environment = environments.Environment(self._code.environments[name], row)
        if self._environment.takes_text != (takes == "text"):
            raise Unusable("it made an environment of another kind than expected. Give the factory a return type.")
        return self._environment.reset(row, messages, seed)

    def call_method(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self._environment.call(name, arguments)

    def step(self, text: str) -> dict[str, Any]:
        return self._environment.step(text)

    def finish(self, copies: bool) -> dict[str, Any]:
        ending = self._environment.finish(copies) if self._environment else {}
        self.close()
        return ending

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if environment:
            environment.close()
            _reseed()  # a group shares its seed, so its workers would otherwise go on to draw the same numbers

    def run_program(self, **offered: Any) -> dict[str, Any]:
        return programs.run(self._code.program, offered)


def _reseed() -> None:
    """Give the global random generators a state that no other worker has."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def serve(connection: socket.socket, load: Callable[[], Code]) -> None:
    """Say whether the code has loaded, and then answer requests until one fails or the driver hangs up."""
    pid = os.getpid()
    os.register_at_fork(after_in_child=connection.close)

    def reply(is_done: bool, content: Any) -> None:
        message = framed((is_done, content))
        if os.getpid() != pid:  # the user's code has forked, and its child has returned
            os._exit(0 if is_done else 1)
        connection.sendall(message)

    try:
        requests = _Requests(load())
    except Unusable as error:
        reply(False, str(error))
        return
    _reseed()
    reply(True, None)
    while True:
        message = receive(connection)
        try:
            method, arguments = pickle.loads(message)
            reply(True, getattr(requests, method)(**arguments))
        except BaseException as error:
            if os.getpid() != pid and isinstance(error, SystemExit):
                os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
            if os.getpid() == pid:
                with suppress(BaseException):  # the first error is the one to report
                    requests.close()
            reply(False, explained(error))
            return
