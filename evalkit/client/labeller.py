"""Read a response into one prediction for each row of its request."""

from typing import Any, NamedTuple

from evalkit.store.facts import Response
from evalkit.task.variant import TaskVariant


class Prediction(NamedTuple):
    """The outcome of one row in one request."""

    row: str
    outcome: str
    answer: Any = None  # if it is valid, laid out as in the task's schema
    cause: str = ""  # if it is not
    confidence: float | None = None


def predictions_in(response: Response, variant: TaskVariant) -> list[Prediction]:
    """Read a response into a prediction for each of its rows."""
    outcomes = [parsed.outcome for parsed in variant.read(response)]
    answers = variant.shape.values(response) if "valid" in outcomes else [None] * len(outcomes)
    confidences = response.confidences or [None] * len(outcomes)
    return [
        Prediction(row, outcome, answer, confidence=confidence)
        if outcome == "valid"
        else Prediction(row, outcome, cause=variant.cause(response, outcome))
        for row, outcome, answer, confidence in zip(
            response.items, outcomes, answers, confidences, strict=True
        )
    ]
