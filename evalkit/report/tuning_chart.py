"""Every setup that a tune tried, by speed against labels kept."""

from typing import get_args

import altair as alt

from evalkit.analysis.tuning.evidence import Fault
from evalkit.analysis.tuning.result import Tuning
from evalkit.report.charts import Chart, finished
from evalkit.text import one_line

_COLOURS = {"chosen": "#009e73", "baseline": "#555555", "rejected": "#d55e00", "other": "#0072b2"}


def tuning_charts(result: Tuning) -> list[Chart]:
    decision, aim = result.decision, result.facts.aim
    rows = []
    for one in decision.tried:
        kind = "rejected" if one.standing in get_args(Fault) else "other"
        kind = (
            "baseline" if one is decision.baseline else "chosen" if one is decision.winner else kind
        )
        if one.changed is not None and one.valid_per_s:
            name = one_line(str(one.condition.setup), 40)
            rows.append(
                {"name": name, "rate": one.valid_per_s, "kept": 1 - one.changed, "kind": kind}
            )
    if not rows:
        return []
    kinds = [kind for kind in _COLOURS if any(row["kind"] == kind for row in rows)]
    lowest = min(*(float(str(row["kept"])) for row in rows), 1 - 2 * aim.tolerance)
    base = alt.Chart({"values": rows}, width=560, height=320).encode(
        x=alt.X(
            "kept:Q",
            title=f"{aim.keep} kept",
            axis=alt.Axis(format="%"),
            scale=alt.Scale(domain=[lowest - 0.02, 1.01], nice=False),
        ),
        y=alt.Y(
            "rate:Q", title="rows a second", scale=alt.Scale(type="log", padding=16, nice=False)
        ),
    )
    points = base.mark_point(filled=True, size=90, opacity=1).encode(
        color=alt.Color(
            "kind:N", scale=alt.Scale(domain=kinds, range=[_COLOURS[one] for one in kinds])
        ),
        shape=alt.Shape("kind:N", scale=alt.Scale(domain=kinds)),
    )
    names = base.mark_text(align="right", dx=-9, fontSize=10).encode(text="name:N")
    limit = (
        alt.Chart({"values": [{"kept": 1 - aim.tolerance}]})
        .mark_rule(strokeDash=[4, 4], color="#999")
        .encode(x="kept:Q")
    )
    title = f"Speed against {aim.keep} kept; the line is the tolerance"
    return [
        Chart(
            "tune",
            title,
            finished(limit + points + names, title, "SIMULATED" if result.simulated else None),
        )
    ]
