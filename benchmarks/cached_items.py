"""The rate of a race on a server with an uncontrolled cache, against its rate on fresh rows.

The server is started here with its default flags, so evalkit meets it already running. The rate on
fresh rows is that of single passes over rows of the same source that it has never seen.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

import evalkit
from evalkit import files as shipped
from evalkit.servers.embedded import DEFAULT_MODEL, model_file
from tests.support.helpers import free_port, serving, tool

ITEMS, ROUNDS = 20, 3
_TEXTS_AN_ITEM = 5  # llama-server keeps a prompt only where most of it is not the rubric


def compare(name: str, url: str, folder: Path) -> None:
    """Race one panel again and again, in turn with new ones, and print both rates."""
    support = shipped.shipped_panels()["support"]
    rows = pd.read_json(support / "pool.jsonl", lines=True).sample(frac=1, random_state=0)
    draw, texts = random.Random(0), list(rows["text"])
    rows["text"] = [" ".join([text, *draw.sample(texts, _TEXTS_AN_ITEM - 1)]) for text in texts]
    schema = json.loads((support / "schema.json").read_text())
    del schema["properties"]["rationale"]
    schema["required"].remove("rationale")
    settings = {"backends": {name: url}, "concurrency": 2, "repeats": 1, "warmup": 1, "quiet": True}

    def race(draw: int, output: str, **more: object) -> dict:
        chosen = rows[draw * ITEMS :][:ITEMS]
        panel = evalkit.freeze(
            chosen, folder / f"panel{draw}", text="text", label="label", schema=schema
        )
        return (
            evalkit.run(panel=panel, output=folder / output, **settings, **more).report().to_dict()
        )

    race(0, "first", preflight=False)  # from here on, the server has seen the panel
    rounds = [
        (race(0, f"again{number}"), race(number, f"fresh{number}", preflight=False))
        for number in range(1, ROUNDS + 1)
    ]
    raced, fresh = (
        geometric_mean(report["conditions"][0]["valid_per_s"] for report in side)
        for side in zip(*rounds, strict=True)
    )
    report = rounds[-1][0]
    print(
        f"{name}: raced {raced:.2f}/s, fresh rows {fresh:.2f}/s ({raced / fresh - 1:+.1%}); "
        f"timed on copies: {report['backends'][0].get('timed_on_copies')}; "
        f"findings: {[finding['code'] for finding in report['findings']]}"
    )


def main() -> None:
    gguf = model_file(DEFAULT_MODEL, Path())
    with tempfile.TemporaryDirectory() as name:
        home, port = Path(name), free_port()
        llama = [tool("llama-server"), "-m", gguf, "--port", str(port), "--offline"]
        with serving(llama, port, ready="/health") as url:
            compare("llama-server", url, home / "llama")
        env = {"HOME": name, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        (home / "Modelfile").write_text(f"FROM {gguf}\n")
        with serving([tool("ollama"), "serve"], port, env) as url:
            create = [tool("ollama"), "create", "smol", "-f", home / "Modelfile"]
            subprocess.run(create, env=os.environ | env, check=True, capture_output=True)
            compare("ollama", url, home / "ollama")


if __name__ == "__main__":
    main()
