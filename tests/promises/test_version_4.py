"""What release 4.0.0 stored keeps opening. It wrote fixtures/v4, which is never regenerated.

All of it comes from scripted servers.
"""

import shutil

import pandas as pd
import pytest

import evalkit
from tests.promises.pinned import FIXTURES, assert_same_figures, at_every_address
from tests.support.helpers import LABELS
from tests.support.shaped import answer_correctly

V4 = FIXTURES / "v4"


def test_recorded_answers_decisions_and_shuffled_labels_give_the_same_figures():
    assert_same_figures(V4, "shapes-run")


@pytest.mark.usefixtures("trusted_model")
def test_a_job_keeps_its_answers_its_sheet_and_its_corrections(harness, monkeypatch, tmp_path):
    server = at_every_address(harness.mock(answer_correctly, engine="vllm"), monkeypatch)
    job = shutil.copytree(V4 / "job", tmp_path / "job")
    task = {"labels": LABELS, "backends": {"a": "http://127.0.0.1:8000"}}
    done = evalkit.label(job / "queue.csv", output=job / "labelled.csv", resume=True, **task)
    written, released = (pd.read_csv(folder / "labelled.csv") for folder in (job, V4 / "job"))
    assert written.to_dict() == released.to_dict()
    assert (done.to_dict()["reviewed"], done.to_dict()["this_call"]["requests"]) == (10, 0)
    server.calls.clear()
    checked = evalkit.review(job / "labelled.csv", checked=job / "sheet.csv").to_dict()
    assert (checked["is_kept"], server.calls) == (True, [])
