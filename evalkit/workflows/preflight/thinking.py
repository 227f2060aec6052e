"""Does the model think as the task says, and does an answer come of it?"""

from collections.abc import Iterator

from evalkit.store.facts import Response
from evalkit.store.manifest import StoredFinding
from evalkit.task.request import Request


def thinking_problems(request: Request, replies: list[Response]) -> Iterator[StoredFinding]:
    answers = [one for one in replies if not one.failure]
    if any(one.answered_in_reasoning for one in answers):
        message = "the server put the answer in its reasoning field, and left the content empty"
        yield StoredFinding(code="answer_in_reasoning", message=message)
    elif not request.decoding.thinking and any(one.thought for one in answers):
        message = "the model thought before answering, although thinking is meant to be off"
        yield StoredFinding(code="thinking_on", message=message)
    elif request.decoding.thinking and answers and not any(one.thought for one in answers):
        message = "the model answered at once, although thinking is meant to be on"
        yield StoredFinding(code="thinking_off", message=message)


def empty_answers(replies: list[Response]) -> Iterator[StoredFinding]:
    answers = [one for one in replies if not one.failure]
    if answers and not any(one.text.strip() or one.refusal for one in answers):
        yield StoredFinding(code="empty_answers", message="when checked, every answer was empty")
