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
    rows = zip(response.items, outcomes, answers, confidences, strict=True)
    predictions = []
    for row, outcome, answer, confidence in rows:
        if outcome == "valid":
            predictions.append(Prediction(row, outcome, answer, confidence=confidence))
        else:
            predictions.append(Prediction(row, outcome, cause=variant.cause(response, outcome)))
    return predictions
