"""Small corpora whose every token says where it came from."""

import dataclasses
import itertools

import numpy as np

from ipu_lm.tasks.pretrain.data.corpus import Corpus
from ipu_lm.tasks.pretrain.data.records import Vocabulary
from ipu_lm.tasks.pretrain.settings import CorpusSettings, MaskingSettings, PretrainValidation

CLS, SEP, MASK = 2, 3, 4
IDS_ONLY = Vocabulary(1000, token_types=4, separator_id=SEP, mask_id=MASK)


def make_corpus(vocabulary, *paths, length=32, batch_size=8, seed=0, **flags):
    if not isinstance(vocabulary, Vocabulary):
        vocabulary = Vocabulary(len(vocabulary), tokenizer=vocabulary)
    flags["input_files"] = tuple(map(str, paths)) or None
    if flags.get("validation_file"):
        flags["validation_file"] = (str(flags["validation_file"]),)
    sections = [
        kind(**{f.name: flags.pop(f.name) for f in dataclasses.fields(kind) if f.name in flags})
        for kind in (CorpusSettings, MaskingSettings, PretrainValidation)
    ]
    assert not flags
    return Corpus(*sections, vocabulary, length=length, batch_size=batch_size, seed=seed)


def whole(vocabulary, path, **flags):
    """A corpus that holds nothing out."""
    return make_corpus(vocabulary, path, validation_file=path, **flags)


def take(corpus, count, position=None):
    return list(itertools.islice(corpus.steps(position), count))


def epoch(corpus, number=1):
    examples = []
    for step, position in corpus.steps():
        if corpus.counts(position)["epoch"] > number:
            break
        if corpus.counts(position)["epoch"] == number:
            examples += step
    return examples


def original(example):
    ids = example.input_ids.copy()
    ids[example.masked_positions] = example.masked_ids
    return ids.tolist()


def plain(examples):
    return [[np.asarray(value).tolist() for value in vars(each).values()] for each in examples]


def numbered_documents(count, sentences=6):
    """Sentence 3 of document 7 is "d7 s3 ." """
    return [[f"d{d} s{s} ." for s in range(sentences)] for d in range(count)]


def write_documents(path, documents):
    path.write_text("\n\n".join("\n".join(document) for document in documents) + "\n")
    return path


def halves(tokenizer, example):
    """The (document, sentence) numbers in each half of an example that was not trimmed."""
    texts = " ".join(tokenizer.convert_ids_to_tokens(original(example)[1:-1])).split("[SEP]")
    numbers = ([int(word[1:]) for word in text.split() if word != "."] for text in texts)
    return [list(zip(each[::2], each[1::2])) for each in numbers]


def senta_line(segments, label, units=None):
    ids = [CLS, *(token for segment in segments for token in (*segment, SEP))]
    types = [0, *(index for index, each in enumerate(segments) for _ in range(len(each) + 1))]
    units = units or [-1 if token in (CLS, SEP) else 0 for token in ids]
    fields = (ids, types, range(len(ids)), units, [label])
    return ";".join(" ".join(map(str, field)) for field in fields)
