"""Short answers from a server that is never the limit: how many a second does one core take?"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.clients import OURS, Job
from benchmarks.simulator import light_server

CONNECTIONS, REQUESTS, ROUNDS = 64, 30_000, 5


def main() -> None:
    readings = {name: [] for name in OURS}
    with light_server("short") as url:
        for _ in range(ROUNDS):
            for name, client in OURS.items():
                with tempfile.TemporaryDirectory() as scratch:
                    job = Job(url, CONNECTIONS, REQUESTS, Path(scratch), is_short=True)
                    readings[name].append(client(job))
    rates = {
        name: sorted(reading.answers_per_s for reading in repeats)
        for name, repeats in readings.items()
    }
    print("| client | answers a second | range | times bare |\n| --- | ---: | ---: | ---: |")
    for name, ordered in rates.items():
        ratio = median(ordered) / median(rates["bare aiohttp"])
        print(
            f"| {name} | {median(ordered):,.0f} | "
            f"{ordered[0]:,.0f} to {ordered[-1]:,.0f} | {ratio:.2f} |"
        )
    bound = [reading.report["conditions"][0]["client"]["bound"] for reading in readings["evalkit"]]
    print(f"\nevalkit raised client_bound in {sum(bound)} of {ROUNDS} runs")


if __name__ == "__main__":
    main()
