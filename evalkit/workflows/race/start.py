"""From a plan to a run folder, or to the preflight alone."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from evalkit import clock
from evalkit.errors import EvalkitError
from evalkit.execution.drive import drive_here
from evalkit.execution.job import Drive
from evalkit.execution.progress import Progress
from evalkit.files import is_out_of_space
from evalkit.servers import machine
from evalkit.servers.process import KeptServer
from evalkit.servers.server import Access
from evalkit.store.manifest import BackendFacts, Manifest
from evalkit.store.tuning import TuneFacts
from evalkit.store.writer import open_run
from evalkit.version import __version__
from evalkit.workflows.plan.plan import Plan
from evalkit.workflows.race.passes import Means, new_presence, timestamp
from evalkit.workflows.race.preparation import prepare
from evalkit.workflows.race.runner import Runner
from evalkit.workflows.race.schedule import Estimate, estimate


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a race is run this time. None of it is part of the race."""

    output: Path
    resume: bool = False
    preflight: bool = True
    workers: int | None = None
    ray: str | None = None
    quiet: bool = False


def new_manifest(plan: Plan, workers: int = 1) -> Manifest:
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
        skipped=dict(plan.skipped),
        settings=dict(plan.settings),
        backends=dict.fromkeys(plan.race.backends, BackendFacts()),
    )


def check_race(plan: Plan, *, quiet: bool) -> tuple[Manifest, Estimate | None]:
    """The manifest as it would be before the first pass, and what the race is likely to take."""
    progress, backends, conditions = Progress(quiet=quiet), {}, []
    sent: dict[str, list[Any]] = {name: [] for name in plan.race.backends}
    with closing(KeptServer()) as kept:
        for name in plan.race.backends:
            access, presence = Access(plan=plan, backend=name, kept=kept), new_presence(plan)
            preparing = prepare(
                access, BackendFacts(), sent[name].append, progress, presence, drive=None
            )
            backends[name], own = clock.run(preparing)
            conditions += own
    manifest = msgspec.structs.replace(new_manifest(plan), backends=backends, conditions=conditions)
    searched = any(map(plan.race.is_searched, backends))
    return manifest, None if searched else estimate(plan, manifest, sent)


def run_race(plan: Plan, options: RunOptions) -> None:
    with running(plan, options) as (runner, means):
        clock.run(runner.prepare_backends())
        if runner.manifest.conditions:
            clock.run(runner.run_rounds())
        elif not runner.manifest.resumed and not any(
            b.managed for b in plan.race.backends.values()
        ):
            means.writer.discard()  # with a managed server, its log is a result
            raise nothing_measured(runner.manifest)


@contextmanager
def running(
    plan: Plan, options: RunOptions, tune: TuneFacts | None = None
) -> Iterator[tuple[Runner, Means]]:
    """An open run folder, with all that it takes to measure into it."""
    progress = Progress(quiet=options.quiet)
    for warning in plan.panel.warnings if plan.panel else ():
        progress.say(f"Warning: {warning}")
    for name, reason in plan.skipped.items():
        progress.say(f"Skipping {name}: {reason}")
    again = f"finished passes are kept; continue with: --resume -o {options.output}"
    with ExitStack() as stack:
        drive: Drive = drive_here
        workers = 1
        if options.workers is not None or options.ray is not None:
            from evalkit.execution.workers import ray_workers

            drive, workers = stack.enter_context(ray_workers(options.workers, options.ray))
        try:
            wanted = msgspec.structs.replace(new_manifest(plan, workers), tune=tune)
            opening = open_run(
                options.output,
                wanted,
                plan.panel,
                plan.variants,
                race=plan.race,
                resume=options.resume,
            )
            with opening as (writer, manifest), closing(KeptServer()) as kept:
                means = Means(
                    replace(plan, variants=writer.variants), writer, drive, progress, kept
                )
                yield Runner(means, manifest, preflight=options.preflight), means
        except KeyboardInterrupt:
            progress.say(f"Stopped: {again}")
            raise
        except OSError as error:
            if not is_out_of_space(error):
                raise
            raise EvalkitError(f"cannot write the run ({error.strerror}): {again}") from None


def nothing_measured(manifest: Manifest) -> EvalkitError:
    causes = [
        f"{name}: {facts.problems[-1].message}"
        for name, facts in manifest.backends.items()
        if facts.problems
    ]
    return EvalkitError("; ".join(causes) or "no request reached a server")
