import gzip
import itertools
import json
from collections import Counter

import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.corpus import sentence_tasks
from ipu_lm.tasks.pretrain.data.records import SentenceTask
from ipu_lm.tasks.pretrain.data.sources import read_file_list
from ipu_lm.tasks.pretrain.settings import CorpusSettings, MaskingSettings
from tests.data.pretrain.corpora import (
    CLS,
    IDS_ONLY,
    SEP,
    epoch,
    make_corpus,
    original,
    plain,
    senta_line,
    take,
    whole,
)

PAIRS = [senta_line([[100 + n, 10], [500 + n, 11]], 1) for n in range(40)]
# Ten units of two tokens.
UNITS = [senta_line([range(10, 30)], 0, [-1, *[0, 1] * 10, -1])] * 40


@pytest.fixture
def group(tmp_path):
    def corpus(*tasks, **flags):
        entries = []
        for index, task in enumerate(tasks):
            entry = {"task_name": f"task{index}", "num_labels": 2, "prob": 1, **task}
            text = "\n".join(entry.pop("lines"))
            (tmp_path / f"{index}.gz").write_bytes(gzip.compress(text.encode()))
            (tmp_path / f"{index}.lst").write_text(f"{index}.gz\t{entry.pop('p', 0)}\n")
            lists = dict.fromkeys(("train_filelist", "valid_filelist"), f"{index}.lst")
            entries.append({**lists, **entry})
        (tmp_path / "tasks.json").write_text(json.dumps(entries))
        return make_corpus(IDS_ONLY, task_group_path=str(tmp_path / "tasks.json"), **flags)

    return corpus


def test_tasks_are_drawn_by_their_probability_one_a_step_and_resume(group, tmp_path):
    corpus = group({"lines": PAIRS, "prob": 3, "loss_weight": 0.5}, {"lines": UNITS}, batch_size=2)
    steps = take(corpus, 400)
    tasks = Counter(tuple(example.task for example in step) for step, _ in steps)
    assert set(tasks) == {(0, 0), (1, 1)} and abs(tasks[0, 0] - 300) < 30
    for index in (0, 77):
        again = take(corpus, 9, json.loads(json.dumps(steps[index][1])))
        assert [plain(step) for step, _ in again] == [plain(s) for s, _ in steps[index + 1 :][:9]]
    assert Counter(example.task for example in corpus.validation_examples()) == {0: 40, 1: 40}
    settings = CorpusSettings(task_group_path=str(tmp_path / "tasks.json"))
    expected = [SentenceTask("task0", 2, 1.0, 0.5), SentenceTask("task1", 2, 1.0, 1.0)]
    assert sentence_tasks(settings, MaskingSettings()) == expected


def test_a_task_without_a_validation_list_holds_lines_out(group):
    corpus = group({"lines": PAIRS, "valid_filelist": ""})
    examples = epoch(corpus) + corpus.validation_examples()
    assert sorted(original(example)[1] for example in examples) == list(range(100, 140))


@pytest.mark.parametrize(("probability", "least", "most"), [(0, 0, 0), (0.7, 33, 51), (1, 60, 60)])
def test_a_files_probability_picks_unit_masking_for_a_whole_epoch(group, probability, least, most):
    def is_whole(example):
        positions = example.masked_positions.tolist()
        return positions[1::2] == [position + 1 for position in positions[::2] if position % 2]

    steps = take(group({"lines": UNITS[:10], "p": probability}, batch_size=10), 60)
    shares = [sum(map(is_whole, step)) for step, _ in steps]
    assert least <= shares.count(10) <= most and all(n == 10 or n < 6 for n in shares)


def test_reordering_labels_the_permutation_that_it_makes(group):
    segments = [[10], [11, 11], [12], [13, 13, 13]]
    firsts = {2: 0, 3: 2, 4: 8}
    lines = [senta_line(segments[:count], label) for count, label in firsts.items()] * 200
    orders = [order for count in firsts for order in itertools.permutations(range(count))]
    examples = epoch(group({"lines": lines, "num_labels": 32, "data_func": "multi_sent_sorted"}))
    assert {example.sentence_label for example in examples} == set(range(32))
    for example in examples:
        expected = senta_line([segments[index] for index in orders[example.sentence_label]], 0)
        ids, types = ([int(n) for n in field.split()] for field in expected.split(";")[:2])
        assert (original(example), example.token_type_ids.tolist()) == (ids, types)


def test_each_positive_pair_gets_one_mismatched_negative(group):
    examples = epoch(group({"lines": PAIRS}, generate_neg_sample=True))
    assert Counter(example.sentence_label for example in examples) == {0: 40, 1: 40}
    for example in examples:
        start, first, _, middle, second, _, end = original(example)
        assert (start, middle, end) == (CLS, SEP, SEP)
        assert (second == first + 400) == example.sentence_label


