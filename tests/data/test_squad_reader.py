import gzip
import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.squad.questions import (
    Answer,
    Question,
    has_unanswerable,
    read_questions,
    read_unanswered,
)
from tests.runs import ROOT

INPUTS = ROOT / "tests" / "data" / "inputs"
FERRY = "The ferry to Orrin Isle leaves at dawn and carries forty sheep."

# Leading blanks, a carriage return and a line separator all count in offsets.
CONTEXT = "  Foxes 🦊\r\nlive\u2028in dens."
EXPECTED = [
    Question("7", "Where?", CONTEXT, (Answer("dens", 19),)),
    Question("8", "When?", CONTEXT, ()),
]
QAS = [
    {"id": 7, "question": "   Where? ", "answers": [{"text": "dens", "answer_start": 19}]},
    {"id": "8", "question": "When?", "answers": [], "is_impossible": True},
]
FLAT = [{**record, "context": CONTEXT} for record in QAS]
COLUMNS = [
    {**FLAT[0], "answers": {"text": ["dens"], "answer_start": [19]}},
    {**FLAT[1], "answers": {"text": [], "answer_start": []}},
]
NESTED = {"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(folder, content, for_training=True):
    path = folder / "my data.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(path, for_training=for_training)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NESTED, indent=1),
        json.dumps(FLAT),
        json.dumps({"data": COLUMNS}),
        lines(FLAT),
        lines(COLUMNS),
        lines(NESTED["data"]),
    ],
    ids=["nested", "array", "wrapped", "lines", "columns", "articles"],
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: ("\n" + text + "\n").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    ],
    ids=["plain", "gzip", "windows"],
)
def test_every_layout_gives_the_same_untouched_questions(tmp_path, text, save):
    assert read(tmp_path, save(text)) == EXPECTED


def test_an_offset_that_lost_a_line_end_is_repaired(tmp_path, caplog):
    shifted = lines([FLAT[1], {**FLAT[0], "context": CONTEXT.replace("\r", "")}])
    assert read(tmp_path, shifted)[1].answers == (Answer("dens", 18),)
    assert "repaired: 1, first at line 2 (id 7)" in caplog.text


def test_an_offset_far_from_a_repeated_answer_stops_training_but_not_validation(tmp_path):
    far = lines([FLAT[1], {**FLAT[0], "context": " " * 100 + "dens, dens"}])
    with pytest.raises(UserError, match=r"line 2 \(id 7\): 'answer_start' 19 points.*1 of 2"):
        read(tmp_path, far)
    assert len(read(tmp_path, far, for_training=False)) == 2


@pytest.mark.parametrize(
    "name", ["questions.csv", "questions.parquet", "mrqa.jsonl", "label-studio-qa.json"]
)
def test_other_formats(tmp_path, name):
    path = INPUTS / name
    if name.endswith(".parquet"):
        record = {"id": "1", "question": "When does it leave?", "context": FERRY}
        record["answers"] = {"text": ["at dawn"], "answer_start": [31]}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path := tmp_path / name)
    for for_training in True, False:
        (found,) = read_questions(path, for_training=for_training)
        assert (found.question, found.context) == ("When does it leave?", FERRY)
        assert found.answers == (Answer("at dawn", 31),)
    assert read_unanswered(path) == [Question(found.id, found.question, FERRY, ())]


@pytest.mark.parametrize(
    "name, answers, repaired",
    [
        ("offset-blank.json", [("at dawn", 31), ("forty", 51)], 2),
        ("offset-later-answer.json", [("forty sheep", 51)], 0),
        ("impossible-empty-text.json", [None], 0),
    ],
)
def test_published_files_with_imperfect_records_train(name, answers, repaired, caplog):
    expected = [(Answer(*each),) if each else () for each in [("Orrin Isle", 13), *answers]]
    assert [q.answers for q in read_questions(INPUTS / name, for_training=True)] == expected
    assert f"repaired: {repaired}," in caplog.text if repaired else not caplog.text
    assert len(read_questions(INPUTS / name, for_training=False)) == len(expected)


@pytest.mark.parametrize(
    "name, fault, left",
    [
        ("answer-not-in-passage.json", "the answer 'leaves at dawn' is not in the context", 1),
        ("one-empty-question.json", "'question' is empty", 2),
    ],
)
def test_a_bad_record_stops_training_unless_it_is_to_be_skipped(name, fault, left, caplog):
    place = r"article 1, paragraph 1, question 2 \(id '\w+'\)"
    with pytest.raises(UserError, match=f"{place}: {fault}.* 1 of {left + 1}.*--skip_bad_records"):
        read_questions(INPUTS / name, for_training=True)
    assert len(read_questions(INPUTS / name, for_training=True, skip_bad_records=True)) == left
    assert fault in caplog.text


