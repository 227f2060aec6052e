"""Keep another model's answers out of a job: check its server, and delete what is not trusted.

What the server says of itself is checked every 30 s. Without a digest of its weights, the model is
also asked again: before stored answers are trusted, after an outage, now and then, and at the end.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from evalkit import clock
from evalkit.execution.concurrency import MAX_PER_REPLICA
from evalkit.execution.sender import Sink
from evalkit.servers.model_check import (
    CHECK_ROWS,
    KnownAnswer,
    KnownAnswers,
    ModelChanged,
    ModelEvidence,
    RecheckCounts,
    ask_again,
)
from evalkit.servers.server import ServerChanged
from evalkit.servers.session import ServerSession
from evalkit.store.facts import Response
from evalkit.store.journal import Answers
from evalkit.text import counted
from evalkit.verbs.label.backlog import EntryFormat, Row
from evalkit.verbs.label.server_check import CheckedServer

# A running job asks its model again once both have passed, which adds at most 1% to its requests.
_ASK_EVERY_S = 600
_ASK_EVERY_ANSWERS = 2500
_MIN_ANSWERS_TO_CHECK = (
    50  # new answers, for a check before writing where nothing else calls for one
)
_MAX_SAMPLED_ROWS = 5000  # of a queue's rows, at most, for stored answers
_MAX_SAMPLED_CHARS = 30_000_000  # of those rows
_CHECKS_WHEN_SAMPLING = 3
_LATEST_ANSWERS = 10 * CHECK_ROWS
_SUSPECT_P_VALUE = 0.04  # at which the latest answers are compared with the earliest


class JournalSample(NamedTuple):
    """A sample of the journal's answers to the queue's rows."""

    verified: list[KnownAnswer]  # in a random order
    later: list[KnownAnswer]  # those that came after the last good check, in their order


class ModelWatch:
    """The checks of one labeller's model, and the marks that they leave in the journal."""

    def __init__(
        self,
        session: ServerSession,
        server: CheckedServer,
        answers: Answers,
        sink: Sink,
        concurrency: Callable[[], int],
    ) -> None:
        """`concurrency` returns that at which the job sends its rows."""
        self._concurrency = concurrency
        self.scopes = [answers.scope]  # of all the answers from this server
        self.is_checked = True  # its server could be asked after the last answer
        self.asked = 0  # rows, in all of its checks
        self._session = session
        self._server = server
        self._answers = answers
        self._journal = answers.journal
        self._sink = sink
        self._has_digest = bool(server.facts.identity and server.facts.identity.digest)
        self._known = KnownAnswers()
        self._collects_answers = not self._has_digest  # new answers, for want of older ones
        self._evidence = ModelEvidence.before_any_check(server.variant)
        self._recent: deque[KnownAnswer] = deque(
            maxlen=CHECK_ROWS + max(server.condition.concurrency, MAX_PER_REPLICA)
        )
        self._unverified = 0  # answers since the last good check
        self._asked_at = clock.now()
        self._away: set[int] = set()  # replicas, until they answer again
        self._returned: set[int] = set()

    async def require_the_runs_model(self, known: KnownAnswers, concurrency: int | None) -> None:
        """Raise ModelChanged unless the model gives the labels that it gave in a run."""
        self._use_known_answers(known)
        await self._check(concurrency)
        self._evidence.require_no_change()

    async def require_the_journals_model(
        self, stored: JournalSample, concurrency: int | None
    ) -> int:
        """Raise ModelChanged unless the model gives the labels that the journal has.

        Answers that came after the last good check are deleted if they alone differ. Return how
        many were. `concurrency` is that at which the answers were given, if that is known.
        """
        is_verified = bool(self._evidence.checks or self._has_digest)
        seen = RecheckCounts(*self._journal.noise(self._answers.scope))
        if not is_verified:
            self._use_known_answers(KnownAnswers(stored.verified + stored.later, seen))
        noise = ModelEvidence.before_any_check(self._server.variant).noise

        def is_suspect(found: RecheckCounts) -> bool:
            if self._has_digest:  # they are at most 30 s of work
                return bool(found.changed)
            evidence = ModelEvidence(noise, found)
            has_jumped = ModelEvidence(noise.plus(seen), found, expects_no_jump=True).has_jumped
            return has_jumped or evidence.chance <= _SUSPECT_P_VALUE

        newest = await self._ask(
            stored.later[: -CHECK_ROWS - 1 : -1], concurrency, is_alarming=is_suspect
        )
        if stored.later and not is_suspect(newest):
            # They are of this model. Whether the earlier ones are is asked before writing.
            self._unverified = _MIN_ANSWERS_TO_CHECK
            return 0
        if not is_verified and len(self._known):
            noise = noise.plus(await self._check(concurrency))
            self._evidence.require_no_change()
        if not is_suspect(newest):
            return 0
        if not is_verified:
            self._collects_answers = True
            self._use_known_answers(KnownAnswers(stored.verified, seen))
        return self.forget(ModelChanged(newest))

    def sees_a_return(self, response: Response) -> bool:
        """Note when a replica goes away, and return whether this check shows it to be back."""
        if response.unreachable or (response.failure and response.role == "check"):
            self._away.add(response.replica)
        elif response.role == "check" and response.replica in self._away:
            self._away.remove(response.replica)
            self._returned.add(response.replica)
            self._recent.clear()
            return True
        return False

    def note(self, answer: KnownAnswer, label: str | None) -> None:
        """Record a new answer, so that it can be asked again. `label` is its first field's."""
        self._unverified += 1
        self._recent.append(answer)
        if self._collects_answers and self._known.has_room_for(label):
            self._known.keep(answer)

    @property
    def is_due(self) -> bool:
        """Whether the model is to be asked again while the job runs."""
        if self._has_digest:
            return False
        is_long_ago = (
            self._unverified >= _ASK_EVERY_ANSWERS and clock.now() - self._asked_at > _ASK_EVERY_S
        )
        return is_long_ago or bool(self._returned)

    async def check_the_server(self) -> None:
        """Raise ServerChanged if the server says that it has changed. Mark the answers so far."""
        position = self._journal.last_id
        self.is_checked = await self._session.require_unchanged()
        if self.is_checked:
            self._journal.mark(self.scopes, position, is_verified=self._has_digest)

    async def check_the_model(self) -> None:
        """Ask the model again, and mark the answers. Raises ModelChanged if it has changed."""
        position = self._journal.last_id
        replicas = sorted(self._returned)
        self._returned = set()
        # These came before the load fell, at the job's end.
        recent = list(self._recent)[-CHECK_ROWS - self._concurrency() :][:CHECK_ROWS]
        found = await self._check(replicas=replicas)
        self._asked_at = clock.now()
        if found.rows and not self._evidence.doubted.rows:
            self._unverified = 0
            self._journal.mark(self.scopes, position, is_verified=True)
        elif self._evidence.has_changed and len(recent) == CHECK_ROWS:
            # A cache can change a few labels for good. That also shows in the
            # latest answers, which another model would have given itself.
            self._evidence.allow_for(await self._ask(recent, replicas=replicas))
        self.is_checked &= bool(found.rows) or len(self._known) < CHECK_ROWS
        self._evidence.require_no_change()

    async def check_before_writing(self) -> None:
        """Ask the model again unless few answers are at stake. Mark them if no doubt is left."""
        is_at_stake = (
            self._unverified >= _MIN_ANSWERS_TO_CHECK
            or self._returned
            or self._evidence.doubted.rows
        )
        if is_at_stake and not self._has_digest:
            await self.check_the_model()
        if self.is_checked and not self._evidence.doubted.rows:
            self._journal.mark(self.scopes, self._journal.last_id, is_verified=True)

    def requests_after(self, answers: int) -> int:
        """Return the requests of the check before writing, once so many more answers have come."""
        is_due = self._unverified + answers >= _MIN_ANSWERS_TO_CHECK
        return CHECK_ROWS if is_due and not self._has_digest else 0

    def forget(self, error: ServerChanged) -> int:
        """Delete the answers since the last check that would have seen this change. Count them."""
        since_verified = isinstance(error, ModelChanged)
        return sum(
            self._journal.forget(scope, since_verified=since_verified) for scope in self.scopes
        )

    def _use_known_answers(self, known: KnownAnswers) -> None:
        """Check the model against these answers from now on, starting with no evidence."""
        self._known = known
        self._collects_answers &= len(known) < CHECK_ROWS
        self._evidence = ModelEvidence.before_any_check(self._server.variant, known.noise)
        self._evidence.expects_no_jump = bool(len(known))

    async def _check(
        self, concurrency: int | None = None, replicas: Sequence[int] = ()
    ) -> RecheckCounts:
        """Ask the model about the next known rows, and add the result to the evidence.

        A task that samples may be so noisy that one check shows little, so a doubt gets more.
        """
        evidence = self._evidence
        total = RecheckCounts()
        checks = _CHECKS_WHEN_SAMPLING if self._server.variant.task.temperature else 1
        for _ in range(checks):
            found = await self._ask(self._known.draw(), concurrency, replicas, evidence.is_alarming)
            total = total.plus(found)
            if evidence.add(found):
                self._journal.add_noise(self._answers.scope, found)
                break
            if evidence.has_changed:
                break
        return total

    async def _ask(
        self,
        known: Sequence[KnownAnswer],
        concurrency: int | None = None,
        replicas: Sequence[int] = (),
        is_alarming: Callable[[RecheckCounts], bool] = lambda _: False,
    ) -> RecheckCounts:
        """Send rows with known answers again, and count how many answers differ."""
        if not known:
            return RecheckCounts()
        server = self._server
        load = server.condition.load
        slowest_s = server.facts.setups[server.variant.name].latency_s or 1.0
        self.asked += len(known) * server.variant.pack_size
        async with self._session.requester(load, "check", self._sink, slowest_s) as requester:
            in_use = [replica for replica in requester.replicas if replica not in self._away]
            requester = replace(requester, replicas=list(replicas) or in_use or requester.replicas)
            return await ask_again(
                requester, server.variant, known, concurrency or self._concurrency(), is_alarming
            )


