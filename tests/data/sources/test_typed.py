"""Workbooks, Parquet, DataFrames and data sets, whose cells have types of their own."""

from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import openpyxl
import pandas as pd
import pytest

from evalkit.data.freeze.steps import freeze_panel
from evalkit.errors import InputError


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def labels_of(source, **options):
    options = {"text": "text", "label": "label", "size": "all"} | options
    items = freeze_panel(source, "panel", **options).panel.items
    return {next(iter(item.fields.values())): item.label for item in items}


@pytest.mark.parametrize("size", ["all", 6])
@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["Yes", "yes ", "no", "No", "no", "no"], {"Yes", "no"}),
        ([1, 0, None, 1, 0, 1], {"0", "1"}),
        ([0.5, 1.0, 0.5, 1.0, 0.5, 1.0], {"0.5", "1"}),
        ([True, False] * 3, {"true", "false"}),
    ],
)
def test_format_and_row_order_do_not_change_the_digest(labels, names, size):
    texts = ["NA", "007", "one\r\ntwo", " café ", '"so", then', "{{ x }}"]
    frame = pd.DataFrame({"text": texts * 3, "label": labels * 3, "number": range(18)})
    frame["day"] = [datetime(2024, 1, 1 + number) for number in range(18)]
    shuffled = [frame.sample(frac=1, random_state=seed) for seed in range(5)]
    shuffled[0].to_csv("in.csv", index=False)
    shuffled[1].to_excel("in.xlsx", index=False)
    as_text = shuffled[2].astype({"day": str})
    as_text.to_json("in.jsonl", orient="records", lines=True)
    as_text.to_json("in.json")
    shuffled[3].to_parquet("in.parquet")
    options = {"text": ["text", "number", "day"], "label": "label", "size": size}
    sources = ["in.csv", "in.xlsx", "in.jsonl", "in.json", "in.parquet", shuffled[4]]
    origins = [freeze_panel(source, "panel", **options).panel.origin for source in sources]
    assert [origin.digest for origin in origins] == [origins[0].digest] * len(sources)
    assert set(origins[0].labels) == names


def test_a_table_off_the_corner_of_a_later_sheet_keeps_its_merged_labels():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the labelling"])
    workbook.create_sheet("Empty")
    for name, word in (("Spring", "yes"), ("Autumn", "no")):
        sheet = workbook.create_sheet(name)
        cells = {"B3": "text", "C3": "label", "B4": "a", "C4": word, "B5": "b", "B6": "c"}
        for address, value in cells.items():
            sheet[address] = value
        sheet.merge_cells("C4:C5")
    workbook.save("in.xlsx")
    assert labels_of("in.xlsx", labels="yes,no") == {"a": "yes", "b": "yes", "c": None}
    assert labels_of("in.xlsx", sheet="autumn", text=1, label=2, labels="yes,no")["b"] == "no"
    assert "not Autumn" in freeze_panel("in.xlsx", "other", text="text").warnings[0]
    with pytest.raises(InputError, match="its sheets are Sheet, Empty, Spring, Autumn"):
        labels_of("in.xlsx", sheet="2023")


def test_missing_values_in_a_dataframe_do_not_become_words():
    frame = pd.DataFrame({"text": ["a", None, "c"], "label": pd.array([1, 2, None], "Int64")})
    assert labels_of(frame, labels=[1, 2]) == {"a": "1", "c": None}


@pytest.fixture
def dataset():
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    columns = {"text": ["a", "b", "c"], "label": [1, 0, -1]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_class_numbers_become_names_wherever_the_data_set_is_kept(dataset):
    dataset.save_to_disk("saved")
    dataset.to_parquet("in.parquet")
    for source in (dataset, "saved", "in.parquet"):
        assert labels_of(source) == {"a": "yes", "b": "no", "c": None}


def test_a_selection_of_a_data_set_is_not_read_as_the_whole(dataset):
    assert labels_of(dataset.select([1])) == {"b": "no"}


def test_one_of_several_splits_is_never_guessed(dataset):
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("saved")
    with pytest.raises(InputError, match="splits train, test: choose one with --split"):
        labels_of("saved")
    assert labels_of("saved", split="test") == {"a": "yes"}


def test_one_split_of_a_hub_branch_is_fetched_and_recorded_as_its_commit(
    dataset, monkeypatch, tmp_path
):
    dataset.to_parquet("hub/test.parquet")
    Path("hub/train.parquet").write_text("another split, which must not be read")
    asked = set()

    def from_the_local_copy(load):
        def loading(name, config, revision, **options):
            asked.add((name, config, revision))
            return load("hub", cache_dir=str(tmp_path / "cache"), **options)

        return loading

    commits = {"v2": SimpleNamespace(sha="c0ffee")}
    monkeypatch.setattr(
        huggingface_hub, "dataset_info", lambda _, revision, **__: commits[revision]
    )
    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, from_the_local_copy(getattr(datasets, name)))
    options = {"text": "text", "label": "label", "split": "test", "revision": "v2"}
    origin = freeze_panel("owner/set:en", "panel", **options).panel.origin
    assert asked == {("owner/set", "en", "c0ffee")}
    assert origin.source == "owner/set:en (split test)"
    assert origin.revision == "c0ffee"
    assert origin.labels == {"no": 1, "yes": 1}
    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


def test_an_unreachable_hub_is_not_a_crash():
    with pytest.raises(InputError, match="not a file here, and cannot be loaded as a hub data set"):
        labels_of("owner/set")


@pytest.mark.parametrize(
    "name", ["labels", "dta/labels.csv", "dta/labels.cvs", "dta/a.csv.bz2", "data/labels"]
)
def test_a_mistyped_file_name_is_not_sent_to_the_hub(name, tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="does not exist"):
        labels_of(name)
