"""Reports under a limit on memory, which the chart library may not fit."""

import subprocess
import sys

import pytest

import evalkit
from evalkit.render import charts
from tests.support.stored import right

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")


@pytest.fixture
def run(fake_runs):
    return fake_runs.run(right, concurrency=[1, 2])


def report_in_6_gb(*arguments):
    command = [sys.executable, "-m", "evalkit", "report", *arguments]
    limited = ["sh", "-c", 'ulimit -v 6000000 && exec "$@"', "sh", *command]
    return subprocess.run(limited, capture_output=True, text=True, check=False)


def test_the_page_is_written_and_says_why_it_has_no_charts(run, tmp_path):
    assert report_in_6_gb(run, "-o", tmp_path / "x.html").returncode == 0
    page = (tmp_path / "x.html").read_text()
    assert "<table" in page
    assert "<svg" in page or "no charts, because" in page


def test_chart_files_are_written_or_refused_in_one_line(run, tmp_path):
    done = report_in_6_gb(run, "--charts", tmp_path / "charts")
    if not (tmp_path / "charts").exists():
        assert done.returncode == 4
        assert "ulimit -v 6000000" in done.stderr
        assert done.stderr.count("\n") == 1


def test_charts_are_drawn_under_a_limit_that_they_fit(run, monkeypatch):
    monkeypatch.setattr(charts, "_memory_limit", lambda: "ulimit -v 900000000")
    assert "<svg" in evalkit.make_report(run).render("html")
