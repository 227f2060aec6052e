"""How each load generator is run, and where it reports its median first-token time."""

import json
import random
import shutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import evalkit
from benchmarks.light import CHUNKS, FIRST_TOKEN_S, GAP_S
from benchmarks.process import Usage, watch
from benchmarks.simulator import EVALKIT
from evalkit.servers.embedded import DEFAULT_MODEL, MODELS

_WORDS = ["margin", "guidance", "quarter", "demand", "price", "cost", "growth", "we", "the", "and"]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass
class Job:
    url: str
    concurrency: int
    requests: int
    folder: Path
    is_short: bool = False

    def prompts(self) -> Path:
        """About 690 tokens, or 2.8 kB, each."""
        choose = random.Random(0).choices
        rows = (
            {"text": " ".join(choose(_WORDS, k=470)), "label": "abc"[n % 3]}
            for n in range(self.requests)
        )
        path = self.folder / "prompts.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def texts(self) -> list[str]:
        return [json.loads(line)["text"] for line in self.prompts().read_text().splitlines()]

    def result(self, name: str) -> dict:
        return json.loads((self.folder / name).read_text())


@dataclass
class Reading:
    usage: Usage
    first_token_s: float
    answers_per_s: float | None = None
    report: dict | None = None


def run_evalkit(job: Job, *more: object) -> Reading:
    panel = evalkit.freeze(
        job.prompts(), job.folder / "panel", text="text", label="label", size="all"
    )
    if job.is_short:
        more = (*more, "--method", "batch")
        schema = json.loads((path := panel.path / "schema.json").read_text())
        label_only = {"properties": {"label": schema["properties"]["label"]}, "required": ["label"]}
        path.write_text(json.dumps(schema | label_only))
    race = [
        "--panel",
        panel.path,
        f"--backend=sim={job.url}",
        "-c",
        job.concurrency,
        "--repeats",
        1,
    ]
    quick = ["--warmup", 1, "--no-preflight", "--json", "-o", job.folder / "run"]
    usage = watch([*EVALKIT, "run", *race, *quick, *more], job.folder)
    report = json.loads(usage.output)
    (figures,) = report["conditions"]
    assert figures["valid"] == job.requests
    return Reading(usage, figures["ttft_p50_s"], figures["valid_per_s"], report)


def run_bare(kind: str, job: Job) -> Reading:
    command = [
        sys.executable,
        "-m",
        "benchmarks.bare",
        kind,
        job.url,
        job.prompts(),
        job.concurrency,
        0 if job.is_short else FIRST_TOKEN_S + GAP_S * (CHUNKS - 1),
    ]
    usage = watch(command, job.folder)
    return Reading(usage, *map(float, usage.output.split()))


def _tokenizer() -> str:
    from huggingface_hub import snapshot_download

    name, revision = MODELS[DEFAULT_MODEL]
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    return snapshot_download(f"HuggingFaceTB/{name}", revision=revision, allow_patterns=files)


def run_guidellm(job: Job) -> Reading:
    (prompts := job.folder / "prompts.csv").write_text("\n".join(["prompt", *job.texts()]))
    options = {
        "--backend": json.dumps({"kind": "openai_http", "target": job.url, "model": "simulated"}),
        "--data": f"kind=csv_file,path={prompts}",
        "--tokenizer": f"kind=huggingface_auto,model={_tokenizer()}",
        "--profile": "kind=concurrent",
        "--constraint": f"kind=max_requests,count={job.requests}",
        "--output": f"kind=json,path={job.folder / 'out.json'}",
    }
    more = ["--override", "profile.streams", job.concurrency, "--disable-progress"]
    usage = watch(["guidellm", "run", *_flags(options), *more], job.folder, _OFFLINE)
    metrics = job.result("out.json")["benchmarks"][0]["metrics"]
    return Reading(usage, metrics["time_to_first_token_ms"]["successful"]["median"] / 1000)


def run_aiperf(job: Job) -> Reading:
    prompts = job.folder / "texts.jsonl"
    prompts.write_text("".join(json.dumps({"text": text}) + "\n" for text in job.texts()))
    options = {
        "--model": "simulated",
        "--url": job.url,
        "--endpoint-type": "chat",
        "--tokenizer": _tokenizer(),
        "--input-file": prompts,
        "--custom-dataset-type": "single_turn",
        "--concurrency": job.concurrency,
        "--request-count": job.requests,
        "--ui": "none",
        "--artifact-dir": job.folder / "out",
    }
    more = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
    quiet = _OFFLINE | {"HF_HUB_OFFLINE": ""}  # offline, it takes a folder for a hub name
    usage = watch(["aiperf", "profile", *_flags(options), *more], job.folder, quiet)
    result = job.result("out/profile_export_aiperf.json")
    return Reading(usage, result["time_to_first_token"]["p50"] / 1000)


def run_llama_benchy(job: Job) -> Reading:
    (job.folder / "book.txt").write_text(" ".join(job.texts()[:200]))

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=job.folder)) as library:
        threading.Thread(target=library.serve_forever, daemon=True).start()
        options = {
            "--base-url": f"{job.url}/v1",
            "--model": "simulated",
            "--tokenizer": _tokenizer(),
            "--book-url": f"http://127.0.0.1:{library.server_port}/book.txt",
            "--pp": 692,
            "--tg": 88,
            "--runs": job.requests // job.concurrency,
            "--concurrency": job.concurrency,
            "--latency-mode": "none",
            "--format": "json",
            "--save-result": job.folder / "out.json",
        }
        more = ["--no-warmup", "--skip-coherence", "--no-adapt-prompt"]
        usage = watch(["llama-benchy", *_flags(options), *more], job.folder, _OFFLINE)
        library.shutdown()
    return Reading(
        usage, median(job.result("out.json")["benchmarks"][0]["e2e_ttft"]["values"]) / 1000
    )


def _flags(options: dict[str, object]) -> list[object]:
    return [part for pair in options.items() for part in pair]


OURS: dict[str, Callable[[Job], Reading]] = {
    "bare aiohttp": partial(run_bare, "aiohttp"),
    "raw socket": partial(run_bare, "raw"),
    "evalkit": run_evalkit,
}
_PEERS = {"llama-benchy": run_llama_benchy, "aiperf": run_aiperf, "guidellm": run_guidellm}


def installed_peers() -> dict[str, Callable[[Job], Reading]]:
    return {name: run for name, run in _PEERS.items() if shutil.which(name)}
