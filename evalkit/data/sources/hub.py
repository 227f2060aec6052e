"""Reading data sets of the `datasets` library: on the hub, saved in a folder, or in memory."""

from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import huggingface_hub.constants

from evalkit.data.sources.columnar import BATCH_ROWS, WHOLE_BATCH_ROWS, fill_from_arrow
from evalkit.data.sources.splits import choose_split
from evalkit.data.sources.table import Table, Wanted
from evalkit.errors import InputError
from evalkit.text import one_line


def read_hub(source: str, split: str | None, revision: str | None, wanted: Wanted) -> Table:
    """Read `owner/name` or `owner/name:config` at one commit, which the table records."""
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, _, config = source.partition(":")
    try:
        # Asked first, because `datasets` falls back on any cached revision when it gets no answer.
        commit = huggingface_hub.dataset_info(name, revision=revision, timeout=30).sha
        splits = _fetched(name, config or None, commit, split)
    except InputError:
        raise
    except Exception as error:  # these libraries share no base error
        hint = f" (write {name}:CONFIG)" if "Config name is missing" in str(error) else ""
        raise InputError(
            f"{source} is not a file here, and cannot be loaded as a hub data set{hint}: "
            f"{one_line(str(error), 300)}"
        ) from None
    table = read_dataset(splits, source, split, wanted)
    table.revision = commit
    return table


def _fetched(name: str, config: str | None, commit: str | None, split: str | None) -> Any:
    """Download only the chosen split's files. Given `split=`, `datasets` would fetch them all."""
    files = datasets.load_dataset_builder(name, config, revision=commit).config.data_files
    if not files:
        return datasets.load_dataset(name, config, revision=commit)
    by_split = {str(key): list(paths) for key, paths in files.items()}
    chosen = choose_split(list(by_split), split, name)
    return datasets.load_dataset(
        name,
        config,
        revision=commit,
        data_files={chosen: by_split[chosen]},
        verification_mode="no_checks",
    )


def read_saved(folder: Path, split: str | None, wanted: Wanted) -> Table:
    """Read a folder that `save_to_disk` wrote as a table."""
    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{folder} cannot be read as a saved data set: {error}") from None
    return read_dataset(saved, folder.resolve().name, split, wanted)


def read_dataset(dataset: Any, name: str, split: str | None, wanted: Wanted) -> Table:
    """Read a Dataset, or one split of a DatasetDict, as a table."""
    if isinstance(dataset, datasets.DatasetDict):
        split = choose_split([str(key) for key in dataset], split, name)
        dataset = dataset[split]
        name = f"{name} (split {split})"
    elif split is not None and split != str(dataset.split):
        raise InputError(f"{name} is a single split: leave out --split")
    table = Table(name, "row")
    names = [dataset.column_names[at] for at in table.choose(dataset.column_names, wanted)]
    chosen = dataset if wanted.whole else dataset.select_columns(list(dict.fromkeys(names)))
    pieces = chosen.with_format("arrow").iter(WHOLE_BATCH_ROWS if wanted.whole else BATCH_ROWS)
    batches = (batch for piece in pieces for batch in piece.to_batches())
    return fill_from_arrow(table, dataset.features.arrow_schema, batches, chosen.features.to_dict())