def test_a_spreadsheet_needs_neither_ids_nor_offsets(tmp_path):
    rows = f"Quiz\r\nQuestion;Passage;Answer\r\nWhen?;{FERRY};at dawn\r\nWho?;{FERRY};\r\n"
    (tmp_path / "a.csv").write_text(rows, "utf-8-sig")
    for for_training in True, False:
        assert read_questions(tmp_path / "a.csv", for_training=for_training) == [
            Question("line 3", "When?", FERRY, (Answer("at dawn", 31),)),
            Question("line 4", "Who?", FERRY, ()),
        ]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.text("ab 🦊", max_size=80), st.integers(-20, 20), st.sampled_from(["", " "]))
def test_an_offset_that_is_a_little_off_finds_its_own_answer(tmp_path_factory, before, miss, blank):
    context = f"dens{' ' * 60}{before}dens{'.' * 60}dens"
    answer = {"text": f"{blank}dens{blank}", "answer_start": 64 + len(before) + miss}
    record = {**FLAT[0], "context": context, "answers": [answer]}
    (found,) = read(tmp_path_factory.getbasetemp(), json.dumps(record))
    assert found.answers == (Answer("dens", 64 + len(before)),)


def test_repeated_ids_train_but_do_not_validate(tmp_path):
    repeated = lines([*FLAT, {**FLAT[0], "id": "7"}])
    assert len(read(tmp_path, repeated)) == 3
    with pytest.raises(UserError, match="line 1 and line 3 have the same id '7'"):
        read(tmp_path, repeated, for_training=False)


@pytest.mark.parametrize("field", ["id", "question", "context", "answers"])
def test_a_missing_field_is_named(tmp_path, field):
    record = {name: value for name, value in FLAT[0].items() if name != field}
    with pytest.raises(UserError, match=f"my data.json, line 2.*no '{field}' field"):
        read(tmp_path, lines([FLAT[1], record]), for_training=False)


@pytest.mark.parametrize(
    "content, message",
    [
        ("\n", "holds no questions"),
        (lines(FLAT) + "{oops}", "line 3, column 2: not valid JSON"),
        (gzip.compress(lines(FLAT).encode())[:-9], "cut short"),
        (lines(FLAT).encode("utf-16"), "not UTF-8"),
        ("[" * 100_000, "line 1"),
        ('{"data": [{"paragraphs": [{"context": ""}]}]}', "article 1, paragraph 1: no 'qas'"),
        (lines([{**FLAT[0], "is_impossible": True}]), "'answers' is not empty"),
        (lines([{**FLAT[0], "answers": [{"text": "e"}]}]), "needs an 'answer_start'"),
        (lines([{**FLAT[0], "answers": [{"text": "", "answer_start": 0}]}]), "text is empty"),
        (json.dumps({**FLAT[0], "question": "\ud83e"}), "half a surrogate pair"),
    ],
    ids=range(10),
)
def test_a_bad_file_gets_one_line_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"my data.json.*{message}") as caught:
        read(tmp_path, content)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.json: cannot read"):
        read_questions(tmp_path / "absent.json", for_training=True)


KEYS = st.sampled_from([*FLAT[0], "data", "paragraphs", "qas", "text", "answer_start"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(KEYS, VALUES)
def test_any_value_in_any_field_gives_questions_or_a_located_error(tmp_path_factory, key, value):
    try:
        questions = read(tmp_path_factory.getbasetemp(), json.dumps({**FLAT[0], key: value}))
    except UserError as error:
        assert "my data.json" in str(error) and "\n" not in str(error)
    else:
        assert all(answer.is_in_place(q.context) for q in questions for answer in q.answers)


@pytest.mark.parametrize(
    "name, count, version_2", [("dev-v1.1", 10570, False), ("dev-v2.0-rebuilt", 11873, True)]
)
def test_the_version_is_told_from_the_data(test_data, name, count, version_2):
    questions = read_questions(test_data / "squad" / f"{name}.json.gz", for_training=True)
    assert (len(questions), has_unanswerable(questions)) == (count, version_2)


@pytest.mark.parametrize(
    ("text", "span"), [("At  Dawn", [31, 37]), ("at dawn", [31, 38]), ("at dawn", [28, 34])]
)
def test_an_mrqa_span_counts_only_where_it_holds_its_text(tmp_path, text, span):
    asked = {"question": "When?", "detected_answers": [{"text": text, "char_spans": [span]}]}
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"context": FERRY, "qas": [asked]}))
    for for_training in True, False:
        (found,) = read_questions(path, for_training=for_training)
        assert found.answers == (Answer("at dawn", 31),)
