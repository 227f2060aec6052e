"""Render a gate's result as a document and as JSON, with the sentences that explain its checks."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from evalkit.analysis.answers import ChangedRow
from evalkit.analysis.compare import WORST_FIRST, Comparison, worst_verdict
from evalkit.analysis.finding import by_urgency
from evalkit.analysis.fixed_sample import fewest_rows
from evalkit.analysis.statistics import group_by_key
from evalkit.analysis.words import (
    EXAMPLE_QUEUE,
    IN_THE_SOURCES_MIX,
    join_loads,
    lost_labels,
    noise_allowed_for,
    not_checked,
)
from evalkit.render.document import (
    GATE_TONES,
    RECORDED,
    SIMULATED,
    Bullets,
    Document,
    Entry,
    Opening,
    Point,
    Section,
    TableColumn,
    TextColumn,
    Tone,
    condition_columns,
    number,
    points,
    share,
    span,
    verdict_table,
    with_notes,
)
from evalkit.render.json import Keys, fields_except, load_keys, noise_keys, view
from evalkit.render.sections import (
    BRIEF_ITEM_CHARS,
    finding_sections,
    gate_keys,
    item_blocks,
    reference_label_points,
    spelled_out,
    varying_section,
)
from evalkit.text import counted, duration, figure, listed, one_line, percent, sentence
from evalkit.verbs.gate.result import (
    Check,
    Difference,
    Gate,
    Pair,
    Rules,
    SpeedCheck,
    ValidityCheck,
)

WITHOUT_LONG_ROWS = "These rates leave out your longest rows, which a tune times apart."
_REST_OF_A_DIGEST = re.compile(r"(?<=\b[0-9a-f]{12})[0-9a-f]{28,}")
_LABEL_VERDICTS = {
    "pass": "The same",
    "fail": "Changed",
    "inconclusive": "Undecided",
}
_HEADLINES = {
    "pass": "{new} gives the same labels as {old}",
    "fail": "Do not switch from {old} to {new}",
    "inconclusive": "It cannot tell whether {new} can replace {old}",
}


class _LabelCheck(NamedTuple):
    """The check of one field's labels in one pair of conditions."""

    pair: Pair
    field: str
    check: Comparison


def _label_checks(gate: Gate) -> list[_LabelCheck]:
    return [_LabelCheck(pair, *field) for pair in gate.pairs for field in pair.label_checks.items()]


def gate_reason(gate: Gate) -> str:
    """Explain a gate's verdict, by the first condition that has that verdict."""
    verdict = gate.verdict
    if verdict != "fail" and (doubt := _incomplete_reason(gate)):
        return doubt
    if verdict == "pass" and len(gate.pairs) > 1:
        return f"Every check passes in all {len(gate.pairs)} setups."
    first, *others = (pair for pair in gate.pairs if any(c.verdict == verdict for c in pair.checks))
    prefixes = {id(c): _field_prefix(first, field) for field, c in first.label_checks.items()}
    reasons = (
        prefixes.get(id(check), "") + check_reason(check, gate.rules)
        for check in first.checks
        if check.verdict == verdict
    )
    text = sentence(f"for {first.candidate}, {'; '.join(reasons)}")
    if others:
        text += f" The same goes for {counted(len(others), 'other setup')}."
    return text


def _incomplete_reason(gate: Gate) -> str | None:
    """Return a sentence on why the runs cannot be fully compared, if they cannot."""
    is_throttled = bool(gate.doubts) and gate.doubts[0].finding.code == "rate_limited"
    if gate.unmeasured and not is_throttled:
        return f"The candidate did not finish {', '.join(map(str, gate.unmeasured))}."
    return str(gate.doubts[0]) if gate.doubts else None


