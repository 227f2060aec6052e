"""A report's charts. Each carries its own legend and origin, so that it can travel alone."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import altair as alt
import vl_convert

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.model import Analysis
from evalkit.report.words.names import short_name
from evalkit.task.answers import OUTCOMES
from evalkit.text import one_line

# Okabe and Ito's colours, which stay apart for colour-blind readers; shapes do it in grey print.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c564b"]
_OUTCOME_COLOURS = [
    "#222222",
    "#555555",
    "#8c564b",
    "#d55e00",
    "#cc79a7",
    "#7b4fb0",
    "#e69f00",
    "#bbbbbb",
]
_OUTCOME_COLOURS += ["#56b4e9", "#0072b2", "#009e73"]
_FONT = "Liberation Sans, Arial, sans-serif"
_WIDTH, _HEIGHT = 330, 220


class Chart(NamedTuple):
    name: str
    title: str
    spec: dict[str, Any]

    def svg(self) -> str:
        return vl_convert.vegalite_to_svg(self.spec, allowed_base_urls=[])

    def png(self) -> bytes:
        return vl_convert.vegalite_to_png(self.spec, scale=3, allowed_base_urls=[])


def charts_of(report: Analysis) -> list[Chart]:
    origin = "SIMULATED" if report.simulated else "Published figures" if report.published else None
    return [
        Chart(name, title, finished(chart, title, origin))
        for name, title, chart in _drawn(report)
        if chart is not None
    ]


def _drawn(report: Analysis) -> Iterator[tuple[str, str, Any]]:
    backends = list(dict.fromkeys(_series(one) for one in report.conditions))
    if report.kind == "decode":
        workloads = list(dict.fromkeys(one.workload for one in report.conditions))
        for number, workload in enumerate(workloads, 1):
            own = [one for one in report.conditions if one.workload == workload]
            for name, title, field in (
                ("decode", "Total decode tokens/s", "decode_tokens_per_s_total"),
                ("ttft", "Median time to first token, s", "ttft_p50_s"),
                ("end-to-end", "End-to-end output tokens/s", "output_tokens_per_s"),
            ):
                title = f"{title}: {one_line(workload)}" if workload else title
                yield f"{name}-{number}", title, _against_load(own, field, backends, "users")
        return
    load = "arrivals a second" if report.under_arrivals else "concurrency"
    for name, title, field in (
        ("on-time", "Share on time", "on_time_share"),
        ("throughput", "Valid classifications per second", "valid_per_s"),
        ("latency", "Median latency, s", "latency_p50_s"),
        ("ttft", "Median time to first token, s", "ttft_p50_s"),
    ):
        yield name, title, _against_load(report.conditions, field, backends, load)
    yield "trade-off", "Throughput against p95 latency", _trade_off(report, backends)
    yield "outcomes", "Outcomes", _outcomes(report)
    yield "agreement", "Items with the baseline's label", _agreement(report, backends)


def _series(figures: Figures) -> str:
    return one_line(str(figures.condition.setup))


def finished(chart: Any, title: str, origin: str | None) -> dict[str, Any]:
    spec: dict[str, Any] = (
        chart.properties(
            title=alt.Title(title, subtitle=origin or "", anchor="start", frame="bounds")
        )
        .configure(font=_FONT)
        .configure_view(stroke=None)
        .configure_title(fontSize=14, subtitleColor="#a4400a", subtitleFontSize=12)
        .configure_axis(gridColor="#e8e8e8", labelFontSize=11, titleFontWeight="normal")
        .configure_legend(
            orient="bottom",
            title=None,
            columns=3,
            labelFontSize=12,
            labelLimit=120,
            symbolOpacity=1,
        )
        .to_dict(validate=False)
    )
    return spec


def _data(rows: list[dict[str, Any]]) -> Any:
    return alt.Chart({"values": rows}, width=_WIDTH, height=_HEIGHT)


def _by_backend(backends: list[str]) -> dict[str, Any]:
    return {
        "color": alt.Color("backend:N", scale=alt.Scale(domain=backends, range=_COLOURS)),
        "shape": alt.Shape("backend:N", scale=alt.Scale(domain=backends)),
    }


def _against_load(conditions: Sequence[Figures], field: str, backends: list[str], load: str) -> Any:
    rows: list[dict[str, Any]] = []
    for one in conditions:
        if (value := getattr(one, field)) is not None:
            low, high = getattr(one, f"{field}_ci") or (None, None)
            row = {"backend": _series(one), "c": one.condition.load.size}
            rows.append(row | {"value": value, "low": low, "high": high})
    if not rows:
        return None
    levels = sorted({row["c"] for row in rows})
    scale = alt.Scale(type="log", base=2, padding=14, nice=False)
    base = _data(rows).encode(
        x=alt.X("c:Q", scale=scale, axis=alt.Axis(values=levels, format="~g"), title=load),
        color=_by_backend(backends)["color"],
    )
    # Two passes can give an interval so wide that it would flatten everything else.
    top = max(min(row["high"] or 0, 2 * row["value"]) or row["value"] for row in rows) or 1
    y = alt.Y("value:Q", title=None, scale=alt.Scale(domain=[0, top * 1.03], clamp=True))
    return (
        base.mark_line().encode(y=y)
        + base.mark_rule(strokeWidth=5, opacity=0.3).encode(y="low:Q", y2="high:Q")
        + base.mark_point(filled=True, size=70, opacity=1).encode(y=y, **_by_backend(backends))
    )


def _trade_off(report: Analysis, backends: list[str]) -> Any:
    rows = [
        {
            "backend": _series(c),
            "c": c.condition.load.size,
            "rate": c.rate,
            "p95": c.latency_p95_s,
        }
        for c in report.classified
        if c.latency_p95_s is not None
    ]
    if not rows:
        return None
    base = _data(rows).encode(
        x=alt.X("p95:Q", title="p95 latency, s (numbers are loads)", scale=alt.Scale(zero=True)),
        y=alt.Y("rate:Q", title="valid/s"),
        color=_by_backend(backends)["color"],
    )
    return (
        base.mark_line(opacity=0.4).encode(order="c:Q")
        + base.mark_point(filled=True, size=70, opacity=1).encode(**_by_backend(backends))
        + base.mark_text(dx=9, dy=-6, fontSize=10).encode(text="c:Q")
    )


def _label(figures: Figures) -> str:
    return one_line(short_name(figures.condition))


def _bars(rows: list[dict[str, Any]], title: str) -> Any:
    names = list(dict.fromkeys(row["condition"] for row in rows))
    axis = alt.Axis(format="%", tickCount=5)
    return (
        alt.Chart({"values": rows}, width=_WIDTH - 50, height=max(18 * len(names), 60))
        .mark_bar()
        .encode(
            x=alt.X("share:Q", title=title, axis=axis, scale=alt.Scale(domain=[0, 1])),
            y=alt.Y("condition:N", title=None, sort=names, axis=alt.Axis(labelLimit=130)),
        )
    )


def _outcomes(report: Analysis) -> Any:
    rows = [
        {"condition": _label(one), "outcome": outcome, "share": count / one.attempted}
        for one in report.classified
        for outcome, count in (one.outcomes or {"valid": one.valid or 0}).items()
        if one.attempted
    ]
    if not rows:
        return None
    seen = {row["outcome"] for row in rows}
    colours = {k: v for k, v in zip(OUTCOMES, _OUTCOME_COLOURS, strict=True) if k in seen}
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    return _bars(rows, "share of requests").encode(
        color=alt.Color("outcome:N", scale=scale), order=alt.Order("outcome:N", sort="descending")
    )


def _agreement(report: Analysis, backends: list[str]) -> Any:
    rows = [
        {"condition": _label(one), "backend": _series(one), "share": one.agreement.share}
        for one in report.classified
        if one.agreement
    ]
    if not rows:
        return None
    colour = _by_backend(backends)["color"].legend(None)
    return _bars(rows, "share of items").encode(color=colour)
