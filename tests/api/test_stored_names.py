"""What runs leave on disk, which users' scripts read and later releases must find again."""

import pytest

import ipu_lm
from ipu_lm.tasks.catalogue import TASKS
from ipu_lm.training.settings import short_hash
from tests.runs import log_of

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# If a preset's training settings or their hash changed, the same command would start afresh.
FOLDERS = """
    squad-base-91530b2e
    squad-demo-e67b0ae6
    squad-large-a95a2030
    squad-tiny-eaf7f2b5
    sentiment-bert-c7133f41
    sentiment-demo-884f3da2
    sentiment-lstm-20fc6a54
    sentiment-lstm_mindspore-0dd11817
    pretrain-albert_base-49bd668c
    pretrain-albert_tiny-fdc6b7db
    pretrain-base_128-f9b7e542
    pretrain-base_512-84c243c1
    pretrain-demo-32871390
    pretrain-ernie-0eb03963
    pretrain-gpt2-75b1d2b0
    pretrain-hetu-d230f6f1
    pretrain-large_128-4c77026b
    pretrain-large_512-9d5c352f
    pretrain-llama-b384252a
    pretrain-roberta_base-d1483954
    pretrain-roberta_tiny-bcaf9ce3
    pretrain-skep-969b5263
    pretrain-tiny-98c98cc5
    finetune-chat-3ec5d873
    finetune-demo-73e00ba3
    finetune-seq2seq-81a13a57
"""
LOGGED = "step loss learning_rate grad_norm samples_per_second"
METRICS = {
    "squad": "exact_match f1",
    "sentiment": "accuracy macro_f1 precision/positive recall/positive f1/positive",
    "pretrain": "global_step loss masked_lm_accuracy masked_lm_loss",
}


def test_each_presets_default_folder():
    folders = [
        f"{task.name}-{preset}-{short_hash(task.settings(preset, {}))}"
        for task in TASKS
        for preset in task.presets.names
    ]
    assert folders == FOLDERS.split()


@pytest.mark.parametrize("task", METRICS)
def test_the_keys_of_the_log_and_the_metrics(task):
    result = getattr(ipu_lm, task)("demo", steps=1, backend="cpu")
    assert result.folder.name.startswith(f"{task}-demo-")
    assert set(LOGGED.split()) <= set(log_of(result.folder)[0])
    assert set(METRICS[task].split()) <= set(result.metrics)
