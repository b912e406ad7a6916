"""The HTTP server at which users' agent programs call the model, as they would call OpenAI's chat completions."""

import asyncio
import hashlib
import ipaddress
import logging
import secrets
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
from aiohttp import web

from framework.agents.background import BackgroundLoop, run_on
from framework.agents.openai_format import MODEL, Answer, ApiError, ChatRequest, read_request, write_answer
from framework.errors import InputError, brief
from framework.settings.groups.agent import AgentSettings

log = logging.getLogger("windlass")

_BACKLOG = 4096  # all programs of a step connect at once
_RESPONSES_ADVICE = (
    "The Responses API is not served. Call client.chat.completions.create instead. With openai-agents, add the line "
    'agents.set_default_openai_api("chat_completions").'
)


@dataclass(eq=False)
class Delivery:
    """What became of one request's answer."""

    is_lost: bool = False  # the client left before it had the answer, so the answer must not be trained


Complete = Callable[[ChatRequest, Delivery], Awaitable[Answer]]


class Access:
    """What one key opens: one attempt at an episode, which runs on another event loop than the server's."""

    def __init__(self, complete: Complete) -> None:
        self.key = f"sk-{secrets.token_hex(24)}"
        self.last_refusal: str | None = None
        self.fault: Exception | None = None  # an error in Windlass itself, which the episode has to raise
        self.loop, self._complete = asyncio.get_running_loop(), complete
        self._is_open, self._tasks = True, set[asyncio.Future[Answer]]()
        # These two are keyed by the digest of a request's body, and only the server's thread uses them.
        self.sent: dict[bytes, Answer] = {}
        self.lost = Counter[bytes]()

    async def answer(self, request: ChatRequest, delivery: Delivery) -> Answer:
        if not self._is_open:
            raise _unknown_key()
        self._tasks.add(task := asyncio.ensure_future(self._complete(request, delivery)))
        try:
            return await task
        except asyncio.CancelledError:
            # If this task is itself cancelled, as when the step ends, asyncio would log any other error.
            if self._is_open or ((own := asyncio.current_task()) and own.cancelling()):
                raise
            raise _unknown_key() from None
        finally:
            self._tasks.discard(task)

    def close(self) -> None:
        self._is_open = False
        for task in self._tasks:
            task.cancel()


