"""The sentiment task and its predictor, from the command line to the exported model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ipu_lm
from ipu_lm import Classifier
from ipu_lm.cli import main
from ipu_lm.emulator import machine
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.reviews import hold_out
from ipu_lm.tasks.sentiment.synthetic import generate_reviews
from ipu_lm.training.checkpoints import latest_checkpoint
from tests.runs import flags, log_of, metrics_of, only_error, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LABELS = Labels(["negative", "positive"])
REVIEWS = generate_reviews("train", LABELS)[:40]
TEXTS = ["The film was not bad.", "", "It runs for two hours. The music was very dull.", "good"]
POPTORCH = {"backend": "poptorch", "emulate": True, "precision": "float32"}
ENCODER = {
    "config": "bert",
    "hf_model": None,
    "dataset": "synthetic",
    "layers": 2,
    "hidden_size": 16,
    "heads": 2,
    "sequence_length": 48,
    "maximum": 0.01,
    "dropout_prob": 0,
}


def write_reviews(name, reviews):
    lines = [f'"{text}",{LABELS.names[label].title()}\n' for text, label in reviews]
    Path(name).write_text("".join(["text,label\n", *lines]))
    return name


def sentiment(**changes):
    """36 reviews to train on, in three steps an epoch."""
    values = {
        "config": "demo",
        "train_file": write_reviews("reviews.csv", REVIEWS),
        "validation_file": "reviews.csv",
        "global_batch_size": 12,
        "epochs": 1,
        "backend": "cpu",
        "wandb": False,
        "executable_cache_dir": "executables",
        "output_dir": "run",
        **changes,
    }
    return main(["sentiment", *flags(**values)])


def scores_of(classifier, texts=TEXTS):
    return np.array([list(result.scores.values()) for result in classifier.predict(texts)])


def test_the_demo_learns_negation_and_classifies(capsys):
    assert main(["sentiment", *flags(config="demo", backend="cpu", output_dir="run")]) == 0
    assert metrics_of()["accuracy"] > 0.95
    capsys.readouterr()

    def classify(**values):
        assert main(["classify", *flags(model="run/model", backend="cpu", **values)]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    texts = ["The film was not bad. There is a dog in it.", "The cast was bad. My sister chose it."]
    Path("texts.txt").write_text("\n".join(texts))
    results = classify(input_file="texts.txt")
    assert [(r["text"], r["label"]) for r in results] == list(zip(texts, ["positive", "negative"]))
    assert classify(text=texts[1])[0]["score"] == pytest.approx(results[1]["score"], abs=2e-4)
    assert [classify(text=text)[0]["text"] for text in ("", "None")] == ["", "None"]


def test_held_out_reviews_choose_the_model_and_the_test_set_does_not():
    # Held-out labels that contradict the rest make the model worse there as it learns.
    reviews = generate_reviews("train", LABELS)[:600]
    trained, held = hold_out(reviews, 0.1)
    write_reviews("mixed.csv", [*trained, *((text, 1 - label) for text, label in held)])
    assert sentiment(train_file="mixed.csv", global_batch_size=64, epochs=8) == 0
    validations = log_of(name="validation.jsonl")
    best = max(reversed(validations), key=lambda line: line["accuracy"])
    assert len(validations) == 8 and best["accuracy"] > validations[-1]["accuracy"]
    kept = latest_checkpoint(Path("run/best")).state
    assert kept.step == best["step"]
    assert_same_tensors(load_file("run/model/model.safetensors"), kept.weights, atol=0, rtol=0)
    predicted = [r.label for r in Classifier("run", backend="cpu").predict(t for t, _ in REVIEWS)]
    assert json.loads(Path("run/predictions.json").read_text()) == predicted
    right = [name == LABELS.names[label] for name, (_, label) in zip(predicted, REVIEWS)]
    assert metrics_of()["accuracy"] == np.mean(right)


def test_mindspores_preset_keeps_glove_frozen_and_takes_its_width():
    Path("glove.txt").write_text("2 3\nunseen 1 2 3\nthe 0.5 0 -1\n")
    small = {"hidden_size": 4, "sequence_length": 16, "glove_path": "glove.txt"}
    cosine = {"function": "cosine", "initial_rate": 0.05, "final_rate": 0.01, "warmup_steps": 2}
    assert sentiment(config="lstm_mindspore", epochs=2, decay_steps=4, **small, **cosine) == 0
    rates = [line["learning_rate"] for line in log_of()]
    assert rates == pytest.approx([0.05, 0.075, 0.1, 0.055, 0.01, 0.01])
    assert json.loads(Path("run/model/vocabulary.json").read_text()) == ["", "the", "unseen"]
    vectors = load_file("run/model/model.safetensors")["embeddings.frozen.weight"]
    assert vectors.tolist() == [[0, 0, 0], [0.5, 0, -1], [1, 2, 3]]


@pytest.mark.parametrize(
    ("model", "execution"),
    [({}, POPTORCH), (ENCODER, POPTORCH), (ENCODER, {**POPTORCH, "backend": "popxl"})],
    ids=["lstm-poptorch", "encoder-poptorch", "encoder-popxl"],
)
def test_an_ipu_back_end_trains_and_predicts_as_the_cpu_does(model, execution):
    common = {**model, "epsilon": 1e-3, "held_out": 0, "do_eval": False, "steps": 2}
    assert sentiment(**common, precision="float32") == 0
    assert sentiment(**common, **execution, data_parallel=1, output_dir="ipu") == 0
    assert_same_tensors(weights_of("ipu"), weights_of("run"))
    on_ipu = Classifier("ipu/model", **execution, data_parallel=1)
    np.testing.assert_allclose(
        scores_of(on_ipu), scores_of(Classifier("run", backend="cpu")), atol=1e-5
    )


def test_a_classifier_compiles_once_and_frees_its_ipus(capsys):
    assert sentiment(do_eval=False, held_out=0, steps=1) == 0
    model = Classifier("run", **POPTORCH, data_parallel=1, executable_cache_dir=None)
    capsys.readouterr()
    first = scores_of(model)
    assert machine.attached_ipus() == 0
    np.testing.assert_array_equal(scores_of(model), first)
    assert capsys.readouterr().out.count("Back end") == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"text": "Good."}, "has no model yet"),
        ({}, "give either --text or --input_file"),
        ({"text": "Good.", "text_column": "body"}, "--text_column goes with --input_file"),
    ],
)
def test_classify_names_a_mistake(values, message, capsys):
    Path("config.yml").touch()
    assert main(["classify", *flags(model=".", **values)]) == 1
    assert message in only_error(capsys)


@pytest.mark.parametrize("load", ["run", "run/model", "run/checkpoints/step-3"])
def test_loaded_weights_bring_their_vocabulary(load):
    assert sentiment() == 0
    write_reviews("other.csv", [("zebra film", 0), ("yak", 1)])
    assert sentiment(load=load, train_file="other.csv", maximum=0, output_dir="next") == 0
    before, after = (scores_of(Classifier(name, backend="cpu")) for name in ("run", "next"))
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("family", ["bert", "distilbert", "albert", "roberta", "ernie"])
def test_an_encoder_classifier_goes_from_and_to_transformers(family):
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
    from ipu_lm.tasks.sentiment.synthetic import vocabulary

    tokenizer = tokenizer_from_vocabulary(vocabulary())
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 20
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    torch.manual_seed(0)
    start = AutoModelForSequenceClassification.from_config(config)
    for parameter in start.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    start.save_pretrained("start")
    tokenizer.save_pretrained("start")

    def theirs(folder):
        model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
        encode = AutoTokenizer.from_pretrained(folder).encode
        with torch.no_grad():
            logits = torch.cat([model(torch.tensor([encode(text)])).logits for text in TEXTS])
        return model.config.id2label, logits.softmax(-1)

    assert sentiment(config="bert", hf_model="start", sequence_length=64, maximum=0.01) == 0
    for folder in ("start", "run/model"):
        names, expected = theirs(folder)
        np.testing.assert_allclose(
            scores_of(Classifier(folder, backend="cpu")), expected, atol=1e-5
        )
    assert names == {0: "negative", 1: "positive"}


def test_a_head_for_other_labels_is_refused(capsys):
    assert sentiment(**ENCODER, do_eval=False) == 0
    swapped = {"labels": ["pos", "neg"], "load": "run/model", "output_dir": "next"}
    assert sentiment(**ENCODER, **swapped) == 1
    assert "trained for --labels negative positive" in only_error(capsys)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backend": "popxl", "emulate": True}, "poptorch"),
        ({"config": "lstm_mindspore"}, "give --glove_path"),
        ({"hf_model": "some/model"}, "--hf_model is a setting of the encoder"),
        ({**ENCODER, "glove_path": "glove.txt"}, "--glove_path is a setting of the LSTM"),
        ({"load": "reviews.csv"}, "needs the model folder of a finished LSTM run"),
        ({"validation_file": None, "held_out": 0}, "Nothing to score"),
    ],
)
def test_refusals(changes, message, capsys):
    assert sentiment(**changes) == 1
    assert message in only_error(capsys)


@pytest.mark.parametrize("name", ["config.json", "vocabulary.json", "model.safetensors"])
def test_a_damaged_model_folder_is_named(name):
    assert sentiment(do_eval=False, held_out=0, steps=1) == 0
    Path("run/model", name).write_text("[]")
    with pytest.raises(ipu_lm.UserError, match=r"run.model"):
        Classifier("run/model")
