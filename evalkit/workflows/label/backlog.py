"""The rows that still need an answer, as the requests that would give them one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evalkit.data.limits import MAX_ITEM_CHARS
from evalkit.data.queue import texts_of
from evalkit.store.journal import Entry, Journal
from evalkit.task.prompts import renderer
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.queue import Queue


@dataclass(slots=True)
class Work:
    """One request's rows."""

    prompts: dict[str, str]  # by the row's number
    tries: int = 0

    def apart(self, rows: Sequence[str]) -> list["Work"]:
        return [Work({row: self.prompts[row]}) for row in rows]


def backlog(
    queue: Queue, journal: Journal, variant: TaskVariant
) -> Iterator[tuple[list[Work], list[Entry]]]:
    """Batch by batch: what to send, and the outcomes of rows that cannot be sent.

    A pack holds the same rows whenever the job is resumed, since a label may depend on them.
    """
    render, size = renderer(variant.task.template), variant.pack_size
    pack: dict[str, str] = {}
    members, is_fresh = 0, True

    def closed() -> list[Work]:
        return [Work(pack)] if is_fresh and pack else Work(pack).apart(list(pack))

    for batch in queue.batches():
        known = {row: outcome for row, outcome, _ in journal.between(batch.rows)}
        works, unsendable = [], []
        for row, values in zip(batch.rows, batch.values, strict=True):
            if (before := known.get(row)) != "valid":
                texts = texts_of(values[:-1])
                try:
                    _require_sendable(texts)
                    pack[str(row)] = render(str(row), dict(zip(queue.fields, texts, strict=True)))
                except Exception as error:  # a template can raise whatever its filters raise
                    outcome = error.outcome if isinstance(error, _Unsendable) else "template_error"
                    unsendable.append(Entry(row, outcome, json.dumps(str(error))))
                    continue
            members, is_fresh = members + 1, is_fresh and before is None
            if members == size:
                works += closed()
                pack, members, is_fresh = {}, 0, True
        yield works, unsendable
    yield closed(), []


class _Unsendable(Exception):
    def __init__(self, outcome: str, cause: str) -> None:
        super().__init__(cause)
        self.outcome = outcome


def _require_sendable(texts: list[str]) -> None:
    if not (length := sum(map(len, texts))):
        raise _Unsendable("no_text", "it has no text")
    if length > MAX_ITEM_CHARS:
        raise _Unsendable("too_long", f"it is over {MAX_ITEM_CHARS:,} characters")
