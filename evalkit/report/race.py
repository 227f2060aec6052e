"""A report as a document: the answer first, then the evidence, then what was run."""

from collections.abc import Iterator

from evalkit.analysis.findings.likeness import describe_weights
from evalkit.analysis.model import Analysis, BackendSummary, Recommendation, RunSummary
from evalkit.report.document import SIMULATED, Block, Code, Document, Entry, Section, span
from evalkit.report.labels import label_sections
from evalkit.report.tables import figure_sections
from evalkit.text import counted, figure, percent, sentence

_RULED_OUT_SHOWN = 3
_RUNNER_UP = {
    "faster": "is shown to be slower",
    "slower": "is shown to be faster",
    "tie": "ties with it",
    "inconclusive": "cannot be told apart from it",
}


def report_document(report: Analysis, *, brief: bool) -> Document:
    choice = report.recommendation
    banners = [SIMULATED] if report.simulated else []
    if report.study:
        banners.append(f"PUBLISHED figures, not measured here. Credit: {report.study.credit}")
    subject = report.study.name if report.study else ", ".join(run.name for run in report.runs)
    sections = [*figure_sections(report), *label_sections(report, brief=brief)]
    sections.append(Section("What was run", list(_what_was_run(report))))
    if choice and choice.request:
        sections.append(Section("The request to send", [Code(choice.request["python"])], ("html",)))
    return Document(
        title=f"evalkit report: {subject}",
        headline=_headline(report),
        tone="good" if choice else "unsure",
        banners=banners,
        lead=list(_lead(choice, report)) if choice else [],
        findings=report.findings,
        sections=sections,
    )


def _headline(report: Analysis) -> str:
    if not (choice := report.recommendation):
        return "No recommendation"
    if report.kind == "decode":
        best = choice.condition
        return f"Fastest decoding: {best.backend} at {counted(best.concurrency, 'user')}"
    return f"Use {choice.condition}"


def _lead(choice: Recommendation, report: Analysis) -> Iterator[str]:
    yield choice.reason
    for faster in choice.ruled_out[:_RULED_OUT_SHOWN]:
        yield f"Faster, but ruled out: {faster.condition} ({faster.reason})."
    if more := choice.ruled_out[_RULED_OUT_SHOWN:]:
        yield f"The limits rule out {counted(len(more), 'more faster condition')}."
    if second := choice.runner_up:
        verdict = _RUNNER_UP[second.verdict]
        if second.ratio and not second.ratio_ci:
            verdict = f"gives {percent(1 / second.ratio)} of that rate, with no interval to test it"
        yield f"The runner-up, {second.condition}, {verdict}."
    if choice.single_user and choice.condition.concurrency > 1 and report.kind == "classification":
        alone = choice.single_user
        yield f"The fastest for a single user is {alone.condition.backend}, at {alone.reason}."
    if choice.queue_hours is not None:
        yield _forecast(choice)
    yield from choice.caveats


def _forecast(choice: Recommendation) -> str:
    def with_interval(value: str, interval: str | None) -> str:
        return f"{value} (95% interval {interval})" if interval else value

    hours = with_interval(f"{figure(choice.queue_hours or 0)} hours", span(choice.queue_hours_ci))
    text = f"A queue of {counted(choice.queue_items or 0, 'item')} takes {hours}"
    if choice.queue_cost is not None:
        text += f" and costs {with_interval(figure(choice.queue_cost), span(choice.queue_cost_ci))}"
    return text + (", weighted to the source's mix." if choice.queue_weighted else ".")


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
        backend.startup_s and f"starts in {figure(backend.startup_s)} s",
    ]
    yield "; ".join(str(fact) for fact in facts if fact) + "."
    if tokens := backend.prompt_tokens:
        yield (
            f"Prompt tokens: mean {tokens.mean:,.0f}, median {tokens.median:,.0f}, "
            f"range {tokens.min:,} to {tokens.max:,}."
        )
    if backend.search:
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
