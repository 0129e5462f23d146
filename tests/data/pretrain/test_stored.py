"""TFRecords and Hetu's shards, whose examples come masked."""

import gzip
from random import Random

import numpy as np
import pytest
from tfrecord.reader import example_loader
from tfrecord.writer import TFRecordWriter

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import Vocabulary
from tests.data.pretrain.corpora import epoch, make_corpus, plain, take, whole

SMALL, BERT = Vocabulary(100), Vocabulary(30522)
RECORD = {
    "input_ids": [2, 4, 3, 9, 3, 0, 0],
    "input_mask": [1, 0, 1, 1, 0, 0, 0],
    "segment_ids": [0, 0, 0, 1, 1, 0, 0],
    "masked_lm_positions": [1, 4, 0],
    "masked_lm_ids": [17, 18, 0],
    "masked_lm_weights": [1.0, 0.25, 0.0],
    "next_sentence_labels": [1],
}


def write_records(path, records):
    writer = TFRecordWriter(str(path))
    for record in records:
        kinds = {name: "float" if "weights" in name else "int" for name in record}
        writer.write({name: (record[name], kinds[name]) for name in record if record[name]})
    writer.close()
    return path


def test_holes_and_fractional_weights_are_kept(tmp_path):
    (example,) = epoch(whole(SMALL, write_records(tmp_path / "records", [RECORD])))
    assert example.input_ids.tolist() == [2, 4, 3, 9, 3]
    assert example.visible.tolist() == [True, False, True, True, False]
    assert example.masked_positions.tolist() == [1, 4]
    assert example.masked_weights.tolist() == [1.0, 0.25]
    assert example.sentence_label == 1


def test_graphcores_records_match_the_librarys_reading(test_data):
    path = test_data / "tfrecord/sample_text.tfrecord"
    expected = [
        (
            record["input_ids"][record["input_mask"] > 0].tolist(),
            record["masked_lm_ids"][record["masked_lm_weights"] > 0].tolist(),
            record["next_sentence_labels"][0],
        )
        for record in example_loader(str(path), None)
    ]
    examples = whole(BERT, path, length=128).validation_examples()
    found = [(e.input_ids.tolist(), e.masked_ids.tolist(), e.sentence_label) for e in examples]
    assert len(found) == 45 and sorted(found) == sorted(expected)


def test_packed_records_unpack_to_the_examples_that_were_packed(test_data):
    packed, unpacked = (
        plain(epoch(whole(BERT, test_data / f"tfrecord/{name}.tfrecord", length=128)))
        for name in ("sample_text_packed", "sample_text")
    )
    assert sorted(packed) == sorted(unpacked)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_records_resume_and_hold_out(tmp_path, small_windows, compress):
    records = [{**RECORD, "masked_lm_ids": [number, 0, 0]} for number in range(60)]
    path = write_records(tmp_path / "records", records)
    path.write_bytes(compress(path.read_bytes()))
    corpus = make_corpus(SMALL, path)
    examples = epoch(corpus) + corpus.validation_examples()
    assert sorted(example.masked_ids[0] for example in examples) == list(range(60))
    steps = take(corpus, 5)
    assert plain(take(corpus, 1, steps[3][1])[0][0]) == plain(steps[4][0])


