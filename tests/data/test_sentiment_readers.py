import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data import files
from ipu_lm.tasks.sentiment.labels import Labels, class_scores, find_classes
from ipu_lm.tasks.sentiment.model import shorten
from ipu_lm.tasks.sentiment.reviews import (
    Columns,
    Review,
    hold_out,
    load_hub_labelled,
    read_aclimdb,
    read_labelled,
    read_texts,
)
from ipu_lm.tasks.sentiment.words import Glove, build_vocabulary, split_words
from tests.runs import ROOT, read_reviews

INPUTS = ROOT / "tests" / "data" / "inputs"
LABELS = Labels(["negative", "positive"])
REVIEWS = [Review('Good, "very"; 好 🙂', 1), Review("", 0), Review("bad", 0)]
CSV = 'text,label\n"Good, ""very""; 好 🙂",1\n,0\nbad,0\n'
RECORDS = [{"text": text, "label": label} for text, label in REVIEWS]
GLOVE = "the 0.5 -1\ngood 1e-1 2\nbad 3 4\n"


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a b.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + "\r\n,\r\n"),
        ("a.csv", "Reviews of 2020\n\n" + CSV.replace("\n", "\r")),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.csv", 'id;Sentiment; Review\n1;POS; "Good, ""very""; 好 🙂"\n2;Neg;\n3; Negative;bad'),
        ("a.tsv", 'text\tlabel\nGood, "very"; 好 🙂\t1.0\n\t0.0\nbad\t0\n'),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps([{"text": t or float("nan"), "label": n} for t, n in REVIEWS])),
        ("a.json", json.dumps([{"Text": t or None, "LABEL": bool(n)} for t, n in REVIEWS])),
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, content):
    assert read_reviews(saved(tmp_path, name, content), LABELS) == REVIEWS


