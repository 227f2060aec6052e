"""A race's report as a document: the recommendation, then the evidence, then what was run."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.decide.model import Forecast, Recommendation
from evalkit.analysis.findings.finding import by_urgency
from evalkit.analysis.model import (
    Analysis,
    BackendSummary,
    PairAgreement,
    RunSummary,
    SpeedComparison,
    describe_weights,
)
from evalkit.analysis.words import IN_YOUR_CURRENCY
from evalkit.report.changed_rows import race_keys
from evalkit.report.charts.chart import Chart
from evalkit.report.charts.race import frontier_charts, further_charts
from evalkit.report.confidence import confidence_sections
from evalkit.report.document import (
    SIMULATED,
    Block,
    Code,
    Document,
    Entry,
    Opening,
    Paragraph,
    Section,
)
from evalkit.report.findings import finding_sections
from evalkit.report.items import flip_sections
from evalkit.report.label_tables import label_sections
from evalkit.report.launch import launch_command
from evalkit.report.outcomes import outcome_sections
from evalkit.report.program import program
from evalkit.report.resources import resource_sections
from evalkit.report.setups import setup_sections
from evalkit.report.speed import speed_sections
from evalkit.report.views import Keys, decision_keys, fields_except, load_keys, settings_of, view
from evalkit.report.words import recommendation
from evalkit.report.words.opening import race_opening
from evalkit.store.queries import MASK
from evalkit.text import counted, figure, sentence


def report_document(report: Analysis, *, brief: bool) -> Document:
    """Build the document of a race or a study. `brief` keeps it to about one screen."""
    banners = [SIMULATED] if report.simulated else []
    if report.study:
        banners.append(f"PUBLISHED figures, not measured here. Credit: {report.study.credit}")
    subject = report.study.name if report.study else ", ".join(run.name for run in report.runs)
    opening = race_opening(report)
    sections = _brief_sections if brief else _full_sections
    return Document(
        title=f"evalkit report: {subject}",
        banners=banners,
        opening=opening,
        sections=list(sections(report, opening)),
        last_line="evalkit report --full gives the rest, and -o report.html adds charts."
        if brief
        else None,
    )


def _findings(report: Analysis, brief: bool) -> Iterator[Section]:
    """Return the sections of findings, with those on the recommended backend first."""
    choice = report.recommendation
    return finding_sections(report.findings, [choice.best.backend] if choice else None, brief=brief)


def _brief_sections(report: Analysis, opening: Opening) -> Iterator[Section]:
    yield from setup_sections(report, brief=True)
    yield from _findings(report, brief=True)
    yield from opening.detail_sections()
    yield from confidence_sections(report, brief=True)
    yield from launch_sections(report.decision)


def _full_sections(report: Analysis, opening: Opening) -> Iterator[Section]:
    yield from setup_sections(report, brief=False)
    yield from chart_section("At a glance", frontier_charts(report), folded=False)
    yield from _findings(report, brief=False)
    yield from opening.detail_sections()
    yield from confidence_sections(report, brief=False)
    yield from launch_sections(report.decision)
    yield from chart_section("Charts", further_charts(report), folded=len(report.setups) > 3)
    yield from speed_sections(report)
    yield from label_sections(report)
    yield from flip_sections(report)
    yield from outcome_sections(report)
    yield from resource_sections(report)
    yield Section("What was run", list(_what_was_run(report)))
    yield from program_sections(report.decision)


def chart_section(title: str, charts: Iterable[Chart], *, folded: bool) -> Iterator[Section]:
    """Yield an HTML-only section of charts, if there are any."""
    if blocks := list(charts):
        yield Section(title, blocks, folded, html_only=True)


def program_sections(decision: Decision | None) -> Iterator[Section]:
    """Yield the section with a program that sends the chosen request, if one was measured."""
    if decision and decision.request:
        yield Section("The request to send", [Code(program(decision.request))], html_only=True)


def launch_sections(decision: Decision | None) -> Iterator[Section]:
    """Yield the section with the chosen server's command, if evalkit started it."""
    if not decision or not decision.launched:
        return
    command = launch_command(decision.launched, decision.condition.load)
    blocks: list[Block] = [Code(command)]
    if MASK in command or ":?}" in command:
        hint = "A run keeps no secret: set each ${NAME:?}, and fill in each ***."
        blocks.append(Paragraph(hint, aside=True))
    yield Section("To start its server, from the race file's folder", blocks)