def gate_notes(gate: Gate) -> Iterator[str]:
    """Yield sentences on lost labels, and on what the gate did not or could not check."""
    for setup, conditions in groupby(gate.not_compared, lambda condition: condition.setup):
        loads = join_loads(str(condition.load) for condition in conditions)
        yield f"Not compared: {setup} at {loads}."
    field_checks = (check for pair in gate.pairs for check in pair.fields.values())
    if lost := dict.fromkeys(label.label for check in field_checks for label in check.lost_labels):
        yield f"Most items of these labels got another: {one_line(', '.join(lost), 300)}."
    checks = [pair.all_fields for pair in gate.pairs]
    if not gate.rules.exact:
        unchecked = dict.fromkeys(label for check in checks for label in check.unchecked_labels)
        failed = max((check.reference_failed - check.mended for check in checks), default=0)
        yield from not_checked(list(unchecked), failed, "the baseline")
    if gate.against == "panel":
        yield "The baseline is the panel's labels, so all variation in the candidate is change."
        return
    if mended := max((pair.all_fields.mended for pair in gate.pairs), default=0):
        yield f"Not counted as changed: {counted(mended, 'item')} that had no valid answer before."
    has_unmatched_noise = any(c.candidate_noise and c.reference_noise is None for c in checks)
    if gate.against == "tune" and has_unmatched_noise:
        yield (
            "The tune answered each row once, so labels that vary by themselves count as change. "
            "With a run as the baseline, they would not."
        )
    elif not gate.noise_known:
        yield "With one pass a side, how much labels vary by themselves is unknown."
    elif not gate.servers_restarted and gate.changes:
        yield (
            "Labels can also differ from one start of a server to the next. That counts as change, "
            "unless evalkit starts the server itself."
        )


def check_reason(check: Check, rules: Rules) -> str:
    """Return a clause that explains the verdict of a label, speed or validity check."""
    if isinstance(check, Comparison):
        return _label_check_reason(check, rules)
    if isinstance(check, SpeedCheck):
        return _speed_check_reason(check, rules)
    assert isinstance(check, ValidityCheck)
    moved = "fell" if check.verdict == "fail" else "went"
    return f"valid answers {moved} from {percent(check.baseline)} to {percent(check.candidate)}"


def _label_check_reason(check: Comparison, rules: Rules) -> str:
    """Return clauses on the size of a change, where it is estimated, and on its verdict."""
    if check.unweighted_share is None or rules.exact:
        return _label_verdict_reason(check, rules)
    return f"{_change_size(check)}; {_label_verdict_reason(check, rules)}"


def _change_size(check: Comparison) -> str:
    """Return a clause on the share of labels that changed, with its upper bound."""
    size = f"{percent(check.unweighted_share or 0)} of labels changed"
    in_source = check.share
    if in_source is not None and percent(in_source) != percent(check.unweighted_share or 0):
        size += f", or about {percent(in_source)} {IN_THE_SOURCES_MIX}"
    size += f" (at most {percent(check.at_most or 0)})"
    if noise := check.reference_noise:
        size += f", where {percent(check.disagreement or 0)} differ in all and {percent(noise)} "
        size += "vary between the baseline's own passes"
    return size


def _label_verdict_reason(check: Comparison, rules: Rules) -> str:
    """Return a clause on why a label check passed, failed or was inconclusive."""
    if check.unweighted_share is None:
        return "no item has a valid answer in the baseline"
    if rules.exact:
        rule = "--exact" if rules.tolerance else "a tolerance of 0"
        return f"{counted(len(check.differing), 'item')} flipped, and {rule} allows none"
    if check.lost_labels:
        return lost_labels(check.lost_labels)
    tolerance = f"the tolerance of {percent(rules.tolerance)}"
    if check.verdict == "pass":
        return f"with 95% confidence, the change is under {tolerance}"
    if check.verdict == "inconclusive":
        advice = _what_would_settle(check, rules)
        return f"the change could be chance, and could be over {tolerance}; {advice}"
    if check.p_value is None:
        return f"with 95% confidence, the change is over {tolerance}"
    if check.beyond_chance == "noise":
        return "the candidate disagrees with itself more often, and not by chance"
    return f"the change is real, and is not shown to be under {tolerance}: {_odds(check.p_value)}"


def _odds(p_value: float) -> str:
    """Express a p-value as "1 time in N", with N at most 1,000."""
    times = min(int(1 / p_value), 1000) if p_value else 1000
    if times == 1000:
        return "chance alone would give it under 1 time in 1,000"
    return f"chance alone would give it 1 time in {times}"


def _what_would_settle(check: Comparison, rules: Rules) -> str:
    """Say how many more items or repeats an inconclusive label check needs."""
    needed = fewest_rows(rules.tolerance)
    worth = check.effective_rows or 0
    if check.rows < needed:
        return f"to pass, the gate needs {needed} items with valid answers, not {check.rows}"
    if worth < needed:
        return (
            f"to pass, the gate needs {needed} random rows of your file, and this panel's mix is "
            f"worth {int(worth)}; freeze one with --sampling proportional"
        )
    if check.repeats < 3:
        return "two runs of 3 repeats each would tell chance from change"
    return f"a larger panel ({max(2 * check.rows, 200):,} items) or more repeats would settle it"


