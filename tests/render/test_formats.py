"""Each format shows the same figures, and keeps users' and models' text as text."""

import csv
import io
import os
import shutil
import xml.etree.ElementTree as ET

import pytest
from playwright.sync_api import sync_playwright

import evalkit
from evalkit.render.export import as_text
from evalkit.verbs.race.report import report_document
from tests.support.helpers import SCHEMA, labelled, number_of, tool

MARKUP = "=1+1 </script><img src=x onerror=alert(1)> \x1b[31m[bold red]|`*_[a](b)\u202e"


@pytest.fixture
def markup_runs(harness):
    choices = {"label": {"enum": [MARKUP, "positive"]}}
    panel = harness.panel(
        6, text="item {} " + MARKUP, schema=SCHEMA | {"properties": SCHEMA["properties"] | choices}
    )

    def answering(label):
        return harness.mock(
            lambda c: c.answer(labelled(label, MARKUP + "\ud800") if number_of(c) else MARKUP)
        )

    both = {MARKUP: answering(MARKUP).url, "plain": answering("positive").url}
    swapped = dict(zip(both, reversed(both.values()), strict=True))
    return [
        harness.run(backends=b, panel=panel, repeats=2, concurrency=[1, 2]).path
        for b in (both, swapped)
    ]


@pytest.mark.parametrize("format", ["text", "md", "html", "json", "csv"])
def test_text_stays_text(markup_runs, cli, format):
    run = markup_runs[0]
    commands = [["report", run, "--min-valid", 0.5], ["report", run, "--responses"]]
    for command in commands + ([["gate", *markup_runs]] if format != "csv" else []):
        out = cli(*command, "--format", format).out
        assert "1+1" in out
        assert not {"\x1b", "\u202e"} & set(out)
        if format == "text":
            assert "[bold" in out
        elif format == "csv":
            assert not any(
                cell.startswith("=") for row in csv.reader(io.StringIO(out)) for cell in row
            )
        elif format != "json":
            assert "<img" not in out
            assert "</script" not in out
        if format == "md":
            assert "red]|" not in out
            assert "[a](b)" not in out


def test_the_page_draws_its_charts_offline_and_fits_a_phone(markup_runs, tmp_path):
    evalkit.make_report(markup_runs[0], min_valid=0.5).save(path := tmp_path / "page.html")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=tool("chromium"), chromium_sandbox=not as_root
        )
        page = browser.new_context(offline=True, viewport={"width": 360, "height": 740}).new_page()
        events, requests = [], []
        for name in ("console", "pageerror", "dialog"):
            page.on(name, lambda event: events.append(event))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.locator("details").evaluate_all("all => all.forEach(node => node.open = true)")
        charts = page.locator("figure svg:visible").all()
        assert len(charts) == 7
        for chart in charts:
            assert chart.bounding_box()["width"] > 250
            assert chart.locator(".role-mark :is(path, line)").count() > 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("img, script").count() == 0
        assert events == []
        assert requests == [path.as_uri()]
        browser.close()


def test_simulated_figures_say_so_wherever_they_show(harness, cli, tmp_path):
    run = harness.run(harness.simulator(), panel=harness.panel(2), concurrency=[1, 2]).path
    for command in (["report", run], ["report", run, "--responses"], ["gate", run, run]):
        for format in ("text", "md", "html"):
            assert "SIMULATED" in cli(*command, "--format", format).out
        assert '"simulated": true' in cli(*command, "--json").out
    assert (
        next(csv.DictReader(io.StringIO(cli("report", run, "--format", "csv").out)))["simulated"]
        == "True"
    )
    cli("report", run, "--charts", "charts")
    for svg in (tmp_path / "charts").glob("*.svg"):
        assert "SIMULATED" in "".join(ET.parse(svg).getroot().itertext())
        assert svg.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert len(list((tmp_path / "charts").iterdir())) == 10


def test_a_copied_run_gives_the_same_report_with_no_server_or_panel(harness, cli, tmp_path):
    panel = harness.panel()
    run = harness.run(harness.simulator(), panel=panel, repeats=2).path
    before = cli("report", run, "--json").json()
    copy = shutil.copytree(run, tmp_path / "elsewhere" / run.name)
    shutil.rmtree(run)
    shutil.rmtree(panel)
    assert cli("report", copy, "--json").json() == before


def test_what_was_not_measured_is_empty_in_the_csv(harness, cli):
    run = harness.run(harness.mock(), panel=harness.panel(2)).path
    (row,) = csv.DictReader(io.StringIO(cli("report", run, "--format", "csv").out))
    assert row["gpu_gib"] == ""
    assert row["valid_per_s_ci_low"] == ""
    assert row["cached_share"] == ""
    assert row["outcomes_valid"] == "2"
    assert row["outcomes_timeout"] == "0"


@pytest.mark.parametrize("width", [100, 60, 40])
def test_the_text_fits_its_width_with_every_figure_whole(harness, width):
    name = "a-backend-with-a-really-very-long-name-indeed"
    run = harness.run(backends={name: harness.simulator().backend}, repeats=2, concurrency=[1, 8])
    text = as_text(report_document(run.report()._analysis, brief=True), width=width)
    assert max(map(len, text.splitlines())) <= width
    assert "20.0 to 20.0" in text
    assert "…" not in text.partition("Items that flip")[0]
