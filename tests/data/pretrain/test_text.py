import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import START, Cursor, Sentence
from ipu_lm.tasks.pretrain.data.shards import FileShard, detect_format, find_files
from ipu_lm.tasks.pretrain.data.text import UNKNOWN_WORD, DocumentEncoder, split_sentences
from tests.data.pretrain.corpora import (
    epoch,
    halves,
    make_corpus,
    numbered_documents,
    original,
    plain,
    take,
    whole,
)

DOCUMENTS = [["A fox ran.", "It was red.", "Why?"], ["Die Eule flog 🦉.", "Dr. Owl slept."]]
LAYOUTS = {
    "sentences": "\n\n".join("\n".join(each) for each in DOCUMENTS),
    "paragraphs": "\n".join(" ".join(each) for each in DOCUMENTS),
    "spaced paragraphs": "\n\n".join(" ".join(each) for each in DOCUMENTS),
    "jsonl": "\n".join(json.dumps({"id": 1, "text": "\n\n".join(each)}) for each in DOCUMENTS),
    "wikitext": "".join(
        f" \n = Title = \n \n {each[0]} \n \n = = Part = = \n \n {' '.join(each[1:])} \n"
        for each in DOCUMENTS
    ),
    "wikiextractor": "".join(f'<doc id="1">\n{" ".join(each)}\n</doc>\n' for each in DOCUMENTS),
}
SAVED_AS = {
    "plain": str.encode,
    "windows": lambda text: ("\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read_documents(path):
    documents = []
    for (sentence,), _, _ in FileShard(path, "auto", None).read(Cursor()):
        documents += [[]] * sentence.starts_document
        documents[-1].append(sentence.text.strip())
    return documents


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_documents_and_resumes_anywhere(tmp_path, layout, saved_as):
    path = tmp_path / "corpus"
    path.write_bytes(SAVED_AS[saved_as](LAYOUTS[layout]))
    assert read_documents(path) == DOCUMENTS
    shard = FileShard(path, "auto", None)
    records = list(shard.read(Cursor()))
    for index, record in enumerate(records):
        assert list(shard.read(record.after)) == records[index + 1 :]


def test_real_files_are_told_apart(test_data):
    formats = {
        "text/wikiextractor/AA/wiki_00.gz": "jsonl",
        "text/wikitext-2/test.txt.gz": "wikitext",
        "tfrecord/sample_text.txt": "sentences",
        "tfrecord/sample_text.tfrecord": "tfrecord",
    }
    assert {name: detect_format(test_data / name) for name in formats} == formats
    # WikiText's authors count 60 articles in each file.
    for name in ("valid", "test"):
        assert len(read_documents(test_data / f"text/wikitext-2/{name}.txt.gz")) == 60


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Fox paid 3.5 coins.", ' "Why?" he asked.', " Nobody knew"],
        ["it rained .", " we left ."],
        ["下雨了。", "我们走了！", "好"],
        ["A title", "\n\nIts text"],
    ],
)
def test_sentence_ends(sentences):
    assert list(split_sentences("".join(sentences))) == sentences


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("some text".encode("utf-16"), "line 1: not UTF-8"),
        ("some text".encode("utf-16-le"), "line 1: not UTF-8 text, since it has a zero byte"),
        (b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        (b'My export\n{"text": "a"}\n{"text": "b"}', "line 1: not valid JSON"),
        (b'{"body": "a"}', r"line 1: no 'text' field among \['body'\]"),
        (b'{"text": ["a"]}', "line 1: 'text' must be text"),
        (b'[{"text": "a"}]', "line 1: expected an object"),
        (gzip.compress(b"some text\n" * 100, mtime=0)[:-9], "data is damaged or cut short"),
        (b"2 9 3,0 0 0,0 1 2,-1 0 -1,1", "line 1: has 1 fields between semicolons"),
        (b"a" * 101, "line 1: over 100 characters long"),
    ],
)
def test_bad_text_is_located(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "CORPUS_LINE_CHARACTERS", 100)
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.*{message}"):
        read_documents(tmp_path / "bad")


@pytest.mark.parametrize("format", ["auto", "sentences", "tfrecord"])
def test_an_archive_is_refused_with_the_remedy(tmp_path, format):
    (tmp_path / "a").write_text("Some text.")
    for kind in ("zip", "tar", "gztar"):
        shutil.make_archive(str(tmp_path / "corpus"), kind, tmp_path, "a")
    (tmp_path / "corpus.bz2").write_bytes(bz2.compress(b"Some text."))
    (tmp_path / "corpus.xz").write_bytes(lzma.compress(b"Some text."))
    shutil.copy(tmp_path / "corpus.zip", tmp_path / "corpus.XLSX")
    for suffix, message in {
        "zip": "a zip archive; unpack it",
        "tar": "a tar archive; unpack it",
        "tar.gz": "a tar archive; unpack it",
        "bz2": "compressed with bzip2; unpack it",
        "xz": "compressed with xz; unpack it",
        "XLSX": "an office document; save it as",
    }.items():
        with pytest.raises(UserError, match=f"corpus.{suffix}: is {message}"):
            next(FileShard(tmp_path / f"corpus.{suffix}", format, None).read(Cursor()))


