"""Servers that fail in the ways of the failure policy, and the three verbs on them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web

import evalkit
from evalkit import clock
from tests.support.helpers import LABELS
from tests.support.mock import delta, event
from tests.support.shaped import answer_correctly

VERBS = ["run", "tune", "label"]


def refusing(status, message="no", headers=None, **error):
    async def fault(call):
        body = {"error": {"message": message, **error}}
        call.reply = web.json_response(body, status=status, headers=headers)

    return fault


def as_an_event(message, *, after_text=False, **error):
    async def fault(call):
        text = [delta(content="{")] if after_text else []
        await call.send(*text, event(error={"message": message, **error}))

    return fault


async def hanging_up(call):
    call.hang_up()


async def writing_junk(call):
    await call.answer("!!!!!!!!")


async def freezing(call):
    await asyncio.sleep(1e6)


class Faulty:
    """A script that answers correctly, unless `choose` gives a fault for the nth request."""

    def __init__(self, choose=lambda n, call: None):
        self.choose, self.requests, self.first_fault_at = choose, 0, None

    async def __call__(self, call):
        self.requests += 1
        fault = self.choose(self.requests, call)
        if fault and self.first_fault_at is None:
            self.first_fault_at = clock.now()
        await (fault or answer_correctly)(call)

    def mend(self):
        self.choose = lambda n, call: None


def from_request(first, fault, last=10**9):
    return Faulty(lambda n, call: fault if first <= n <= last else None)


@dataclass
class Ended:
    result: dict | None
    error: str = ""


class Workflow:
    """One verb on 120 items, which can be called again to resume it."""

    def __init__(self, verb, harness, *scripts, rows=120, **settings):
        self.verb, self.rows = verb, rows
        self.servers = [harness.mock(script, engine="vllm") for script in scripts]
        self.output = harness.folder / ("out.csv" if verb == "label" else "run")
        self.queue = harness.folder / "queue.csv"
        self.queue.write_text("text\n" + "".join(f"item {n} waits\n" for n in range(rows)))
        self.settings = {
            "panel": harness.panel(12 if verb == "label" else rows),
            "backends": {"a": {"url": [server.url for server in self.servers]}},
            "concurrency": 2,
            "output": self.output,
            "resume": True,
        } | settings

    def __call__(self):
        try:
            if self.verb == "label":
                return Ended(evalkit.label(self.queue, **self.settings).to_dict())
            if self.verb == "run":
                return Ended(evalkit.run(repeats=2, **self.settings).report().to_dict())
            usual = {"variants": ["label-only"], "tolerance": 0.2}
            return Ended(evalkit.tune(**usual | self.settings).to_dict())
        except evalkit.InputError:
            raise
        except evalkit.EvalkitError as error:
            return Ended(None, str(error))

    def stored_report(self):
        """What `report` says of the run folder, if there is one yet."""
        if self.verb != "label" and (self.output / "manifest.json").exists():
            return evalkit.make_report(self.output).to_dict()
        return None

    def wrong_rows(self):
        with suppress(FileNotFoundError):
            labels = [line.split(",")[1] for line in self.output.read_text().splitlines()[1:]]
            return [row for row in range(self.rows) if labels[row] != LABELS[row % 3]]
        return list(range(self.rows))

    def is_whole(self, ended):
        """Whether it ended as it would have on a server without any fault."""
        if ended.result is None or self.verb == "label":
            return ended.result is not None and not self.wrong_rows()
        if self.verb == "tune":
            return ended.result["verdict"] == "confirmed" and not ended.result["winner"]["invalid"]
        return [condition["valid"] for condition in ended.result["conditions"]] == [2 * self.rows]


def messages_of(ended):
    findings = ended.result.get("findings", []) if ended.result else []
    return " ".join([ended.error, *(finding["message"] for finding in findings)])
