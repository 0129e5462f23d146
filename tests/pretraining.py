"""Small pre-training graphs of each family, and random examples for them."""

import numpy as np
import torch

from graphs.pretraining import Heads, pretraining_graph
from ipu_lm.tasks.pretrain.data.records import NO_POLARITY, Example, SentenceTask
from ipu_lm.tasks.pretrain.objectives import Objectives, name_classifiers
from tests.support import LENGTH, VOCABULARY, small_config

MASKED = 4
PAIRS = [SentenceTask("next_sentence", 2)]
GROUP = [
    SentenceTask("mask_language_model", 0),
    SentenceTask("order", 5, lm_weight=0.3, loss_weight=0.5),
    SentenceTask("near.far", 3, lm_weight=0.0, loss_weight=2.0),
]
FAMILIES = {
    "bert": (small_config(2), PAIRS),
    "hetu": (small_config(2, activation="relu", tied_output=False), PAIRS),
    "albert": (small_config(2, embedding_size=6, layer_groups=1, inner_layers=2), PAIRS),
    "roberta": (small_config(2, token_types=1, position_offset=2, positions=LENGTH + 2), []),
    "ernie": (small_config(2, task_types=3), GROUP),
    "skep": (small_config(2), []),
}


def objectives_for(config, tasks, length=LENGTH, slots=MASKED, **heads):
    classifiers = name_classifiers(tasks, is_group=len(tasks) > 1)
    classes = {name: tasks[index].num_labels for index, name in classifiers.items()}
    return Objectives(
        pretraining_graph(config, length, Heads(slots, classes, **heads)), tasks, classifiers
    )


def small_objectives(family):
    torch.manual_seed(0)
    return objectives_for(*FAMILIES[family], sentiment=family == "skep")


def random_examples(count, task=0, seed=0):
    """Of unequal lengths and label counts. Every other one has hidden tokens, labelled too."""
    random, examples = np.random.default_rng(seed), []
    for index in range(count):
        length, labels = random.integers(MASKED + 2, LENGTH + 1), random.integers(1, MASKED + 1)
        positions = random.choice(np.arange(1, length), labels, replace=False)
        visible = np.ones(length, bool)
        visible[[positions[0], length - 1]] = index % 2
        examples.append(
            Example(
                input_ids=random.integers(2, VOCABULARY, length),
                token_type_ids=(np.arange(length) > length // 2).astype(int),
                position_ids=np.arange(length),
                visible=visible,
                masked_positions=positions,
                masked_ids=random.integers(2, VOCABULARY, labels),
                masked_weights=np.ones(labels, np.float32),
                task=task,
                sentence_label=int(random.integers(2)),
                polarities=random.integers(NO_POLARITY, 2, labels),
                pair_ids=random.integers(2, VOCABULARY, random.integers(labels + 1)),
            )
        )
    return examples
