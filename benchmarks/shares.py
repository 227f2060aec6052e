"""Corrected shares: how often their intervals cover the truth, on real labels by models and people.

Usage: python -m benchmarks.shares [RESAMPLES]
"""

import random
import sys
from collections import Counter
from statistics import fmean

import pandas as pd

from evalkit.analysis.errors import corrected_shares
from evalkit.analysis.statistics import wilson
from tests.support.helpers import DATA

SETS = [
    ("cascade/banking77-gpt4.csv", "teacher"),
    *(("subjective-qa/specificity.csv", name) for name in ("gpt_4o", "llama_3_8b", "mixtral_8x7b")),
]


def resample(pairs: list[tuple[str, str]], checked: int, draws: int) -> tuple[float, float, float]:
    """Return the worst label's coverage, the mean width, and that of the checked rows alone."""
    truth = Counter(right for right, _ in pairs)
    given = Counter(said for _, said in pairs)
    covered = Counter[str]()
    widths = []
    plain_widths = []
    for seed in range(draws):
        sample = random.Random(seed).sample(pairs, checked)
        seen = Counter(right for right, _ in sample)
        shares = corrected_shares(given, Counter(sample), truth)
        for label, rows in truth.items():
            low, high = shares[label].ci
            covered[label] += low <= rows / len(pairs) <= high
            widths.append(high - low)
            low, high = wilson(seen[label] / checked, checked)
            plain_widths.append(high - low)
    return min(covered.values()) / draws, fmean(widths), fmean(plain_widths)


def main(draws: int = 1000) -> None:
    print("| labels | checked | worst coverage | mean width | checked rows alone |")
    for name, model in SETS:
        rows = pd.read_csv(DATA / name, dtype=str, keep_default_na=False)
        pairs = list(zip(rows["human"], rows[model], strict=True))
        for checked in (100, 300):
            coverage, width, plain = resample(pairs, checked, draws)
            print(f"| {name} {model} | {checked} | {coverage:.1%} | {width:.3f} | {plain:.3f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
