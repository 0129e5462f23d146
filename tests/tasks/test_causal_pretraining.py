"""`ipu-lm pretrain` for decoders, against Transformers on each document alone."""

from pathlib import Path

import pytest
import torch
import transformers

import ipu_lm
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.pretrain.data import synthetic

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SMALL = {
    "dataset": "synthetic",
    "layers": 2,
    "hidden_size": 16,
    "heads": 2,
    "sequence_length": 32,
    "global_batch_size": 4,
    "micro_batch_size": 2,
    "backend": "cpu",
    "precision": "float32",
    "wandb": False,
}
DOCUMENTS = ["The fox has berries.", "At dawn the owl wakes in the barn.", "The goat plays."]


@pytest.mark.parametrize("preset", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_it_learns_and_its_packed_loss_is_that_of_each_document_alone(preset):
    Path("dev.txt").write_text("\n\n".join(DOCUMENTS))
    result = ipu_lm.pretrain(preset, steps=12, maximum=0.02, validation_file="dev.txt", **SMALL)
    assert result.losses[-1] < result.losses[0] - 0.5
    model = transformers.AutoModelForCausalLM.from_pretrained(result.folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.folder / "model")
    rows = [torch.tensor([tokenizer(text)["input_ids"]]) for text in DOCUMENTS]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    assert result.metrics["loss"] == pytest.approx(total / sum(r.numel() - 1 for r in rows), 1e-5)


def test_norms_start_at_one_and_an_epochs_full_rows_predict_each_token_once():
    documents = synthetic.generate_documents()[:5]
    Path("train.txt").write_text("\n\n".join(documents))
    Path("dev.txt").write_text(DOCUMENTS[0])
    Path("vocab.txt").write_text("\n".join(synthetic.vocabulary()))
    files = {"input_files": "train.txt", "validation_file": "dev.txt", "tokenizer": "vocab.txt"}
    spec = find_task("pretrain")
    task = spec.make_task(spec.settings("llama", {**SMALL, **files, "global_batch_size": 99}))
    weights = task.initial_weights(None)
    assert [bool((weights[name] == 1).all()) for name in weights if "norm" in name] == [True] * 5

    streams = next(task.feed().steps(None)).streams
    tokens = [each for text in documents for each in task._tokenizer(text)["input_ids"][1:]]
    assert sorted(streams["labels"][streams["labels"] >= 0]) == sorted(tokens)
    assert len(streams["labels"]) == -(-len(tokens) // 32)


@pytest.mark.slow
@pytest.mark.parametrize("preset, size", [("gpt2", 124_439_808), ("llama", 50_864_640)])
def test_a_preset_has_its_size(preset, size):
    spec = find_task("pretrain")
    graph = spec.make_task(spec.settings(preset, {})).graph
    assert sum(parameter.numel() for parameter in graph.parameters()) == size
