"""The commands on families that the built-in encoder doesn't cover, against Transformers."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ipu_lm
from ipu_lm.cli import main
from ipu_lm.interop import transformers_model
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.squad import synthetic
from tests.runs import flags, log_of, metrics_of, only_error, weights_of, write_questions

SPANS, CLASSES = "QuestionAnswering", "SequenceClassification"
SETTINGS = {
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "pooler_hidden_size": 16,
    },
    "electra": {"embedding_size": 8},
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
}
QUESTIONS = synthetic.generate_questions("train")[:6]
WORDS = [word for word in synthetic.vocabulary() if word.isalpha()]
REVIEWS = [(" ".join(WORDS[3 * n : 4 * n + 2]), n % 3) for n in range(6)]
# One update of this size moves each weight by minus its gradient.
ONE_STEP = {
    "steps": 1,
    "global_batch_size": 6,
    "name": "sgd",
    "learning_rate": 1.0,
    "function": "constant",
    "warmup_proportion": 0,
    "weight_decay": 0,
    "gradient_clipping": 0,
    "dropout_prob": 0,
}


@pytest.fixture(autouse=True)
def data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_questions("questions.jsonl", len(QUESTIONS))
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{t},{n}\n" for t, n in REVIEWS))


def save_model(family, head="", folder="model", **settings):
    """Every tensor is random, so that no zero or one hides a fault."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    tokenizer = tokenizer_from_vocabulary(synthetic.vocabulary())
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family,
        **{**sizes, **SETTINGS.get(family, {}), **settings},
        vocab_size=len(tokenizer),
        num_attention_heads=2,
        max_position_embeddings=130,
        pad_token_id=0,
        num_labels=3 if head == CLASSES else 2,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel").from_config(
        config
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(head=SPANS, **changes):
    own = {"train_file": "questions.jsonl", "validation_file": "questions.jsonl"}
    if head == CLASSES:
        own = {"config": "bert", "train_file": "reviews.csv", "validation_file": "reviews.csv"}
        own.update(labels=["bad", "fair", "good"], held_out=0)
    values = {"hf_model": "model", "sequence_length": 128, "global_batch_size": 4, "steps": 2}
    values.update(micro_batch_size=2, log_steps=1, backend="cpu", output_dir="run", wandb=False)
    values.update(executable_cache_dir="executables", data_parallel=1, precision="float32", **own)
    return main(["squad" if head == SPANS else "sentiment", *flags(**{**values, **changes})])


def open_model(folder, head):
    model, report = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def call(model, encoded, **labels):
    taken = inspect.signature(model.forward).parameters
    given = {name: torch.tensor([value]) for name, value in {**encoded, **labels}.items()}
    return model(**{name: value for name, value in given.items() if name in taken})