def _speed_check_reason(check: SpeedCheck, rules: Rules) -> str:
    """Return a clause on the ratio of the rates and its limit, or on why there is none."""
    if not check.comparable:
        return (
            "the rates cannot be compared: they are for different rows, or one is over wall time "
            "(from failures, or the batch method)"
        )
    if check.ratio is None:
        return "the baseline has no valid answers to compare the speed with"
    spread = span(check.ratio_ci) or "no interval"
    clause = (
        f"the rate is {figure(check.ratio)} times the baseline's ({spread}), "
        f"and the limit is {figure(1 - (rules.max_slowdown or 0))}"
    )
    if check.verdict == "inconclusive":
        clause += "; more repeats would settle it"
    return clause


def _opening(gate: Gate) -> Opening:
    """Build the opening of a gate's report."""
    advice = _HEADLINES[gate.verdict].format(old=gate.baseline_name, new=gate.candidate_name)
    tone = GATE_TONES[gate.verdict]
    next_step = [*why_undecided(gate)]
    if gains := gate.accuracy_gains:
        how = (
            "for the better"
            if all(gain.beyond_chance for gain in gains)
            else "maybe for the better"
        )
        advice = f"The labels of {gate.candidate_name} have changed, {how}"
        tone = "unsure"
        next_step.append(
            f"To accept them, take {gate.candidate_name} as your baseline from now on."
        )
    if gate.verdict == "pass" and (gate.findings or gate.not_compared):
        tone = "unsure"
    next_topic = "Incomplete" if gate.doubts or gate.unmeasured else "Next"
    differs = [f"{differences_in_brief(gate.differences)}."] if gate.differences else []
    return Opening(
        f"Gate: {gate.verdict}. {advice}",
        tone,
        points(
            ("Labels", [*label_sentences(gate)]),
            ("Accuracy", [*_accuracy_sentences(gate)]),
            ("Speed", [*_speed_sentences(gate)]),
            ("What differs", differs),
            (next_topic, next_step),
        ),
        points(
            ("Statistics", [*statistics_sentences(gate)]),
            ("Tested on", [*_tested_on(gate)]),
            ("Notes", [*gate_notes(gate)]),
        ),
    )


def _worst_label_check(gate: Gate) -> _LabelCheck:
    """Return the label check with the worst verdict and, among those, the largest change."""
    return min(
        _label_checks(gate),
        key=lambda row: (WORST_FIRST.index(row.check.verdict), -(row.check.unweighted_share or 0)),
    )


def _condition_prefix(gate: Gate, pair: Pair) -> str:
    """Return a prefix that names the pair's condition, if the gate has several."""
    return f"for {pair.candidate}, " if len(gate.pairs) > 1 else ""


def _field_prefix(pair: Pair, field: str) -> str:
    """Return a prefix that names a field, if the pair has several."""
    return f"in {field}, " if len(pair.fields) > 1 else ""


def label_sentences(gate: Gate, other_label: str = "a different label") -> Iterator[str]:
    """Yield whether the labels changed, on how many items, and any fall in validity."""
    if not gate.pairs:
        return
    pair, _, check = _worst_label_check(gate)
    yield _changed_items_sentence(gate, check, other_label)
    widest = max((pair.all_fields for pair in gate.pairs), key=lambda c: c.at_most or 0)
    if check.lost_labels:
        yield sentence(_condition_prefix(gate, pair) + lost_labels(check.lost_labels))
    elif widest.at_most is not None and not gate.rules.exact:
        bound = percent(widest.at_most)
        if check.verdict == "pass":
            estimate = f"at most {bound} would differ"
        else:
            estimate = f"up to {bound} could differ"
        if widest.reference_noise:
            estimate += " beyond those that vary by themselves"
        yield f"In a long queue, {estimate}, and the tolerance is {percent(gate.rules.tolerance)}."
        yield from noise_allowed_for(widest)
    if fallen := next((pair for pair in gate.pairs if pair.validity.verdict == "fail"), None):
        yield sentence(_condition_prefix(gate, fallen) + check_reason(fallen.validity, gate.rules))


