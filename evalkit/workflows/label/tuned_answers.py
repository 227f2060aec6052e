"""The answers that a tune's winner has already given, which a job need not ask for again."""

from collections.abc import Iterator
from dataclasses import dataclass

from evalkit.analysis.scoring.models import failed_if_other_model
from evalkit.client.labeller import predictions_in
from evalkit.store.conditions import Condition
from evalkit.store.journal import Entry
from evalkit.store.reader import StoredRun
from evalkit.store.rows import StoredRow
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.backlog import key_of
from evalkit.workflows.label.journal_writer import EntryFormat


@dataclass(frozen=True)
class TunedAnswers:
    """A tune and its winner."""

    run: StoredRun
    winner: Condition

    def is_of(self, queue_digest: str) -> bool:
        """Return whether the tune drew its rows from this very queue."""
        return bool(self.run.manifest.tune and self.run.manifest.tune.queue_digest == queue_digest)

    def entries(
        self, variant: TaskVariant, model: str | None, queue_digest: str
    ) -> Iterator[Entry]:
        """Yield the valid answers. Those of a pack count only for the file whose pack it is."""
        stored_as = EntryFormat(variant)
        is_packed = variant.pack_size > 1
        if is_packed and not self.is_of(queue_digest):
            return
        keys = self._keys(variant)
        for stored in self.run.passes:
            is_own = stored.start.condition == self.winner and not stored.end.server_away
            if is_own and not (is_packed and stored.start.stage in ("panel", "long")):
                for response in stored.scored:
                    for found in predictions_in(failed_if_other_model(response, model), variant):
                        if found.outcome == "valid" and found.row in keys:
                            yield stored_as.entry(keys[found.row], found)

    def _keys(self, variant: TaskVariant) -> dict[str, bytes]:
        """Return each row's key in a journal. Without its text, only the task's own has one."""
        panel = self.run.panel
        assert panel
        keys = {row: key_of(prompt) for row, prompt in variant.prompts.items()}
        for row in panel.items if variant.task.template == panel.variant.task.template else ():
            if isinstance(row, StoredRow) and row.key:
                keys[row.id] = bytes.fromhex(row.key)
        return keys
