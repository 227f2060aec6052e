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
    rates = {name: sorted(one.answers_per_s for one in own) for name, own in readings.items()}
    print("| client | answers a second | range | times bare |\n| --- | ---: | ---: | ---: |")
    for name, own in rates.items():
        ratio = median(own) / median(rates["bare aiohttp"])
        print(f"| {name} | {median(own):,.0f} | {own[0]:,.0f} to {own[-1]:,.0f} | {ratio:.2f} |")
    bound = [one.report["conditions"][0]["client"]["bound"] for one in readings["evalkit"]]
    print(f"\nevalkit raised client_bound in {sum(bound)} of {ROUNDS} runs")


if __name__ == "__main__":
    main()
