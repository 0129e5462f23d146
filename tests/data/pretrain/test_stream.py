import gzip
import json
import logging
import tracemalloc
from collections import Counter

import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data import synthetic
from ipu_lm.tasks.pretrain.data.corpus import most_rows
from ipu_lm.tasks.pretrain.settings import CorpusSettings
from tests.data.pretrain.corpora import (
    epoch,
    halves,
    make_corpus,
    numbered_documents,
    original,
    plain,
    take,
    whole,
    write_documents,
)

pytestmark = pytest.mark.usefixtures("small_windows")


@pytest.fixture
def folder(tmp_path):
    """Twelve files: text and JSON lines, gzipped and not."""
    documents = numbered_documents(120)
    for number in range(12):
        path, own = tmp_path / f"part {number}", documents[number::12]
        if number % 2:
            path.write_text("".join(json.dumps({"text": " ".join(each)}) + "\n" for each in own))
        else:
            write_documents(path, own)
        if number % 3:
            path.write_bytes(gzip.compress(path.read_bytes()))
    return tmp_path


def sentences_in(tokenizer, examples):
    return Counter(each for e in examples for half in halves(tokenizer, e) for each in half)


def test_each_sentence_trains_once_an_epoch_or_is_held_out_for_every_seed(tokenizer, folder):
    flags = {"sentence_task": "none", "short_seq_prob": 0}
    held_out = sentences_in(
        tokenizer, make_corpus(tokenizer, folder, **flags).validation_examples()
    )
    assert 0 < len(held_out) < 72
    for seed, number in ((0, 1), (0, 2), (5, 1)):
        examples = epoch(make_corpus(tokenizer, folder, seed=seed, **flags), number)
        everything = Counter((d, s) for d in range(120) for s in range(6))
        assert sentences_in(tokenizer, examples) + held_out == everything


@pytest.mark.parametrize("flags", [{}, {"tokens_per_step": 400, "masking_strategy": "ngram"}])
def test_resumes_at_the_same_example_after_any_step(tokenizer, folder, flags):
    corpus = make_corpus(tokenizer, folder, batch_size=16, **flags)
    steps = take(corpus, corpus.epoch_steps + 6)
    assert corpus.counts(steps[-1][1])["epoch"] == 2
    for index, (_, position) in enumerate(steps[:-2]):
        saved = json.dumps(position)
        assert len(saved) < 400
        again = make_corpus(tokenizer, folder, batch_size=16, **flags)
        for (ours, at), (theirs, their_at) in zip(
            take(again, 2, json.loads(saved)), steps[index + 1 :]
        ):
            assert (plain(ours), at) == (plain(theirs), their_at)


def test_order_and_masks_change_with_epoch_and_seed_but_validation_does_not(tokenizer, folder):
    def corpus(seed):
        return make_corpus(tokenizer, folder, seed=seed, sentence_task="none", short_seq_prob=0)

    first, second, reseeded = epoch(corpus(0)), epoch(corpus(0), 2), epoch(corpus(1))
    masks = {tuple(original(each)): each.masked_positions.tolist() for each in first}
    for other in (second, reseeded):
        assert sum(original(a) == original(b) for a, b in zip(first, other)) < 10
        assert sum(masks.get(tuple(original(e))) == e.masked_positions.tolist() for e in other) < 5
    assert plain(corpus(0).validation_examples()) == plain(corpus(1).validation_examples())


def test_epoch_steps_and_the_short_last_step(tokenizer, folder):
    corpus = make_corpus(tokenizer, folder)
    steps = take(corpus, corpus.epoch_steps + 1)
    assert [corpus.counts(position)["epoch"] for _, position in steps[-2:]] == [1, 2]
    assert {len(step) for step, _ in steps[:-2]} == {8}


def test_a_token_budget_is_filled_and_never_exceeded(tokenizer, folder):
    steps = take(make_corpus(tokenizer, folder, batch_size=40, tokens_per_step=100), 15)
    for (step, _), (following, _) in zip(steps, steps[1:]):
        tokens = sum(map(len, step))
        assert tokens <= 100 < tokens + len(following[0])
    rows = most_rows(CorpusSettings(tokens_per_step=100), 32, 1)
    steps = take(make_corpus(tokenizer, folder, batch_size=1, tokens_per_step=100), 15)
    assert max(len(step) for step, _ in steps) == rows


def test_validation_is_capped_and_never_repeats(tokenizer, folder):
    flags = {"sentence_task": "none", "short_seq_prob": 0}
    capped = whole(tokenizer, folder, max_eval_steps=3, eval_batch_size=7, **flags)
    assert len(capped.validation_examples()) == 21
    counts = sentences_in(tokenizer, whole(tokenizer, folder, **flags).validation_examples())
    assert len(counts) == 720 and set(counts.values()) == {1}


def test_next_sentence_labels_tell_the_truth(tokenizer, folder):
    examples = epoch(whole(tokenizer, folder, length=64, short_seq_prob=0))
    labels = [example.sentence_label for example in examples]
    assert abs(labels.count(0) - labels.count(1)) < 3 * len(labels) ** 0.5
    directions = set()
    for example in examples:
        if example.sentence_label is not None:
            first, second = halves(tokenizer, example)
            (document, sentence), follower = first[-1], second[0]
            assert (follower == (document, sentence + 1)) == (example.sentence_label == 0)
            assert (follower[0] != document) == (example.sentence_label == 1)
            assert example.token_type_ids.tolist() == [0] * (3 * len(first) + 2) + [1] * (
                3 * len(second) + 1
            )
            directions.add(follower[0] > document)
    assert directions == {True, False}


