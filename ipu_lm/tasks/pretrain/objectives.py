"""A run's objectives: from examples to weighted labels, and from outputs back to figures."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from graphs import Graph
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import NO_POLARITY, Example, SentenceTask
from ipu_lm.training.task import Infer, Scores

Streams = Mapping[str, np.ndarray]

_MASKED_LM_ALONE = SentenceTask("masked_lm", num_labels=0)
_WEIGHT_STREAMS = {
    "masked_lm": "masked_weights",
    "polarity": "polarity_weights",
    "aspect_pair": "pair_weights",
}
_LARGEST_EXPONENT = 700.0


def name_classifiers(tasks: Sequence[SentenceTask], is_group: bool) -> dict[int, str]:
    """The module's name for each task that has a head.

    A group's heads go by their tasks' names, so that `--load` finds them in another group.
    """

    def module(name: str) -> str:
        return "task_" + re.sub(r"[^A-Za-z0-9_]", lambda odd: f"_{ord(odd[0]):x}_", name)

    return {
        index: module(task.name) if is_group else "sentence"
        for index, task in enumerate(tasks)
        if task.num_labels
    }


@dataclass(frozen=True)
class Objectives:
    """The losses that a run trains: how examples feed them, and what is reported of them."""

    graph: Graph
    tasks: Sequence[SentenceTask]
    classifiers: Mapping[int, str]

    def streams(self, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        """One row for each of these examples of one task, weighted as a step."""
        streams = {
            name: np.zeros(
                (len(examples), *stream.shape),
                np.float32 if stream.dtype.is_floating_point else np.int32,
            )
            for name, stream in self.graph.inputs.items()
        }
        for row, example in enumerate(examples):
            for name, values in self._row(example).items():
                if name in streams:
                    streams[name][row, : len(values)] = values
        task = self.tasks[examples[0].task] if self.tasks else _MASKED_LM_ALONE
        objective_weights = {"masked_weights": task.lm_weight, "sentence_weights": task.loss_weight}
        for name in streams.keys() & {"sentence_weights", *_WEIGHT_STREAMS.values()}:
            if total := streams[name].sum(dtype=np.float64):
                streams[name] *= objective_weights.get(name, 1.0) / total
        return streams

    def weights(self, streams: Streams) -> dict[str, float]:
        """The total label weight of each objective that has any, under the graph's name for it."""
        labels = {name: streams[key] for name, key in _WEIGHT_STREAMS.items() if key in streams}
        for column, name in enumerate(self.classifiers.values()):
            labels[name] = streams["sentence_weights"][:, column]
        return {name: float(own.sum(dtype=np.float64)) for name, own in labels.items() if own.any()}

    def figures(self, weights: Mapping[str, float], sums: Mapping[str, float]) -> dict[str, float]:
        """Mean losses and accuracies, from `weights()` and the sums of the graph's outputs."""
        figures = {}
        for name, weight in weights.items():
            shown = self.shown_name(name)
            figures[f"{shown}_loss"] = sums[f"{name}_loss"] / weight
            if f"{name}_correct" in sums:  # Rounding could take it just past 1.
                figures[f"{shown}_accuracy"] = min(sums[f"{name}_correct"] / weight, 1.0)
        if "masked_lm" in weights:
            figures["perplexity"] = math.exp(min(figures["masked_lm_loss"], _LARGEST_EXPONENT))
        return figures

    def shown_name(self, objective: str) -> str:
        for index, name in self.classifiers.items():
            if name == objective and self.tasks[index].name not in _WEIGHT_STREAMS:
                return self.tasks[index].name
        return objective

    def _row(self, example: Example) -> dict[str, np.ndarray]:
        # With nothing visible, Google's mask lowers every score alike, and so hides nothing.
        visible = example.visible | ~example.visible.any()
        has_polarity = example.polarities != NO_POLARITY
        own_head = np.array([index == example.task for index in self.classifiers], bool)
        return {
            "input_ids": example.input_ids,
            "token_type_ids": example.token_type_ids,
            "position_ids": example.position_ids,
            "segment_ids": np.where(visible, 1, -1),
            "task_ids": np.full(len(example), example.task),
            "masked_positions": example.masked_positions,
            "masked_ids": example.masked_ids,
            "masked_weights": example.masked_weights,
            "sentence_labels": np.where(own_head, example.sentence_label or 0, 0),
            "sentence_weights": own_head & (example.sentence_label is not None),
            "polarities": np.where(has_polarity, example.polarities, 0),
            "polarity_weights": has_polarity,
            "pair_ids": example.pair_ids,
            "pair_weights": np.ones(len(example.pair_ids)),
        }


class PretrainEvaluation:
    """The validation examples of pre-training, and their losses and accuracies.

    Each task's examples are weighted as one step, and count by their share of all examples.
    """

    def __init__(self, objectives: Objectives, examples: Sequence[Example], note: str = "") -> None:
        self._objectives, self._note = objectives, note
        self.outputs = tuple(objectives.graph.outputs)
        by_task = defaultdict(list)
        for example in examples:
            by_task[example.task].append(example)
        self._weights: dict[str, float] = defaultdict(float)
        steps, shares = [], []
        for own in by_task.values():
            steps.append(objectives.streams(own))
            shares += [len(own) / len(examples)] * len(own)
            for name, weight in objectives.weights(steps[-1]).items():
                self._weights[name] += weight * shares[-1]
        scored = [name for name in self._weights if f"{name}_correct" in self.outputs]
        if not scored:
            raise UserError(
                "The validation data has nothing to predict; give a --validation_file that has, "
                "or --do_eval False"
            )
        best = "masked_lm" if "masked_lm" in scored else scored[0]
        self.metric = f"{objectives.shown_name(best)}_accuracy"
        self.streams = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        self._shares = np.array(shares)

    def score(self, infer: Infer, step: int) -> Scores:
        sums = dict.fromkeys(self.outputs, 0.0)
        for rows, outputs in infer(
            range(len(self._shares)),
            lambda rows: {name: stream[list(rows)] for name, stream in self.streams.items()},
        ):
            for name in sums:
                sums[name] += float(outputs[name] @ self._shares[list(rows)])
        figures = self._objectives.figures(self._weights, sums)
        if "sentence" in self._weights:  # ALBERT has one name for it, whatever the pairs are.
            shown = self._objectives.shown_name("sentence")
            for kind in ("loss", "accuracy"):
                figures[f"sentence_order_{kind}"] = figures[f"{shown}_{kind}"]
        metrics = {"global_step": step, "loss": sums["loss"], **figures}
        lines = [f"{name} = {metrics[name]}\n" for name in sorted(metrics) if name != "perplexity"]
        return Scores(metrics, {"eval_results.txt": "".join(lines)}, self._note)
