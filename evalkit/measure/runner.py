"""From a plan to a run folder, or to the preflight alone."""

import errno
from contextlib import ExitStack
from pathlib import Path

from evalkit import clock
from evalkit.errors import EvalkitError, InputError
from evalkit.measure.decode import DecodeWorkload
from evalkit.measure.load.closed_loop import drive_here
from evalkit.measure.plan import Plan
from evalkit.measure.progress import Progress
from evalkit.measure.rounds import Drive, Racer, timestamp
from evalkit.measure.schedule import likely_duration
from evalkit.measure.servers import machine
from evalkit.measure.servers.link import Link
from evalkit.measure.workload import PanelWorkload, Workload
from evalkit.open_files import allow_connections
from evalkit.panel.panel import read_panel
from evalkit.record.fingerprint import fingerprint
from evalkit.record.manifest import UNUSABLE_CODES, Manifest
from evalkit.record.writer import RunWriter, open_run
from evalkit.text import duration_range
from evalkit.version import __version__


class Runner:
    def __init__(self, plan: Plan, *, decode: bool, quiet: bool) -> None:
        self._plan = plan
        self._progress = Progress(quiet=quiet)
        self._workload = _workload(plan, decode)
        race, panel = plan.race, self._workload.panel
        levels = [level for name in race.backends for level in race.levels_of(name) or [1]]
        allow_connections(max(levels))
        self.warnings = panel.warnings if panel else []
        context = self._workload.question.decoding.context
        self._links = {name: Link(name, plan, context) for name in race.backends}
        published = plan.secrets.publishable_race()
        published.panel = panel.folder.resolve().name if panel else None
        self.manifest = Manifest(
            evalkit=__version__,
            created=timestamp(),
            race=published,
            race_fingerprint=fingerprint(plan.secrets.race_without_secrets()),
            items_digest=panel.origin.digest if panel else None,
            requests_digest=panel.variant.requests_digest if panel else None,
            label_path=panel.variant.task.label if panel else "",
            host=machine.describe_host(),
            servers={name: link.record for name, link in self._links.items()},
        )

    def check(self) -> tuple[float, float] | None:
        """Fill in the manifest's servers, and return the race's likely duration."""
        racer = Racer(self._plan, self._workload, drive_here, self._progress)
        for link in self._links.values():
            clock.run(racer.prepare(link, check=True, searching=False))
        if any(self._plan.race.levels_of(name) is None for name in self._links):
            return None
        return likely_duration(self.manifest, self._workload)

    def run(
        self, folder: Path, *, resume: bool, preflight: bool, workers: int | None, ray: str | None
    ) -> None:
        for warning in self.warnings:
            self._progress.say(f"Warning: {warning}")
        with ExitStack() as stack:
            drive: Drive = drive_here
            if workers is not None or ray is not None:
                from evalkit.measure.load.workers import ray_workers

                drive, self.manifest.workers = stack.enter_context(ray_workers(workers, ray))
            again = f"finished passes are kept; continue with: --resume -o {folder}"
            try:
                writer = stack.enter_context(
                    open_run(folder, self.manifest, self._workload.panel, resume=resume)
                )
                racer = Racer(self._plan, self._workload, drive, self._progress)
                clock.run(self._measure(racer, writer, preflight))
            except KeyboardInterrupt:
                self._progress.say(f"Stopped: {again}")
                raise
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise EvalkitError(f"cannot write the run ({error.strerror}): {again}") from None

    async def _measure(self, racer: Racer, writer: RunWriter, preflight: bool) -> None:
        manifest = writer.manifest
        for name, link in self._links.items():
            link.record, link.log = manifest.servers[name], writer.log_path(name)
            link.strict, link.may_linger = preflight, writer.resumed
            if link.record.ready:  # what stopped it before may be mended now
                problems = link.record.problems
                link.record.problems = [one for one in problems if one.code not in UNUSABLE_CODES]
            else:
                await racer.prepare(link, check=preflight, searching=True)
                if link.record.ready:
                    for problem in link.record.problems:
                        self._progress.say(f"Warning: {name}: {problem.message}")
            writer.save()
        if not any(server.ready for server in manifest.servers.values()):
            if writer.resumed or any(link.backend.managed for link in self._links.values()):
                return  # the logs and causes are a result
            writer.discard()
            raise nothing_measured(manifest)
        if not writer.finished and (span := likely_duration(manifest, self._workload)):
            estimate = duration_range(*span)
            self._progress.say(f"The race should take {estimate}; writing to {writer.folder}")
        await racer.race(self._links, manifest, writer)


def nothing_measured(manifest: Manifest) -> EvalkitError:
    causes = [
        f"{name}: {server.problems[-1].message}"
        for name, server in manifest.servers.items()
        if server.problems
    ]
    return EvalkitError("; ".join(causes) or "no request reached a server")


def _workload(plan: Plan, decode: bool) -> Workload:
    race = plan.race
    if not decode:
        if race.panel is None:
            hint = (
                "; a race with prompt_tokens is for `evalkit decode`" if race.prompt_tokens else ""
            )
            raise InputError(f"no panel to race on: give --panel, or panel in the race file{hint}")
        race.prompt_tokens = []
        return PanelWorkload(read_panel(race.panel), race)
    if not race.prompt_tokens:
        raise InputError("no prompt lengths: give --prompt-tokens, such as 4000,16000")
    if any(race.levels_of(name) is None for name in race.backends):
        raise InputError("decode cannot search for levels: list the users, such as -c 1,4,8")
    race.panel, race.method, race.cache = None, "batch", "shared"  # its protocol fixes these
    return DecodeWorkload(race)
