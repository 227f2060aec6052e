"""A race's report as a document and as JSON.

It puts the opening, the tables and the charts in order, and has the sections on setups, failures,
resources and what was run.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.analysis.decision import (
    Analysis,
    BackendSummary,
    Decision,
    Forecast,
    InvalidAnswer,
    PairAgreement,
    RacedSetup,
    Recommendation,
    RunSummary,
    SpeedComparison,
    describe_weights,
)
from evalkit.analysis.figures import Figures
from evalkit.analysis.finding import by_urgency
from evalkit.analysis.remedies import remedy_of
from evalkit.analysis.words import IN_YOUR_CURRENCY
from evalkit.render.charts import Chart
from evalkit.render.document import (
    CONDITION,
    RECORDED,
    SIMULATED,
    WORKLOAD,
    Block,
    Code,
    Document,
    Entry,
    Opening,
    Paragraph,
    Point,
    Section,
    TableColumn,
    TextColumn,
    Tone,
    condition_columns,
    count,
    first_entries,
    number,
    share,
    span,
    table,
    verdict_table,
    with_notes,
)
from evalkit.render.json import Keys, decision_keys, fields_except, load_keys, view
from evalkit.render.program import launch_command, program
from evalkit.render.sections import (
    finding_sections,
    flip_sections,
    race_keys,
    shapes_explained,
    wrong_sections,
)
from evalkit.store.secrets import MASK
from evalkit.task.answers import OUTCOMES
from evalkit.text import counted, figure, listed, sentence
from evalkit.verbs.race.charts import frontier_charts, further_charts
from evalkit.verbs.race.opening import caveat_sentences, race_opening, why_recommended
from evalkit.verbs.race.tables import (
    confidence_sections,
    label_sections,
    labels_section,
    pass_count_sections,
    recommended,
    speed_comparison_sections,
    speed_section,
    without,
)

_MAX_EXAMPLES_SHOWN = 40
_SPEED_VERDICTS = {  # by how the winner compares with the setup
    "faster": "slower",
    "slower": "faster",
    "tie": "as fast",
    "inconclusive": "may be as fast",
}


_TOKEN_COLUMNS: list[TableColumn] = [
    ("prompt tokens/s", lambda c: number(c.prompt_tokens_per_s)),
    ("output tokens/s", lambda c: number(c.output_tokens_per_s)),
    ("output tokens", lambda c: count(c.output_tokens)),
]


def report_document(report: Analysis, *, brief: bool) -> Document:
    """Build the document of a race or a study. `brief` keeps it to about one screen."""
    opening = race_opening(report)
    return titled_document(report, opening, _sections(report, opening, brief), brief=brief)


def titled_document(
    report: Analysis, opening: Opening, sections: Iterable[Section], *, brief: bool
) -> Document:
    """Put an opening and its sections under a report's title and banners."""
    banners = [SIMULATED] if report.simulated else []
    subject = ", ".join(run.name for run in report.runs)
    if report.study:
        banners.append(f"PUBLISHED figures, not measured here. Credit: {report.study.credit}")
        subject = report.study.name
    elif names := [backend.name for backend in report.backends if backend.recording]:
        banners.append(RECORDED.format(listed(names)))
    last_line = None
    if brief:
        last_line = "evalkit report --full gives the rest, and -o report.html adds charts."
    return Document(
        title=f"evalkit report: {subject}",
        banners=banners,
        opening=opening,
        sections=list(sections),
        last_line=last_line,
    )


def _sections(report: Analysis, opening: Opening, brief: bool) -> Iterator[Section]:
    """Yield the sections under the opening. Findings on the recommended backend come first."""
    yield from _setup_sections(report, brief=brief)
    if brief and report.recorded:
        yield labels_section(report, brief=True)
        yield from pass_count_sections(report)
    if not brief:
        yield from chart_section("At a glance", frontier_charts(report), folded=False)
    best = recommended(report)
    yield from finding_sections(report.findings, [best.backend] if best else None, brief=brief)
    yield from opening.detail_sections()
    yield from confidence_sections(report, brief=brief)
    yield from launch_sections(report.decision)
    if brief:
        return
    yield from chart_section("Charts", further_charts(report), folded=len(report.setups) > 3)
    if report.timed:
        yield speed_section(report)
    yield from speed_comparison_sections(report)
    yield from label_sections(report)
    for wrong in report.wrong:
        title = f"Wrong items of {wrong.condition.setup}"
        yield from wrong_sections(title, "Item", wrong.items, brief=False)
    yield from flip_sections(report)
    yield from closing_sections(report, _TOKEN_COLUMNS)
    yield from program_sections(report.decision)


