"""Load generators side by side, against one simulator that reports its own true timings."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from benchmarks.clients import OURS, Job, Reading, installed_peers
from benchmarks.simulator import light_server, true_timings
from evalkit.execution.scheduler import allow_connections

STREAMS, MANY_STREAMS = 256, 1024


@dataclass
class Trial:
    reading: Reading
    truth: list[dict[str, float]]

    @property
    def first_token_error_ms(self) -> float:
        true_s = median(timing["first_token_s"] for timing in self.truth)
        return (self.reading.first_token_s - true_s) * 1000

    @property
    def memory_mb(self) -> list[float]:
        """While requests were being sent."""
        began, ended = self.truth[0]["arrived_s"], self.truth[-1]["arrived_s"]
        return [mb for at, mb in self.reading.usage.tree_mb if began <= at <= ended]

    def rate_error(self, streams: int) -> float:
        capacity = streams / fmean(timing["latency_s"] for timing in self.truth)
        return self.reading.report["conditions"][0]["valid_per_s"] / capacity - 1


def trial(client: Callable[[Job], Reading], url: str, streams: int, waves: int) -> Trial:
    true_timings(url)
    with tempfile.TemporaryDirectory() as scratch:
        reading = client(Job(url, streams, streams * waves, Path(scratch)))
    return Trial(reading, true_timings(url))


def main() -> None:
    allow_connections(2 * MANY_STREAMS)
    print(f"| client | CPU ms | times bare | MB | error ms at {STREAMS} | at {MANY_STREAMS} |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    bare_ms, notes = None, []
    with light_server("stream") as url:
        for name, client in (OURS | installed_peers()).items():
            # The difference between a short and a long run leaves out the cost of starting.
            short, long = (
                trial(client, url, STREAMS, waves) for waves in (1, 16 if name in OURS else 5)
            )
            cpu_s = long.reading.usage.cpu_s - short.reading.usage.cpu_s
            cpu_ms = 1000 * cpu_s / (len(long.truth) - len(short.truth))
            bare_ms = bare_ms or cpu_ms
            crowded = trial(client, url, MANY_STREAMS, 5) if name in OURS else None
            cells = [name, f"{cpu_ms:.2f}", f"{cpu_ms / bare_ms:.2f}", f"{max(long.memory_mb):.0f}"]
            cells += [
                f"{measured.first_token_error_ms:.1f}" if measured else "-"
                for measured in (long, crowded)
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
            if name == "evalkit":
                notes += [_about(long, STREAMS), _about(crowded, MANY_STREAMS)]
    print("", *notes, sep="\n")


def _about(measured: Trial, streams: int) -> str:
    client, memory = measured.reading.report["conditions"][0]["client"], measured.memory_mb
    return (
        f"evalkit at {streams}: steady rate {measured.rate_error(streams):+.2%} from the truth; "
        f"{client['cpu_share']:.0%} of a core; loop lag {client['loop_lag_s'] * 1000:.1f} ms; "
        f"client_bound {client['bound']}; {memory[len(memory) // 3]:.0f} MB a third of the way "
        f"through {len(measured.truth):,} requests, and {memory[-1]:.0f} MB at the end"
    )


if __name__ == "__main__":
    main()