def _what_was_run(report: Analysis) -> Iterator[Block]:
    """Yield entries that describe the study, the panel, each backend and each run."""
    if study := report.study:
        yield Entry("Study", [f"Hardware: {study.hardware}", " ".join(study.protocol.split())])
    if panel := report.panel:
        lines = [f"{counted(panel.items, 'item')}, digest {panel.digest[:12]}."]
        yield Entry(f"Panel {panel.name}", lines + ([panel.credit] if panel.credit else []))
    for backend in report.backends:
        yield Entry(backend.name, list(_describe_backend(backend)))
    for run in report.runs:
        yield Entry(f"Run {run.name}", [_describe_run(run)])


def _describe_backend(backend: BackendSummary) -> Iterator[str]:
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
    if backend.timed_on_copies:
        yield "It caches items, so its speed was timed on copies of them that start with a marker."
    if tokens := backend.prompt_tokens:
        yield (
            f"Prompt tokens: mean {tokens.mean:,.0f}, median {tokens.median:,.0f}, "
            f"range {tokens.min:,} to {tokens.max:,}."
        )
    if backend.race_cost is not None:
        left_out = backend.race_requests_uncounted
        yield f"This race's tokens cost {figure(backend.race_cost)} {IN_YOUR_CURRENCY}" + (
            f", besides {counted(left_out, 'request')} that had no counts." if left_out else "."
        )
    if backend.rate_search:
        tried = ", ".join(f"{step.arrival_rate:g}" for step in backend.rate_search)
        yield f"The search tried {tried} requests/s: {backend.search_stopped_by}."
    elif backend.search:
        highest = backend.search[-1].concurrency
        yield f"The search ended at concurrency {highest}: {backend.search_stopped_by}."


def _describe_run(run: RunSummary) -> str:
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


def report_json(report: Analysis) -> Any:
    """Return a race or a study as the data that `--json` prints."""
    settings = settings_of(report.backends)
    keys = fields_except(report, "setups", "spent") | fields_except(report.spent)
    keys |= {
        "recommendation": report.recommendation and _recommendation_keys(report.recommendation),
        "findings": by_urgency(report.findings),
        "flips": list(map(race_keys, report.flips)),
        "scaling": [view(s.setup, settings) | fields_except(s, "setup") for s in report.scaling],
        "comparisons": [
            _pair_keys(c) | {"concurrency": c.a.concurrency} for c in report.comparisons
        ],
        "agreement": [
            _pair_keys(pair) | load_keys(pair.a, "a_") | load_keys(pair.b, "b_")
            for pair in report.agreement
        ],
    }
    return view(keys, settings)


def _pair_keys(pair: SpeedComparison | PairAgreement) -> Keys:
    names = {"a": pair.a.backend, "b": pair.b.backend}
    return fields_except(pair) | names | {"a_variant": pair.a.variant, "b_variant": pair.b.variant}


def _recommendation_keys(choice: Recommendation) -> Keys:
    second = choice.runner_up
    alone = choice.single_user
    queue = [
        key for key in Forecast.__struct_fields__ if key not in ("unlike_the_panel", "pass_rates")
    ]
    return {
        **decision_keys(choice.decision),
        "reason": recommendation.reason(choice),
        "ruled_out": [
            {
                "condition": judged.condition,
                "reason": judged.why_not,
                "items_needed": judged.labels and judged.labels.rows_needed,
            }
            for judged in choice.ruled_out
        ],
        "runner_up": second
        and second.behind
        and {
            "condition": second.condition,
            "ratio": second.behind.value,
            "ratio_ci": second.behind.interval,
            "verdict": second.behind.verdict,
        },
        "single_user": alone
        and {"condition": alone.condition, "reason": recommendation.rate(alone)},
        "caveats": list(recommendation.caveats(choice)),
        **{f"queue_{key}": getattr(choice.forecast, key, None) for key in queue},
    }
