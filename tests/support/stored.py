"""Run folders written straight from made-up answers, so that analysis needs no socket."""

import heapq
import json
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

import evalkit
from evalkit.store.facts import ClientFacts, PassEnd, PassStart, Response
from evalkit.store.manifest import BackendFacts, Identity, SetupFacts
from evalkit.store.race import Condition
from evalkit.store.writer import open_run
from evalkit.verbs.race.plan import plan_classification
from evalkit.verbs.race.race_file import read_race
from evalkit.verbs.race.schedule import schedule
from evalkit.verbs.race.steps import new_manifest
from tests.support.helpers import labelled, write_panel

_AT_EASE = dict.fromkeys(["cpu_share", "cpu_per_request_s", "loop_lag_s", "loop_lag_max_s"], 0.0)


class Asked(NamedTuple):
    number: int  # the item's place in the panel
    reference: str | None
    concurrency: int
    round: int


def answer(label="positive", *, seconds=0.2, **facts):
    """The facts of a response, for a script to return. Any of them can be given."""
    times = {"slot_s": seconds, "latency_s": seconds, "last_token_s": seconds}
    usual = {"status": 200, "finish_reason": "stop", "prompt_tokens": 100, "output_tokens": 20}
    return times | usual | {"first_token_s": seconds / 2, "text": labelled(label)} | facts


def failure(kind="server", *, seconds=0.01, **facts):
    return {"failure": kind, "error": kind, "slot_s": seconds, "latency_s": seconds} | facts


def right(asked):
    return asked.reference


class Scripted:
    """A backend. Its script takes an `Asked`, and returns a label or a response's facts."""

    def __init__(self, script=right, *, identity=(), **config):
        self.script = script
        self.identity = Identity(**{"engine": "vllm", "model": "m"} | dict(identity))
        self.config = {"url": "127.0.0.1:1"} | config


class FakeRuns:
    """Stored runs for one test."""

    def __init__(self, folder):
        self.folder, self._names = folder, count(1)

    def panel(self, size=12, **options):
        return write_panel(self.folder / f"frozen{next(self._names)}", size, **options)

    def run(self, *scripts, backends=None, panel=None, **race):
        """By default one pass of 12 items, one at a time, on backends a, b, c..."""
        named = backends or dict(zip("abcdefghi", scripts, strict=False))
        named = {
            k: script if isinstance(script, Scripted) else Scripted(script)
            for k, script in named.items()
        }
        race = {"concurrency": 1, "repeats": 1, "panel": panel or self.panel()} | race
        return write_run(self.folder / f"stored{next(self._names)}", named, **race)

    def report(self, *scripts, **race):
        return evalkit.make_report(self.run(*scripts, **race)).to_dict()

    def condition(self, *scripts, **race):
        return self.report(*scripts, **race)["conditions"][0]


def write_run(folder, backends, **race):
    """`backends` are `Scripted` ones by name, and `race` has a race file's other keys."""
    tables = {name: script.config for name, script in backends.items()}
    plan = plan_classification(read_race(None, race | {"backends": tables}))
    ready = BackendFacts(ready=True, cache_control="salt", setups={"default": SetupFacts()})
    manifest = replace(
        new_manifest(plan),
        backends={
            name: replace(ready, identity=script.identity) for name, script in backends.items()
        },
        conditions=[
            Condition(name, "default", load) for name in backends for load in plan.loads_of(name)
        ],
    )
    with open_run(folder, manifest, plan.panel, plan.variants, race=plan.race, resume=False) as (
        writer,
        _,
    ):
        for condition, number, *_ in schedule(manifest):
            start = PassStart(condition=condition, round=number, started="")
            with writer.new_pass(start) as output:
                _write_pass(output, start, plan.panel, backends[condition.backend].script)
    return folder


def _write_pass(output, start, panel, script):
    slots = start.condition.concurrency
    free_at = [0.0] * slots
    for number, item in enumerate(panel.items):
        facts = script(Asked(number, item.label, slots, start.round))
        facts = answer(facts) if isinstance(facts, str) else facts
        response = Response(role="scored", items=(item.id,), sent_s=free_at[0], **facts)
        heapq.heapreplace(free_at, response.sent_s + response.slot_s)
        output.add_response(response)
    client = ClientFacts(slots=slots, peak_in_flight=slots, mean_in_flight=slots, **_AT_EASE)
    output.finish(PassEnd(clients=[client]))


def weekly(fake_runs, scripts, items=90, repeats=3, name="week-{}", **race):
    """A run of each script on one panel, a week apart."""
    panel, runs = fake_runs.panel(items), []
    for number, script in enumerate(scripts, 1):
        folder = panel.with_name(f"{panel.name}-runs") / name.format(number)
        folder.parent.mkdir(exist_ok=True)
        run = fake_runs.run(script, panel=panel, repeats=repeats, **race).rename(folder)
        manifest = json.loads((run / "manifest.json").read_text())
        manifest["created"] = (
            datetime(2024, 1, 1, tzinfo=UTC) + timedelta(weeks=number)
        ).isoformat()
        (run / "manifest.json").write_text(json.dumps(manifest))
        runs.append(run)
    return runs
