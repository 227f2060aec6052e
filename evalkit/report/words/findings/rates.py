"""The wording of findings that make a measured rate less reliable."""

from evalkit.analysis.figures.costs import NoTokenCounts
from evalkit.analysis.findings.delivery import Buffered, RateLimited, Reloaded, Stalled
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.rates import (
    CountDisagrees,
    Drift,
    MachineBusy,
    SlotsLeftOut,
    TooFewRequests,
)
from evalkit.report.words.names import load_of, loads
from evalkit.text import counted, duration, figure, percent

CODES = {
    "rate_limited": (
        "The server answered HTTP 429. Requests waited as it asked and were sent again, so the "
        "rate shows the limit, and not the model's speed.",
        "Set max_per_minute to your limit, or have the limit raised. Where the run stopped, go on "
        "with --resume.",
    ),
    "stalled_request": (
        "A request took far longer than the others, and than copies of the same item.",
        "Look for it in the server's log. The rate is that of the time when the load was steady, "
        "so a queue that meets many such requests is slower.",
    ),
    "machine_busy": (
        "Other programs kept this machine's CPU busy during the measurement.",
        "Measure again on a quiet machine. If that program is the model itself, behind a proxy, "
        "set local = false for the backend in a race file.",
    ),
    "model_reloaded": (
        "The server loaded its model during a pass, and that time is in the figures.",
        "Keep other clients and models away from it, raise OLLAMA_KEEP_ALIVE, and keep the "
        "warm-ups.",
    ),
    "cost_unknown": (
        "A backend is priced by the token, and some of its answers have no token counts.",
        "Try stream = false: some servers count only then.",
    ),
    "buffered_stream": (
        "Streamed answers arrived all at once, so the time to first token is not known.",
        "Rates and latencies hold. For first tokens, turn buffering off in the proxy (nginx: "
        "proxy_buffering off); or set stream = false.",
    ),
    "unsteady_rate": (
        "The server's rate had not settled while the items were timed.",
        "Use a panel with several times more items than the concurrency.",
    ),
    "drift": (
        "A backend's rate rose or fell by over a quarter from its first passes to its last.",
        "Look for heat, throttling, a cache or other work. A long queue will run at the late rate "
        "if the cause lasts; more repeats show where it settles.",
    ),
}


def message(finding: Finding) -> str | None:
    """Return the message of a finding, or None if it is not one of this module's."""
    match finding:
        case CountDisagrees():
            evidence = (
                f"{figure(timed)} against {figure(counted)} requests/s at {load_of(condition)}"
                for condition, (timed, counted) in zip(
                    finding.conditions, finding.rates, strict=True
                )
            )
            return (
                "The rate by the timed items differs from a plain count of all answers: "
                f"{'; '.join(evidence)}. The lower rate is given. A long queue's latencies may "
                "differ from those shown."
            )
        case RateLimited():
            lost = (
                f" Labels leave out {counted(finding.given_up, 'request')} that it never accepted."
            )
            return (
                f"At {loads(finding)}, it refused {counted(finding.refusals, 'request')} for its "
                f"rate limit.{lost if finding.given_up else ''}"
            )
        case Stalled():
            stalled, longest = counted(finding.requests, "request"), duration(finding.longest_s)
            return f"At {loads(finding)}, {stalled} stalled, for up to {longest}."
        case NoTokenCounts():
            return (
                f"At {loads(finding)}, answers came without token counts, so their cost is unknown."
            )
        case Buffered():
            return f"At {loads(finding)}, something held each stream back until its end."
        case Reloaded():
            return (
                f"At {loads(finding)}, {counted(finding.requests, 'request')} waited up to "
                f"{figure(finding.longest_s)} s for the model to load."
            )
        case SlotsLeftOut():
            return f"At {loads(finding)}, a replica got no timed item, so it is not in the rate."
        case TooFewRequests():
            return (
                f"At {loads(finding)}, the panel is smaller than the concurrency and its items "
                "take uneven times, so a pass may end before the server has settled."
            )
        case MachineBusy():
            return (
                f"In {counted(finding.passes, 'pass')}, other programs took up "
                "to "
                f"{percent(finding.other_work)} of this machine's cores, so the rate may be low."
            )
        case Drift():
            evidence = (
                f"from {figure(early)} to {figure(late)} requests/s at {load_of(condition)}"
                for condition, (early, late) in zip(finding.conditions, finding.rates, strict=True)
            )
            return f"The rate drifted between the first passes and the last: {'; '.join(evidence)}."
    return None
