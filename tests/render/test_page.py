"""The page in a real browser: offline, on a phone, in the dark and in print."""

import os
from itertools import combinations, product
from math import dist

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import evalkit
from tests.support.crowd import crowd
from tests.support.helpers import tool
from tests.support.stored import FakeRuns, answer

NAME = "vllm-qwen3.6-27b-fp8-with-mtp-speculation-and-flash-attention-{}"
BOXES = """all => all.map(node => {
    const box = node.getBoundingClientRect();
    return [box.left, box.top, box.right, box.bottom];
})"""
RANGES = """all => all.map(node => {
    const range = document.createRange();
    range.selectNodeContents(node);
    const box = range.getBoundingClientRect();
    return [box.left, box.top, box.right, box.bottom];
})"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    fake_runs = FakeRuns(folder := tmp_path_factory.mktemp("page"))
    run = fake_runs.run(
        backends=crowd(50, NAME), panel=fake_runs.panel(40), repeats=2, concurrency=[1, 8]
    )
    evalkit.make_report(run).save(path := folder / "page.html")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=tool("chromium"), chromium_sandbox=not as_root
        )
        page = browser.new_context(offline=True).new_page()
        page.goto(path.as_uri())
        yield page
        browser.close()


def shown_at(page, width, **media):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(**{"media": "screen", "color_scheme": "light"} | media)
    page.reload()


@pytest.mark.parametrize(("width", "version"), [(1280, "wide"), (390, "narrow")])
def test_each_of_fifty_setups_can_be_told_apart_and_read_off(page, width, version):
    shown_at(page, width)
    names = page.locator(f".{version} .mark-text.role-mark text")
    assert sorted(map(int, ",".join(names.all_text_contents()).split(","))) == [*range(1, 51)]
    for a, b in combinations(names.evaluate_all(BOXES), 2):
        assert min(a[2], b[2]) - max(a[0], b[0]) < 1 or min(a[3], b[3]) - max(a[1], b[1]) < 1
    figures = page.locator(f".{version} .mark-symbol.role-mark title").all_text_contents()
    assert {title.split(" at ")[0] for title in figures} == {NAME.format(n + 1) for n in range(50)}
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_contents_open_a_folded_section_whose_table_keeps_its_names_in_view(page):
    shown_at(page, 390)
    page.get_by_role("link", name="Speed at every concurrency").click()
    section = page.locator("details", has_text="Speed at every concurrency")
    (scroll := section.locator(".scroll")).evaluate("node => node.scrollTo(999, 999)")
    frame, heading = scroll.bounding_box(), section.locator("thead th").last.bounding_box()
    name = section.locator("tbody th").nth(20)
    assert heading["y"] == pytest.approx(frame["y"], abs=1)
    assert name.bounding_box()["x"] == pytest.approx(frame["x"], abs=1)
    assert name.bounding_box()["width"] < frame["width"] / 2
    assert "concurrency" in name.inner_text()


def test_the_dark_theme_reaches_the_charts(page):
    shown_at(page, 1280, color_scheme="dark")
    ink = page.evaluate("getComputedStyle(document.body).color")
    assert ink == "rgb(230, 234, 240)"
    text = page.locator(".wide .mark-text.role-mark text").first
    assert text.evaluate("node => getComputedStyle(node).fill") == ink


def test_it_prints_whole(page):
    shown_at(page, 688, media="print")  # A4, less the margins
    tables = page.locator("table")
    assert tables.evaluate_all("all => all.every(node => node.checkVisibility())")
    assert max(box[2] for box in tables.evaluate_all(BOXES)) <= 688


def test_the_confusions_of_eight_long_labels_print_whole(page, fake_runs, tmp_path):
    labels = [f"card_payment_not_recognised_{n}" for n in range(8)]
    rows = pd.DataFrame({"text": [f"item {n}" for n in range(8)], "label": labels})
    panel = evalkit.freeze(rows, tmp_path / "eight", text="text", label="label", size="all")
    run = fake_runs.run(lambda asked: labels[labels.index(asked.reference) - 1], panel=panel)
    other = opened(page, evalkit.make_report(run).render("html"), 688, media="print")
    cells = other.locator("th, td", has_text="card_payment").evaluate_all(BOXES)
    assert len(cells) >= 16
    assert max(box[2] for box in cells) <= 688


def opened(page, html, width, **media):
    other = page.context.new_page()
    other.set_viewport_size({"width": width, "height": 800})
    other.emulate_media(**media)
    other.set_content(html)
    return other


def test_a_line_leads_from_each_name_to_its_point(page):
    shown_at(page, 1280)
    chart = page.locator(".wide").first
    lines = chart.locator(".mark-rule.role-mark line").evaluate_all(BOXES)
    points = chart.locator(".mark-symbol.role-mark path").evaluate_all(BOXES)
    centres = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in points]
    assert len(lines) == chart.locator(".mark-text.role-mark text").count()
    for left, top, right, bottom in lines:
        assert dist((left, top), (right, bottom)) > 5
        corners = product((left, right), (top, bottom))
        assert min(dist(*pair) for pair in product(corners, centres)) < 4


def test_on_a_phone_every_verdict_and_figure_of_the_deciding_table_is_on_the_screen(page):
    shown_at(page, 390)
    assert max(box[2] for box in page.locator(".deciding td").evaluate_all(BOXES)) <= 390
    assert page.locator(".deciding .bad .verdict").count() >= 8
    assert page.locator(".deciding .chosen").count() == 1


def test_a_long_label_is_not_broken_and_a_short_deciding_table_is_not_split(
    page, fake_runs, tmp_path
):
    labels = ["card_payment_not_recognised", "balance_not_updated_after_transfer"]
    rows = pd.DataFrame({"text": ["item 0", "item 1"], "label": labels})
    panel = evalkit.freeze(rows, tmp_path / "two", text="text", label="label", size="all")
    run = fake_runs.run(lambda _: labels[0], lambda _: labels[1], panel=panel)
    other = opened(page, evalkit.make_report(run).render("html"), 688, media="print")
    heights = [
        box[3] - box[1] for box in other.locator("dt", has_text="_not_").evaluate_all(RANGES)
    ]
    assert len(heights) == 4 and max(heights) < 22
    assert other.locator(".deciding").evaluate("n => getComputedStyle(n).breakInside") == "avoid"


def test_a_cut_interval_has_an_arrowhead_and_a_log_axis_says_so(page, fake_runs):
    def unsteady(asked):
        return answer(asked.reference, seconds=0.01 * 4**asked.round)

    run = fake_runs.run(lambda _: answer(seconds=2), unsteady, repeats=2)
    other = opened(page, evalkit.make_report(run).render("html"), 1280)
    figure = other.locator("figure", has_text="best speed")
    assert figure.locator(".mark-symbol.role-mark path").count() == 1
    assert other.locator(".wide").get_by_text("items a second (log scale)").count() == 1
