"""Any damage to a good file gives a result, or one line that names the file.

Set IPU_LM_FUZZ_CASES for a longer run. Case N is the same in every run.
"""

import gzip
import io
import json
import os
import random
import re
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from tfrecord import example_pb2
from tfrecord.writer import TFRecordWriter

from ipu_lm.core.errors import UserError
from ipu_lm.core.storage import StoredTensors
from ipu_lm.interop.configs import read_model_config
from ipu_lm.interop.tokenizer import read_wordpieces
from ipu_lm.tasks.pretrain.data.records import Cursor, Limits
from ipu_lm.tasks.pretrain.data.shards import FileShard
from ipu_lm.tasks.pretrain.data.skep import read_lexicon
from ipu_lm.tasks.pretrain.data.sources import read_file_list, read_task_group
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.reviews import read_aclimdb
from ipu_lm.tasks.sentiment.words import Glove
from ipu_lm.tasks.squad.questions import read_questions
from ipu_lm.training.checkpoints import open_checkpoint
from tests.data.pretrain.corpora import IDS_ONLY, senta_line
from tests.runs import read_reviews

CASES = int(os.environ.get("IPU_LM_FUZZ_CASES", "40"))
CHECKPOINT = Path(__file__).parent / "training" / "fixtures" / "format-1" / "step-7"
LABELS = Labels(["negative", "positive"])
NOISE = [
    *(bytes([byte]) for byte in b'\0\xff\r\n\t ",;|[]{}\\-.0'),
    *(text.encode() for text in ("\ufeff", "\u2028", "🦊", "٣", "²", "\\ud83e", "\\u0000")),
    *(b"nan", b"1e999", b"9" * 30, b"9" * 5000, b"[" * 3000, b" " * 3000, b"= " * 1000),
]
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    10**400,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud83e",
    [],
    [[]],
    {},
]

QUESTION = {"id": 1, "question": "Who?", "answers": [{"text": "fox", "answer_start": 2}]}
NESTED = {"data": [{"paragraphs": [{"context": "A fox.", "qas": [QUESTION]}]}]}
FLAT = {**QUESTION, "context": "A fox.", "answers": {"text": ["fox"], "answer_start": [2]}}
SPANS = [{"text": "fox", "char_spans": [[2, 4]]}]
MRQA = {
    "context": "A fox.",
    "qas": [{"qid": "a", "question": "Who?", "answers": ["fox"], "detected_answers": SPANS}],
}
MARKED = [{"result": [{"value": {"start": 2, "text": "fox"}}]}]
LABEL_STUDIO = [{"id": 1, "data": {"text": "A fox.", "question": "Who?"}, "annotations": MARKED}]
SIZES = {"vocab_size": 9, "hidden_size": 8, "num_attention_heads": 2, "hidden_act": "gelu"}
TASK = {"task_name": "a", "prob": 1, "num_labels": 2, "train_filelist": "list", "data_func": ""}
FEATURES = {
    "input_ids": [2, 7, 3],
    "input_mask": [1, 1, 1],
    "segment_ids": [0, 0, 0],
    "masked_lm_positions": [1],
    "masked_lm_ids": [8],
    "masked_lm_weights": [1.0],
    "next_sentence_labels": [1],
}
PACKED = {
    **{f"packed_{name}": value for name, value in FEATURES.items()},
    "packed_position_ids": [0, 1, 2],
    "packed_masked_lm_mask": [1],
}
VECTORS = b"the 0.1 -2e-3\nfox 1 2\n"


def damaged(content, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(content) + 1)
        end = start + chance.choice([0, 0, 1, 1, 2, 10, len(content)])
        new = chance.choice([b"", bytes([chance.randrange(256)]), chance.choice(NOISE)])
        # At the same length, the offsets in a binary file still lead somewhere.
        content = content[:start] + new + content[chance.choice([end, start + len(new)]) :]
    return content


def changed(value, chance):
    """With one value somewhere in it replaced or removed."""
    if not (isinstance(value, (dict, list)) and value) or chance.random() < 0.1:
        return chance.choice(VALUES)
    copy = value.copy()
    key = chance.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = changed(copy[key], chance)
    if chance.random() < 0.1:
        del copy[key]
    return copy


def text(content):
    return lambda chance: damaged(content, chance)


def as_json(value):
    def make(chance):
        if chance.random() < 0.5:
            return damaged(json.dumps(value).encode(), chance)
        return json.dumps(changed(value, chance)).encode()

    return make


def manifest(chance):
    """With a checksum that is right, so that the damage gets past it."""
    fields = json.loads((CHECKPOINT / "checkpoint.json").read_text())
    del fields["crc32"]
    if isinstance(fields := changed(fields, chance), dict):
        canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        fields = {**fields, "crc32": f"{zlib.crc32(canonical.encode()):08x}"}
    return json.dumps(fields).encode()


