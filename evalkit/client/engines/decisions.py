"""The decision routes, `/v1/systemone` and OpenAI's `/v1/decisions`: their bodies and replies.

Each gives every option's probability from one forward pass. None streams.
"""

from typing import Any

import msgspec

from evalkit.client.stream import DECODE_ERRORS, StreamReader, list_at, number_at, text_at
from evalkit.store.facts import Response
from evalkit.task.answers import label_text
from evalkit.task.request import Question, Questions, Request

_OWN_QUESTION = "Answer by the instructions."


def decision_body(request: Request, model: str, *, is_vllm: bool) -> dict[str, Any]:
    """Return a request's JSON body. It has no optional key, as servers refuse unknown ones."""
    assert request.questions
    route, questions = request.questions
    body: dict[str, Any] = {"model": model}
    rubric = request.rubric
    if is_vllm and route == "systemone":  # it puts a question after the item, past any cache
        body["instructions"] = rubric
        rubric = ""
    texts = [f"{rubric}\n\n{question.text}".strip() or _OWN_QUESTION for question in questions]
    pairs = zip(questions, texts, strict=True)
    if route == "systemone":
        asked = {question.name: _systemone_question(question, text) for question, text in pairs}
        return body | {"state": request.prompt, "questions": asked}
    return body | {"input": request.prompt, "questions": [_openai_question(*one) for one in pairs]}


def _systemone_question(question: Question, instructions: str) -> dict[str, Any]:
    criteria = {label: description or None for label, description in question.options}
    if not question.is_yes_or_no:
        return {"type": "choice", "instructions": instructions, "criteria": criteria}
    return {"type": "noul", "instructions": _with_descriptions(question, instructions)}


def _openai_question(question: Question, instructions: str) -> dict[str, Any]:
    if question.is_yes_or_no:
        instructions = _with_descriptions(question, instructions)
        return {"type": "predicate", "name": question.name, "instructions": instructions}
    choices = [
        {"value": label} | ({"description": description} if description else {})
        for label, description in question.options
    ]
    return {
        "type": "choice",
        "name": question.name,
        "instructions": instructions,
        "choices": choices,
    }


def _with_descriptions(question: Question, instructions: str) -> str:
    """Add to a yes-or-no question what the rubric says of true and of false."""
    return instructions + "".join(
        f"\n- {label}: {text}" for label, text in question.options if text
    )


class DecisionReader(StreamReader):
    """Reads a decision's reply. The response's text is a JSON object of the chosen labels."""

    def __init__(self, response: Response, questions: Questions) -> None:
        super().__init__(response)
        self._questions = questions.asked
        self._parts: list[bytes] = []
        self._usage: object = None

    def feed(self, data: bytes, at_s: float) -> None:
        self._parts.append(data)

    def close(self, at_s: float, *, streamed: bool = True) -> None:
        super().close(at_s, streamed=False)
        response = self.response
        if response.prompt_tokens:  # no answer is written, so 0 is a true count
            response.output_tokens = max(number_at(self._usage, "output_tokens") or 0, 0)

    def _read_rest(self, line: bytes, at_s: float) -> None:
        body = b"".join(self._parts)
        response = self.response
        try:
            reply = msgspec.json.decode(body)
            if reply.get("error"):
                self._fail_with_body(body)
                return
            self._read_answers(reply["answers"])
        except (*DECODE_ERRORS, LookupError, TypeError, AttributeError):
            self._fail(f"not a decision's reply: {body.decode(errors='replace')}")
            return
        usage = self._usage = reply.get("usage")
        response.finish_reason = "stop"
        response.model = text_at(reply, "model") or ""
        response.reply_id = text_at(reply, "id") or ""
        response.prompt_tokens = number_at(usage, "input_tokens")
        response.cached_tokens = number_at(usage, "input_tokens_details", "cached_tokens")
        response.cache_write_tokens = number_at(usage, "input_tokens_details", "cache_write_tokens")

    def _read_answers(self, answers: Any) -> None:
        """Record each question's label, and the probability of the first one's."""
        names = [question.name for question in self._questions]
        if isinstance(answers, list):
            answers = {
                one.get("name") or name: one for name, one in zip(names, answers, strict=False)
            }
        if any(answer.get("type") == "refusal" for answer in answers.values()):
            self.response.refusal = "it refused to decide"
            return
        chosen = [_chosen(question, answers[question.name]) for question in self._questions]
        labels = {name: label for name, (label, _) in zip(names, chosen, strict=True)}
        self._add_text(msgspec.json.encode(labels).decode(), None, None)
        self.response.confidences = (chosen[0][1],)
        if chosen[0][1] is None:
            self.response.confidence_problem = "it gives no probability for the label that it chose"


def _probability(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= 1 else None


def _chosen(question: Question, answer: dict[str, Any]) -> tuple[str, float | None]:
    """Return the chosen label and its probability, which is not a server's own `confidence`."""
    if question.is_yes_or_no:
        if (yes := _probability(answer.get("noul", answer.get("probability")))) is None:
            raise LookupError(question.name)
        return label_text(yes >= 0.5), max(yes, 1 - yes)
    label = label_text(answer["choice"])
    probabilities = answer.get("probabilities") or {}
    if listed := list_at(probabilities):
        probabilities = {label_text(entry["value"]): entry["probability"] for entry in listed}
    return label, _probability(probabilities.get(label))
