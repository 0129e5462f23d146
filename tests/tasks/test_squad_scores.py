"""Real models on real data, against what plain Transformers scores."""

import pytest

from ipu_lm.cli import main
from tests.runs import flags, metrics_of

pytestmark = [pytest.mark.slow, pytest.mark.full_size, pytest.mark.usefixtures("in_tmp_path")]


def run_tiny_preset(test_data, **changes):
    xquad = test_data / "squad/xquad.en.json.gz"
    common = {"config": "tiny", "validation_file": xquad, "wandb": False, "output_dir": "run"}
    assert main(["squad", *flags(**common, **changes)]) == 0
    return metrics_of()


def test_distilbert_scores_as_under_transformers(test_data):
    model = "distilbert/distilbert-base-cased-distilled-squad"
    scores = run_tiny_preset(test_data, hf_model=model, do_train=False)
    assert scores == pytest.approx({"exact_match": 70.0, "f1": 81.5}, abs=0.5)


def test_bert_tiny_learns_in_one_epoch(test_data):
    scores = run_tiny_preset(
        test_data,
        train_file=test_data / "squad/train-v1.1-first44.json.gz",
        epochs=1,
        learning_rate=5e-4,
        global_batch_size=32,
    )
    assert scores["f1"] >= 25
