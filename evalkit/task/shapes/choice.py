"""Reading an answer that must be one of a few texts, each of which stands for a label."""

from collections.abc import Mapping

from evalkit.task.answers import HAS_NO_TEXT, HIT_THE_CAP, WAS_THINKING, Answer, ParsedAnswer
from evalkit.task.fields import Field
from evalkit.task.shapes.config import ShapeCode


class ChoiceReader:
    """A parser for answers that must be exactly one of a few texts."""

    def __init__(self, field: Field, values: Mapping[str, object], opening: str = "") -> None:
        """Take each text's value, and a prefilled `opening` that some servers repeat."""
        self._field = field
        self._opening = opening.strip()
        self._parsed_by_text = {
            text.strip(): ParsedAnswer("valid", {field.path: field.label_of(value)})
            for text, value in values.items()
        }

    def read(self, answer: Answer) -> ParsedAnswer:
        """Return the label that the answer's text stands for, or why it is not valid."""
        text = answer.text.strip().removeprefix(self._opening).strip()
        parsed = self._parsed_by_text.get(text)
        # A whole choice may use up the cap. One that is the start of another may have been cut.
        if answer.finish_reason == "length" and (
            not parsed
            or any(other != text and other.startswith(text) for other in self._parsed_by_text)
        ):
            return ParsedAnswer("truncated")
        return parsed or ParsedAnswer("schema_violation" if text else "empty")

    def cause(self, answer: Answer, outcome: str) -> str:
        """Say in a few words why an answer is not valid."""
        if answer.thought:
            return WAS_THINKING
        causes = {"truncated": HIT_THE_CAP, "empty": HAS_NO_TEXT}
        return causes.get(outcome, "it is not one of the choices")

    def code(self) -> ShapeCode:
        """Return the code that parses an answer in the same way in an exported program."""
        text = "answer.strip()"
        if self._opening:
            text += f".removeprefix({self._opening!r}).strip()"
        choices = {
            text: self._field.answer_with(parsed.label)
            for text, parsed in self._parsed_by_text.items()
        }
        return ShapeCode(f"[CHOICES[{text}]]", choices)
