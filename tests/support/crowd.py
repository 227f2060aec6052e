"""Made-up races with many setups, for looking at reports."""

import random

from tests.support.helpers import labelled
from tests.support.stored import Scripted, answer

LABELS = ["positive", "neutral", "negative"]


def backend(seconds, *, slots=8, changes=0.0, noise=0.0, seed=0):
    """It gets a share of items steadily wrong, and another share wrong now and then."""
    chance = random.Random(seed)

    def script(asked):
        is_wrong = random.Random(f"{seed}/{asked.number}").random() < changes
        others = [label for label in LABELS if label != asked.reference]
        label = others[0] if is_wrong or chance.random() < noise else asked.reference
        waits = max(asked.concurrency / slots, 1)
        mood = random.Random(f"{seed}/{asked.concurrency}/{asked.round}").uniform(0.96, 1.04)
        took = seconds * mood * waits
        text = labelled(label, f"It reads as {label}.")
        return answer(text=text, seconds=took, first_token_s=took - 0.8 * seconds * mood)

    return Scripted(script)


def crowd(count, name="backend-{}"):
    """From slow to a hundred times as fast, with near twins, and some that change labels."""
    return {
        name.format(n + 1): backend(
            20 / (1 + 99 * (n // 2 * 2 / count) ** 2),
            slots=(1, 8, 16)[min(n, 2)],
            changes=(0.0, 0.0, 0.02, 0.3, 0.0, 0.12)[n % 6],
            noise=0.02 * (n % 5 == 4),
            seed=n,
        )
        for n in range(count)
    }
