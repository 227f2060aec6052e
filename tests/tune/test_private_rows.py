"""A queue's text stays out of a tune's folder, beyond 1,000 rows, and out of logs."""

import json
import re

import pytest

import evalkit
from evalkit.task.request import Request
from evalkit.task.task import Decoding
from tests.support.model import Model


def tuned(harness, model, rows, **settings):
    queue = harness.folder / "queue.csv"
    queue.write_text("text\n" + "".join(f"item {100 + n} waits in secret\n" for n in range(rows)))
    usual = {"panel": harness.panel(), "backends": {"a": model.backend}, "quiet": True}
    return queue, evalkit.tune(rows=queue, output=harness.folder / "tune", **usual | settings)


@pytest.mark.parametrize("shape", ["label-only", "packed-4"])
def test_a_tune_stores_the_text_of_at_most_1000_rows_and_says_how_many(harness, shape):
    model, folder = Model(harness), harness.folder / "tune"
    queue, result = tuned(harness, model, 3000, variants=[shape], concurrency=128)
    stored = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    rows = len(set(re.findall(r"item (\d+) waits in secret", stored)))
    assert rows == result.to_dict()["stored_rows"] <= 1000 < len(set(model.rows_asked))
    assert f"holds the text of {rows:,} of your rows" in " ".join(str(result).split())
    again = {"use": folder, "backends": {"a": model.backend}, "quiet": True}
    run = evalkit.run(output=harness.folder / "again", repeats=1, **again)
    assert evalkit.gate(folder, run).verdict == "pass"
    job = evalkit.label(queue, output=harness.folder / "out.csv", **again).to_dict()
    assert (job["check"]["basis"], job["reused"] > 1000) == ("tune", True)


@pytest.mark.parametrize("status", [400, 500, 200])
def test_a_servers_words_show_no_row_in_a_rerun(harness, cli, status):
    async def quoting(call):
        if status == 200:
            return await call.answer(f"You said: {call.prompt}")
        return call.refuse(status, f"cannot process {json.dumps(call.prompt)}")

    tuned(harness, Model(harness), 400, variants=["label-only"], concurrency=4)
    done = cli("run", "--use", "tune", "--backend", f"a={harness.mock(quoting).url}", "-o", "again")
    assert "in secret" not in done.out + done.err
    assert done.code or status == 200


@pytest.mark.parametrize(
    ("text", "message", "masked"),
    [
        ("Ann owes 40 to the bank", "bad input 'Ann owes 40 to the…': no", "bad input '***…': no"),
        ("line one here\nand \u00e9 two", 'got "line one here\\nand \\u00e9 two"', 'got "***"'),
        ("Pay DE89 3704 0044 Now", "blocked: pay de89 3704 0044 now", "blocked: ***"),
        (
            "call 555-4912 or a@b.org today",
            "PII: 555-49, a@b.org. Code 400",
            "PII: ***, ***. Code 400",
        ),
        ("A. Smith", "A. Smith is blocked", "*** is blocked"),
        ("the context was long", "maximum context length", "maximum context length"),
    ],
)
def test_an_item_is_masked_however_it_is_quoted(text, message, masked):
    assert Request(("1",), "", text, None, Decoding()).masked_in(message) == masked