def test_quotes_and_line_breaks_stay_in_the_text(tmp_path):
    raw = saved(tmp_path, "a.tsv", 'label\ttext\n1\t"Jaws" again\n0\t"no\n')
    assert read_texts(raw) == ['"Jaws" again', '"no']
    assert read_texts(saved(tmp_path, "a.csv", 'text\r\n"a\r\n\r\nb"\r\n')) == ["a\n\nb"]
    assert read_texts(saved(tmp_path, "a.txt", "\ufeffone, two\r\n\r\n3")) == ["one, two", "3"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\tlabel\n"No.\t0\nFine.\t1\nGo."\t1\n', ['"No.', "Fine.", 'Go."']),
        ('label\ttext\n0\t"No.\n1\tGo."\n', ['"No.', 'Go."']),
        ('text\tlabel\n"No.\nGo\t""on"""\t1\n', ['No.\nGo\t"on"']),
    ],
)
def test_a_quotation_across_the_rows_of_a_tsv_file_does_not_join_them(tmp_path, content, texts):
    assert read_texts(saved(tmp_path, "a.tsv", content)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ngood,1\nso,so,0\n", "line 3: 3 cells, but the header has 2"),
        ("a.csv", 'text,label\ngood,1\n"so,0\nbad,0\n', "line 3: cannot read this row"),
        ("a.csv", "text,label\ngood,1\nmeh,Neutral\n", "line 3: the label 'Neutral' is not one"),
        ("a.csv", "text,label\ngood,\n", "line 2: the label '' is not one"),
        ("a.csv", "body,label\ngood,1\n", "line 1: expected one column called text .*body, label"),
        ("a.csv", "text,class,target\ngood,1,1\n", "--label_column"),
        ("a.csv", "text,label\n", "there are no texts"),
        ("a.csv", "text,label\n,1\n,0\n", "only empty ones"),
        ("a.csv", "\n", "there is no header"),
        ("a.csv", b"text,label\ncaf\xe9,1\n", "line 2: not UTF-8"),
        ("a.csv", CSV.encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2: expected one column"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "line 1: the text must be a string"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": [0, 1]}', "line 1: expected one label for each"),
        ("a.txt", "__label__1 a\n__label__0 __label__1 b", "line 2: expected one label"),
        ("a.json", "[1]", "record 1: expected an object"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=rf"{name}.*{message}"):
        read_reviews(saved(tmp_path, name, content), LABELS)


def test_other_columns_and_classes(tmp_path):
    path = saved(tmp_path, "a.csv", "body,text,stars\nfine,x,2\npoor,y,1\n")
    assert read_reviews(path, Labels(["1", "2"]), "Body", "stars") == [("fine", 1), ("poor", 0)]
    with pytest.raises(UserError, match="label '0' is not one of 1, 2"):
        Labels(["1", "2"]).number(0, "here")
    with pytest.raises(UserError, match="different names"):
        Labels(["Good", "good"])


def test_a_hub_data_set_keeps_the_meaning_of_its_numbers(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["pos", "neg"]),
    }
    columns = {"text": ["good", "bad"], "label": [0, 1]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    data.to_parquet(tmp_path / "imdb" / "test.parquet")
    from_folder = load_hub_labelled(str(tmp_path / "imdb"), "test", Columns())
    for table in from_folder, read_labelled(tmp_path / "imdb" / "test.parquet", Columns()):
        assert table.reviews(LABELS) == [("good", 1), ("bad", 0)]
        assert find_classes(table.labels, "imdb").names == ("pos", "neg")


def test_held_out_texts_are_never_trained_on_and_ignore_the_order():
    reviews = [Review(f"text {number % 50}", number % 2) for number in range(100)]
    trained, held = hold_out(reviews, 0.2)
    assert (len(trained), len(held)) == (80, 20) and not set(trained) & set(held)
    assert hold_out(reviews[::-1], 0.2)[1] == held[::-1]
    assert hold_out(reviews, 0) == (reviews, [])
    with pytest.raises(UserError, match="leaves none"):
        hold_out(reviews[:1], 0.1)


@pytest.fixture
def aclimdb(tmp_path):
    files = {
        "train/pos/1_9.txt": "\ufeffGood.\r\n",
        "train/pos/._1_9.txt": b"\0\5",
        "train/neg/2_1.txt": "",
        "train/neg/1_1.txt": "Bad",
        "train/unsup/1_0.txt": "Unlabelled",
        "test/pos/1_9.txt": "Fine",
    }
    for name, content in files.items():
        saved(tmp_path / "aclImdb", name, content)
    with tarfile.open(tmp_path / "imdb.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "aclImdb", "./aclImdb")
    with tarfile.open(tmp_path / "imdb.tar.bz2", "w:bz2") as archive:
        archive.add(tmp_path / "aclImdb", "aclImdb")
    return tmp_path


@pytest.mark.parametrize("name", [".", "aclImdb", "imdb.tar.gz", "imdb.tar.bz2"])
def test_aclimdb_from_its_folder_or_archive(aclimdb, name):
    assert read_aclimdb(aclimdb / name, "train", LABELS) == [("Bad", 0), ("", 0), ("Good.", 1)]
    with pytest.raises(UserError, match="no texts in test/neg"):
        read_aclimdb(aclimdb / name, "test", LABELS)


def test_a_bad_or_oversized_archive_is_refused(aclimdb, monkeypatch):
    whole = (aclimdb / "imdb.tar.gz").read_bytes()
    for name, content in {"cut.tar.gz": whole[:-100], "text.tar.gz": b"text"}.items():
        with pytest.raises(UserError, match=name):
            read_aclimdb(saved(aclimdb, name, content), "train", LABELS)
    with pytest.raises(UserError, match="missing: cannot read"):
        read_aclimdb(aclimdb / "missing", "train", LABELS)
    monkeypatch.setattr(limits, "DATA_BYTES", 2000)
    with pytest.raises(UserError, match="limit of 2,000 bytes"):
        read_aclimdb(aclimdb / "imdb.tar.gz", "train", LABELS)


def test_limits_stop_the_reading(tmp_path):
    with pytest.raises(UserError, match="line 2: over 1,048,576 characters"):
        read_texts(saved(tmp_path, "a.txt.gz", gzip.compress(b"a\n" + b"a" * 2**21)))
    with pytest.raises(UserError, match="limit of 5 bytes"):
        list(files.decode_lines(io.BytesIO(b"a\n" * 3), "a", most_bytes=5))


def vectors_of(glove):
    return {word: vector.tolist() for word, vector in glove.read((), 10).items()}


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "3 2\n" + GLOVE.replace("\n", " \n"),
        "\ufeff" + GLOVE.replace("\n", "\r\n\r\n"),
        GLOVE.replace(" ", "\t"),
        GLOVE.upper() + "good 9 9\n",
        gzip.compress(GLOVE.encode(), mtime=0),
    ],
)
def test_glove_as_people_save_it(tmp_path, content):
    expected = {"the": [0.5, -1], "good": [np.float32(0.1), 2], "bad": [3, 4]}
    assert vectors_of(Glove(saved(tmp_path, "glove.txt", content))) == expected


