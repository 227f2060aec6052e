"""A packed table gives the rows of the plain one."""

import bz2
import gzip
import io
import lzma
import tempfile
import zipfile

import pandas as pd
import pytest

from evalkit.data.sources import opening as archives
from evalkit.errors import InputError
from tests.data.sources.reading import cells_of, table_of

ROWS = [("café, then", "good"), ("Never", "bad")]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
CSV = FRAME.to_csv(index=False).encode()
TEXTS = {
    "csv": CSV,
    "tsv": FRAME.to_csv(index=False, sep="\t").encode(),
    "jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "json": FRAME.to_json(orient="records").encode(),
}


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: zipped({"-": content}),
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("form", TEXTS)
def test_each_text_format_is_read_in_each_packing(write, form, packing):
    assert cells_of(write(f"in.{form}.{packing}", PACKERS[packing](TEXTS[form]))) == ROWS


def test_the_case_of_the_endings_does_not_matter(write):
    assert cells_of(write("IN.CSV.GZ", gzip.compress(CSV))) == ROWS


def test_the_encoding_applies_to_what_is_packed(write):
    path = write("in.csv.gz", gzip.compress(CSV.decode().encode("utf-16")))
    assert cells_of(path, encoding="utf-16") == ROWS


def test_the_one_table_of_a_zip_is_found_among_its_other_entries(write):
    others = ["d/", "__MACOSX/d/._in.csv", "d/.old.csv", "d/README.txt", "d/paper.pdf"]
    path = write("all.zip", zipped(dict.fromkeys(others, "") | {"d/in.CSV": CSV}))
    assert cells_of(path) == ROWS
    assert table_of(path).name == "all.zip (d/in.CSV)"


@pytest.mark.parametrize(("name", "save"), [("in.xlsx", "to_excel"), ("in.parquet", "to_parquet")])
def test_a_zipped_binary_table_is_read_and_leaves_no_copy(write, tmp_path, monkeypatch, name, save):
    getattr(FRAME, save)(tmp_path / name, index=False)
    path = write("all.zip", zipped({name: (tmp_path / name).read_bytes()}))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cells_of(path) == ROWS
    assert list(tmp_path.glob("evalkit-*")) == []


def with_password(content):
    flags = content.index(b"PK\x01\x02") + 8
    return content[:flags] + b"\x01" + content[flags + 1 :]


REFUSED = {
    "two.zip": (zipped({"b.csv": CSV, "a.json": "[]"}), r"2 tables \(a.json, b.csv\): unpack it"),
    "none.zip": (zipped({"a.pdf": "", "b.png": ""}), r"2 files \(a.pdf, b.png\)"),
    "one.zip": (zipped({"a.pdf": "x"}), r"cannot tell the format of one.zip \(a.pdf\)"),
    "empty.zip": (zipped({".DS_Store": "x"}), "is empty"),
    "locked.zip": (with_password(zipped({"a.csv": CSV})), "has a password"),
    "flipped.zip": (zipped({"a.csv": CSV}, 0).replace(b"Never", b"N\xff,er"), "is damaged"),
    "plain.csv.gz": (CSV, "is not a .gz file"),
    "empty.csv.gz": (gzip.compress(b""), "is empty"),
    "nameless.gz": (gzip.compress(CSV), "cannot tell the format"),
    "all.tar.gz": (gzip.compress(CSV), "is a tar archive"),
    "row.csv.gz": (gzip.compress(CSV + b"a,b,c\n"), "row.csv.gz, line 4 has 3 cells"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_archive_that_cannot_be_used_is_refused_with_the_cause(write, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        table_of(write(name, content))


@pytest.mark.parametrize("packing", PACKERS)
def test_a_download_that_broke_off_is_refused(write, packing):
    with pytest.raises(InputError, match="is damaged"):
        table_of(write(f"in.csv.{packing}", PACKERS[packing](CSV)[:-9]))


@pytest.mark.parametrize("packing", PACKERS)
def test_unpacking_is_bounded(write, monkeypatch, packing):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over 100 times its size"):
        table_of(write(f"in.csv.{packing}", PACKERS[packing](CSV + b"a" * 500_000)))
