"""An event loop with real sockets and virtual time: when nothing is ready, the clock jumps."""

import asyncio
import select
import selectors

_DELIVERY_S = 0.0003  # real time for loopback to deliver what was just written


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None or timeout <= 0:
            return super().select(timeout)
        select.select([self], [], [], _DELIVERY_S)  # epoll itself waits in whole milliseconds
        if not (ready := super().select(0)):
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.jumping = _JumpingSelector()
        super().__init__(self.jumping)

    def time(self):
        return self.jumping.now

    def run_in_executor(self, executor, func, *args):
        """At once, or the clock would jump to the next timeout while the thread works."""
        done = self.create_future()
        try:
            done.set_result(func(*args))
        except Exception as error:
            done.set_exception(error)
        return done