def test_glove_words_may_hold_spaces(tmp_path):
    glove = Glove(saved(tmp_path, "glove.txt", "a 1 2\n. . . 3 4\n\xa0 5 6\n"))
    assert vectors_of(glove) == {"a": [1, 2], ". . .": [3, 4], "\xa0": [5, 6]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("odd 1", "line 4: 1 numbers, .* width 2"),
        ("odd 1 2 3", "line 4: 3 numbers, .* width 2"),
        ("odd 1 x", "line 4: .*'x'"),
        ("odd 1 nan", "line 4: a number is not finite"),
    ],
)
def test_a_bad_glove_line_is_named(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        vectors_of(Glove(saved(tmp_path, "glove.txt", GLOVE + line)))


def test_the_width_picks_a_file_from_a_folder_or_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.6B.zip", "w") as archive:
        for name, content in {"glove.6B.2d.txt": GLOVE, "glove.6B.3d.txt": "a 1 2 3"}.items():
            archive.write(saved(tmp_path, name, content), name)
    for path in (tmp_path, tmp_path / "glove.6B.zip"):
        assert vectors_of(Glove(path, 3)) == {"a": [1, 2, 3]}
        with pytest.raises(UserError, match="give --embed_size"):
            Glove(path)
    with pytest.raises(UserError, match=r"--embed_size is 3, but .* is 2 wide"):
        Glove(tmp_path / "glove.6B.2d.txt", 3)


def test_words_are_split_as_in_glove():
    words = split_words("I DIDN’T like Bob's well-made film!<br /><br />Cafe\u0301... 好看 <b>")
    assert " ".join(words) == "i did n't like bob 's well - made film ! café ... 好 看 < b >"


def test_training_words_come_first_and_those_that_glove_lacks_are_learned(tmp_path):
    glove = Glove(saved(tmp_path, "glove.txt", GLOVE))
    vocabulary, vectors = build_vocabulary(["bad awful", "Awful meh dire dire dire"], glove, 3, 2)
    assert vocabulary.words == ["", "bad", "the", "dire", "awful"]
    np.testing.assert_array_equal(vectors, [[3, 4], [0.5, -1]])
    assert vocabulary.encode("Awful, the meh").tolist() == [4, 0, 2, 0]
    assert vocabulary.encode(" ").tolist() == [0]


def test_a_long_text_keeps_its_ends_or_its_start():
    assert shorten(np.arange(20), 8, "ends").tolist() == [0, 1, 14, 15, 16, 17, 18, 19]
    assert shorten(np.arange(20), 3, "start").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "columns"),
    [("label-list.jsonl", ()), ("fasttext-labels.txt", ()), ("no-header.tsv", ("1", "2"))],
)
def test_other_tools_files_mean_the_same_to_training_and_prediction(name, columns):
    found = read_reviews(INPUTS / name, LABELS, *columns)
    assert [label for _, label in found] == [1, 0] * 3
    assert found[1].text == "The lid cracked within a week."
    assert read_texts(INPUTS / name, Columns(*columns[:1])) == [text for text, _ in found]


def test_a_table_under_any_name_is_a_table_to_prediction_too(tmp_path, caplog):
    assert read_texts(saved(tmp_path, "test.txt", "label\ttext\n1\tgood\n")) == ["good"]
    assert read_texts(saved(tmp_path, "test.txt", "good\t1\n")) == ["good\t1"]
    assert "give --text_column" in caplog.text


@pytest.mark.parametrize(
    ("header", "columns", "text", "warns"),
    [
        ("Premise,Hypothesis", (), ("a", "b"), False),
        ("Text A,Text B", (), ("a", "b"), False),
        ("question,sentence", (), ("a", "b"), False),
        ("x,y", ("y", None, "x"), ("b", "a"), False),
        ("text_a,text_b", ("text_a",), "a", True),
        ("text,title", (), "a", False),
    ],
)
def test_the_columns_of_a_pair(tmp_path, caplog, header, columns, text, warns):
    path = saved(tmp_path, "a.csv", f"{header},label\na,b,1\n")
    assert read_reviews(path, LABELS, *columns) == [(text, 1)]
    assert ("--text_pair_column" in caplog.text) == warns


def classes(*labels):
    return find_classes([(f"line {n}", label) for n, label in enumerate(labels, 1)], "a.csv")


def test_classes_are_sorted_whatever_their_spelling_and_typos_are_pointed_out(caplog):
    assert classes("Sport", "news", "sport ", "Sport", ["news"]).names == ("news", "Sport")
    assert classes(10, "2", 2.0, -1).names == ("-1", "2", "10")
    assert classes(*["topic10", "topic11", "relevant", "irrelevant"] * 9) and not caplog.text
    assert classes("café", "cafe\u0301", "ｔｅａ", "tea", "tea").names == ("café", "tea")
    classes(0, 1, "#N/A")
    assert "not numbers, as the rest are: ['#N/A']" in caplog.text
    classes(*["positive", "negative"] * 9, "postive")
    assert "rare classes, which may be typos: postive (1)" in caplog.text
    assert "nearly equal classes, which may be typos: postive and positive" in caplog.text


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", None], "line 3: the label is empty"),
        (["a", "A"], "every label is 'a'"),
        ([n / 7 for n in range(30)], "30 texts have 30 different labels.*--label_column"),
    ],
)
def test_labels_that_make_no_classes(labels, message):
    with pytest.raises(UserError, match=message):
        classes(*labels)


