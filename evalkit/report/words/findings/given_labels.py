"""Findings about the labels that were given."""

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.given_labels import LabelsDiffer, OneLabel, PanelTooSmall
from evalkit.report.words.comparison import items_needed
from evalkit.text import counted, one_line, percent, sentence

CODES = {
    "one_label": (
        "A model gives 90% of items or more the same label, unlike any reference labels.",
        "Read a few answers. The model may be too small for the task, or the rubric unclear.",
    ),
    "labels_differ": (
        "The recommended setup and the baseline give some items different labels.",
        "Read the items whose labels differ. --min-agreement limits how many may.",
    ),
    "panel_too_small": (
        "The panel is too small to show that the recommended setup is within the tolerance.",
        "Freeze a larger panel, and race the two again.",
    ),
}


def message(finding: Finding) -> str | None:
    """Return the message of a finding about labels, or None for any other finding."""
    match finding:
        case OneLabel(conditions=[condition]):
            label = one_line(finding.label, 80)
            return f"{condition.setup} gives {percent(finding.share)} of items the label {label}."
        case LabelsDiffer(conditions=[winner]):
            counts = ", ".join(f"{field} for {n:,}" for field, n in finding.different.items())
            items = counted(finding.items, "item")
            return f"{winner} differs from {finding.baseline} in {counts} of {items}."
        case PanelTooSmall(conditions=[winner], reference=reference, labels=labels):
            at_most = percent(labels.at_most or 0)
            size = f"{percent(labels.share or 0)}, and at most {at_most},"
            enough = sentence(f"{items_needed(labels)} would tell")
            return f"{winner} changes {size} of the labels of {reference}. {enough}"
    return None
