"""`ipu-lm pretrain` from its flags to its files."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
import transformers

from ipu_lm.cli import main
from ipu_lm.interop.tokenizer import load_tokenizer
from ipu_lm.tasks import built_in_encoder
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.pretrain.data import synthetic
from ipu_lm.tasks.pretrain.task import PretrainTask
from ipu_lm.training import trainer
from ipu_lm.training.checkpoints import latest_checkpoint
from tests.runs import flags, log_of, metrics_of, only_error, squad, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ALBERTS_KEYS = [
    *("global_step", "loss", "masked_lm_accuracy", "masked_lm_loss"),
    *("sentence_order_accuracy", "sentence_order_loss"),
]
COMMON = {"backend": "cpu", "wandb": False, "output_dir": "run"}
SMALL = {"layers": 2, "hidden_size": 16, "heads": 2}
NO_DIMENSIONS = dict.fromkeys(("layers", "hidden_size", "heads", "max_positional_length"))
ALBERT = {"config": "albert_tiny", "embedding_size": 8}


def run(**values):
    return main(["pretrain", *flags(**{**COMMON, **values})])


def pretrain(**changes):
    if not Path("text.txt").exists():
        Path("text.txt").write_text("\n".join(synthetic.generate_documents()[:30]))
        Path("vocab.txt").write_text("\n".join(synthetic.vocabulary()))
    data = {"input_files": "text.txt", "validation_file": "text.txt", "tokenizer": "vocab.txt"}
    sizes = {"sequence_length": 32, "global_batch_size": 4, "steps": 2, "max_eval_steps": 1}
    return run(**{"config": "tiny", **data, **SMALL, **sizes, **changes})


@pytest.mark.parametrize(
    ("preset", "millions"),
    [
        *(("base_128", 110.1), ("base_512", 110.1), ("hetu", 110.1), ("ernie", 110.1)),
        *(("large_128", 336.2), ("large_512", 336.2)),
        *(("albert_base", 11.8), ("roberta_base", 124.7)),
    ],
)
def test_presets_have_the_published_sizes(preset, millions):
    assert len(find_task("pretrain").presets.names) == 15
    graph = PretrainTask(find_task("pretrain").settings(preset, {})).graph
    assert round(sum(each.numel() for each in graph.parameters()) / 1e6, 1) == millions


def test_the_demo_learns_validates_and_keeps_the_best(capsys):
    assert run(config="demo", steps=30, eval_steps=15, global_batch_size=8, max_eval_steps=1) == 0
    log, validations = log_of(), log_of(name="validation.jsonl")
    assert [line["step"] for line in validations] == [15, 30]
    assert metrics_of() == {key: value for key, value in validations[-1].items() if key != "step"}
    assert set(ALBERTS_KEYS) <= set(metrics_of())
    assert metrics_of()["masked_lm_loss"] < log[0]["masked_lm_loss"] - 0.4
    best = latest_checkpoint(Path("run/best")).metadata["score"]
    assert best == max(line["masked_lm_accuracy"] for line in validations)
    for line in log:
        assert line["loss"] == pytest.approx(line["masked_lm_loss"] + line["next_sentence_loss"])
        assert line["perplexity"] == pytest.approx(math.exp(line["masked_lm_loss"]))
        assert 8 * 3 < line["tokens_per_second"] * line["seconds"] < 8 * 32 + 1
    assert capsys.readouterr().out.count("Evaluating: 0/") == 2  # the last is not repeated

    alone = {"config": "demo", "max_eval_steps": 1, "do_train": False, "output_dir": "alone"}
    assert run(hf_model="run/model", **alone) == 0
    assert metrics_of("alone") == pytest.approx({**metrics_of(), "global_step": 0})


@pytest.mark.parametrize(
    ("changes", "architecture"),
    [
        ({"config": "hetu"}, "BertForPreTraining"),
        (ALBERT, "AlbertForPreTraining"),
        ({"config": "roberta_tiny"}, "RobertaForMaskedLM"),
        ({"config": "ernie"}, "ErnieForPreTraining"),
        ({"config": "skep"}, "BertForMaskedLM"),
    ],
)
def test_each_familys_model_fine_tunes_on_squad(changes, architecture, capsys):
    assert pretrain(output_dir="first", **changes) == 0
    assert log_of("first")[0]["samples"] == 4
    assert transformers.AutoConfig.from_pretrained("first/model").architectures == [architecture]
    assert squad(hf_model="first/model", steps=1, maximum=0, **NO_DIMENSIONS) == 0
    assert "the head is new and starts at random in head.span" in capsys.readouterr().out
    encoder = {name: each for name, each in weights_of().items() if not name.startswith("head.")}
    assert_same_tensors(encoder, {name: weights_of("first")[name] for name in encoder}, 0, 0)
    _, loading = transformers.AutoModelForQuestionAnswering.from_pretrained(
        "run/model", output_loading_info=True
    )
    assert not any(loading.values())


def test_the_ipu_back_ends_log_and_score_as_the_cpu_does_in_float16():
    settings = {"data_parallel": 1, "eval_batch_size": 8, "executable_cache_dir": None}
    assert pretrain(**settings) == 0
    for backend in ("popxl", "poptorch"):
        assert pretrain(backend=backend, emulate=True, output_dir=backend, **settings) == 0
        for name in ("masked_lm_loss", "next_sentence_loss"):
            assert log_of(backend)[-1][name] == pytest.approx(log_of()[-1][name], abs=0.005)
            assert metrics_of(backend)[name] == pytest.approx(metrics_of()[name], abs=0.005)


def test_resuming_is_exact_and_keeps_the_ties():
    """Shared layers and the tied output have one name each, in the weights and in the moments."""
    settings = {**ALBERT, "steps": 4, "dropout_prob": 0.1, "save_steps": 2, "do_eval": False}
    assert pretrain(output_dir="whole", **settings) == 0
    assert pretrain(resume_from="whole/checkpoints/step-2", layers_per_phase=1, **settings) == 0
    assert [line["step"] for line in log_of()] == [3, 4]
    assert_same_tensors(weights_of(), weights_of("whole"), atol=0, rtol=0)
    assert not {"layer1.qkv.weight", "head.masked_lm.decoder.weight"} & set(weights_of())
    assert not Path("run/validation.jsonl").exists()


@pytest.mark.parametrize(("last_word", "status"), [("unk", 0), ("<unk>", 1)])
def test_an_earlier_run_does_not_resume_if_it_read_unk_as_text(
    last_word, status, monkeypatch, capsys
):
    text = "\n".join(synthetic.generate_documents()[:30])
    Path("long.txt").write_text(f"{text}\n" * (1 + 2**17 // len(text)) + last_word)
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "READERS_VERSION", 1)
        assert pretrain(input_files="long.txt", max_hours=1e-9) == 0
    assert pretrain(input_files="long.txt") == status
    assert ("this version of ipu-lm corrects" in capsys.readouterr().err) == bool(status)


def test_load_carries_the_encoder_to_a_longer_run_and_to_squad(capsys):
    quick = {"do_eval": False, "steps": 1}
    assert pretrain(output_dir="first", sentence_task="none", **quick) == 0
    first = weights_of("first")
    assert pretrain(load="first", sequence_length=64, maximum=0, **quick) == 0
    assert "starts at random in head.pooler, head.sentence" in capsys.readouterr().out
    assert_same_tensors({name: weights_of()[name] for name in first}, first, 0, 0)

    same = {"tokenizer": "vocab.txt", "max_positional_length": 512, "steps": 1, "maximum": 0}
    assert squad(load="first", output_dir="answers", **same) == 0
    assert "starts at random in head.span" in capsys.readouterr().out
    assert weights_of("answers")["layer1.qkv.weight"].equal(first["layer1.qkv.weight"])


@pytest.mark.parametrize("source", ["first", "first/model"])
def test_load_refuses_a_deeper_model_even_with_the_same_tensors(source, capsys):
    assert pretrain(output_dir="first", layers=3, do_eval=False, steps=1, **ALBERT) == 0
    assert pretrain(load=source, **ALBERT) == 1
    assert "has layers 3, but the model has 2" in only_error(capsys)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embedding_size": 8}, "bert has no embedding_size; it goes with --model_type albert"),
        ({**ALBERT, "num_hidden_groups": 3}, "num_hidden_groups 3 is more than the 2 layers"),
        ({"config": "roberta_tiny", "sequence_length": 513}, "the model's 512 positions"),
        ({"model_config": "model.json"}, "layers is 2, but"),
        ({"model_config": "model.json", "hf_model": "."}, "both give the model's dimensions"),
    ],
)
def test_impossible_models(changes, message, capsys):
    Path("model.json").write_text('{"vocab_size": 100}')
    assert pretrain(**changes) == 1
    assert message in only_error(capsys)


@pytest.mark.parametrize("source", ["first", "first/model"])
def test_load_notices_another_vocabulary_of_the_same_size(source, capsys, monkeypatch):
    quick, words = {"do_eval": False, "steps": 1}, synthetic.vocabulary()
    assert pretrain(output_dir="first", **quick) == 0
    assert pretrain(load=source, output_dir="same", tokenizer="first/model", **quick) == 0
    assert "another vocabulary" not in capsys.readouterr().out
    Path("other.txt").write_text("\n".join(words[:5] + words[:4:-1]))
    assert pretrain(load=source, output_dir="chosen", tokenizer="other.txt", **quick) == 0
    assert "another vocabulary" in capsys.readouterr().out
    # The family's default, which is what a forgotten --tokenizer gives.
    monkeypatch.setattr(built_in_encoder, "load_tokenizer", lambda _: load_tokenizer("other.txt"))
    assert pretrain(load=source, tokenizer=None, vocab_size=len(words), **quick) == 1
    assert "as --tokenizer" in only_error(capsys)


def test_a_presets_dataset_config_goes_only_with_its_own_data_set():
    def config_of(**given):
        return find_task("pretrain").settings("tiny", given).data.dataset_config

    assert config_of() == config_of(dataset="Salesforce/wikitext") == "wikitext-2-raw-v1"
    assert config_of(dataset="stanfordnlp/imdb") is None
    assert config_of(dataset="wikimedia/wikipedia", dataset_config="de") == "de"


@pytest.mark.parametrize(("length", "slots"), [(128, 20), (512, 77)])
@pytest.mark.parametrize("preset", ["base_128", "large_128"])
def test_predictions_follow_the_length(preset, length, slots):
    settings = find_task("pretrain").settings(preset, {"sequence_length": length})
    assert PretrainTask(settings).graph.inputs["masked_ids"].shape == (slots,)


def test_the_log_names_a_token_budget_and_an_unused_data_set(capsys):
    assert pretrain(tokens_per_step=64, dataset="synthetic", do_eval=False, steps=1) == 0
    printed = capsys.readouterr().out
    assert "Batch: at most 64 tokens in up to 4 rows" in printed
    assert "No effect beside --input_files: dataset" in printed


def test_a_preset_without_data_asks_for_some(capsys):
    assert pretrain(config="ernie", input_files=None, validation_file=None) == 1
    assert "There is no data; give --input_files" in only_error(capsys)


def test_poptorch_refuses_alberts_clipped_lamb_in_a_plan_and_before_reading_data(capsys):
    ipu = {"backend": "poptorch", "emulate": True, "data_parallel": 1}
    Path("damaged.tfrecord").write_text("no records")
    for plan in (False, True):
        assert pretrain(config="albert_base", input_files="damaged.tfrecord", plan=plan, **ipu) == 1
        assert "LAMB cannot clip" in only_error(capsys)


def test_scoring_alone_mines_the_lexicon_that_training_did():
    Path("dev.txt").write_text("The fox has a lovely afternoon. The evening is dreary.")
    data = {"dataset": "synthetic", "input_files": None, "validation_file": "dev.txt"}
    assert pretrain(config="skep", steps=1, **data) == 0
    trained = metrics_of()
    assert pretrain(config="skep", steps=1, do_train=False, **data) == 0
    assert metrics_of() == pytest.approx(trained)


def test_skep_warns_of_data_that_comes_masked(test_data, capsys):
    records = test_data / "tfrecord" / "sample_text.tfrecord"
    data = {"input_files": records, "validation_file": None, "tokenizer": None}
    assert pretrain(config="skep", sequence_length=128, steps=1, do_eval=False, **data) == 0
    assert "train neither of SKEP's heads" in capsys.readouterr().out


def test_a_task_group_logs_only_the_task_of_each_step():
    random, tasks = np.random.default_rng(0), []
    for name, labels in (("mask_language_model", 0), ("order", 3)):
        with gzip.open(f"{name}.gz", "wt") as file:
            for a, b in random.integers(5, 50, (12, 2)):
                file.write(f"2 {a} 3 {b} 3;0 0 0 1 1;0 1 2 3 4;-1 0 -1 0 -1;{a % 3}\n")
        Path(f"{name}.lst").write_text(f"{name}.gz\t0.5\n")
        lists = dict.fromkeys(("train_filelist", "valid_filelist"), f"{name}.lst")
        tasks.append({"task_name": name, "num_labels": labels, "prob": 1, **lists})
    Path("tasks.json").write_text(json.dumps([tasks[0], {**tasks[1], "loss_weight": 0.5}]))
    group = {"task_group_path": "tasks.json", "input_files": None, "validation_file": None}
    assert pretrain(config="ernie", steps=8, **group) == 0
    assert {"order_accuracy" in line for line in log_of()} == {False, True}
    for line in log_of():
        expected = line["masked_lm_loss"] + 0.5 * line.get("order_loss", 0)
        assert line["loss"] == pytest.approx(expected)
    assert metrics_of()["order_loss"] == pytest.approx(math.log(3), rel=0.05)


def test_alberts_smoke_test():
    """Odd sizes and random records: `input_mask` has holes, and the weights are fractions."""
    from tfrecord import TFRecordWriter

    sizes = {"embedding_size": 7, "hidden_size": 26, "intermediate_size": 29}
    depth = {"num_hidden_layers": 3, "num_attention_heads": 13}
    Path("albert_config.json").write_text(json.dumps({"vocab_size": 100, **sizes, **depth}))
    random = np.random.default_rng(0)
    limits = {
        "input_ids": (100, 13),
        **dict.fromkeys(("input_mask", "segment_ids", "token_boundary"), (2, 13)),
        "masked_lm_positions": (13, 2),
        "masked_lm_ids": (100, 2),
        "next_sentence_labels": (2, 1),
    }
    for number in range(2):
        writer = TFRecordWriter(f"input{number}.tfrecord")
        for _ in range(5):
            ids = {
                name: (random.integers(0, *each).tolist(), "int") for name, each in limits.items()
            }
            writer.write({**ids, "masked_lm_weights": (random.random(2).tolist(), "float")})
        writer.close()
    status = run(
        config="albert_base",
        model_config="albert_config.json",
        input_files="input*.tfrecord",
        sequence_length=13,
        mask_tokens=2,
        global_batch_size=4,
        steps=2,
    )
    assert status == 0
    results = dict(
        line.split(" = ") for line in Path("run/eval_results.txt").read_text().splitlines()
    )
    assert (list(results), results["global_step"]) == (ALBERTS_KEYS, "2")
    assert float(results["masked_lm_loss"]) == pytest.approx(math.log(100), rel=0.05)
    assert not any(line["skipped"] for line in log_of())


@pytest.mark.slow
@pytest.mark.full_size
def test_bert_base_scores_the_sample_records_as_in_transformers(test_data):
    records = test_data / "tfrecord" / "sample_text.tfrecord"
    assert (
        run(
            hf_model="google-bert/bert-base-uncased",
            validation_file=records,
            do_train=False,
            precision="float32",
        )
        == 0
    )
    names = ("masked_lm_loss", "masked_lm_accuracy", "next_sentence_loss")
    assert [metrics_of()[name] for name in names] == pytest.approx([3.077, 0.485, 0.271], abs=6e-4)
