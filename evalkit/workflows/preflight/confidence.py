"""Check that a backend gives log-probabilities, and that they are real."""

from itertools import islice

from evalkit.client.engines.probe import Unusable
from evalkit.execution.sender import Requester
from evalkit.task.variant import TaskVariant
from evalkit.text import one_line
from evalkit.workflows.preflight.result import PreflightResult

_MOST_REQUESTS = 8
_ENOUGH = 3


async def confidence_problem(requester: Requester, variant: TaskVariant) -> str | None:
    """Return why a backend gives no confidence, or None if most of a few answers have one."""
    requests = variant.requests(islice(variant.prompts, _MOST_REQUESTS * variant.pack_size))
    real = 0
    problems = list[str]()
    failure = "none of its answers is valid"
    for request in islice(requests * _ENOUGH, _MOST_REQUESTS):
        reply = await requester.ask(request)
        if reply.failure:
            failure = f"a request for log-probabilities fails ({one_line(reply.error, 200)})"
        elif all(parsed.outcome == "valid" for parsed in variant.read(reply)):
            problems += filter(None, [reply.confidence_problem])
            real += 0 if reply.confidence_problem else 1
        if max(real, len(problems)) == _ENOUGH:
            break
    cause = max(problems, key=problems.count, default=failure)
    return None if real > len(problems) else f"it cannot give a confidence: {cause}"


def require_a_variant_with_confidence(
    variants: list[TaskVariant], learned: PreflightResult
) -> None:
    """Raise Unusable if the preflight left out every variant that asks for a confidence."""
    asking = {variant.name for variant in variants if variant.gives_confidence}
    if not asking & learned.setups.keys():
        raise Unusable(next(found.message for found in learned.problems if found.variant in asking))
