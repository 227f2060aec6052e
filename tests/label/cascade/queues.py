"""Queues whose words tell their label, or do not."""

import random
import re

from tests.support.helpers import LABELS

WORDS = [["great", "love", "fine"], ["awful", "hate", "broken"], ["table", "monday", "grey"]]


def texts(rows, unclear=0.15, first=0):
    """Row n has the mock's label for item 100 + n. Some rows have the words of a random label."""
    draw, made = random.Random(first), []
    for n in range(100 + first, 100 + first + rows):
        words = draw.choice(WORDS) if draw.random() < unclear else WORDS[n % 3]
        hint = "perhaps " if words is not WORDS[n % 3] or draw.random() < unclear else ""
        made.append(f"item {n} waits {hint}{' '.join(draw.sample(words, 2))}")
    return made


def truth(text):
    return LABELS[int(re.search(r"item (\d+)", text)[1]) % 3]


def changed(rows):
    return sum(row["predicted_label"] != truth(row["text"]) for row in rows) / len(rows)