def own_loss(model, tokenizer, head):
    """Transformers' loss of each example alone, with no padding, averaged."""
    if head == CLASSES:
        return sum(call(model, tokenizer(t), labels=n).loss for t, n in REVIEWS) / len(REVIEWS)
    total = 0
    for question in QUESTIONS:
        encoded, answer = tokenizer(question.question, question.context), question.answers[0]
        start, end = (
            encoded.char_to_token(character, sequence_index=1)
            for character in (answer.start, answer.start + len(answer.text) - 1)
        )
        total += call(model, encoded, start_positions=start, end_positions=end).loss
    return total / len(QUESTIONS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


EMULATED = {"emulate": True, "precision": "float32", "do_eval": False}


@pytest.mark.parametrize(
    ("family", "head", "execution"),
    [
        ("electra", SPANS, {}),
        ("mpnet", CLASSES, {"pipeline_stages": 2}),
        slow("modernbert", SPANS, {}),
        slow("modernbert", CLASSES, {"backend": "popxl", **EMULATED}),
        slow("deberta-v2", CLASSES, {}),
        slow("deberta-v2", SPANS, {"backend": "poptorch", **EMULATED}),
        slow("mpnet", SPANS, {"backend": "popxl", **EMULATED}),
        slow("electra", CLASSES, {"backend": "poptorch", **EMULATED}),
    ],
)
def test_an_update_has_the_loss_and_gradients_of_transformers(family, head, execution):
    save_model(family, head)
    assert train(head, **ONE_STEP, **execution) == 0
    before, tokenizer = open_model("model", head)
    after, _ = open_model("run/model", head)
    loss = own_loss(before.double(), tokenizer, head)
    loss.backward()
    assert log_of()[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for name, parameter in before.named_parameters():
        moved = (parameter - after.get_parameter(name)).detach()
        gradient = torch.zeros_like(moved) if parameter.grad is None else parameter.grad
        assert (moved - gradient).abs().max() <= 1e-3 * gradient.abs().max() + 2e-6, name


@pytest.mark.slow
def test_a_model_that_changes_its_buffers_as_it_trains_is_refused(capsys):
    save_model("ibert")
    assert train(CLASSES, **ONE_STEP) == 1
    assert "changes its buffer 'ibert.embeddings" in capsys.readouterr().err


def test_a_classifier_predicts_as_transformers_from_a_run_or_its_checkpoint(capsys):
    save_model("deberta-v2")
    assert train(CLASSES) == 0
    assert "starts at random in pooler.dense, classifier" in capsys.readouterr().out
    model, tokenizer = open_model("run/model", CLASSES)
    assert list(model.config.id2label.values()) == ["bad", "fair", "good"]
    texts, labels = zip(*REVIEWS)
    expected = torch.cat([call(model, tokenizer(text)).logits for text in texts]).softmax(1)
    assert metrics_of()["accuracy"] == pytest.approx(
        (expected.argmax(1) == torch.tensor(labels)).double().mean().item()
    )
    for source in ("run", "run/checkpoints"):
        found = ipu_lm.Classifier(source, backend="cpu").predict(texts)
        torch.testing.assert_close(
            torch.tensor([[*each.scores.values()] for each in found]), expected
        )


def test_an_answer_is_the_best_span_of_transformers_logits(capsys):
    save_model("mpnet", SPANS)
    model, tokenizer = open_model("model", SPANS)
    assert main(["answer", *flags(model="model", input_file="questions.jsonl", backend="cpu")]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert len(lines) == len(QUESTIONS)
    for question, line in zip(QUESTIONS, lines):
        encoded = tokenizer(question.question, question.context)
        logits = call(model, encoded)
        scores = (logits.start_logits[0, :, None] + logits.end_logits[0]).tolist()
        passage = [index for index, text in enumerate(encoded.sequence_ids()) if text == 1]
        spans = [(a, b) for a in passage for b in passage if 0 <= b - a < 30]
        first, last = max(spans, key=lambda span: scores[span[0]][span[1]])
        expected = encoded.token_to_chars(first).start, encoded.token_to_chars(last).end
        assert (json.loads(line)["start"], json.loads(line)["end"]) == expected


def test_a_run_with_dropout_resumes_to_the_same_weights():
    save_model("electra")
    settings = {"steps": 3, "save_steps": 1, "dropout_prob": 0.3, "do_eval": False}
    assert train(**settings, keep_checkpoints=3) == 0
    expected = weights_of()
    for folder in ("model", "checkpoints/step-3", "checkpoints/step-2"):
        shutil.rmtree(Path("run", folder))
    assert train(**settings, keep_checkpoints=3) == 0
    torch.testing.assert_close(weights_of(), expected, rtol=0, atol=0)
    assert train(**{**settings, "dropout_prob": 0}, output_dir="plain") == 0
    assert log_of("plain")[0]["loss"] != log_of()[0]["loss"]


@pytest.mark.slow
def test_load_takes_the_encoder_of_another_tasks_run_and_refuses_another_model(capsys):
    save_model("mpnet")
    assert train(CLASSES, learning_rate=0.01, do_eval=False) == 0
    trained = weights_of()
    still = {"steps": 1, "learning_rate": 1e-12, "do_eval": False}
    for number, source in enumerate(("run/checkpoints", "run/model")):
        assert train(load=source, output_dir=f"next{number}", **still) == 0
        assert "starts at random in qa_outputs" in capsys.readouterr().out
        weights = weights_of(f"next{number}")
        for name in weights.keys() - {"qa_outputs.weight", "qa_outputs.bias"}:
            torch.testing.assert_close(weights[name], trained[name])

    save_model("mpnet", folder="other", hidden_act="relu")
    save_model("bert", folder="bert")
    capsys.readouterr()
    for source in ("run/checkpoints", "run/model"):
        for other, message in [("other", "hidden_act gelu, but"), ("bert", "mpnet")]:
            assert train(hf_model=other, load=source, output_dir="refused") == 1
            assert message in only_error(capsys)


def test_a_plan_reads_no_weights(monkeypatch, capsys):
    save_model("electra")
    monkeypatch.delattr(transformers_model, "open_weight_files")
    Path("model/model.safetensors").unlink()
    assert train(plan=True, layers_per_phase=1) == 0
    assert "electra.encoder.layer.1" in capsys.readouterr().out


@pytest.mark.slow
def test_a_built_in_family_stays_packed_unless_it_has_another_activation():
    for activation, name in [("gelu", "head.span.bias"), ("silu", "qa_outputs.bias")]:
        save_model("bert", hidden_act=activation)
        assert train(steps=1, do_eval=False, output_dir=activation) == 0
        assert name in weights_of(activation)


def test_a_model_with_no_bfloat16_form_is_refused_with_the_remedy(capsys):
    save_model("fnet")
    assert train(steps=1, do_eval=False, precision="bfloat16") == 1
    assert capsys.readouterr().err.endswith("use --precision float32\n")


def test_a_model_that_reads_its_padding_is_warned_of(capsys):
    save_model("fnet")  # which also has a pooler that this head never uses
    assert train(steps=1, do_eval=False) == 0
    assert "Padding can change the results" in capsys.readouterr().out
    pooler = load_file("run/model/model.safetensors")["fnet.pooler.dense.weight"]
    assert pooler.equal(load_file("model/model.safetensors")["pooler.dense.weight"])


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "vit"}, {}, "no QuestionAnswering head for vit"),
        ({"model_type": "mine"}, {}, "no model_type 'mine'.*never run"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized"),
        ({"hidden_size": "wide"}, {}, "config.json of .*model: .*wide|Cannot build the model"),
        ({"intermediate_size": 8}, {}, r"intermediate.dense.bias .* needs, \[8\]"),
        ({"num_hidden_layers": 3}, {}, "lacks the tensor mpnet.encoder.layer.2"),
        ({}, {"layers": 3}, "layers is 3, but .*model has 2"),
        ({}, {"num_hidden_groups": 1}, "has no such setting"),
        ({}, {"sequence_length": 129}, "more than the model's 128 positions"),
        ({}, {"save": "theirs"}, "Graphcore's format is for BERT"),
    ],
)
def test_what_cannot_apply_is_refused_and_a_models_own_code_never_runs(
    config, settings, message, capsys
):
    save_model("mpnet")
    Path("model/code.py").write_text("raise SystemExit('it ran')")
    auto_map = {"AutoConfig": "code.Config", f"AutoModelFor{SPANS}": "code.Model"}
    saved = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps({**saved, "auto_map": auto_map, **config}))
    capsys.readouterr()
    assert train(**settings) == 1
    assert re.search(message, only_error(capsys))


def test_a_model_without_its_head_does_not_answer():
    save_model("electra", SPANS)
    tensors = load_file("model/model.safetensors")
    del tensors["qa_outputs.weight"], tensors["qa_outputs.bias"]
    save_file(tensors, "model/model.safetensors")
    with pytest.raises(ipu_lm.UserError, match="has not been trained to answer"):
        ipu_lm.QuestionAnswerer("model")
