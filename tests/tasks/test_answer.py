import json
import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import ipu_lm
from ipu_lm.cli import main
from ipu_lm.emulator import machine
from ipu_lm.tasks.squad.questions import Question, read_unanswered
from tests.runs import flags, only_error, write_questions

QUESTION = "Where does the fox live?"
PASSAGE = "Meet the fox. It eats apples for breakfast. It lives near the old mill."


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answer")
    write_questions(folder / "questions.jsonl")
    files = dict.fromkeys(("train_file", "validation_file"), folder / "questions.jsonl")
    small = {"hidden_size": 16, "heads": 2, "steps": 8, "global_batch_size": 8, "backend": "cpu"}
    return ipu_lm.squad("demo", output_dir=folder / "run", **files, **small).folder


def answers(capsys, **settings):
    capsys.readouterr()
    assert main(["answer", *flags(**{"backend": "cpu", **settings})]) == 0
    captured = capsys.readouterr()
    assert "Back end: " in captured.err
    return [json.loads(line) for line in captured.out.splitlines()]


def best_by_transformers(folder):
    """Every span of the passage, scored over it and the first token."""
    encoded = AutoTokenizer.from_pretrained(folder)(QUESTION, PASSAGE, return_tensors="pt")
    with torch.no_grad():
        found = AutoModelForQuestionAnswering.from_pretrained(folder)(**encoded)
    tokens = [0, *(at for at, part in enumerate(encoded.sequence_ids()) if part == 1)]
    starts, ends = (each[0, tokens].softmax(0) for each in (found.start_logits, found.end_logits))
    score, first, last = max(
        (float(starts[i] * ends[j]), tokens[i], tokens[j])
        for i in range(1, len(tokens))
        for j in range(i, len(tokens))
    )
    start, end = encoded.token_to_chars(first).start, encoded.token_to_chars(last).end
    score = pytest.approx(score, abs=1e-4)
    return {"answer": PASSAGE[start:end], "score": score, "start": start, "end": end}


@pytest.mark.parametrize("backend", ["cpu", "popxl", "poptorch"])
def test_one_question_on_each_back_end(run, backend, capsys):
    ipu = {"emulate": True, "executable_cache_dir": None, "rows_per_step": 1}
    execution = {"backend": backend, "precision": "float32", **({} if backend == "cpu" else ipu)}
    found = answers(capsys, model=run, question=QUESTION, passage=PASSAGE, **execution)
    assert found == [best_by_transformers(run / "model")]


def test_a_file_gives_the_runs_own_predictions(run, capsys):
    found = answers(capsys, model=run / "model", input_file=run.parent / "questions.jsonl")
    expected = json.loads((run / "predictions.json").read_text())
    assert {line["id"]: line["answer"] for line in found} == expected


def test_a_file_needs_no_answers_or_ids(run, tmp_path, capsys):
    contexts = [PASSAGE, "Café. " + PASSAGE * 20, ""]
    lines = (json.dumps({"question": QUESTION, "context": text}) for text in contexts)
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    found = answers(capsys, model=run, input_file=tmp_path / "new.jsonl")
    assert [line["id"] for line in found] == ["line 1", "line 2", "line 3"]
    for line, context in zip(found, contexts):
        assert line["answer"] == context[line["start"] : line["end"]]
        assert bool(line["answer"]) == bool(context) == (0 < line["score"] <= 1)


@pytest.mark.parametrize(
    ("name", "content", "identifier"),
    [
        ("a.csv", '\ufeffQuestion,Passage\r\nWho?,"Ada, 好"\r\n,\r\n', "line 2"),
        ("a.CSV", "Quiz\n\nID;context;question;notes\nq1;Ada, 好;Who?;\n", "q1"),
        ("a.tsv", "question\tcontext\nWho?\tAda, 好", "line 2"),
        ("a.jsonl", json.dumps({"question": "Who?", "passage": "Ada, 好"}), "line 1"),
    ],
)
def test_questions_as_people_save_them(tmp_path, name, content, identifier):
    (tmp_path / name).write_bytes(content.encode())
    assert read_unanswered(tmp_path / name) == [Question(identifier, "Who?", "Ada, 好", ())]


def test_a_passage_is_text_even_if_it_is_none_or_a_files_name(run, in_tmp_path, capsys):
    Path("None").touch()
    assert main(["answer", *flags(model=run, question="Who?", passage="None", backend="cpu")]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["answer"] in "None"
    assert "--passage is the text itself" in captured.err


def test_a_closed_pipe_is_no_error(run, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        asked = flags(model=run, question="Who?", passage="I", backend="cpu")
        assert main(["answer", *asked]) == 141


def test_an_answerer_frees_its_ipus_between_questions(run):
    model = ipu_lm.QuestionAnswerer(
        run, backend="popxl", emulate=True, rows_per_step=1, executable_cache_dir=None
    )
    first = model.answer(QUESTION, PASSAGE)
    assert machine.attached_ipus() == 0
    assert model.answer_all([(QUESTION, PASSAGE)]) == [first]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None, "question": "Who?", "passage": "I"}, "--model is missing"),
        ({"loss_scaling": 8}, "unknown flag --loss_scaling"),
        ({"question": "Who?"}, "give either --question and --passage, or --input_file"),
        ({"input_file": "absent.json"}, "absent.json"),
        ({"input_file": "bad.jsonl"}, "line 1: no 'context' field among ['question']"),
        ({"input_file": "bad.csv"}, "line 1: expected one column called context or passage, but"),
        ({"question": "Who?", "passage": "caf\udce9"}, "question 1: not UTF-8"),
        ({"question": "Who?", "passage": "I", "sequence_length": 999}, "128 positions"),
        ({"model": "unfinished", "question": "Who?", "passage": "I"}, "has no model yet"),
        (
            {"model": "encoder", "question": "Who?", "passage": "I"},
            "has not been trained to answer",
        ),
    ],
)
def test_mistakes_get_one_line(run, in_tmp_path, capsys, settings, message):
    Path("bad.jsonl").write_text('{"question": "Who?"}')
    Path("bad.csv").write_text("question,body\nWho?,I\n")
    Path("unfinished").mkdir()
    Path("unfinished/config.yml").touch()
    if settings.get("model") == "encoder":
        AutoModelForQuestionAnswering.from_pretrained(run / "model").bert.save_pretrained("encoder")
    capsys.readouterr()
    assert main(["answer", *flags(**{"model": run, **settings})]) == 1
    assert message in only_error(capsys)
