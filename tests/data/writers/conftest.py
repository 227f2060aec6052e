import pytest

from evalkit.data.queue import Queue, QueueSource
from evalkit.data.writers.text import AddedColumns
from evalkit.verbs.label.output import writer_for


@pytest.fixture
def carry(tmp_path):
    """Copy a source into a format with one added column. Return the file and the early warnings."""

    def carry(source, suffix, answer="yes", **reading):
        if isinstance(source, tuple):
            name, content = source
            source = tmp_path / name
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        queue, path = (
            Queue(QueueSource(source=source, **reading), ["text"]),
            tmp_path / f"o.{suffix}",
        )
        writer = writer_for(path, queue.table)
        queue.scan(lambda batch: writer.inspect_batch(batch.whole))
        warnings = queue.table.warnings + writer.warnings
        batches = ((batch.whole, [(answer,)] * len(batch.texts)) for batch in queue.batches())
        with path.open("wb") as file:
            writer.write(file, AddedColumns(["added"], [(answer,)], batches))
        assert queue.table.warnings + writer.warnings == warnings
        return path, "\n".join(warnings)

    return carry