def closing_sections(report: Analysis, token_columns: list[TableColumn]) -> Iterator[Section]:
    """Yield the sections on failures, tokens, resources and what was run."""
    yield from failure_sections(report)
    yield from _resource_sections(report, token_columns)
    yield Section("What was run", list(_what_was_run(report)))


def _setup_sections(report: Analysis, *, brief: bool) -> Iterator[Section]:
    """Yield the table of setups. In brief, a single setup is shown at all its loads."""
    if len({judged.condition.setup for judged in report.setups}) > 1:
        yield _best_load_section(report, brief)
    elif report.setups and brief:
        yield speed_section(report, brief=True)


def _best_load_section(report: Analysis, brief: bool) -> Section:
    """Return the table of each setup at its best load, with a verdict on each."""
    best = recommended(report)

    def verdict(judged: RacedSetup) -> tuple[str, Tone]:
        is_baseline = judged.condition == report.baseline
        if judged.violations and is_baseline:
            return f"baseline; {judged.violations[0].verdict}", "bad"
        if judged.violations:
            return judged.violations[0].verdict, "bad"
        if judged.figures is best and report.decision and report.decision.is_provisional:
            return "not yet confirmed", "unsure"
        if judged.figures is best:
            return "use this", "good"
        if is_baseline:
            return "baseline", "plain"
        if judged.behind and judged.behind.interval:
            return _SPEED_VERDICTS[judged.behind.verdict], "plain"
        return "", "plain"

    columns: list[TableColumn] = [
        ("items/s", lambda s: number(s.valid_per_s)),
        ("95% interval", lambda s: span(s.valid_per_s_ci)),
        ("speed-up", lambda s: number(s.speedup)),
        ("on time", lambda s: share(s.figures.on_time_share)),
        ("p95, s", lambda s: number(s.figures.latency_p95_s)),
        ("same labels", lambda s: s.figures.agreement and share(s.figures.agreement.share)),
        ("accuracy", lambda s: share(s.figures.accuracy)),
        ("valid", lambda s: share(s.figures.valid_share)),
        ("cost/1,000", lambda s: number(s.cost_per_1000)),
    ]
    if brief:
        columns = without(columns, "95% interval", "valid")
    if report.under_arrivals:
        columns = without(columns, "items/s", "95% interval")
    elif brief:
        columns = without(columns, "p95, s")
    naming = condition_columns(lambda judged: judged.condition, () if brief else report.setups)
    chosen = next((judged for judged in report.setups if judged.figures is best), None)
    notes = {
        "speed-up": "Speed-up is over the baseline.",
        "same labels": "Same labels are the baseline's.",
        "accuracy": "Accuracy is by the panel's reference labels.",
        "p95, s": "95% of answers came within p95.",
        "valid": "Valid answers are well-formed, right or not.",
    }
    shapes = shapes_explained(judged.condition for judged in report.setups)
    blocks = with_notes(
        verdict_table(report.setups, naming, verdict, columns, chosen), notes, shapes
    )
    load = "arrival rate" if report.under_arrivals else "concurrency"
    return Section(f"Each setup at its best {load}", blocks, folded=False)


def failure_sections(report: Analysis) -> Iterator[Section]:
    """Yield the section on failures, if there were any."""
    if report.examples:
        rows = table(
            report.conditions,
            [WORKLOAD, *CONDITION],
            [TextColumn("outcomes", _describe_outcome_counts)],
        )
        examples = first_entries(
            [_example_entry(example) for example in report.examples], _MAX_EXAMPLES_SHOWN
        )
        yield Section("Failures by cause", [*examples, rows])


def _describe_outcome_counts(condition: Figures) -> str:
    outcomes = condition.outcomes or {}
    order = ("answered", *reversed(OUTCOMES))
    return ", ".join(f"{outcomes[name]:,} {name}" for name in order if name in outcomes)


