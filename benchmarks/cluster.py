"""A real two-node Ray cluster, and the rate through it against one process's.

Ray looks for outside addresses, so it runs only in a network namespace that holds just loopback.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.clients import run_evalkit
from benchmarks.load import MANY_STREAMS, STREAMS, trial
from benchmarks.simulator import simulator
from evalkit.execution.scheduler import allow_connections
from evalkit.execution.workers import SMALL_NODE, starting_locally


def isolated(*command: object) -> list[str]:
    return ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


def can_isolate() -> bool:
    try:
        return subprocess.run(isolated("true"), capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@contextmanager
def two_nodes() -> Iterator[str]:
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        raise RuntimeError("there is more than loopback here: run this through isolated()")
    node = SMALL_NODE | {"node_ip_address": "127.0.0.1"}
    with ExitStack() as stack:
        with starting_locally(stack):
            from ray.cluster_utils import Cluster

            head = node | {"include_dashboard": False}
            cluster = Cluster(initialize_head=True, head_node_args=head)
            stack.callback(cluster.shutdown)
            cluster.add_node(**node)
            # Ray made the cluster's token in the scratch home, where whoever joins will not look.
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(Path.home() / ".ray" / "auth_token")
        # Whoever joins would otherwise look for an outside address of its own.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        yield cluster.address


def compare() -> None:
    allow_connections(2 * MANY_STREAMS)
    with simulator(slots=MANY_STREAMS) as url, two_nodes() as address:
        alone = trial(run_evalkit, url, STREAMS, 6)
        spread = trial(
            lambda job: run_evalkit(job, "--workers", 2, "--ray", address), url, STREAMS, 6
        )
    alone_rate, spread_rate = (
        measured.reading.report["conditions"][0]["valid_per_s"] for measured in (alone, spread)
    )
    print(
        f"at {STREAMS} streams: {alone_rate:.1f}/s from one process, "
        f"{spread_rate:.1f}/s from two Ray nodes"
    )
    print(
        f"({spread_rate / alone_rate - 1:+.2%}; "
        f"first-token error {spread.first_token_error_ms:.1f} ms)"
    )


def main() -> None:
    if can_isolate():
        subprocess.run(isolated(sys.executable, "-m", "benchmarks.cluster", "inside"), check=True)
    else:
        print("Ray is skipped: this user may not make a network namespace")


if __name__ == "__main__":
    compare() if sys.argv[1:] else main()
