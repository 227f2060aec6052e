"""A job finds its own concurrency. The clock is virtual, so the times are exact."""

import random
from contextlib import nullcontext

import pytest

import evalkit
from evalkit import clock
from tests.support.limited import Limited, TokenBucket


def labelled(harness, label_jobs, script, rows, **settings):
    """The summary of a job with no concurrency, and its rows a second."""
    random.seed(0)
    server, began = harness.mock(script), clock.now()
    summary = label_jobs.label(server, rows, concurrency=None, **settings).to_dict()
    assert summary["outcomes"] == {"valid": rows}
    return summary, rows / (clock.now() - began)


@pytest.mark.parametrize(("slots", "seconds"), [(1, 0.25), (4, 0.5), (6, 0.5), (32, 1)])
def test_it_reaches_the_servers_rate_and_settles_near_its_slots(
    harness, label_jobs, slots, seconds
):
    rows = round(120 * slots / seconds)
    summary, rate = labelled(harness, label_jobs, Limited(slots, seconds), rows)
    assert rate > 0.92 * slots / seconds
    assert slots <= summary["concurrency"] < 2.5 * slots
    assert label_jobs.is_right(rows)


def test_it_follows_a_capacity_that_halves(harness, label_jobs):
    script = Limited(16, 1)
    script.after_each = lambda: setattr(script, "slots", 16 if script.answered < 600 else 8)
    assert labelled(harness, label_jobs, script, 1200)[0]["concurrency"] == 8


def test_it_follows_a_capacity_that_grows(harness, label_jobs):
    script = Limited(2, 1)
    script.after_each = lambda: setattr(script, "slots", 2 if script.answered < 120 else 16)
    assert labelled(harness, label_jobs, script, 2000)[0]["concurrency"] == 16


def test_it_leaves_one_request_at_a_time_where_two_gain_nothing_and_eight_do(harness, label_jobs):
    script = Limited(1, 0.25)

    def batch_from_four():
        script.slots = 8 if script.answered > 400 and script.loads[-1] >= 4 else 1

    script.after_each = batch_from_four
    assert labelled(harness, label_jobs, script, 3000)[0]["concurrency"] == 8


def test_it_uses_up_a_rate_limit_and_falls_back_to_it(harness, label_jobs):
    script = Limited(64, 0.5, limit=TokenBucket(12, 12))
    summary, rate = labelled(harness, label_jobs, script, 1440)
    assert rate > 0.92 * 12
    assert summary["concurrency"] < 2.5 * 6
    assert script.refused < 0.3 * 1440


def test_a_server_without_a_queue_loses_no_row(harness, label_jobs):
    script = Limited(2, queue=0)
    summary, rate = labelled(harness, label_jobs, script, 960)
    assert (rate > 0.9 * 8, summary["concurrency"] < 5) == (True, True)


@pytest.mark.parametrize("status", [429, 503])
def test_errors_that_the_load_does_not_cause_do_not_lower_it(harness, label_jobs, status):
    _, rate = labelled(harness, label_jobs, Limited(16, 1, flaky=(status, 0.04)), 1900)
    assert rate > 0.85 * 16


def test_it_does_not_probe_so_high_that_requests_time_out(harness, label_jobs):
    script = Limited(4, 1)
    labelled(harness, label_jobs, script, 400, timeout=3)
    assert max(script.loads) == 8


def test_it_never_exceeds_512(harness, label_jobs):
    script = Limited(5000, 1)
    assert labelled(harness, label_jobs, script, 3000)[0]["concurrency"] == 512
    assert max(script.loads) == 512


def test_a_number_fixes_it(harness, label_jobs):
    script = Limited(32)
    assert label_jobs.label(harness.mock(script), 300, concurrency=3).to_dict()["concurrency"] == 3
    assert max(script.loads) == 3


def test_a_resumed_job_starts_where_it_had_settled(harness, label_jobs):
    server, queue = harness.mock(script := Limited(1)), label_jobs.queue(240)
    label_jobs.label(server, queue, concurrency=None, limit=200)
    script.loads.clear()
    label_jobs.label(server, queue, concurrency=None, resume=True)
    assert max(script.loads) <= 2


def test_the_progress_line_shows_it(harness, label_jobs, monkeypatch):
    lines, script = [], Limited(4)

    def showing(self, title, total, status):
        script.after_each = lambda: lines.append(status())
        return nullcontext()

    monkeypatch.setattr("evalkit.stderr.Progress.showing", showing)
    labelled(harness, label_jobs, script, 400)
    assert "rows/s at concurrency 4;" in lines[-1]


def test_a_runs_setup_is_checked_at_one_concurrency(harness, label_jobs):
    run = harness.run(server := harness.mock(Limited(4)))
    with pytest.raises(evalkit.InputError, match="give a number with -c"):
        label_jobs.label(server, use=run.path, concurrency="auto")
