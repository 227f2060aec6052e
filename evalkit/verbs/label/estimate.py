"""Estimate a job's requests, tokens and cost before it begins."""

import math
from array import array

from evalkit.data.queue import Queue, spread_rows
from evalkit.store.race import Backend
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.backlog import in_small_batches, render_rows
from evalkit.verbs.label.labeller import ModelLabeller
from evalkit.verbs.label.result import Estimate
from evalkit.verbs.race.schedule import request_costs

_MAX_COUNTED_CHARS = 20_000  # of the long row whose tokens the preflight counts


def prompts_to_count(variant: TaskVariant, queue: Queue) -> dict[str, str]:
    """Return prompts from all over a queue, with its longest, for the preflight to count."""
    sample = spread_rows(row for row in queue.texts() if any(row[1]))
    if sample:
        sample.append(max(queue.texts(), key=lambda row: sum(map(len, row[1]))))
    cut = ((position, [text[:_MAX_COUNTED_CHARS] for text in texts]) for position, texts in sample)
    rows = render_rows(variant, queue.fields, cut)
    return {str(row.position + 1): row.prompt for row in rows if not row.outcome}


def estimate(labeller: ModelLabeller, backend: Backend, checking_cost: float = 0.0) -> Estimate:
    """Count the distinct prompts, and price those without an answer by the preflight's tokens."""
    import numpy as np

    variant = labeller.variant
    keys = bytearray()
    sizes = array("q")  # 0 for a row that has an answer
    for some in in_small_batches(row for row in labeller.all_rows() if not row.outcome):
        known = labeller.answers.get([row.key for row in some])
        for row in some:
            keys += row.key[:8]
            sizes.append(0 if row.key in known else len(row.prompt.encode()) or 1)
    distinct = np.take(
        np.array(sizes), np.unique(np.frombuffer(keys, np.int64), return_index=True)[1]
    )
    left = distinct[distinct > 0]
    requests = math.ceil(len(left) / variant.pack_size)
    found = Estimate(distinct=len(distinct), answered=len(distinct) - len(left), requests=requests)
    setup = labeller.server.facts.setups[variant.name]
    if not setup.counted:
        return found
    size = variant.empty_request().size + float(left.sum()) / max(requests, 1)
    found.prompt_tokens = round(requests * setup.prompt_tokens(size))
    found.output_tokens = round(
        requests * sum(one.output for one in setup.counted) / len(setup.counted)
    )
    if (prices := backend.price_per_million) is not None:
        _, each, _ = request_costs(setup, size, prices)
        checks = labeller.watch.requests_after(len(left))
        found.cost_without_batch = (requests + checks) * each + checking_cost
        found.cost_with_batch = requests * each * (1 - backend.batch_discount) + checking_cost
    return found
