"""Findings about the labels that were given."""

from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.labels import LabelsDiffer, OneLabel, PanelTooSmall
from evalkit.text import counted, one_line, percent

CODES = {
    "one_label": (
        "A model gives 90% of items or more the same label, which the references do not.",
        "Read a few answers. The model may be too small for the task, or the rubric unclear.",
    ),
    "labels_differ": (
        "The recommended condition gives some items another label than the baseline does.",
        "Read the items whose labels differ. --min-agreement holds it to the baseline's labels.",
    ),
    "panel_too_small": (
        "The panel cannot tell whether the recommended condition keeps within the tolerance.",
        "Freeze a larger panel, and race the two again.",
    ),
}


def message(finding: Finding) -> str | None:
    match finding:
        case OneLabel(conditions=[condition]):
            label = one_line(finding.label, 80)
            return f"{condition.setup} labels {percent(finding.share)} of items {label}."
        case LabelsDiffer(conditions=[winner]):
            counts = ", ".join(f"{field} for {n:,}" for field, n in finding.different.items())
            items = counted(finding.items, "item")
            return f"{winner} differs from {finding.baseline} in {counts} of {items}."
        case PanelTooSmall(conditions=[winner], items_needed=needed):
            lost = (
                "loses {} in accuracy" if finding.measure == "accuracy" else "changes {} of labels"
            )
            size = f"{percent(max(finding.loss, 0))}, and at most {percent(finding.at_most)},"
            enough = (
                f"About {needed:,} items would tell."
                if needed
                else "That is at the tolerance itself."
            )
            return f"{winner} {lost.format(size)} against {finding.against}. {enough}"
    return None
