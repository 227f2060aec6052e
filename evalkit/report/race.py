"""A report as a document: the answer first, then the evidence, then what was run."""

from collections.abc import Iterator

from evalkit.analysis.measured_request import MeasuredRequest
from evalkit.analysis.model import Analysis, BackendSummary, RunSummary
from evalkit.record.conditions import Load
from evalkit.record.race import Backend
from evalkit.record.secrets import MASK
from evalkit.report.document import SIMULATED, Block, Code, Document, Entry, Paragraph, Section
from evalkit.report.labels import label_sections
from evalkit.report.launch import launch_command
from evalkit.report.program import program
from evalkit.report.tables import figure_sections
from evalkit.report.words.names import describe_weights
from evalkit.report.words.recommendation import headline, lead
from evalkit.text import counted, figure, sentence


def report_document(report: Analysis, *, brief: bool) -> Document:
    choice = report.recommendation
    banners = [SIMULATED] if report.simulated else []
    if report.study:
        banners.append(f"PUBLISHED figures, not measured here. Credit: {report.study.credit}")
    subject = report.study.name if report.study else ", ".join(run.name for run in report.runs)
    sections = [*figure_sections(report), *label_sections(report, brief=brief)]
    if choice and choice.launched:
        sections.insert(0, launch_section(choice.launched, choice.best.condition.load))
    sections.append(Section("What was run", list(_what_was_run(report))))
    if choice and choice.request:
        sections.append(program_section(choice.request))
    return Document(
        title=f"evalkit report: {subject}",
        headline=headline(choice),
        tone="good" if choice else "unsure",
        banners=banners,
        lead=list(lead(choice)) if choice else [],
        findings=report.findings,
        sections=sections,
    )


def program_section(request: MeasuredRequest) -> Section:
    return Section("The request to send", [Code(program(request))], ("html",))


def launch_section(backend: Backend, load: Load) -> Section:
    blocks: list[Block] = [Code(command := launch_command(backend, load))]
    if MASK in command or ":?}" in command:
        hint = "A run keeps no secret: set each ${NAME:?}, and fill in each ***."
        blocks.append(Paragraph(hint, aside=True))
    return Section("To start its server, from the race file's folder", blocks)


def _what_was_run(report: Analysis) -> Iterator[Block]:
    if study := report.study:
        yield Entry("Study", [f"Hardware: {study.hardware}", " ".join(study.protocol.split())])
    if panel := report.panel:
        lines = [f"{counted(panel.items, 'item')}, digest {panel.digest[:12]}."]
        yield Entry(f"Panel {panel.name}", lines + ([panel.credit] if panel.credit else []))
    for backend in report.backends:
        yield Entry(backend.name, list(_about_backend(backend)))
    for run in report.runs:
        yield Entry(f"Run {run.name}", [_about_run(run)])


def _about_backend(backend: BackendSummary) -> Iterator[str]:
    if not (identity := backend.identity):
        yield "Never reached."
        return
    engine = "the simulator" if identity.simulated else identity.engine
    facts = [
        " ".join(filter(None, [engine, identity.version])),
        describe_weights(backend),
        identity.digest and f"digest {identity.digest[:12]}",
        identity.revision and f"revision {identity.revision[:12]}",
        identity.speculation and f"speculation {identity.speculation}",
        identity.slots and counted(identity.slots, "slot"),
        backend.replicas > 1 and counted(backend.replicas, "replica"),
        not backend.stream and "not streamed",
        backend.client == "openai" and "through the openai SDK",
        backend.startup_s and f"starts in {figure(backend.startup_s)} s",
    ]
    yield "; ".join(str(fact) for fact in facts if fact) + "."
    if tokens := backend.prompt_tokens:
        yield (
            f"Prompt tokens: mean {tokens.mean:,.0f}, median {tokens.median:,.0f}, "
            f"range {tokens.min:,} to {tokens.max:,}."
        )
    if backend.race_cost is not None:
        left_out = backend.race_requests_uncounted
        yield f"This race's tokens cost {figure(backend.race_cost)}" + (
            f", besides {counted(left_out, 'request')} that had no counts." if left_out else "."
        )
    if backend.rate_search:
        tried = ", ".join(f"{step.arrival_rate:g}" for step in backend.rate_search)
        yield f"The search tried {tried} requests/s: {backend.search_stopped_by}."
    elif backend.search:
        highest = backend.search[-1].concurrency
        yield f"The search for levels ended at {highest}: {backend.search_stopped_by}."


def _about_run(run: RunSummary) -> str:
    host = run.host
    machine = [host.system, counted(host.cpus or 0, "CPU"), *host.gpus]
    if host.gpu_driver:
        machine.append(f"driver {host.gpu_driver}, CUDA {host.cuda}")
    workers = f", {counted(run.workers, 'worker')}" if run.workers > 1 else ""
    return sentence(
        f"{run.method} method, cache {run.cache}, {counted(run.repeats, 'repeat')}, "
        f"{counted(run.warmup, 'warm-up')}{workers}. Measured on {run.created[:10]} by evalkit "
        f"{run.evalkit}, from {', '.join(machine)}"
    )
