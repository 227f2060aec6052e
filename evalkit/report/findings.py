"""Findings as sections, grouped by code, with those that affect the result first."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from evalkit.analysis.findings.finding import Finding, by_urgency, explanation
from evalkit.report.document import Block, Bullets, Code, Entry, Paragraph, Point, Section
from evalkit.text import counted, listed, one_line

_ABOUT_ALL = ("incomplete_run", "start_failed", "unusable", "variant_skipped", "failures")
_IN_THE_OPENING = ("simulated", "labels_differ", "too_close", "panel_too_small")
_BRIEF_KINDS = 4
_BRIEF_CHARS = 240
_BRIEF_LOG_LINES = 6
_MOST_OF_A_KIND = 12


def finding_sections(
    findings: Sequence[Finding], backends: Collection[str] | None = None, *, brief: bool
) -> Iterator[Section]:
    """Yield the sections of findings. In brief, only the relevant ones are shown.

    `backends` are those that the result depends on; by default, all.
    """
    # The banner already says that a run is simulated.
    shown = [finding for finding in by_urgency(findings) if finding.code != "simulated"]
    relevant = [finding for finding in shown if _is_relevant(finding, backends)]
    others = [finding for finding in shown if not _is_relevant(finding, backends)]
    if brief and relevant:
        yield Section("Findings", list(_in_brief(_by_kind(relevant))))
    if not brief and relevant:
        yield Section("Findings", [_entry(kind) for kind in _by_kind(relevant)], folded=False)
    if not brief and others:
        yield Section(
            "Other findings" if relevant else "Findings",
            [_entry(kind) for kind in _by_kind(others)],
        )


def _is_relevant(finding: Finding, backends: Collection[str] | None) -> bool:
    """Return whether a finding affects the result, and is not already in the opening."""
    if backends is None:
        return True
    named = {finding.backend, *(condition.backend for condition in finding.conditions)}
    is_about_them = finding.backend is None or not named.isdisjoint(backends)
    return finding.code not in _IN_THE_OPENING and (is_about_them or finding.code in _ABOUT_ALL)


def _by_kind(findings: list[Finding]) -> list[list[Finding]]:
    """Group consecutive findings that have the same code."""
    return [list(group) for _, group in groupby(findings, lambda finding: finding.code)]


def _message(finding: Finding) -> str:
    """Return a finding's message, prefixed with its backend unless it names it."""
    is_named = not finding.backend or finding.backend in finding.message.replace(",", "").split()
    return finding.message if is_named else f"{finding.backend}: {finding.message}"


def _in_brief(kinds: list[list[Finding]]) -> Iterator[Block]:
    """Yield a short bullet for each of the first kinds of finding, then the codes of the rest."""
    for first, *others in kinds[:_BRIEF_KINDS]:
        message = one_line(_message(first))
        is_shown_whole = first.code in ("unusable", "start_failed", "no_recommendation")
        if not is_shown_whole:
            message = textwrap.shorten(message, _BRIEF_CHARS, placeholder=" …")
        names = [
            other.backend for other in others if other.backend and other.backend != first.backend
        ]
        also = f" Also for {listed(list(dict.fromkeys(names)))}." if names else ""
        yield Bullets([f"{message}{also} {first.remedy} [{first.code}]"])
        if first.detail:
            yield Code("\n".join(first.detail.splitlines()[-_BRIEF_LOG_LINES:]))
    if more := [kind[0].code for kind in kinds[_BRIEF_KINDS:]]:
        yield Paragraph(f"And {counted(len(more), 'more kind')}: {', '.join(more)}.", aside=True)


def _entry(kind: list[Finding]) -> Entry:
    """Return one entry for the findings of one code: its meaning, messages and remedy."""
    code = kind[0].code
    shown = kind[:_MOST_OF_A_KIND]
    meaning, _ = explanation(code)
    lines = [_message(finding) for finding in shown]
    if more := len(kind) - len(shown):
        lines.append(f"And {more:,} more; the JSON has them all.")
    return Entry(
        f"{meaning} [{code}]",
        lines,
        points=[Point("Remedy", " ".join(dict.fromkeys(finding.remedy for finding in kind)))],
        code="\n\n".join(finding.detail for finding in shown if finding.detail) or None,
    )