def test_a_number_is_not_taken_for_a_class_that_was_sorted_into_its_place():
    with pytest.raises(UserError, match="'0' is not one of cat, dog;"):
        classes("dog", "cat").number(0, "here")


def test_the_scores_are_those_of_scikit_learns_example():
    scores = class_scores("abcd", [0, 1, 2, 0, 1, 2], np.array([0, 2, 1, 0, 0, 1]))
    assert scores["macro_f1"] == pytest.approx(0.267, abs=1e-3) and "f1/d" not in scores
    assert [scores[f"f1/{name}"] for name in "abc"] == [0.8, 0, 0]
    assert (scores["precision/a"], scores["recall/a"]) == (2 / 3, 1)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(
        st.tuples(st.text("ab, é", min_size=1).map(lambda t: f"x{t}x"), st.booleans()), min_size=1
    )
)
def test_any_texts_read_alike_from_fasttext_and_json(tmp_path_factory, rows):
    folder, expected = tmp_path_factory.getbasetemp(), [(text, int(n)) for text, n in rows]
    lines = "\r\n".join(f"__label__{LABELS.names[n].upper()} {text}" for text, n in expected)
    records = json.dumps([{"text": text, "label": [n]} for text, n in expected])
    for name, content in ("a.txt", "\ufeff" + lines), ("a.json", records):
        assert read_reviews(saved(folder, name, content), LABELS) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("खाना बहुत अच्छा था।", "खाना बहुत अच्छा था ।"),
        ("உணவு நன்றாக", "உணவு நன்றாக"),
        ("كَتَبَ می\u200cروم", "كَتَبَ می\u200cروم"),
        ("ดีมาก", "ดี ม า ก"),
    ],
)
def test_a_combining_mark_stays_with_its_letter(text, expected):
    assert split_words(text) == expected.split()


def test_binary_word_vectors_are_named_with_the_way_to_convert_them(tmp_path):
    content = b"2 2\n" + b"".join(w + np.float32([0.9, 0.1]).tobytes() for w in (b"a ", b"b "))
    with pytest.raises(UserError, match=r"word2vec's binary format.*save_word2vec_format"):
        Glove(saved(tmp_path, "word2vec.bin", content))


def test_a_class_that_is_named_like_a_column_costs_no_record(tmp_path, caplog):
    rows, by_number = "Why?\tquestion\nSo.\tanswer\n", Columns("1", "2")
    table = read_labelled(saved(tmp_path, "a.tsv", rows + "How?\tquestion\n"), by_number)
    assert table.texts == ["Why?", "So.", "How?"] and not caplog.text
    assert read_labelled(saved(tmp_path, "a.tsv", rows), by_number).texts == ["So."]
    assert "line 1 is read as the header" in caplog.text


def test_joined_files_repeat_their_header(tmp_path, caplog):
    path = saved(tmp_path, "a.csv", f"{CSV}\ufeff{CSV}")
    assert read_reviews(path, LABELS) == REVIEWS * 2
    assert "repeat the header: 1, first at line 5" in caplog.text
    assert read_texts(saved(tmp_path, "a.csv", "text\na\ntext\n")) == ["a", "text"]


@pytest.mark.parametrize(
    ("header", "columns"),
    [("0,1,2", Columns("2", "3")), ("question,sentence,label", Columns(text_pair="sentence"))],
)
def test_one_column_never_serves_twice(tmp_path, header, columns):
    with pytest.raises(UserError, match=r"--text_column and --\w+ both mean the column called"):
        read_labelled(saved(tmp_path, "a.csv", f"{header}\na,b,1\n"), columns)


def test_a_second_text_beside_an_unusual_first_is_pointed_out(tmp_path, caplog):
    assert read_texts(saved(tmp_path, "a.csv", "sentence,label\na,1\n")) == ["a"]
    assert not caplog.text
    assert read_texts(saved(tmp_path, "a.csv", "text,hypothesis\na,b\n")) == ["a"]
    assert "as with hypothesis" in caplog.text


def test_a_row_needs_its_label_only_to_train(tmp_path):
    path = saved(tmp_path, "a.csv", "text,target\na,1\nb\n")
    assert read_texts(path) == ["a", "b"]
    for read in lambda: read_reviews(path, LABELS), lambda: read_texts(path, Columns("Target")):
        with pytest.raises(UserError, match="line 3: 1 cells"):
            read()
