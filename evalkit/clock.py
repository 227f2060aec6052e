"""The clock and the event loop that all timing runs on. Tests replace both with virtual ones."""

import asyncio
import sys
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Not the loop's own time: uvloop rounds that to milliseconds, and reads it once an iteration.
now = time.perf_counter
cpu_time = time.thread_time


def new_loop() -> asyncio.AbstractEventLoop:
    """Return a new event loop: uvloop's, except on Windows."""
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new event loop. Ctrl-C cancels it and waits for its clean-up."""
    loop = new_loop()
    task = loop.create_task(work)

    def drive() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    # A thread, because a notebook's own loop is already running in this one.
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(drive)
        try:
            return result.result()
        except KeyboardInterrupt:
            if not result.done():
                loop.call_soon_threadsafe(task.cancel)
            raise
