import random
import socket
from types import SimpleNamespace

import evaluate
import pytest

from ipu_lm.tasks.squad import metric, squad_scores

WORDS = [
    "The",
    "a",
    "an",
    "fox",
    "Fox,",
    "fox's",
    "the-end",
    "–",
    "“the”",
    "É",
    "北京",
    ".",
    "\xa0",
]
THEIR_NAMES = {"": "", "has_answer_": "HasAns_", "no_answer_": "NoAns_"}


def question(name, *answers):
    return SimpleNamespace(id=name, answers=list(answers))


def score(questions, predictions):
    references = [each.answers for each in questions]
    return metric.score([predictions[each.id] for each in questions], references)


def test_scores_equal_those_of_transformers():
    reference = pytest.importorskip(
        "transformers.data.metrics.squad_metrics", reason="Newer Transformers has no SQuAD scorer"
    )
    generator = random.Random(0)

    def phrase():
        return " ".join(generator.choices(WORDS, k=generator.randint(0, 4)))

    questions = [question(str(n), *(phrase() for _ in range(n % 4))) for n in range(1000)]
    predictions = {each.id: phrase() for each in questions}
    examples = [
        SimpleNamespace(qas_id=each.id, answers=[{"text": text} for text in each.answers])
        for each in questions
    ]
    theirs = reference.squad_evaluate(examples, predictions)
    expected = {}
    for prefix, their_prefix in THEIR_NAMES.items():
        expected[f"{prefix}exact_match"] = theirs[f"{their_prefix}exact"]
        expected[f"{prefix}f1"] = theirs[f"{their_prefix}f1"]
    found = score(questions, predictions)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found.keys() - expected.keys() == {f"{prefix}character_f1" for prefix in THEIR_NAMES}


def test_the_two_official_scorers_differ_on_answers_with_no_words():
    questions = [question("only", "."), question("also", ".", "fox")]
    predictions = {"only": "", "also": "", "none": ""}
    assert score(questions, predictions) == {"exact_match": 100, "f1": 0}
    version_2 = score([*questions, question("none")], predictions)
    assert (version_2["has_answer_exact_match"], version_2["has_answer_f1"]) == (50, 50)


def test_evaluate_loads_the_module_by_its_path_with_no_network(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    module = evaluate.load(squad_scores.__file__, cache_dir=str(tmp_path))
    scores = module.compute(predictions=["the red fox", "den"], references=[["Red fox"], ["hill"]])
    assert scores == {"exact_match": 50.0, "f1": 50.0}
    assert not attempts


@pytest.mark.parametrize(
    "prediction, answers, expected",
    [
        ("全长八十米。", ["长", "八十米"], 75),
        ("서울 에서", ["서울"], 200 / 3),
        ("東京タワー", ["「東京タワー」"], 100),
        ("แมว", ["แมวดำ"], 75),
    ],
)
def test_scripts_without_spaces_are_also_scored_by_character(prediction, answers, expected):
    assert metric.score([prediction], [answers])["character_f1"] == pytest.approx(expected)


def test_one_chinese_name_among_english_answers_adds_no_score():
    assert set(metric.score([""] * 20, [["大元"]] + [["Yuan"]] * 19)) == {"exact_match", "f1"}