def deletion_note(answers: int) -> str:
    """Return the sentence that says how many unverified answers were deleted."""
    return f"Deleted {counted(answers, 'answer')} that arrived after the model was last verified"


def stored_answers(
    answers: Answers, server: CheckedServer, rows: Iterable[Row], count: int
) -> JournalSample:
    """Sample the journal's valid answers to a queue of `count` rows, each with its neighbours."""
    if not answers.valid:
        return JournalSample([], [])
    stored_as = EntryFormat(server.variant)
    verified = answers.journal.verified(answers.scope)
    latest_keys = answers.latest_keys(_LATEST_ANSWERS)
    stride = count // _MAX_SAMPLED_ROWS + 1
    found: dict[int, KnownAnswer] = {}  # by the entry's id
    chars = 0
    for number, pack in enumerate(_packs(rows, server.variant.pack_size)):
        is_wanted = number % stride == 0 and chars < _MAX_SAMPLED_CHARS
        for row in (row for row in pack if is_wanted or row.key in latest_keys):
            if entry := answers.valid_entry(row.key):
                prompts = {str(each.position + 1): each.prompt for each in pack}
                found[entry[0]] = KnownAnswer(
                    str(row.position + 1), stored_as.labels_in(entry[1]), prompts
                )
                chars += len(row.prompt)
    trusted = [answer for entry_id, answer in found.items() if entry_id <= verified]
    random.shuffle(trusted)
    others = [found[entry_id] for entry_id in sorted(found) if entry_id > verified]
    return JournalSample(trusted, others)


def _packs(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    sendable = (row for row in rows if not row.outcome)
    while pack := list(islice(sendable, size)):
        yield pack
