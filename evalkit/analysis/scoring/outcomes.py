"""What became of each request."""

from functools import lru_cache
from typing import Any

from evalkit.panel.panel import LoadedPanel
from evalkit.record.facts import Response
from evalkit.task.labels import label_text
from evalkit.task.schema import parse_answer

# In order: a request's outcome is the first that applies.
OUTCOMES = (
    "timeout",
    "connection_error",
    "server_error",
    "incomplete_stream",
    "refused",
    "truncated",
    "empty",
    "invalid_json",
    "schema_violation",
    "valid",
)
FAILURE_OUTCOMES = {
    "timeout": "timeout",
    "connection": "connection_error",
    "server": "server_error",
    "cut": "incomplete_stream",
    "size": "truncated",
}
_RUNAWAY_BLANKS = 32

Judgement = tuple[str, str | None]  # the outcome, and a valid answer's label


class Judge:
    def __init__(self, panel: LoadedPanel) -> None:
        self._schema = panel.variant.schema
        self._label_path = panel.variant.task.label.split(".")
        self._cap = panel.variant.task.max_tokens
        # At temperature 0 most answers repeat from pass to pass.
        self._judge_text = lru_cache(maxsize=50_000)(self._read)

    def __call__(self, response: Response) -> Judgement:
        if response.failure:
            return FAILURE_OUTCOMES[response.failure], None
        if response.refusal or response.finish_reason == "content_filter":
            return "refused", None
        if response.finish_reason == "length":
            return "truncated", None
        judgement = self._judge_text(response.text)
        if judgement[0] in ("empty", "invalid_json") and response.output_tokens == self._cap:
            return "truncated", None  # some servers say "stop" at the cap
        return judgement

    def cause(self, response: Response, outcome: str) -> str:
        """Why a request is not valid, in a few words."""
        if response.error:
            return response.error
        if outcome == "schema_violation":
            return self._schema.violation(parse_answer(response.text))
        if outcome == "refused":
            return response.refusal or "a content filter stopped it"
        if response.thought:
            return "the model was thinking instead of answering"
        if outcome == "truncated":
            blanks = len(response.text) - len(response.text.rstrip())
            runaway = blanks >= min(_RUNAWAY_BLANKS, self._cap // 2)
            return (
                "it wrote whitespace up to the output cap" if runaway else "it hit the output cap"
            )
        try:
            parse_answer(response.text)
        except ValueError as error:
            return str(error) if outcome == "invalid_json" else "it has no text"
        return ""

    def _read(self, text: str) -> Judgement:
        if not text or text.isspace():
            return "empty", None
        try:
            value: Any = parse_answer(text)
        except ValueError:
            return "invalid_json", None
        if not self._schema.accepts(value):
            return "schema_violation", None
        for name in self._label_path:
            if not isinstance(value, dict) or name not in value:
                return "valid", None
            value = value[name]
        return "valid", label_text(value)


def rationale_of(valid_text: str) -> str:
    answer = parse_answer(valid_text)
    rationale = answer.get("rationale") if isinstance(answer, dict) else None
    return label_text(rationale if isinstance(rationale, str) else valid_text)
