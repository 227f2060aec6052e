"""Bring the journals of releases 2 and 3 up to date. This needs the job's server and its queue.

Release 2 stored answers by row number. Release 3 computed a request's scope without the settings of
a `json_schema`, added `think` to a user's own request, and kept one account without a name.
"""

from dataclasses import replace

import msgspec

from evalkit.data.queue import Queue
from evalkit.execution.spending import Ledger
from evalkit.store.manifest import ExampleRequest, SetupFacts
from evalkit.store.migrations import first_numbered_row, has_numbered_rows, key_numbered_rows
from evalkit.task.variant import TaskVariant
from evalkit.verbs.label.backlog import render_rows
from evalkit.verbs.label.output import JobRecord
from evalkit.verbs.label.server_check import CheckedServer, task_digest


class JournalMigration:
    """The migration of one job's journal. Create it before the server is checked."""

    def __init__(self, record: JobRecord, queue: Queue, variant: TaskVariant) -> None:
        """Raises InputError if a journal of release 2 has another task or another queue."""
        self._record = record
        self._queue = queue
        self._first_row = None
        if not record.name and has_numbered_rows(record.journal.database):
            self._first_row = first_numbered_row(record.journal.database, queue, variant)
            record.header.task_digest = task_digest(variant)

    def move_release_3_scopes(self, server: CheckedServer) -> None:
        """Copy release 3's answers to the scope that their job's request has now."""
        journal = self._record.journal
        headers = journal.headers() | {self._record.name: self._record.header}
        for output, header in headers.items():
            sent = header.backend.setups.get(server.variant.name, SetupFacts()).request
            if not sent:
                continue
            then = replace(server, model_digest=header.model_digest)
            scope = then.scope(sent=_without_added_think(server, sent))
            if scope != header.scope == then.scope(sent=_as_release_3_saw_it(sent)):
                journal.copy_scope(header.scope, scope)
                header.scope = scope
                journal.save(output, header)

    def key_release_2_rows(self, server: CheckedServer) -> None:
        """Store release 2's answers by their rows' keys, under the request that gave them."""
        if self._first_row is None:
            return
        variant = server.variant
        header = self._record.header
        header.scope = server.scope(sent=header.backend.setups[variant.name].request)
        header.model_digest = server.model_digest
        whole = Queue(replace(self._queue.source, limit=None), self._queue.fields)
        whole.scan(lambda _: None)
        rows = render_rows(variant, whole.fields, whole.texts())
        keys = ((self._first_row + row.position, row.key) for row in rows)
        self._record.save()
        max_tokens = variant.shape.decoding.max_tokens
        key_numbered_rows(self._record.journal.database, header.scope, max_tokens, keys)


def name_old_account(ledger: Ledger, name: str) -> None:
    """Give the model's name to the one account that an older journal kept."""
    if "" in ledger.accounts:
        ledger.accounts[name] = ledger.accounts.pop("")


def _without_added_think(server: CheckedServer, sent: ExampleRequest) -> ExampleRequest:
    """Remove the `think` that release 3 added to a user's request, if it changed no answer."""
    now = server.facts.setups[server.variant.name].request
    if server.may_think or not now or "think" in now.body:
        return sent
    body = {key: value for key, value in sent.body.items() if key != "think"}
    return msgspec.structs.replace(sent, body=body)


def _as_release_3_saw_it(sent: ExampleRequest) -> ExampleRequest:
    """Remove what a `response_format` says, since release 3's scope only noted its presence."""
    if "response_format" not in sent.body:
        return sent
    return msgspec.structs.replace(sent, body=sent.body | {"response_format": {}})
