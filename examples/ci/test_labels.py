"""Fails unless the server at MODEL_URL still gives the labels of the committed baseline."""

import os
from pathlib import Path

import evalkit

BASELINE = Path(__file__).parent / "baseline"  # a tune, or a run made with `run --use`


def test_the_labels_are_kept(tmp_path):
    run = evalkit.run(use=BASELINE, backends=os.environ["MODEL_URL"], output=tmp_path / "run")
    gate = evalkit.gate(BASELINE, run)
    assert gate.verdict == "pass", str(gate)