def test_negatives_fit_the_length(group):
    lines = [senta_line([[10] * 8, [11]], 1), senta_line([[12], [13] * 8], 1)]
    examples = epoch(group({"lines": lines}, generate_neg_sample=True, length=12))
    assert sorted(map(len, examples)) == [5, 12, 12, 12]


def test_without_a_masked_lm_loss_nothing_is_masked_and_some_units_are_shuffled(group):
    examples = epoch(group({"lines": UNITS * 10, "lm_weight": 0}))
    assert not any(len(example.masked_ids) for example in examples)
    units = [example.input_ids[1:-1].reshape(10, 2) for example in examples]
    assert all((each.sum(axis=1) == range(21, 58, 4)).all() for each in units)
    # A tenth are shuffled, and half of those change.
    assert abs(sum((each[:, 0] > each[:, 1]).sum() for each in units) - 200) < 50


def test_long_lines_are_dropped_counted_and_reported(group, caplog):
    corpus = group({"lines": PAIRS[:8] + UNITS[:3]}, length=16)
    steps = take(corpus, 3)
    assert [corpus.counts(position)["dropped_lines"] for _, position in steps] == [3, 3, 3]
    assert "in each epoch for being longer than --sequence_length 16: 3" in caplog.text


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("2 40 41 3;0 0 0 0;0 1 2 3;-1 0 0 -1;1", {}),
        ("2 40 41 3;0 0 0 0;2 3 4 5;-1 0 0 -1;9 9;x;1\r\n\r\n", {}),
        ("2 40 41 3;0 0 0 0;0 1 2 3;1", {"hack_old_data": True}),
    ],
)
def test_each_form_of_line_gives_the_same_example(tmp_path, line, flags):
    (tmp_path / "lines").write_bytes(line.encode())
    corpus = whole(IDS_ONLY, tmp_path / "lines", masking_strategy="unit", **flags)
    for (example,), _ in take(corpus, 10):
        assert (original(example), example.position_ids.tolist()) == ([2, 40, 41, 3], [0, 1, 2, 3])
        assert example.sentence_label == 1 and set(example.masked_positions) <= {1, 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 9 3;0 0 0;0 1 2;1", "has 4 fields"),
        ("2 9 3;0 0;0 1 2;-1 0 -1;1", "a number for each token"),
        ("2 x 3;0 0 0;0 1 2;-1 0 -1;1", "whole numbers"),
        ("2 1000 3;0 0 0;0 1 2;-1 0 -1;1", "token id 1000"),
        ("2 9 3;0 4 0;0 1 2;-1 0 -1;1", "segment id 4"),
        ("2 9 3;0 0 0;0 1 99;-1 0 -1;1", "position 99"),
        ("2 9 3;0 0 0;0 1 2;-1 2 -1;1", "seg_labels"),
        ("2 9 3;0 0 0;0 1 2;-1 0 -1;2", "label 2"),
    ],
)
def test_a_bad_line_is_located(group, line, message):
    with pytest.raises(UserError, match=f"0.gz, line 2: .*{message}"):
        take(group({"lines": [PAIRS[0], line]}), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_func": "print('evaluated')"}, "task 1: unknown data_func"),
        ({"data_func": "multi_sent_sorted"}, "line 1: multi_sent_sorted needs"),
        ({"prob": 0}, "no task whose 'prob'"),
        ({"lm_weight": "heavy"}, "task 1: 'lm_weight' must be a number"),
        ({"train_filelist": "absent"}, "absent: cannot read"),
        ({"p": 3}, "line 1: the mask probability 3.0 is above 1"),
    ],
)
def test_a_bad_task_is_located(group, change, message):
    with pytest.raises(UserError, match=message):
        take(group({"lines": PAIRS, **change}), 1)


@pytest.mark.parametrize("line", ["part 1\t0.5", "part 1 .5", "part 1;0,5", "\ufeffpart 1,0.5\r\n"])
def test_file_lists_as_people_type_them(tmp_path, line):
    (tmp_path / "part 1").touch()
    (tmp_path / "list").write_bytes(f"{line}\n\npart 1\n".encode())
    path = tmp_path / "part 1"
    assert read_file_list(tmp_path / "list") == [(path, 0.5), (path, None)]


def test_a_file_in_both_lists_only_validates(group, tmp_path):
    (tmp_path / "both.lst").write_text("0.gz\t0\nunits\t1\n")
    (tmp_path / "units").write_text("\n".join(UNITS))
    examples = epoch(group({"lines": PAIRS, "train_filelist": "both.lst"}))
    assert [len(example) for example in examples] == [22] * 40
    assert all(len(example.masked_ids) % 2 == 0 for example in examples)  # It kept its own p.


def test_a_list_may_quote_its_cells(tmp_path):
    (tmp_path / "part 1").touch()
    (tmp_path / "list").write_text('"part 1"\t"0.5"\n')
    assert read_file_list(tmp_path / "list") == [(tmp_path / "part 1", 0.5)]
