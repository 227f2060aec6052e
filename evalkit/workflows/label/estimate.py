"""Estimate what the rest of a queue will cost, before it is sent."""

from array import array
from collections.abc import Iterable
from statistics import fmean

from evalkit.store.race import Prices
from evalkit.workflows.label.backlog import Row, a_few_at_a_time
from evalkit.workflows.label.labeller import ModelLabeller


def estimate_cost(labeller: ModelLabeller, rows: Iterable[Row], prices: Prices) -> float | None:
    """Price each distinct prompt that has no answer, by the tokens that the preflight counted.

    Return None if it counted none.
    """
    import numpy as np

    variant = labeller.variant
    if not (setup := labeller.server.facts.setups[variant.name]).counted:
        return None
    keys = bytearray()
    sizes = array("q")
    sendable = (row for row in rows if not row.outcome)
    for some in a_few_at_a_time(sendable):
        known = labeller.answers.get([row.key for row in some])
        for row in (row for row in some if row.key not in known):
            keys += row.key[:8]
            sizes.append(len(row.prompt.encode()))
    if not sizes:
        return 0.0
    distinct = np.unique(np.frombuffer(keys, np.int64), return_index=True)[1]
    empty = variant.empty_request()
    prompt = setup.prompt_tokens(empty.size + variant.pack_size * np.take(sizes, distinct).mean())
    output = fmean(counts.output for counts in setup.counted)
    cached = min(max(counts.cached for counts in setup.counted), prompt)
    requests = len(distinct) / variant.pack_size + labeller.watch.requests_after(len(distinct))
    return float(requests * prices.of(prompt, output, cached))
