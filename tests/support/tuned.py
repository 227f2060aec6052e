"""A server that can be upgraded, and a tune on it."""

import asyncio
import json
import re

import evalkit
from tests.support.shaped import text_for


class Upgradable:
    """Sixteen slots. Its answers take longer with a rationale, and are right until an upgrade."""

    def __init__(self, harness, slowdown=1):
        self.slowdown, self.short_s = slowdown, 0.1
        self.changes = self.short_changes = lambda number: False
        self._slots = asyncio.Semaphore(16)
        self.mock = harness.mock(self._answer, engine="vllm")
        self.url = self.mock.url
        self._serve("m")

    def upgrade(self, changes):
        """Other weights, which give the next label where `changes` holds for an item's number."""
        self.changes = changes
        self._serve("m-q4")

    def _serve(self, model):
        self.mock.routes["/v1/models"] = {"data": [{"id": model, "owned_by": "vllm"}]}

    async def _answer(self, call):
        is_short = "rationale" not in json.dumps(call.body.get("response_format"))

        def shifted(match):
            number = int(match[1])
            is_changed = self.changes(number) or (is_short and self.short_changes(number))
            return f"item {number + 1 if is_changed else number}"

        body = json.loads(re.sub(r"item (\d+)", shifted, json.dumps(call.body)))
        seconds = self.slowdown * (self.short_s if is_short else 0.55) + 3 * (
            " long" in call.prompt
        )
        async with self._slots:
            await call.answer(None if call.canary else text_for(body), wait=0.05, write=seconds)


def tune_on_a_queue(harness, server, long_every=None, **settings):
    queue, output = harness.folder / "queue.csv", harness.folder / "tune"
    tails = (" long" * 100 if long_every and n % long_every == 0 else "" for n in range(2000))
    queue.write_text("text\n" + "".join(f"item {1000 + n} waits{t}\n" for n, t in enumerate(tails)))
    usual = {"panel": harness.panel(60), "variants": ["label-only"], "concurrency": [8, 16]}
    evalkit.tune(
        rows=queue, backends={"a": server.url}, output=output, quiet=True, **usual | settings
    )
    return output
