"""The steady and the batch rate of a small panel, against a simulator's true capacity."""

import tempfile
from pathlib import Path
from statistics import fmean

import evalkit
from benchmarks.simulator import simulator, true_timings


def main() -> None:
    for slots in (8, 1):
        with simulator(slots=slots, first_token_s=0.05, tokens=21, gap_s=0.01) as url:
            for method in ("steady", "batch"):
                with tempfile.TemporaryDirectory() as scratch:
                    rate = evalkit.run(
                        panel="earnings-evasion",
                        backends={"sim": url},
                        concurrency=8,
                        repeats=1,
                        method=method,
                        output=Path(scratch, "run"),
                        quiet=True,
                    ).conditions["valid_per_s"][0]
                writing_s = fmean(t["latency_s"] - t["first_token_s"] for t in true_timings(url))
                error = rate / (slots / (0.05 + writing_s)) - 1
                print(f"60 items at concurrency 8, {slots} slot(s), {method}: {error:+.1%}")


if __name__ == "__main__":
    main()