def _changed_items_sentence(gate: Gate, worst: Comparison, other_label: str) -> str:
    """Give the verdict of the worst label check, and the number of items that changed."""
    verdict = _LABEL_VERDICTS[worst.verdict]
    if worst.verdict == "pass" and (gate.doubts or gate.unmeasured):
        verdict = _LABEL_VERDICTS["inconclusive"]
    items = counted(gate.items, "item")
    if gate.changed:
        anywhere = " in at least one setup" if len(gate.pairs) > 1 else ""
        return f"{verdict}: {len(gate.changed):,} of {items} got {other_label}{anywhere}."
    if worst.verdict == "fail":
        return f"{verdict}: the labels of some of the {items} now vary from one pass to the next."
    if worst.verdict == "inconclusive" and worst.unweighted_share == 0:
        return f"Undecided: all {items} got the same label, but that is too few to be sure."
    return f"{verdict}: none of {items} got {other_label}."


def _accuracy_sentences(gate: Gate) -> Iterator[str]:
    """Yield the largest fall in accuracy, or else the smallest rise, if it was measured."""
    rows = [(pair, *field) for pair in gate.pairs for field in pair.accuracy.items()]
    if not rows:
        return
    pair, field, change = min(rows, key=lambda row: row[2].candidate - row[2].baseline)
    was = percent(change.baseline)
    now = percent(change.candidate)
    where = _condition_prefix(gate, pair) + _field_prefix(pair, field)
    if was == now:
        yield sentence(f"{where}{now} are right, as before")
        return
    moved = "fell" if change.candidate < change.baseline else "rose"
    clause = f"{where}it {moved} from {was} to {now}"
    if not change.beyond_chance:
        clause += ", which could be chance"
    yield sentence(clause)


def why_undecided(gate: Gate) -> Iterator[str]:
    """Yield what keeps an inconclusive gate from a verdict, and what would settle it."""
    if doubt := _incomplete_reason(gate):
        yield doubt
    elif gate.verdict == "inconclusive":
        check = _worst_label_check(gate).check
        if check.verdict != "inconclusive":
            yield "The labels pass, but the speed is not shown to be within --max-slowdown."
        elif gate.against == "tune" and gate.candidate_items > gate.items:
            yield (
                f"The tune has this setup's labels for only {gate.items:,} of the run's "
                f"{gate.candidate_items:,} items. Take {gate.candidate_name} as your baseline "
                "from now on: give its folder to `run --use` and to `gate`, in place of the tune's."
            )
        elif check.unweighted_share is not None:
            yield sentence(_what_would_settle(check, gate.rules))
        else:
            yield sentence(_label_verdict_reason(check, gate.rules))


def statistics_sentences(gate: Gate) -> Iterator[str]:
    """Yield the estimate, the bound and the test behind the worst check of labels."""
    if not gate.pairs:
        return
    pair, field, check = _worst_label_check(gate)
    if check.unweighted_share is not None and not gate.rules.exact:
        yield sentence(
            _condition_prefix(gate, pair) + _field_prefix(pair, field) + _change_size(check)
        )
    if check.verdict != "inconclusive":
        yield sentence(_label_verdict_reason(check, gate.rules))
    steady = len({change.id for change in gate.changes if change.is_steady})
    if varying := len(gate.changed) - steady:
        yield (
            f"Of the {len(gate.changed):,} changed items, {steady:,} changed every time, and "
            f"{varying:,} also vary from pass to pass."
        )


def _speed_sentences(gate: Gate) -> Iterator[str]:
    """Yield the time of a queue before and after, and the worst speed check if there is one."""
    if timed := [(pair, pair.rates) for pair in gate.pairs if pair.rates and min(pair.rates)]:
        pair, (before, after) = max(timed, key=lambda row: row[1][0])
        now, was = (duration(EXAMPLE_QUEUE / rate) for rate in (after, before))
        where = _condition_prefix(gate, pair)
        yield sentence(
            f"{where}{EXAMPLE_QUEUE:,} such items take {now}, against {was} before "
            f"({figure(after)} and {figure(before)} a second)"
        )
        if gate.without_long_rows:
            yield WITHOUT_LONG_ROWS
    if judged := [(pair, pair.speed) for pair in gate.pairs if pair.speed]:
        pair, check = min(
            judged, key=lambda row: (WORST_FIRST.index(row[1].verdict), row[1].ratio or 0)
        )
        if check.verdict == "pass":
            yield "That is within --max-slowdown."
        else:
            yield sentence(_condition_prefix(gate, pair) + check_reason(check, gate.rules))
    elif timed:
        yield "Speed is checked only with --max-slowdown."


