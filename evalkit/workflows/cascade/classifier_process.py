"""Run the classifier in a process of its own, so that it does not hold up the requests."""

import asyncio
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from evalkit.execution.failures import WorkStopped
from evalkit.text import one_line
from evalkit.workflows.cascade import classifier

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ClassifierProcess:
    """A `Classifier` whose methods are called in turn, in the background."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._calls = ThreadPoolExecutor(1)
        # Not multiprocessing, which would run a user's script again to start its child.
        self._process = subprocess.Popen(
            [sys.executable, "-P", classifier.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Start a method, and return the future of its result as a plain tuple."""
        future = asyncio.get_running_loop().run_in_executor(
            self._calls, self._exchange, method, arguments
        )
        # One that is left behind by a stopped job fails, and that is no news.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._calls.shutdown(cancel_futures=True)
        with suppress(OSError), self._errors, self._process:
            pass

    def _exchange(self, method: str, arguments: tuple[object, ...]) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = one_line(last, 200) or "it may have run out of memory"
            raise WorkStopped(f"the student's process ended with code {code}: {cause}") from None
