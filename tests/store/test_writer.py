"""What a run folder keeps."""

import hashlib
import json

import evalkit


def test_a_run_keeps_its_panels_bytes_however_the_items_were_encoded(harness):
    panel = harness.panel(3)
    lines = (panel / "items.jsonl").read_text().splitlines()
    spaced = "".join(json.dumps(json.loads(line)) + "\n" for line in lines).encode()
    (panel / "items.jsonl").write_bytes(spaced)
    origin = json.loads((panel / "panel.json").read_text())
    origin["digest"] = hashlib.sha256(spaced).hexdigest()
    (panel / "panel.json").write_text(json.dumps(origin))

    run = harness.run(harness.mock(), panel=panel).path
    assert (run / "panel" / "items.jsonl").read_bytes() == spaced
    assert len(evalkit.load_run(run).responses) == 3
