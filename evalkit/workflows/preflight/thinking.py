"""Check that the model thinks only when the task says so, and that it gives an answer."""

from collections.abc import Iterator

from evalkit.store.facts import Response
from evalkit.store.manifest import StoredFinding
from evalkit.task.request import Request


def thinking_problems(request: Request, replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if thinking is not as requested, or the answer is in the reasoning field."""
    answers = [reply for reply in replies if not reply.failure]
    if any(reply.answered_in_reasoning for reply in answers):
        message = "the server put the answer in its reasoning field, and left the content empty"
        yield StoredFinding(code="answer_in_reasoning", message=message)
    elif not request.decoding.thinking and any(reply.thought for reply in answers):
        message = "the model thought before answering, although the task does not ask for that"
        yield StoredFinding(code="thinking_on", message=message)
    elif request.decoding.thinking and answers and not any(reply.thought for reply in answers):
        message = "the model answered at once, although thinking is meant to be on"
        yield StoredFinding(code="thinking_off", message=message)


def empty_answers(replies: list[Response]) -> Iterator[StoredFinding]:
    """Yield a finding if every answer was empty."""
    answers = [reply for reply in replies if not reply.failure]
    if answers and not any(reply.text.strip() or reply.refusal for reply in answers):
        yield StoredFinding(code="empty_answers", message="when checked, every answer was empty")