def test_every_flipped_or_missing_byte_is_caught(tmp_path):
    path = write_records(tmp_path / "records", [RECORD] * 2)
    data = path.read_bytes()
    for index in range(len(data) // 2 + 1, len(data)):
        flipped = data[:index] + bytes([data[index] ^ 16]) + data[index + 1 :]
        for damaged in (flipped, data[:index]):
            path.write_bytes(damaged)
            with pytest.raises(
                UserError, match=r"records, record 2: the (record is corr|file ends)"
            ):
                whole(SMALL, path).validation_examples()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"masked_lm_ids": [17, 100, 0]}, {}, "token id 100 is outside the vocabulary"),
        ({"input_ids": [2, -1, 3, 9, 3, 0, 0]}, {}, "token id -1"),
        ({"segment_ids": [0, 0, 0, 2, 2, 0, 0]}, {}, "segment id 2"),
        ({"masked_lm_positions": [1, 7, 0]}, {}, "masked position 7"),
        ({"masked_lm_weights": [1.0, float("nan"), 0.0]}, {}, "not finite"),
        ({"masked_lm_weights": [1.0] * 3}, {"mask_tokens": 2}, "--mask_tokens allows 2"),
        ({"input_mask": [1] * 7}, {"length": 6}, "--sequence_length is 6"),
        ({"input_mask": [1]}, {}, "differ in length"),
        ({"segment_ids": None}, {}, "no numbers called 'segment_ids'"),
        ({"next_sentence_labels": None}, {}, "--sentence_task none"),
        ({"next_sentence_labels": [2]}, {}, "label 2"),
    ],
)
def test_a_bad_record_is_located(tmp_path, change, flags, message):
    path = write_records(tmp_path / "records", [RECORD, {**RECORD, **change}])
    with pytest.raises(UserError, match=f"records, record 2: .*{message}"):
        take(whole(SMALL, path, **flags), 1)


def test_lopsided_labels_are_reported(tmp_path, caplog):
    take(whole(SMALL, write_records(tmp_path / "records", [RECORD] * 40)), 1)
    assert "over 90% of the next_sentence labels are the same" in caplog.text


@pytest.fixture
def hetu(tmp_path):
    for first in (0, 20):
        arrays = {
            "input_ids": [[1, 3, 2, 10 + first + row, 2, 0] for row in range(20)],
            "token_type_ids": [[0, 0, 0, 1, 1, 0]] * 20,
            "attention_mask": [[1, 1, 1, 1, 1, 0]] * 20,
            "masked_lm_labels": [[-1, 7, -1, -1, -1, -1]] * 20,
            "next_sentence_label": [0, 1] * 10,
        }
        for name, rows in arrays.items():
            np.save(tmp_path / f"{name}_{first}_{first + 19}.npy", np.array(rows, np.int32))
    return tmp_path


def test_hetus_shards_are_shuffled_and_resume(hetu):
    examples = epoch(whole(SMALL, hetu))
    order = [example.input_ids[3] for example in examples]
    assert order != sorted(order) == list(range(10, 50))
    for example in examples:
        assert example.token_type_ids.tolist() == [0, 0, 0, 1, 1]
        assert (example.masked_positions.tolist(), example.masked_ids.tolist()) == ([1], [7])
        assert example.sentence_label == example.input_ids[3] % 2
    corpus = make_corpus(SMALL, hetu / "*.npy")
    assert len(epoch(corpus)) + len(corpus.validation_examples()) == 40


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "not a whole .npy array"),
        (lambda path: np.save(path, np.array([{}], object)), "not a whole .npy array"),
        (lambda path: np.save(path, np.zeros((19, 6), int)), "has shape"),
        (lambda path: np.save(path, np.zeros((20, 6))), "holds float64"),
    ],
)
def test_a_bad_shard_is_named(hetu, spoil, message):
    spoil(hetu / "attention_mask_20_39.npy")
    with pytest.raises(UserError, match=f"attention_mask_20_39.npy: {message}"):
        take(whole(SMALL, hetu), 1)


def test_damaged_shards_never_give_a_traceback(hetu):
    path, random, refused = hetu / "input_ids_0_19.npy", Random(0), 0
    data = path.read_bytes()
    for _ in range(100):
        index = random.randrange(len(data))
        path.write_bytes(data[:index] + bytes([random.randrange(256)]) + data[index + 1 :])
        try:
            whole(SMALL, path).validation_examples()
        except UserError as error:
            refused += 1
            assert "_0_19.npy" in str(error)
    assert refused > 50