def _tested_on(gate: Gate) -> Iterator[str]:
    """Yield sentences on what was compared."""
    yield f"{counted(gate.items, 'item')}, in {counted(len(gate.pairs), 'setup')}."
    if gate.pairs:
        before, after = (_times(passes) for passes in gate.pairs[0].passes)
        sent = f"Each item was sent {after} in {gate.candidate_name}"
        if gate.against != "panel":
            sent += f", and {before} in {gate.baseline_name}"
        yield f"{sent}. Each sending is one pass."


def _times(number: int) -> str:
    return "once" if number == 1 else f"{number:,} times"


def differences_in_brief(changes: Sequence[Difference]) -> str:
    """List the first differences, naming each backend once and cutting digests short."""
    # A llama.cpp server names its model after its file.
    files = {(change.of, change.values) for change in changes if change.key == "model"}
    shown = [c for c in changes if c.key != "source" or (c.of, c.values) not in files]
    texts = [str(change) for change in shown[:1]]
    texts += [str(change).removeprefix(f"{before.of}: ") for before, change in pairwise(shown)]
    return _REST_OF_A_DIGEST.sub("", listed(texts))


def change_sections(gate: Gate, *, brief: bool) -> Iterator[Section]:
    """Yield a gate's sections on the items whose labels changed."""
    steady_first = sorted(gate.changes, key=lambda change: not change.is_steady)
    by_item = group_by_key((change.id, change) for change in steady_first)
    entries = [
        (changes[0].is_steady, _change_entry(changes, gate, brief)) for changes in by_item.values()
    ]
    if brief:
        if entries:
            shown = item_blocks([entry for _, entry in entries], brief=True)
            yield Section(f"Changed items ({len(entries):,})", shown)
        return
    if steady := [entry for is_steady, entry in entries if is_steady]:
        yield Section(f"Changed items ({len(steady):,})", item_blocks(steady), folded=False)
    yield from varying_section([entry for is_steady, entry in entries if not is_steady])


def _change_entry(changes: list[ChangedRow], gate: Gate, brief: bool) -> Entry:
    """Return one item's entry, with each field as in the first condition that changed it."""
    fields = {change.field: change for change in reversed(changes)}
    has_fields = any(len(pair.fields) > 1 for pair in gate.pairs)
    points = list[Point]()
    for change in reversed(fields.values()):
        if has_fields:
            points.append(Point("Field", change.field))
        points += reference_label_points(change.reference_label)
        sides = zip(("Before", "After"), change.columns, change.usual_labels, strict=True)
        for topic, column, usual in sides:
            labels = spelled_out(column.rows[change.id])
            text = labels[0]
            if len(set(labels)) > 1:
                text = f"{', '.join(labels)} (pass by pass)"
            if not brief and (rationale := change.rationale(column, usual)):
                text += f": “{rationale}”"
            points.append(Point(topic, text))
    first = changes[0]
    conditions = len({change.candidate for change in changes})
    title = f"Item {first.id}"
    if len(gate.pairs) > 1:
        title += f", in {first.candidate}"
        if conditions > 1:
            title += f" and {counted(conditions - 1, 'other setup')}"
    quote = first.text
    if brief and quote:
        quote = one_line(quote, BRIEF_ITEM_CHARS)
    return Entry(title, quote=quote, points=points)


def banners_of(gates: Sequence[Gate]) -> list[str]:
    """Return the banners that say which of some gates' answers are simulated or recorded."""
    banners = [SIMULATED] if any(gate.simulated for gate in gates) else []
    if names := list(dict.fromkeys(name for gate in gates for name in gate.recorded)):
        banners.append(RECORDED.format(listed(names)))
    return banners


def gate_document(gate: Gate, *, brief: bool) -> Document:
    """Build the report of a gate's result; with `brief`, one that fits a screen."""
    opening = _opening(gate)
    return Document(
        title=f"evalkit gate: {gate.candidate_name} against {gate.baseline_name}",
        banners=banners_of([gate]),
        opening=opening,
        sections=[
            *finding_sections(gate.findings, brief=brief),
            *gate_sections(gate, brief),
            *opening.detail_sections(),
        ],
    )


def gate_sections(gate: Gate, brief: bool) -> Iterator[Section]:
    """Yield a gate's table of conditions, its changed items and how the runs differ."""
    if gate.pairs:
        yield _checks_section(gate)
    yield from change_sections(gate, brief=brief)
    if gate.against in ("race", "tune") and not brief:
        differences = list(map(str, gate.differences))
        shown = differences or ["Nothing that the servers or the tasks report."]
        yield Section("What differs between the runs", [Bullets(shown)])


