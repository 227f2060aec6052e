import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import evalkit
from evalkit.data.panel import Cell, Item, Origin, items_digest, write_items

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared" / "data"
EVALKIT = [sys.executable, "-m", "evalkit"]
LABELS = ["positive", "negative", "neutral"]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"type": "string", "enum": LABELS}, "rationale": {"type": "string"}},
    "required": ["label", "rationale"],
    "additionalProperties": False,
}


def write_panel(
    folder,
    size=12,
    *,
    schema=SCHEMA,
    task="",
    text="item {} is here",
    rows=None,
    template="{{ text }}",
):
    """Items take the labels in turn; `rows` is how many source rows had each label."""
    items = [
        Item(f"i{n:03}", {"text": text.replace("{}", str(n), 1)}, LABELS[n % 3], "ab"[n % 2])
        for n in range(size)
    ]
    cells = [Cell(label, s, (rows or {}).get(label, 10)) for label in LABELS for s in "ab"]
    origin = Origin(
        digest=items_digest(items),
        source="test",
        seed=0,
        sampling="balanced",
        items=size,
        labels={},
        strata={},
        skipped={},
        source_cells=cells,
    )
    write_items(folder, items, origin)
    (folder / "schema.json").write_text(json.dumps(schema))
    (folder / "task.toml").write_text(f'rubric = "Label it."\ntemplate = "{template}"\n{task}')
    return folder


def frozen_with_counts(folder, counts, size=None):
    """A panel of a source that has so many rows of the labels L0, L1 and so on."""
    rows = [
        f"text {n} of {label},L{label}" for label, many in enumerate(counts) for n in range(many)
    ]
    (folder / "rows.csv").write_text("\n".join(["text,label", *rows]))
    return evalkit.freeze(
        folder / "rows.csv", folder / "panel", text="text", label="label", size=size
    )


def number_of(call):
    return int(call.prompt.partition("item ")[2].split()[0])


def labelled(label, rationale="why"):
    return json.dumps({"label": label, "rationale": rationale})


def findings(report, code):
    return [finding for finding in report["findings"] if finding["code"] == code]


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def missing(reason):
    """A skip on a developer's machine, and a failure in CI, which must run everything."""
    (pytest.fail if os.environ.get("EVALKIT_REQUIRE_ALL") else pytest.skip)(reason)


def shared_data(name):
    if not (DATA / name).exists():
        missing(f"the public data set {name} is not beside the checkout")
    return DATA / name


def tool(name):
    prefixes = [str(path) for path in (ROOT / ".servers").glob("*/bin")]
    found = shutil.which(name, path=os.pathsep.join([*prefixes, os.environ["PATH"]]))
    return found or missing(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def wait_until(condition, patience_s=90):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetched(url):
    """The JSON at a loopback address, or None where it does not answer with 200."""
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=10) as reply:
            return json.loads(reply.read())
    except OSError:
        return None


@contextmanager
def serving(command, port, env=None, ready=None):
    """Run a server. It is ready once its port is open, and the route `ready` answers."""
    quiet, url = (
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
        f"http://127.0.0.1:{port}",
    )
    with subprocess.Popen(command, env=os.environ | (env or {}), **quiet) as process:
        try:
            wait_until(lambda: fetched(url + ready) if ready else is_listening(port))
            yield url
        finally:
            process.terminate()


def simulator_command(port, *options):
    quick = ["--first-token", "0.01", "--tokens", "4", "--gap", "0.005", "--lifetime", "300"]
    return [*EVALKIT, "simulate", "--port", str(port), *quick, *map(str, options)]


@contextmanager
def simulator_process(*options):
    with subprocess.Popen(simulator_command(0, *options), stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().split()[-1].decode()
        finally:
            process.terminate()
