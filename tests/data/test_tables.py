"""The one table reader, on the files that pandas, spreadsheets and other programs write."""

import csv
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.tables import Column, as_nested, dataset_records, read_records, select

INPUTS = Path(__file__).parent / "inputs"
ROWS = [["Good, very; 好", "a"], ['A "bad"\tone', "b"]]
CHATS = [{"messages": [{"role": "user", "content": 'It\'s "me".\n'}], "id": n} for n in (1, 2)]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def read(path, *names, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    names = names or ("text", "label")
    return [values for _, values in select(read_records(path, names), [Column([n]) for n in names])]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda frame, path: frame.to_csv(path)),
        ("a.csv.gz", lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig")),
        ("a.txt", lambda frame, path: frame.to_csv(path, sep="\t", lineterminator="\r\n")),
        ("a.csv", lambda f, path: f.to_csv(path, quoting=1, doublequote=False, escapechar="\\")),
        ("a.json", lambda frame, path: frame.to_json(path)),
        ("a.json", lambda frame, path: frame.to_json(path, orient="split")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="table")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="records", indent=1)),
        ("a.txt", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("a.PARQUET", lambda frame, path: frame.to_parquet(path)),
        ("train-00000", lambda frame, path: frame.astype("category").to_parquet(path)),
    ],
)
def test_whatever_pandas_writes(tmp_path, name, save):
    save(pandas.DataFrame(ROWS, columns=["Text", " LABEL"]), tmp_path / name)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("form", ["json", "parquet", "csv", None])
def test_nested_values_survive_what_datasets_writes(tmp_path, form):
    import datasets

    answers = {"text": ["a", "it's"], "answer_start": [1, 2]}
    rows = [{**chat, "answers": answers} for chat in CHATS]
    data, path = datasets.Dataset.from_list(rows), tmp_path / f"a.{form}"
    if form:
        getattr(data, f"to_{form}")(path)
    records = read_records(path, ["messages"]) if form else dataset_records(data, "a")
    found = [
        [as_nested(r.fields[key], r.place) for key in ("messages", "answers")] for r in records
    ]
    assert found == [[row["messages"], answers] for row in rows]


def test_a_cell_is_parsed_and_never_run():
    with pytest.raises(UserError, match=r"here: cannot read .* JSON lines"):
        as_nested("[print(1)]", "here")


def test_each_record_knows_its_place(tmp_path):
    def places(name, content):
        (tmp_path / name).write_text(content)
        return [record.position for record in read_records(tmp_path / name, ["text"])]

    assert places("a.csv", 'Title\ntext\n"a\nb"\n\nc\n') == ["line 3", "line 6"]
    assert places("a.jsonl", '{"text": 1}\n\n{"text": 2}') == ["line 1", "line 3"]
    assert places("a.json", '{"rows": [{"text": 1}, {"text": 2}]}') == ["record 1", "record 2"]


def test_one_chat_alone_is_one_record(tmp_path):
    found = read(tmp_path / "a.jsonl", "messages", content=json.dumps(CHATS[0]))
    assert found == [[CHATS[0]["messages"]]]


def test_lines_above_the_header_are_counted(caplog):
    assert len(read(INPUTS / "header-on-line-3.csv")) == 4
    assert "lines skipped above the header on line 3: 2" in caplog.text


def test_quotes_with_backslashes(tmp_path):
    assert read(INPUTS / "backslash-quotes.tsv", "review")[1] == ['The "unbreakable" lid cracked.']
    mixed = 'text\n"\\"a\\" in C:\\data"\n"b\\\\"\n'
    assert read(tmp_path / "a.csv", "text", content=mixed) == [['"a" in C:\\data'], ["b\\"]]
    assert read(tmp_path / "a.csv", "text", content='text\n"a\\"\n') == [["a\\"]]


@pytest.mark.parametrize(
    "content",
    ["a;2\ntext;1\n", "\na\t2\ntext\t1\n", "text,label\na,2\ntext,1\n", 'a,"2"\n,\ntext,1\n'],
)
def test_columns_by_number_lose_no_record(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    records = read_records(tmp_path / "a.csv", ["1", "2", "text", "label"])
    found = [values for _, values in select(records, [Column(["1"]), Column(["2"])])]
    assert found == [["a", "2"], ["text", "1"]]


def test_a_file_without_a_header_may_start_with_a_text_of_two_lines(tmp_path):
    found = read(tmp_path / "a.tsv", "1", "2", content='"a\nb"\t1\nc\t0\nd\t1\n')
    assert found == [["a\nb", "1"], ["c", "0"], ["d", "1"]]


def test_numbers_that_pandas_wrote_as_a_header_are_names(tmp_path):
    assert read(tmp_path / "a.csv", "0", "1", content=",0,1\n0,a,b\n") == [["a", "b"]]


def test_two_columns_of_one_name_matter_only_if_it_is_wanted(tmp_path):
    assert read(tmp_path / "a.csv", content="x,x,text,label\n1,2,a,b") == [["a", "b"]]
    with pytest.raises(UserError, match="line 1: two columns are called text"):
        read(tmp_path / "a.csv", content="text,Text,label\na,b,c")


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "a", "label": 1}\n')
    os.close(writing)
    assert read(Path(f"/dev/fd/{reading}")) == [["a", 1]]
    os.close(reading)


@pytest.mark.parametrize("repeats", [True, False], ids=["stored once", "compressed"])
def test_parquet_past_the_limit_is_refused_in_little_memory(tmp_path, monkeypatch, repeats):
    table = pyarrow.table({"text": ["a" * 1000] * 20_000, "label": [0] * 20_000})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", use_dictionary=repeats)
    monkeypatch.setattr(limits, "DATA_BYTES", 2**24)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"a\.parquet: .* limit of 16,777,216 bytes"):
            read(tmp_path / "a.parquet")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


CELLS = st.text("ab ,;|\t\n\"'\\é好", min_size=1, max_size=6).map(lambda text: f"x{text}")


@seeded
@given(
    rows=st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=4),
    separator=st.sampled_from(",;|\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    top=st.sampled_from(["", "\ufeff", "Export of May\n\n", "sep=;\n"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_any_table_that_a_spreadsheet_saves_reads_back(
    tmp_path_factory, rows, separator, line_end, quoting, top, case, pack
):
    writer = csv.writer(
        saved := io.StringIO(), delimiter=separator, lineterminator=line_end, quoting=quoting
    )
    writer.writerows([[case("text"), case("label")], *rows, ["", ""]])
    content = pack((top + saved.getvalue()).encode())
    assert read(tmp_path_factory.getbasetemp() / "a.csv", content=content) == rows


NESTED = st.recursive(
    st.none() | st.integers() | CELLS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(CELLS, inner, max_size=2),
    max_leaves=5,
)


@seeded
@given(st.lists(NESTED, min_size=1, max_size=3), st.booleans())
def test_any_json_value_reads_back(tmp_path_factory, values, as_lines):
    records = [{"Text": value} for value in values]
    content = "\r\n".join(map(json.dumps, records)) if as_lines else json.dumps(records)
    path = tmp_path_factory.getbasetemp() / "a.json"
    assert read(path, "text", content="\ufeff" + content) == [[value] for value in values]
