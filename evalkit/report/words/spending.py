"""What some work has cost, in words."""

from collections.abc import Iterator

from evalkit.analysis.words import IN_YOUR_CURRENCY
from evalkit.store.costs import Spent
from evalkit.text import counted, figure


def spent_sentences(spent: Spent, subject: str = "It") -> Iterator[str]:
    """Yield the cost, if it is known, and what it leaves out."""
    if spent.cost is None:
        return
    yield f"{subject} cost {figure(spent.cost)} {IN_YOUR_CURRENCY}."
    if spent.requests_cut_off:
        yield f"That leaves out {counted(spent.requests_cut_off, 'request')} without token counts."
    if spent.requests_failed:
        failed = counted(spent.requests_failed, "request")
        yield f"It leaves out {failed} that got an error, which some servers bill."
    if spent.unpriced_cache_writes:
        yield (
            f"The server wrote {counted(spent.unpriced_cache_writes, 'token')} to its cache. They "
            "are priced as input, since price_per_million has no cache_write."
        )
    if spent.cost_at_most and (
        spent.requests_cut_off or spent.requests_failed or spent.unpriced_cache_writes
    ):
        yield f"The bill may be up to {figure(spent.cost_at_most)}."