class Endpoint:
    """The server listens on a free port for the whole run, in a thread of its own."""

    def __init__(self, settings: AgentSettings) -> None:
        self._max_mib = settings.max_request_mib
        self._accesses: dict[str, Access] = {}  # by key
        self._warned: set[str] = set()
        listener = _listen(settings.listen_host)
        host, port = _reachable(listener.getsockname()[0]), listener.getsockname()[1]
        self.base_url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        self._background = BackgroundLoop("endpoint")
        self._runner = self._background.run(self._start(listener))

    @contextmanager
    def opened(self, complete: Complete) -> Iterator[Access]:
        """Issue a key whose requests go to `complete`, on the caller's loop. Leaving cancels those still running."""
        access = Access(complete)
        self._accesses[access.key] = access
        try:
            yield access
        finally:
            del self._accesses[access.key]
            access.close()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def close(self) -> None:
        self._background.close(self._runner.cleanup())

    # The methods below run on the server's event loop.

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        app = web.Application(client_max_size=self._max_mib * 2**20 + 1)  # some versions refuse the size itself
        app.router.add_route("*", "/{path:.*}", self._handle)
        # aiohttp would log a traceback for each request that is not HTTP. Its sender gets a 400 either way.
        silent = logging.Logger("endpoint", logging.CRITICAL)
        runner = web.AppRunner(app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        return runner

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        # Anthropic's clients send the key in a header of their own, and are to learn that their API is not served.
        access = self._accesses.get(key.strip() if scheme.lower() == "bearer" else http.headers.get("X-Api-Key", ""))
        if access is None:
            return _refusal(_unknown_key())
        try:
            return await self._route(http, access)
        except ApiError as error:
            access.last_refusal = str(error)
            return _refusal(error)
        except Exception as error:
            access.fault = error
            body = {"error": {"message": f"Windlass failed. {brief(error)}", "type": "server_error"}}
            return web.json_response(body, status=500, headers={"x-should-retry": "false"})

    async def _route(self, http: web.Request, access: Access) -> web.StreamResponse:
        path = "/".join(filter(None, http.path.split("/")))
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "windlass"}
        match http.method, path.split("/"):
            case "POST", ["v1", "chat", "completions"]:
                return await self._chat(http, access)
            case "GET", ["v1", "models"]:
                return web.json_response({"object": "list", "data": [model]})
            case "GET", ["v1", "models", name] if name == MODEL:
                return web.json_response(model)
            case _, ["v1", "responses", *_]:
                raise ApiError(_RESPONSES_ADVICE, status=404, code="unknown_url")
        message = f"{http.method} /{path[:80]} is not served. Use OpenAI's chat completions: POST /v1/chat/completions."
        raise ApiError(message, status=404, code="unknown_url")

    async def _chat(self, http: web.Request, access: Access) -> web.StreamResponse:
        data = await self._body(http)
        request, delivery, digest = read_request(data), Delivery(), hashlib.blake2b(data, digest_size=16).digest()
        response = web.Response(content_type="text/event-stream" if request.streams else "application/json")
        answer = self._unread_answer(http, access, digest)
        is_new = answer is None
        try:
            answer = answer or await run_on(access.loop, access.answer(request, delivery))
            response.body = write_answer(request, answer).encode()
            await response.prepare(http)
            await response.write_eof()
            access.sent[digest] = answer
        except (asyncio.CancelledError, ConnectionError) as error:
            delivery.is_lost = True
            access.lost[digest] += is_new
            if isinstance(error, asyncio.CancelledError):
                raise
        return response

    def _unread_answer(self, http: web.Request, access: Access, digest: bytes) -> Answer | None:
        """Return the answer to send again, if this is a client's own retry of a request that was in fact answered.

        A client may time out just as its answer is written. That answer will be trained, so the client has to get it.
        """
        if http.headers.get("x-stainless-retry-count", "0") == "0":
            return None
        if not access.lost[digest]:
            return access.sent.get(digest)
        access.lost[digest] -= 1
        self.warn_once(
            "retry",
            "agent.program gave up waiting for the model and asked again, so the tokens sampled until then are lost. "
            "Give its client a longer timeout, as in OpenAI(timeout=3600).",
        )
        return None

    async def _body(self, http: web.Request) -> bytes:
        try:
            if (http.content_length or 0) <= self._max_mib * 2**20:
                return await http.read()
        except (web.RequestPayloadError, ConnectionError) as error:
            raise ApiError(f"The body cannot be read. {brief(error)}") from None
        except web.HTTPRequestEntityTooLarge:
            pass  # the request did not declare its size
        message = f"The request is larger than agent.max_request_mib={self._max_mib}."
        raise ApiError(message, status=413, code="request_too_large")


def _unknown_key() -> ApiError:
    message = "This key opens no episode. Use the api_key that the program was called with, until the program returns."
    return ApiError(message, status=401, code="invalid_api_key")


def _refusal(error: ApiError) -> web.Response:
    return web.json_response(error.body, status=error.status)


def _listen(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        raise InputError(
            f"agent.listen_host={host} is not an address of this machine. Use 127.0.0.1, or 0.0.0.0 to let other nodes "
            f"in. {brief(error)}"
        ) from None


def _reachable(bound: str) -> str:
    """Return the bound address or, for a wildcard, the one by which other nodes are likeliest to know this one."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return bound
    family, loopback = (socket.AF_INET6, "::1") if ":" in bound else (socket.AF_INET, "127.0.0.1")
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    interfaces = (addresses for name, addresses in psutil.net_if_addrs().items() if name in up)
    own = [ipaddress.ip_address(one.address) for addresses in interfaces for one in addresses if one.family == family]
    outer = [str(address) for address in own if not (address.is_loopback or address.is_link_local)]
    named = set()
    if len(outer) > 1:
        with suppress(OSError):  # the host's name need not resolve
            named = {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None, family)}
    return max(outer, key=named.__contains__, default=loopback)
