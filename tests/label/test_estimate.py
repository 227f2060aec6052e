"""`--price`, `label --dry-run`, and the partial output of a job that stops at its cap."""

import csv
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from evalkit import EvalkitError, InputError
from evalkit.store.race import Backend, Prices
from evalkit.verbs.race.plan import with_measured_settings
from tests.support.helpers import LABELS
from tests.support.provider import PRICE, Provider, in_a_thread


@pytest.fixture
def provider(harness):
    harness.serve(provider := Provider())
    return provider


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("task", [{}, {"panel": None, "labels": LABELS}])
@pytest.mark.parametrize("long_rows", [0, 8, 200])
def test_the_estimate_is_within_a_tenth_of_the_bill(provider, label_jobs, batch, task, long_rows):
    rows = [
        f"item {n} " + "and so on " * (n % 7 + 500 * (n >= 400 - long_rows)) for n in range(400)
    ]
    job = {"batch": batch, "price": PRICE, **task}
    found = label_jobs.label(provider, rows, dry_run=True, **job).to_dict()
    assert len(provider.mock.calls) < 10 and not provider.calls
    assert not list(label_jobs.folder.glob("out.*"))
    provider.bill = 0
    label_jobs.label(provider, rows, **job)
    assert found["estimated_cost"] == pytest.approx(provider.bill, rel=0.1)


def test_it_counts_distinct_and_answered_rows_and_leaves_the_journal_as_it_is(provider, label_jobs):
    rows = [f"item {n % 90}" for n in range(100)]
    label_jobs.label(provider, rows[:60])
    journal = label_jobs.folder / "out.csv.journal"
    before = journal.read_bytes(), len(provider.mock.calls)
    result = label_jobs.label(provider, [*rows, ""], dry_run=True)
    counts = {key: result.to_dict()[key] for key in ("rows", "distinct", "answered", "requests")}
    assert counts == {"rows": 101, "distinct": 90, "answered": 60, "requests": 30}
    assert result.to_dict()["estimated_cost"] is None and "Give --price" in str(result)
    assert (journal.read_bytes(), len(provider.mock.calls)) == before


def test_what_earlier_calls_spent_is_not_the_dry_runs_cost(provider, label_jobs):
    label_jobs.label(provider, 60)
    found = label_jobs.label(provider, 100, dry_run=True, price=PRICE).to_dict()
    assert found["estimated_cost"] > 0 and not found["cost"]


def test_the_command_needs_no_output_and_gives_both_costs(provider, label_jobs, cli):
    command = ["label", label_jobs.queue(500), "--labels", "a,b", "--backend", provider.mock.url]
    found = cli(*command, "--price", "$2, 8", "--dry-run", "--json").json()
    assert found["cost_with_batch"] == pytest.approx(found["estimated_cost"] / 2, rel=0.05)
    assert "with --batch" in cli(*command, "--price", "2,8", "--dry-run").out
    assert cli(*command).code == 2


def test_a_price_is_for_every_backend_or_for_one(harness):
    servers = harness.mock(), harness.mock()
    report = harness.report(*servers, price={"b": "1,2", None: (3, 4)})
    prices = [one["price_per_million"] for one in report["backends"]]
    assert [(one["input"], one["output"]) for one in prices] == [(3, 4), (1, 2)]
    assert report["conditions"][1]["cost_per_1000"] == pytest.approx(0.14)


@pytest.mark.parametrize("price", ["2", "0,15,0,60", "a,b", "-1,2", "nan,1"])
def test_a_bad_price_is_an_error(harness, price):
    with pytest.raises(InputError, match="price"):
        harness.run(harness.mock(), price=price)


def test_a_job_at_its_cap_writes_a_partial_file_that_the_whole_one_replaces(provider, label_jobs):
    queue, partial = label_jobs.queue(400), label_jobs.folder / "out.partial.csv"
    with pytest.raises(EvalkitError, match=r"out.partial.csv has the labels of \d+ of 400 rows"):
        label_jobs.label(provider, queue, price=PRICE, max_cost=0.03)
    rows = list(csv.DictReader(partial.read_text().splitlines()))
    assert len(rows) == 400 and not label_jobs.output.exists()
    assert (rows[0]["outcome"], rows[0]["predicted_label"]) == ("valid", "negative")
    assert (rows[-1]["outcome"], rows[-1]["predicted_label"]) == ("not_sent", "")
    label_jobs.label(provider, queue, price=PRICE, max_cost=1, resume=True)
    assert label_jobs.is_right(400) and not partial.exists()


def test_a_file_of_the_users_is_not_replaced_by_a_partial_one(provider, label_jobs):
    (partial := label_jobs.folder / "out.partial.csv").write_text("mine")
    with pytest.raises(EvalkitError, match="already exists, and is left as it is"):
        label_jobs.label(provider, 400, price=PRICE, max_cost=0.03)
    label_jobs.label(provider, 400, resume=True)
    assert partial.read_text() == "mine"


def test_a_run_gives_its_batch_discount_with_its_prices():
    then = Backend(url="http://127.0.0.1:1", price_per_million=Prices(input=2, output=8))
    for measured, given, kept in [(0, {}, 0), (0.5, {"batch_discount": 0}, 0), (0.6, {}, 0.6)]:
        now = Backend(url=then.url, **given)
        filled = with_measured_settings(replace(then, batch_discount=measured), now)
        assert (filled.price_per_million, filled.batch_discount) == (then.price_per_million, kept)


def test_a_frames_cap_holds_across_processes_that_share_a_journal(tmp_path):
    program = """
import sys, evalkit
job = dict(labels=["positive", "negative"], price=(2, 8), journal=sys.argv[2], quiet=True)
print(evalkit.label(["item 1", "item 2"], backends=sys.argv[1], **job).to_dict()["cost"])
"""
    with in_a_thread(provider := Provider(), 60) as url:
        for seed in "12":
            command = [sys.executable, "-c", program, url, tmp_path / "shared.journal"]
            cost = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
    assert float(cost) == pytest.approx(provider.bill)