def _before_and_after(before: float | None, after: float | None) -> str | None:
    """Format two shares with an arrow between them, or return None if both are unknown."""
    sides = [share(before), share(after)]
    if not any(sides):
        return None
    return " → ".join(side or "unknown" for side in sides)


def _checks_section(gate: Gate) -> Section:
    """Return the table of label, validity and speed checks for each pair of conditions."""
    rows = _label_checks(gate)
    is_weighted = any(
        share(r.check.share) not in (None, share(r.check.unweighted_share)) for r in rows
    )
    naming = condition_columns(lambda r: r.pair.candidate)
    columns: list[TableColumn] = [
        TextColumn("field", lambda r: r.field if len(rows) > len(gate.pairs) else None),
        ("changed", lambda r: share(r.check.unweighted_share)),
        ("at most", lambda r: share(r.check.at_most)),
        ("weighted", lambda r: share(r.check.share) if is_weighted else None),
        ("raw", lambda r: share(r.check.disagreement) if r.check.reference_noise else None),
        ("varying", lambda r: _before_and_after(r.check.reference_noise, r.check.candidate_noise)),
        ("valid", lambda r: _before_and_after(r.pair.validity.baseline, r.pair.validity.candidate)),
        ("speed ratio", lambda r: r.pair.speed and number(r.pair.speed.ratio)),
    ]
    shown = verdict_table(rows, naming, _row_verdict, columns)
    notes = {
        "valid": "Arrows go from the earlier run to the later.",
        "at most": "At most is the 95% upper bound on changed labels.",
        "raw": "Raw is the share that differs before any allowance for varying labels.",
        "varying": "Varying labels differ when a run repeats itself. The earlier run's own "
        "variation is subtracted from the change, unless the labels' shares shift.",
        "weighted": "Weighted is the change in your file's own mix of labels.",
    }
    return Section("Checks", with_notes(shown, notes), folded=False)


def _row_verdict(row: _LabelCheck) -> tuple[str, Tone]:
    """Return a row's worst verdict, naming the check if it is not that of the labels."""
    checks: dict[str, Check | None] = {
        "": row.check,
        " (validity)": row.pair.validity,
        " (speed)": row.pair.speed,
    }
    verdict = worst_verdict([check.verdict for check in checks.values() if check])
    name = next(name for name, check in checks.items() if check and check.verdict == verdict)
    return verdict + name, GATE_TONES[verdict]


def gate_json(result: Gate) -> Any:
    """Return a gate as the data that `--json` prints."""
    keys = {
        "verdict": result.verdict,
        "reason": gate_reason(result),
        **fields_except(
            result,
            "settings",
            "against",
            "candidate_items",
            "backends",
            "without_long_rows",
            "doubts",
            "not_compared",
            "noise_known",
            "servers_restarted",
        ),
        "changes": list(map(gate_keys, result.changes)),
        "pairs": [_pair_keys(pair, result.rules) for pair in result.pairs],
        "unmeasured": [str(condition) for condition in result.unmeasured],
        "differences": [str(difference) for difference in result.differences],
        "notes": list(gate_notes(result)),
        "findings": by_urgency(result.findings),
    }
    return view(keys, result.settings)


def _pair_keys(pair: Pair, rules: Rules) -> Keys:
    """Return the JSON keys of one pair of conditions, with each of its checks."""

    def check_keys(check: Check) -> Keys:
        keys = {"verdict": check.verdict, "reason": check_reason(check, rules)}
        if not isinstance(check, Comparison):
            return keys | fields_except(check, "comparable")
        return keys | {
            "items": check.rows,
            "effect": check.unweighted_share,
            "upper_bound": check.at_most,
            "effect_in_source": check.share if check.is_weighted else None,
            "effective_rows": check.effective_rows,
            **noise_keys(check),
            "candidate_noise": check.candidate_noise,
            "p_value": check.p_value,
            "noisier_p_value": check.noisier_p_value,
            "baseline_failed": check.reference_failed,
            "mended": check.mended,
            "lost_labels": check.lost_labels,
            "unchecked_labels": check.unchecked_labels,
        }

    return {
        "baseline": pair.baseline.backend,
        "candidate": pair.candidate.backend,
        **load_keys(pair.candidate),
        "variant": pair.candidate.variant,
        "fields": {name: check_keys(check) for name, check in pair.fields.items()},
        "any_field": pair.any_field and check_keys(pair.any_field),
        "validity": check_keys(pair.validity),
        "speed": pair.speed and check_keys(pair.speed),
        "accuracy": pair.accuracy,
    }
