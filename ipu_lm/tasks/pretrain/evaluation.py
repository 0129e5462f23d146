"""Scoring every objective on the validation examples."""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import Example
from ipu_lm.tasks.pretrain.objectives import Objectives
from ipu_lm.training.inference import Infer
from ipu_lm.training.task import Scores


class PretrainEvaluation:
    """Each task's examples are weighted as one step, and count by their share of all examples."""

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
