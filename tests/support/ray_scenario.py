"""Runs inside a network namespace, and leaves run folders for test_workers.py to judge."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.cluster import two_nodes
from benchmarks.simulator import true_timings
from evalkit.execution.workers import starting_locally
from tests.support.helpers import EVALKIT, simulator_process, wait_until, write_panel


def workers():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if child.name().startswith("ray::RayWorker")
    ]


def looks_for_a_cloud():
    """Runs Ray's own start-up check, with the step that would send anything taken out."""
    with ExitStack() as stack, starting_locally(stack):
        from ray._common.usage import usage_lib

        with patch.object(usage_lib, "get_cloud_from_metadata_requests") as lookup:
            usage_lib.get_cluster_config_to_report(Path.home() / "ray_bootstrap_config.yaml")
    return lookup.called


def main(folder):
    facts = {"looks_for_a_cloud": looks_for_a_cloud()}
    with simulator_process() as url:

        def race(name, *more):
            settings = [
                "--panel",
                folder / "panel",
                f"--backend=a={url}",
                "-c",
                "1,5",
                "--repeats",
                2,
            ]
            command = [
                *EVALKIT,
                "run",
                *settings,
                "--warmup",
                0,
                "--no-preflight",
                "-o",
                folder / name,
            ]
            return subprocess.Popen(
                list(map(str, [*command, *more])), stderr=subprocess.PIPE, text=True
            )

        write_panel(folder / "panel", 40)
        race("alone").wait()
        true_timings(url)
        race("local", "--workers", 2, "--method", "batch").wait()
        facts["requests_in_batches"] = len(true_timings(url))
        with two_nodes() as address:
            live = [*EVALKIT, "run", "--panel", "panel", f"--backend=a={url}", "--rate", "40"]
            live += ["--repeats", "1", "--workers", "2", "--ray", address, "-o", "live"]
            subprocess.run(live, cwd=folder, check=True)
            on_cluster = ["--workers", 2, "--ray", address]
            label = [*EVALKIT, "label", "panel/queue.csv", "--panel", "panel", f"--backend=a={url}"]
            rows = "".join(f"row {n}\n" for n in range(300))
            (folder / "panel" / "queue.csv").write_text(f"text\n{rows}")
            for name, more in (("alone.csv", []), ("cluster.csv", on_cluster)):
                subprocess.run([*label, "-o", name, *map(str, more)], cwd=folder, check=True)
            prices = "price_per_million = { input = 1, output = 1 }"
            (folder / "priced.toml").write_text(f"[backends.a]\n{prices}\n")
            priced = [*label[:5], "priced.toml", *label[5:], "--json", "--resume"]
            capped = [*priced, "-o", "capped.csv", *map(str, on_cluster)]
            stopped = subprocess.run([*capped, "--max-cost=0.005"], cwd=folder, capture_output=True)
            facts["at_the_cap"] = stopped.returncode, stopped.stderr.decode()
            facts["costs"] = [
                json.loads(subprocess.check_output(command, cwd=folder))["cost"]
                for command in (capped, [*priced, "-o", "priced.csv"])
            ]
            process = race("cluster", *on_cluster)
            wait_until(lambda: len(list(folder.glob("cluster/passes/*"))) > 1)
            facts["nodes_with_a_worker"] = len({worker.ppid() for worker in workers()})
            workers()[0].kill()
            facts["message"], facts["exit_code"] = process.communicate()[1], process.returncode
            first = min(folder.glob("cluster/passes/*"))
            finished = first.read_bytes()
            race("cluster", *on_cluster, "--resume").wait()
            facts["first_pass_kept"] = first.read_bytes() == finished
    (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
