"""A process that runs a server, and ends its whole process tree when evalkit is done with it.

It waits for its standard input to close, so the tree ends even when evalkit is killed outright.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

GRACE_S = 15
_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str]) -> int:
    """Run a command until it exits, stdin closes or SIGTERM arrives, and return its exit code."""
    if sys.platform == "linux":  # adopt descendants that detach from their parents
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    released = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: released.set())
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        return 127

    def await_release() -> None:
        os.read(0, 1)
        released.set()

    threading.Thread(target=await_release, daemon=True).start()
    while server.poll() is None and not released.wait(0.1):
        pass
    _end_descendants()
    code = server.returncode or 0
    return code if code >= 0 else 128 - code


def _end_descendants() -> None:
    """Terminate every descendant process, and kill those that outlast the grace period."""
    end = psutil.Process.terminate
    patience_s = GRACE_S
    survivors: list[psutil.Process] = []
    for _ in range(5):  # a dying process may start another
        tree = {*survivors, *psutil.Process().children(recursive=True)}
        for process in tree:
            with suppress(psutil.Error):
                end(process)
        _, survivors = psutil.wait_procs(list(tree), timeout=patience_s)
        end = psutil.Process.kill
        patience_s = 5


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