def tfrecord(features):
    def make(chance):
        """With checksums that are right."""
        numbers = [-1, 0, 1, 2, 2**40, 0.5, float("nan"), float("inf")]
        change = {chance.choice(list(features)): chance.choices(numbers, k=chance.randrange(4))}
        example = example_pb2.Example()
        for name, values in {**features, **change}.items():
            kind = "float_list" if float in map(type, values) else "int64_list"
            getattr(example.features.feature[name], kind).value.extend(values)
        data = example.SerializeToString(deterministic=True)
        data = damaged(data, chance) if chance.random() < 0.3 else data
        parts = len(data).to_bytes(8, "little"), data
        return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)

    return make


def zipped_vectors():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("glove.6B.2d.txt"), VECTORS, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def archived_reviews():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for kind in "pos", "neg":
            member = tarfile.TarInfo(f"aclImdb/train/{kind}/{'é' * 60}.txt")
            member.size = 4
            archive.addfile(member, io.BytesIO(b"Fine"))
    return file.getvalue().rstrip(b"\0") + bytes(508)


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def read_squad(path):
    for question in read_questions(path, for_training=True):
        assert all(answer.is_in_place(question.context) for answer in question.answers)


def read_corpus(path):
    list(FileShard(path, "auto", Limits(IDS_ONLY, 16, 4, 2)).read(Cursor()))


def read_checkpoint(path):
    state = open_checkpoint(path.parent).state
    assert all(isinstance(count, int) for count in (state.seed, state.step, state.updates))


def read_vectors(path):
    Glove(path).read((), 10)


PARSERS = {
    "nested.json": (as_json(NESTED), read_squad),
    "flat.jsonl": (as_json(FLAT), read_squad),
    "flat.json.gz": (text(gzip.compress(json.dumps(FLAT).encode(), mtime=0)), read_squad),
    "mrqa.jsonl": (as_json(MRQA), read_squad),
    "label-studio.json": (as_json(LABEL_STUDIO), read_squad),
    "flat.parquet": (text(parquet([FLAT])), read_squad),
    "flat.csv": (
        text(b"question,context,answers\nWho?,A fox.,\"{'text': array(['fox'])}\"\n"),
        read_squad,
    ),
    "checkpoint.json": (manifest, read_checkpoint),
    "model.safetensors": (
        text(safetensors.numpy.save({"weight": np.ones((2, 3), np.float32)})),
        lambda path: dict(StoredTensors([path])),
    ),
    "config.json": (as_json({**SIZES, "model_type": "roberta"}), read_model_config),
    "albert.json": (as_json({**SIZES, "embedding_size": 4}), read_model_config),
    "ernie.json": (as_json({**SIZES, "emb_size": 4, "emb_mapping_in": True}), read_model_config),
    "vocab.txt": (text(b"[PAD]\n[UNK]\nfox\n"), read_wordpieces),
    "numbered.txt": (text(b"[PAD]\t0\n[UNK]\t1\nfox\t2\n"), read_wordpieces),
    "prose.txt": (text(b"Dr. Fox ran. Did he?\nYes.\n\nThe end.\n"), read_corpus),
    "wiki.txt": (text(b" = Fox = \n\n A 3 @-@ legged <unk> .\n"), read_corpus),
    "corpus.jsonl": (as_json({"text": "One. Two."}), read_corpus),
    "senta.txt": (text(f"{senta_line([[7, 8], [9]], 1)}\n".encode() * 2), read_corpus),
    "plain.tfrecord": (tfrecord(FEATURES), read_corpus),
    "packed.tfrecord": (tfrecord(PACKED), read_corpus),
    "tasks.json": (as_json([TASK]), read_task_group),
    "files.txt": (text(b"metadata.json\t0.5\n# none\n"), read_file_list),
    "lexicon.tsv": (text(b"word\tscore\ngood\t1.5\nbad\tnegative\n"), read_lexicon),
    "reviews.csv": (
        text(b'text,label\n"Good, ""very""\ngood",1\nBad,neg\n'),
        lambda path: read_reviews(path, LABELS),
    ),
    "reviews.json": (
        as_json([{"text": "Good", "label": 1}]),
        lambda path: read_reviews(path, LABELS),
    ),
    "reviews.txt": (
        text(b"__label__1 Good\n__label__0 Bad\n"),
        lambda path: read_reviews(path, LABELS),
    ),
    "numbered.tsv": (
        text(b'"a \\"b\\""\t1\nc\t0\n'),
        lambda path: read_reviews(path, LABELS, "1", "2"),
    ),
    "reviews.tar": (text(archived_reviews()), lambda path: read_aclimdb(path, "train", LABELS)),
    "glove.txt": (text(VECTORS), read_vectors),
    "glove.zip": (text(zipped_vectors()), read_vectors),
}


@pytest.mark.parametrize("name", PARSERS)
def test_damage_gives_a_result_or_a_located_error(name, tmp_path):
    make, read = PARSERS[name]
    path = shutil.copytree(CHECKPOINT, tmp_path / "step-7") / name
    for case in range(CASES):
        path.write_bytes(content := make(random.Random(case)))
        try:
            read(path)
        except UserError as error:
            located = re.fullmatch(f".*{re.escape(str(path.parent))}.*", str(error))
            assert located, f"case {case}: {content[:300]}"
        except Exception as error:
            raise AssertionError(f"case {case}: {content[:300]}") from error
