"""An event loop in a thread of its own: for a step's episodes, or for a server or connection that outlasts them."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine that runs on another thread's loop. Cancelling the caller cancels the coroutine."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop, and block until it has ended."""
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    def close(self, last: Coroutine[Any, Any, None]) -> None:
        """Run a last coroutine, cancel whatever else still runs, and end the thread. A second call does nothing."""
        if not self._thread.is_alive():
            last.close()
            return
        try:
            self.run(last)
        finally:
            self.stop()
            self.join()

    def stop(self) -> None:
        """Have the loop cancel its tasks and end, without waiting for that."""
        self.loop.call_soon_threadsafe(self.loop.stop)

    def join(self) -> None:
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # on exit, it cancels the remaining tasks
            runner.get_loop().run_forever()
