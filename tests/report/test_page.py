"""The page in a real browser: offline, on a phone, in the dark and in print."""

import os
from itertools import combinations

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import evalkit
from tests.support.crowd import crowd
from tests.support.helpers import tool
from tests.support.stored import FakeRuns

NAME = "vllm-qwen3.6-27b-fp8-with-mtp-speculation-and-flash-attention-{}"
BOXES = """all => all.map(node => {
    const box = node.getBoundingClientRect();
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
    assert page.evaluate("document.documentElement.scrollHeight") < 5000
    page.get_by_role("link", name="Speed at every load").click()
    section = page.locator("details", has_text="Speed at every load")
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


def test_a_table_of_eight_long_labels_prints_whole(page, fake_runs, tmp_path):
    labels = [f"card_payment_not_recognised_{n}" for n in range(8)]
    rows = pd.DataFrame({"text": [f"item {n}" for n in range(8)], "label": labels})
    panel = evalkit.freeze(rows, tmp_path / "eight", text="text", label="label", size="all")
    run = fake_runs.run(lambda asked: asked.reference, panel=panel)
    other = page.context.new_page()
    other.set_viewport_size({"width": 688, "height": 800})
    other.emulate_media(media="print")
    other.set_content(evalkit.make_report(run).render("html"))
    headings = other.locator("th[scope=col]", has_text="card_payment").evaluate_all(BOXES)
    assert len(headings) == 8
    assert max(box[2] for box in headings) <= 688
