"""The kinds of file that people have, from the command line to the scores and predictions."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ipu_lm
from ipu_lm.cli import main
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.sentiment import lstm_model, reviews, task
from ipu_lm.tasks.sentiment.words import FIRST_SPLITTER
from ipu_lm.training import trainer
from ipu_lm.training.checkpoints import latest_checkpoint
from tests.hub import serving
from tests.runs import ROOT, flags, log_of, metrics_of, only_error, squad, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

INPUTS = ROOT / "tests" / "data" / "inputs"
PAIR = ("The ferry leaves at dawn.", "The ferry never leaves.")
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def sentiment(name, **changes):
    files = {"train_file": INPUTS / name, "validation_file": INPUTS / name, "held_out": 0}
    small = {"config": "demo", "steps": 2, "layers": 1, "backend": "cpu", "wandb": False}
    return main(["sentiment", *flags(**{**files, **small, "output_dir": "run", **changes})])


def printed(command, capsys, **values):
    """The lines of JSON, and the warnings."""
    capsys.readouterr()
    assert main([command, *flags(**{"model": "run", "backend": "cpu", **values})]) == 0
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


def vocabulary_of(name, split=str.split):
    words = {word for word in split((INPUTS / name).read_text("utf-8").lower()) if word.strip()}
    Path("vocab.txt").write_text("\n".join([*SPECIAL, *sorted(words)]), "utf-8")
    return "vocab.txt"


def words(text):
    return "".join(c if c.isalnum() else f" {c} " for c in text).split()


@pytest.mark.slow
def test_an_encoder_reads_pairs_as_transformers_does(capsys):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = {"config": "bert", "hf_model": None, "tokenizer": vocabulary_of("pairs.csv", words)}
    model.update(hidden_size=16, heads=2, sequence_length=16, initializer_range=0.5, keep="start")
    assert sentiment("pairs.csv", **model) == 0
    assert "4 pairs of texts (contradiction: 2, entailment: 2)" in capsys.readouterr().out

    lines, _ = printed("classify", capsys, input_file=INPUTS / "pairs.csv")
    assert (lines[1]["text"], lines[1]["text_pair"]) == PAIR
    theirs = AutoModelForSequenceClassification.from_pretrained("run/model").eval()
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    for line in lines:
        cut = {"truncation": True, "max_length": 16, "return_tensors": "pt"}
        with torch.no_grad():
            logits = theirs(**tokenizer(line["text"], line["text_pair"], **cut)).logits[0]
        np.testing.assert_allclose(list(line["scores"].values()), logits.softmax(0), atol=1e-4)

    for model in "run", "run/checkpoints":
        (line,), _ = printed("classify", capsys, model=model, text=PAIR[0], text_pair=PAIR[1])
        assert line["scores"] == pytest.approx(lines[1]["scores"], abs=2e-4)
    assert main(["classify", *flags(model="run", text=PAIR[0])]) == 1
    assert "the model is for pairs" in capsys.readouterr().err


def test_an_lstm_learns_what_only_the_second_text_tells():
    assert sentiment("pairs.csv", steps=30) == 0
    assert metrics_of()["accuracy"] == 1
    (found,) = ipu_lm.Classifier("run", backend="cpu").predict([PAIR])
    assert found.label == "contradiction"


def test_a_file_without_a_header_says_how_to_number_its_columns(capsys):
    assert sentiment("no-header.tsv") == 1
    assert "--text_column 1 --label_column 2" in only_error(capsys)
    assert sentiment("no-header.tsv", text_column=1, label_column=2) == 0
    assert "Train data: 6 texts (negative: 3, positive: 3)" in capsys.readouterr().out

    for name, column in ("no-header.tsv", {"text_column": 1}), ("fasttext-labels.txt", {}):
        lines, _ = printed("classify", capsys, input_file=INPUTS / name, **column)
        assert len(lines) == 6 and lines[1]["text"] == "The lid cracked within a week."
    _, warnings = printed("classify", capsys, input_file=INPUTS / "header-on-line-3.csv")
    assert "lines skipped above the header on line 3: 2" in warnings


def test_classes_come_from_the_file_and_stay_with_the_run(capsys):
    rows = [f"{word} one,{label}" for word, label in zip("abc", ("10", "2", "3.0"))]
    Path("stars.csv").write_text("\n".join(["text,label", *rows]))
    Path("some.csv").write_text("text,label\na one,10\nb one,3\n")
    assert sentiment(Path("stars.csv").resolve(), steps=30) == 0
    assert ipu_lm.Classifier("run", backend="cpu").labels == ("2", "3", "10")

    Path("stars.csv").unlink()
    assert sentiment(Path("some.csv").resolve(), train_file=None, do_train=False) == 0
    scores = metrics_of()
    assert (scores["accuracy"], scores["macro_f1"]) == (0.5, pytest.approx(1 / 3))
    assert (scores["f1/10"], scores["precision/2"], scores["recall/3"]) == (1, 0, 0)
    assert "    1.000      1.000      1.000          1  10\n" in capsys.readouterr().out


def as_the_first_release(patch):
    """Its splitter and columns, and none of the notes on them that runs now keep."""
    patch.setattr(lstm_model, "SPLITTER", FIRST_SPLITTER)
    patch.setattr(reviews, "_PAIR_NAMES", ())
    patch.setattr(task.SentimentTask, "stored_architecture", lambda self: {})
    patch.setattr(trainer, "READERS_VERSION", 1)


def test_hindi_words_stay_whole_but_an_earlier_run_keeps_its_splitter(monkeypatch):
    def known_words(run):
        return set(json.loads(Path(run, "model", "vocabulary.json").read_text()))

    glove = {"glove_path": INPUTS / "hindi.vec", "embed_size": 2}
    assert sentiment("hindi.csv", **glove, output_dir="new") == 0
    assert {"खाना", "बहुत", "अच्छा", "था"} <= known_words("new")

    with monkeypatch.context() as patch:
        as_the_first_release(patch)
        assert sentiment("hindi.csv", **glove, output_dir="whole") == 0
        assert sentiment("hindi.csv", **glove, max_hours=1e-9) == 0
    assert sentiment("hindi.csv", **glove) == 0
    assert len(log_of()) == 2 and "खाना" not in known_words("run")
    assert_same_tensors(weights_of("run"), weights_of("whole"), atol=0, rtol=0)

    config = json.loads(Path("whole/model/config.json").read_text())
    del config["splitter"], config["pairs"]
    Path("whole/model/config.json").write_text(json.dumps(config))
    for run, count in ("whole", 13), ("run", 13), ("new", 4):
        model = lstm_model.SavedLstm(Path(run, "model"))
        assert len(model.encode(["खाना बहुत अच्छा था"])[0]) == count


def test_an_earlier_run_on_pairs_says_why_it_cannot_resume_and_scores_as_it_did(
    monkeypatch, capsys
):
    labels = {"labels": ["entailment", "contradiction"]}
    with monkeypatch.context() as patch:
        as_the_first_release(patch)
        assert sentiment("pairs.csv", **labels) == 0
    before = metrics_of()
    capsys.readouterr()
    assert sentiment("pairs.csv", **labels) == 1
    message = only_error(capsys)
    assert "this version of ipu-lm corrects" in message and "--load" in message

    assert sentiment("pairs.csv", **labels, do_train=False) == 0
    assert metrics_of() == before and "second text is left out" in capsys.readouterr().out
    lines, warnings = printed("classify", capsys, input_file=INPUTS / "pairs.csv")
    assert lines[0]["scores"] == lines[1]["scores"] and "second text is left out" in warnings
    assert sentiment("pairs.csv", **labels, load="run", output_dir="next") == 0


def test_an_lstm_whose_checkpoints_are_gone_is_scored_with_its_own_weights():
    assert sentiment("label-list.jsonl", steps=20, output_dir=None) == 0
    (run,) = Path("runs").iterdir()
    shutil.rmtree(run / "checkpoints")
    assert sentiment("label-list.jsonl", steps=20, output_dir=None, do_train=False) == 0
    assert metrics_of(run)["accuracy"] == 1


def questions(name, **changes):
    files = {"train_file": INPUTS / name, "validation_file": INPUTS / name, "do_eval": True}
    return squad(**{**files, "steps": 1, "layers": 1, **changes})


def test_bad_records_stop_training_or_are_skipped_and_prediction_goes_on(capsys):
    assert questions("one-empty-question.json") == 1
    assert "1 of 3; --skip_bad_records True" in only_error(capsys)
    assert questions("one-empty-question.json", skip_bad_records=True) == 0
    assert "bad records left out: 1 of 3" in capsys.readouterr().out
    predictions = json.loads(Path("run/predictions.json").read_text())
    assert [bool(answer) for answer in predictions.values()] == [True, False, True]

    lines, _ = printed("answer", capsys, input_file=INPUTS / "one-empty-question.json")
    assert {line["id"]: line["answer"] for line in lines} == predictions


@pytest.mark.slow
def test_a_long_answer_is_given_once_the_limit_allows_it(capsys):
    run = {"tokenizer": vocabulary_of("long-answer.json", words), "steps": 40, "maximum": 0.01}
    run.update(sequence_length=96, dropout_prob=0, log_steps=40)
    assert questions("long-answer.json", **run) == 0
    assert metrics_of()["exact_match"] == 0
    assert "too long to be given: 1 of 1; --max_answer_length is 30" in capsys.readouterr().out

    assert questions("long-answer.json", **run, max_answer_length=64) == 0
    assert metrics_of()["exact_match"] == 100 and "too long" not in capsys.readouterr().out
    asked = {"input_file": INPUTS / "long-answer.json", "max_answer_length": 64}
    (line,), _ = printed("answer", capsys, **asked)
    assert line["answer"].startswith("bring a rope") and line["answer"].endswith("three days")


@pytest.mark.slow
def test_chinese_answers_are_also_scored_by_character(capsys):
    run = {"tokenizer": vocabulary_of("score-chinese.json", list), "steps": 30, "maximum": 0.01}
    scored = {"validation_file": INPUTS / "score-chinese.json", "dropout_prob": 0}
    assert questions("score-chinese-train.json", **run, **scored, eval_steps=30) == 0
    assert latest_checkpoint("run/best").metadata["score"] == 75
    assert metrics_of() == {"exact_match": 0, "f1": 0, "character_f1": 75}
    assert "Read character_f1" in capsys.readouterr().out


def test_an_unreachable_hub_costs_no_training(tmp_path, monkeypatch, capsys):
    tokenizer_from_vocabulary([*SPECIAL, "dawn"]).save_pretrained("tokenizer")
    alone = {"dataset": "rajpurkar/squad", "validation_file": None, "tokenizer": "tokenizer"}
    with serving({}, tmp_path, monkeypatch) as hub:
        hub.unplug()
        assert questions("questions.csv", **alone, eval_steps=1, output_dir="other") == 1
        assert not Path("other").exists()
        assert questions("questions.csv", **alone) == 0
    output = capsys.readouterr().out
    assert "scored on SQuAD's own questions" in output and "give --validation_file" in output
    assert "Training goes on, but will not be scored" in output
    assert Path("run/model/config.json").exists() and not Path("run/metrics.json").exists()


def test_a_data_sets_own_names_for_two_classes_are_offered(capsys):
    import datasets

    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    data.cast_column("label", datasets.ClassLabel(names=["ham", "junk mail"])).to_parquet("a")
    assert sentiment(Path("a").resolve()) == 0
    assert "give --labels ham 'junk mail'" in capsys.readouterr().out