def test_sentence_order_swaps_halves_of_one_document_and_never_labels_a_lone_sentence(
    tokenizer, tmp_path
):
    documents = [each[: 1 + d % 5] for d, each in enumerate(numbered_documents(200))]
    path = write_documents(tmp_path / "text", documents)
    seen = set()
    for example in epoch(whole(tokenizer, path, sentence_task="sentence_order", short_seq_prob=0)):
        parts = halves(tokenizer, example)
        seen.add(example.sentence_label)
        assert len({document for half in parts for document, _ in half}) == 1
        assert example.sentence_label == (parts[0] > parts[1] if len(parts) == 2 else None)
    assert seen == {0, 1, None}


@pytest.mark.parametrize("task", ["none", "next_sentence", "sentence_order"])
def test_text_without_full_stops_is_cut_to_length_and_mostly_kept(tokenizer, tmp_path, task):
    path = write_documents(tmp_path / "text", [["fox " * 100]] * 20)
    examples = epoch(whole(tokenizer, path, sentence_task=task, short_seq_prob=0))
    assert max(map(len, examples)) == 32
    assert sum(len(example) - 2 for example in examples) > 0.7 * 2000


@pytest.mark.parametrize("as_json", [False, True])
def test_one_document_is_refused_for_next_sentence_alone(tokenizer, tmp_path, as_json):
    (document,) = numbered_documents(1, sentences=100)
    path = write_documents(
        tmp_path / "text", [[json.dumps({"text": " ".join(document)})] if as_json else document]
    )
    with pytest.raises(UserError, match="needs two documents"):
        take(make_corpus(tokenizer, path), 1)
    for task in ("none", "sentence_order"):
        corpus = make_corpus(tokenizer, path, sentence_task=task)
        assert epoch(corpus) and corpus.validation_examples()


def test_blank_lines_between_sentences_are_reported(tokenizer, tmp_path, caplog):
    path = write_documents(tmp_path / "text", numbered_documents(50, sentences=1))
    with caplog.at_level(logging.INFO):
        examples = epoch(whole(tokenizer, path))
    assert {example.sentence_label for example in examples} == {None}
    assert "50 documents; next_sentence labels 0: 0, 1: 0, none: 50" in caplog.text
    assert "not between sentences" in caplog.text


def test_the_first_step_reads_only_the_start_of_a_large_file(tokenizer, tmp_path):
    path = write_documents(tmp_path / "text", numbered_documents(400) * 300)
    with path.open("ab") as file:
        file.write(b"\xff is never reached")
    corpus = make_corpus(tokenizer, path, validation_file=path)
    tracemalloc.start()
    take(corpus, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_the_fingerprint_follows_content_not_place(tokenizer, tmp_path):
    def fingerprint(name, documents, **flags):
        path = write_documents(tmp_path / name, documents)
        return make_corpus(tokenizer, path, **flags).fingerprint

    documents = numbered_documents(9)
    assert fingerprint("a", documents) == fingerprint("b", documents)
    assert fingerprint("a", documents) != fingerprint("a", documents[::-1])
    assert fingerprint("a", documents) != fingerprint(
        "a", documents, validation_file=tmp_path / "b"
    )


@pytest.mark.parametrize(("text", "message"), [("\n", "text$"), ("fox .", "held-out slice")])
def test_too_little_text_is_an_error_not_a_hang(tokenizer, tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(UserError, match=f"Nothing to train on in .*{message}"):
        take(make_corpus(tokenizer, tmp_path / "text"), 1)


def test_the_demo_vocabulary_covers_its_text(tokenizer):
    known = set(tokenizer.convert_tokens_to_ids(synthetic.vocabulary())) - {tokenizer.unk_token_id}
    examples = make_corpus(tokenizer, dataset="synthetic").validation_examples()
    assert {token for example in examples for token in original(example)} <= known


def test_a_validation_file_in_the_training_folder_never_trains(tokenizer, folder, caplog):
    flags = {"sentence_task": "none", "short_seq_prob": 0}
    (folder / ".link").symlink_to(folder / "part 3")
    corpus = make_corpus(tokenizer, folder, validation_file=folder / ".link", **flags)
    trained = {document for document, _ in sentences_in(tokenizer, epoch(corpus))}
    assert trained == set(range(120)) - set(range(3, 120, 12))
    assert "not held out" not in caplog.text
    assert take(whole(tokenizer, folder), 1) and "not held out" in caplog.text


@pytest.mark.parametrize(("documents", "is_warned"), [(1, True), (2, False)])
def test_one_validation_document_is_reported(tokenizer, tmp_path, caplog, documents, is_warned):
    path = write_documents(tmp_path / "text", numbered_documents(documents))
    whole(tokenizer, path).validation_examples()
    assert ("negatives are swapped" in caplog.text) == is_warned


@pytest.mark.parametrize(("most", "is_warned"), [(1, True), (3, False)])
def test_a_limit_that_lowers_the_masking_rate_is_reported(
    tokenizer, folder, caplog, most, is_warned
):
    flags = {"sentence_task": "none", "short_seq_prob": 0, "mask_tokens": most}
    take(whole(tokenizer, folder, **flags), 1)  # Each example has 20 tokens.
    assert ("of the tokens to predict, not 15.0%" in caplog.text) == is_warned
