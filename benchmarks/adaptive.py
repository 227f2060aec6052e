"""`label` with no flags against a plain script at its best concurrency, on simulators.

Usage: python -m benchmarks.adaptive [SECONDS_A_REPLY [JOB_SECONDS]]. The servers are timed at once.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from benchmarks.label import short_rows, write_queue
from benchmarks.process import watch
from benchmarks.simulator import EVALKIT
from evalkit.servers.simulator import Behaviour, Simulator
from tests.support.helpers import write_panel
from tests.support.limited import TokenBucket

LIMIT_PER_S = 40


class Case(NamedTuple):
    slots: int
    halves: bool = False
    is_limited: bool = False


CASES = {f"{slots} slots": Case(slots) for slots in (1, 4, 32, 256)} | {
    "32 slots, then 16": Case(32, halves=True),
    f"256 slots, {LIMIT_PER_S} requests a second": Case(256, is_limited=True),
}


class Server(Simulator):
    """The simulator, with a rate limit, or with half its slots taken by others from `halves_s`."""

    def __init__(self, case: Case, reply_s: float, halves_s: float) -> None:
        super().__init__(Behaviour(slots=case.slots, first_token_s=reply_s, tokens=1))
        self.case, self.halves_s = case, halves_s
        self.limit = TokenBucket(LIMIT_PER_S, LIMIT_PER_S)

    async def _handle_chat(self, request: web.Request) -> web.StreamResponse:
        if self.case.is_limited and not self.limit.admits():
            return web.json_response({"error": "limit"}, status=429, headers={"Retry-After": "1"})
        return await super()._handle_chat(request)

    async def serve(self) -> None:
        async with self.listening(0) as url, asyncio.timeout(10 * self.halves_s):
            print(url, flush=True)
            await self._first_request.wait()
            await asyncio.sleep(self.halves_s)
            await asyncio.gather(*(self.hold_a_slot() for _ in range(self.taken)), self.rest())

    @property
    def taken(self) -> int:
        return self.case.halves * self.case.slots // 2

    async def hold_a_slot(self) -> None:
        async with self._slots.taken(""):
            await self.rest()

    async def rest(self) -> None:
        await asyncio.Event().wait()


@contextmanager
def serving(name: str, reply_s: float, job_s: float) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.adaptive", str(reply_s), str(job_s), name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def compare(name: str, reply_s: float, job_s: float) -> str:
    case = CASES[name]
    rate = LIMIT_PER_S if case.is_limited else case.slots / reply_s * (1 - case.halves / 4)
    # Twice what fills the server: the simulator only queues the others, so none is faster.
    level = 2 * (round(LIMIT_PER_S * reply_s) if case.is_limited else case.slots)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        panel = write_panel(folder / "panel", task="max_tokens = 256")
        rows = short_rows(round(rate * job_s), with_a_slow_row=False)
        queue = write_queue(folder / "queue.csv", rows)
        with serving(name, reply_s, job_s) as url:
            script = [sys.executable, Path(__file__).with_name("plain_script.py"), url, panel]
            theirs = watch([*script, queue, folder / "labels.json", level], folder)
        with serving(name, reply_s, job_s) as url:
            flags = ["--panel", panel, f"--backend={url}", "--json", "-o", folder / "out.csv"]
            ours = watch([*EVALKIT, "label", queue, *flags], folder)
    summary = json.loads(ours.output)
    assert summary["outcomes"] == {"valid": summary["rows"]}
    cells = [name, f"{summary['rows']:,}", f"{theirs.wall_s:.0f}", f"{ours.wall_s:.0f}"]
    return f"| {' | '.join(cells)} | {theirs.wall_s / ours.wall_s:.1%} | {summary['concurrency']} |"


def main(reply_s: str = "0.25", job_s: str = "120", served: str = "") -> None:
    times = float(reply_s), float(job_s)
    if served:
        asyncio.run(Server(CASES[served], times[0], times[1] / 2).serve())
        return
    print("| server | rows | script, s | label, s | of the script's speed | settles at |")
    with ThreadPoolExecutor(len(CASES)) as pool:
        print(*pool.map(lambda name: compare(name, *times), CASES), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
