"""The steps of `run`, `decode` and `check`: from a plan to a run folder, or to an estimate."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from evalkit import __version__, clock
from evalkit.errors import EvalkitError
from evalkit.execution.failures import WorkStopped
from evalkit.execution.spending import Ledger, require_prices
from evalkit.execution.workers import open_executor
from evalkit.files import is_out_of_space
from evalkit.servers import machine
from evalkit.servers.process import KeptServer
from evalkit.stderr import Progress
from evalkit.store.costs import Spent, accounts_file, read_accounts
from evalkit.store.manifest import MANIFEST_FILE, BackendFacts, Manifest, TuneFacts
from evalkit.store.writer import open_run
from evalkit.text import figure
from evalkit.verbs.race.plan import Plan
from evalkit.verbs.race.preparation import Preparation
from evalkit.verbs.race.recorded import store_answers
from evalkit.verbs.race.runner import RaceRunner, RunContext, timestamp
from evalkit.verbs.race.schedule import Estimate, estimate


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a race is run this time. None of it is part of the race."""

    output: Path
    resume: bool = False
    preflight: bool = True
    workers: int | None = None
    ray: str | None = None
    max_cost: float | None = None
    quiet: bool = False


def new_manifest(plan: Plan, workers: int = 1) -> Manifest:
    """Return the manifest of a run that has not begun."""
    panel = plan.panel
    return Manifest(
        evalkit=__version__,
        created=timestamp(),
        race=msgspec.structs.replace(
            plan.secrets.publishable_race(), panel=panel.folder.resolve().name if panel else None
        ),
        withheld_digests=plan.secrets.withheld_digests(),
        query_digests=plan.secrets.query_digests(),
        items_digest=panel.origin.digest if panel else None,
        requests_digest=panel.variant.requests_digest if panel else None,
        label_path=panel.variant.task.label if panel else "",
        host=machine.describe_host(),
        workers=workers,
        used=plan.used,
        skipped=dict(plan.skipped),
        settings=dict(plan.settings),
        backends=dict.fromkeys(plan.race.backends, BackendFacts()),
        recordings={name: answers.recording for name, answers in plan.recorded.items()},
    )


def check_race(plan: Plan, *, quiet: bool) -> tuple[Manifest, Estimate | None, Spent]:
    """Run the preflight alone. Return the manifest, the race's estimate, and what this cost."""
    ledger = Ledger({})
    say = Progress(quiet=quiet).say
    backends = {}
    conditions = []
    sent: dict[str, list[Any]] = {name: [] for name in plan.race.backends}
    with closing(KeptServer()) as kept:
        for name, backend in plan.race.backends.items():
            session = plan.session(name, BackendFacts(), kept, ledger.meter(name, backend))
            conditions += clock.run(Preparation(plan, session, sent[name].append, say, None).run())
            backends[name] = session.facts
    manifest = msgspec.structs.replace(new_manifest(plan), backends=backends, conditions=conditions)
    ledger.save()
    if any(map(plan.race.is_searched, backends)):  # so its conditions are not known yet
        return manifest, None, ledger.spent
    return manifest, estimate(plan, manifest, sent), ledger.spent


def run_race(plan: Plan, options: RunOptions) -> None:
    """Open the run folder, prepare each backend, and measure the rounds."""
    with open_race(plan, options) as runner:
        within_the_cap = runner.context.ledger.within_the_cap
        clock.run(within_the_cap(runner.prepare_backends()))
        is_managed = any(backend.managed for backend in plan.race.backends.values())
        is_empty = plan.race.backends and not runner.manifest.conditions
        if is_empty and not runner.manifest.resumed and not is_managed:  # whose log is a result
            runner.context.writer.discard()
            message = str(nothing_measured(runner.manifest))
            if cost := runner.context.ledger.spent.cost:
                message += f"; the checks cost {figure(cost)}"
            raise EvalkitError(message)
        store_answers(runner.context.writer, plan.recorded, timestamp())
        if runner.manifest.conditions:
            clock.run(within_the_cap(runner.run_rounds()))


@contextmanager
def open_race(
    plan: Plan, options: RunOptions, tune: TuneFacts | None = None, stored: Plan | None = None
) -> Iterator[RaceRunner]:
    """Open or resume a run folder, and give the runner that measures into it.

    The folder holds the panel and the prompts of `stored`, where those of `plan` are private.
    """
    require_prices(options.max_cost, plan.race.backends)
    progress = Progress(quiet=options.quiet)
    if plan.panel:
        for warning in plan.panel.warnings:
            progress.say(f"Warning: {warning}")
    for name, reason in plan.skipped.items():
        progress.say(f"Skipping {name}: {reason}")
    advice = f"finished passes are kept; continue with: --resume -o {options.output}"
    stored = stored or plan
    with open_executor(options.workers, options.ray) as (execute, workers):
        wanted = msgspec.structs.replace(new_manifest(stored, workers), tune=tune)
        opening = open_run(
            options.output,
            wanted,
            stored.panel,
            stored.variants,
            race=plan.race,
            resume=options.resume,
        )
        with (
            resumable(options.output, advice, progress),
            opening as (writer, manifest),
            closing(KeptServer()) as kept,
            accounts_file(options.output) as store,
        ):
            ledger = Ledger(
                read_accounts(options.output, plan.race.backends), options.max_cost, store
            )
            variants = writer.variants if stored is plan else plan.variants
            context = RunContext(
                replace(plan, variants=variants), writer, execute, progress, ledger
            )
            try:
                yield RaceRunner(context, manifest, kept, preflight=options.preflight)
            finally:
                if (options.output / MANIFEST_FILE).exists():  # or it was discarded
                    ledger.save()


@contextmanager
def resumable(output: Path, advice: str, progress: Progress) -> Iterator[None]:
    """Append `advice` on how to resume to the message of an interruption or a full disk."""
    try:
        yield
    except KeyboardInterrupt:
        progress.say(f"Stopped: {advice}")
        raise
    except WorkStopped as error:
        raise EvalkitError(f"{error}; {advice}") from None
    except OSError as error:
        if not is_out_of_space(error):
            raise
        raise EvalkitError(f"cannot write {output} ({error.strerror}); {advice}") from None


def nothing_measured(manifest: Manifest) -> EvalkitError:
    """Return the error for a run without a measurement, with each backend's last finding."""
    causes = [
        f"{name}: {facts.problems[-1].message}"
        for name, facts in manifest.backends.items()
        if facts.problems
    ]
    return EvalkitError("; ".join(causes) or "no request reached a server")