def _example_entry(example: InvalidAnswer) -> Entry:
    points = [
        Point("Cause", example.cause),
        Point("Remedy", remedy_of(example.outcome, example.cause)),
    ]
    return Entry(
        f"{example.outcome} from {example.condition.backend}, {counted(example.count, 'time')}",
        [f"For example, item {example.id} with {example.condition}."],
        quote=example.excerpt or None,
        points=[point for point in points if point.text],
    )


def _resource_sections(report: Analysis, token_columns: list[TableColumn]) -> Iterator[Section]:
    """Yield the tables of tokens and resources, where anything was measured."""
    tokens: list[TableColumn] = [
        *token_columns,
        ("per answer", lambda c: number(c.mean_output_tokens)),
        ("cached", lambda c: share(c.cached_share)),
        ("drafts accepted", lambda c: share(c.draft_acceptance)),
    ]
    resources: list[TableColumn] = [
        ("GPU GiB", lambda c: number(c.gpu_gib)),
        TextColumn("used by", lambda c: c.gpu_memory_of),
        ("GPU busy", lambda c: share(c.gpu_busy)),
        ("GPU watts", lambda c: number(c.gpu_watts)),
        ("items/Wh", lambda c: number(getattr(c, "valid_per_wh", None))),
        ("server GiB", lambda c: number(c.server_gib)),
        ("waiting", lambda c: number(c.server_waiting)),
        ("KV cache", lambda c: share(c.kv_cache_peak)),
        ("preempted", lambda c: count(c.preemptions)),
        ("server cores", lambda c: number(c.server_cpu_cores)),
    ]
    for title, columns in (("Tokens", tokens), ("Resources", resources)):
        if shown := [c for c in report.conditions if any(read(c) for _, read in columns)]:
            rows = table(shown, [WORKLOAD, *CONDITION], columns)
            yield Section(title, [rows])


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
        if study.data:
            yield Entry("Its items and answers", [study.data])
    if panel := report.panel:
        lines = [f"{counted(panel.items, 'item')}, digest {panel.digest[:12]}."]
        if panel.credit:
            lines.append(panel.credit)
        yield Entry(f"Panel {panel.name}", lines)
    for backend in report.backends:
        yield Entry(backend.name, list(_describe_backend(backend)))
    for run in report.runs if report.timed else ():
        yield Entry(f"Run {run.name}", [_describe_run(run)])


def _describe_backend(backend: BackendSummary) -> Iterator[str]:
    """Yield lines on a backend's engine and model, its prompts, its cost and its search."""
    if recording := backend.recording:
        kind = "Replies" if recording.has_replies else "Labels"
        yield f"{kind} from {recording.source}, in {counted(len(recording.runs), 'run')}."
        return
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
        cost = f"This race's tokens cost {figure(backend.race_cost)} {IN_YOUR_CURRENCY}"
        if left_out := backend.race_requests_uncounted:
            cost += f", besides {counted(left_out, 'request')} that had no counts"
        yield f"{cost}."
    if backend.rate_search:
        tried = ", ".join(f"{step.arrival_rate:g}" for step in backend.rate_search)
        yield f"The search tried {tried} requests/s: {backend.search_stopped_by}."
    elif backend.search:
        highest = backend.search[-1].concurrency
        yield f"The search ended at concurrency {highest}: {backend.search_stopped_by}."


def _describe_run(run: RunSummary) -> str:
    """Say how, when and on which machine a run was measured."""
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
    settings = report.settings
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
    """Return the JSON keys of a pair of conditions, each named by its backend and variant."""
    names = {"a": pair.a.backend, "b": pair.b.backend}
    return fields_except(pair) | names | {"a_variant": pair.a.variant, "b_variant": pair.b.variant}


def _recommendation_keys(choice: Recommendation) -> Keys:
    """Return the JSON keys of a recommendation: its decision, its rivals and its forecast."""
    second = choice.runner_up
    alone = choice.single_user
    queue = [
        key for key in Forecast.__struct_fields__ if key not in ("unlike_the_panel", "pass_rates")
    ]
    return {
        **decision_keys(choice.decision),
        "reason": why_recommended(choice),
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
        "single_user": alone and {"condition": alone.condition, "reason": alone.rate_with_unit},
        "caveats": list(caveat_sentences(choice)),
        **{f"queue_{key}": getattr(choice.forecast, key, None) for key in queue},
    }