def test_names_folders_globs_and_commas(tmp_path):
    paths = [tmp_path / name for name in ("a [1].txt", "b.txt", "deep/c.txt", "deep/.hidden")]
    (tmp_path / "deep").mkdir()
    for path in paths:
        path.write_text("text")
    assert find_files([str(tmp_path)]) == find_files([f"{tmp_path}/**/*.txt"]) == paths[:3]
    assert find_files([f"{paths[0]},{tmp_path}/b*", str(paths[1])]) == paths[:2]
    with pytest.raises(UserError, match=r"c\*: no such file"):
        find_files([f"{paths[0]},{tmp_path}/c*"])


def test_a_data_set_folder_reads_like_files(tokenizer, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    rows = (json.dumps({"text": " ".join(each)}) for each in numbered_documents(300))
    (tmp_path / "set/train.jsonl").write_text("\n".join(rows))
    flags = {"dataset": str(tmp_path / "set"), "sentence_task": "none", "short_seq_prob": 0}
    corpus = make_corpus(tokenizer, **flags)
    examples = epoch(corpus) + corpus.validation_examples()
    found = sorted(each for example in examples for each in halves(tokenizer, example)[0])
    assert found == [(d, s) for d in range(300) for s in range(6)]
    (_, position), (second, _) = take(corpus, 2)
    assert plain(take(corpus, 1, position)[0][0]) == plain(second)


def test_words_are_the_same_for_every_kind_of_tokenizer(real_tokenizer):
    words = ["Photosynthesising", "algae", ",", "(", "zygomorphic", ")", "thrive", "."]
    text = "Photosynthesising algae, (zygomorphic) thrive."
    sentences = [Sentence(text, True), Sentence(f" {text}", False)]
    (document,) = DocumentEncoder(real_tokenizer).encode(sentences)
    assert document.ids.tolist() == real_tokenizer.encode(f"{text} {text}")[1:-1]
    pieces = np.split(document.ids, np.flatnonzero(document.units == START)[1:])
    spelt = [real_tokenizer.decode(each).strip().lower() for each in pieces]
    assert spelt == [word.lower() for word in words] * 2


def test_special_tokens_are_laid_out_as_the_tokenizer_does(real_tokenizer, tmp_path):
    (tmp_path / "text").write_text("Owls hunt. Mice hide.")
    corpus = whole(real_tokenizer, tmp_path / "text", sentence_task="sentence_order")
    example = next(each for (each,), _ in corpus.steps() if each.sentence_label == 0)
    expected = real_tokenizer("Owls hunt.", " Mice hide.", return_token_type_ids=True)
    assert original(example) == expected["input_ids"]
    assert example.token_type_ids.tolist() == expected["token_type_ids"]


def test_special_tokens_in_text_stay_text(tokenizer, tmp_path):
    (tmp_path / "text").write_text("fox [SEP] [UNK] owl")
    (example,) = epoch(whole(tokenizer, tmp_path / "text", sentence_task="none", short_seq_prob=0))
    tokens = tokenizer.convert_ids_to_tokens(original(example))
    assert " ".join(tokens) == "[CLS] fox [ sep ] [ unk ] owl [SEP]"


def test_unk_is_the_unknown_token_in_any_layout(tokenizer, tmp_path):
    path = Path(__file__).parents[1] / "inputs" / "unk-corpus.txt"
    assert read_documents(path)[0][0].startswith(f"the {UNKNOWN_WORD} of the harbour")
    (tmp_path / "text").write_text("fox <unk> owl")
    corpus = whole(tokenizer, tmp_path / "text", sentence_task="none", short_seq_prob=0)
    assert tokenizer.decode(original(epoch(corpus)[0])) == "[CLS] fox [UNK] owl [SEP]"

    # WikiText's layout always read it so, and only its runs may resume from an older release.
    assert whole(tokenizer, path, input_format="sentences").was_misread()
    assert not whole(tokenizer, path, input_format="wikitext").was_misread()
    (tmp_path / "clean").write_text("fox owl")
    assert not whole(tokenizer, tmp_path / "clean", sentence_task="none").was_misread()


def test_wikitext_marks_are_undone(real_tokenizer, tmp_path):
    (tmp_path / "text").write_text(" = Title = \n A well @-@ fed <unk> ran\n")
    assert read_documents(tmp_path / "text") == [[f"A well-fed {UNKNOWN_WORD} ran"]]
    corpus = whole(real_tokenizer, tmp_path / "text", sentence_task="none", short_seq_prob=0)
    before, after = (real_tokenizer.encode(text) for text in ("A well-fed", " ran"))
    assert original(epoch(corpus)[0]) == [*before[:-1], real_tokenizer.unk_token_id, *after[1:]]
