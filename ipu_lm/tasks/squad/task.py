"""Fine-tuning for extractive question answering."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Mapping

import numpy as np
from torch import Tensor

from graphs.span import span_graph
from ipu_lm.core.console import logger
from ipu_lm.core.meta_init import meta_init
from ipu_lm.data.feed import PackedFeed, Rows
from ipu_lm.tasks.encoder_model import EncoderModel
from ipu_lm.tasks.squad import synthetic
from ipu_lm.tasks.squad.evaluation import SquadEvaluation, slots_in_row
from ipu_lm.tasks.squad.questions import (
    Question,
    has_unanswerable,
    load_hub_questions,
    read_questions,
)
from ipu_lm.tasks.squad.settings import SquadSettings
from ipu_lm.tasks.squad.windows import Prepared, fill_rows, prepare
from ipu_lm.training.checkpoints import Checkpoint
from ipu_lm.training.task import Task

_MOST_UNKNOWN = 0.1  # beyond this share, the model is probably for other text


class SquadTask(Task):
    def __init__(self, settings: SquadSettings) -> None:
        self._settings = settings
        self._is_synthetic = settings.data.dataset == "synthetic"
        vocabulary = synthetic.vocabulary() if self._is_synthetic else None
        self._model = EncoderModel(settings.model, vocabulary)
        self._length = settings.model.sequence_length
        self._slots = slots_in_row(self._length)
        with meta_init():
            self.graph = span_graph(self._model.config, self._length, self._slots)

    def stored_architecture(self) -> Mapping[str, Any]:
        return asdict(self._model.config)

    def feed(self) -> PackedFeed:
        _, (windows, fingerprint, _) = self._read("train", self._settings.data.train_file)

        def fill(rows: Rows) -> dict[str, np.ndarray]:
            label_weight = 1 / sum(map(len, rows))
            return fill_rows(windows, rows, slots=self._slots, label_weight=label_weight)

        return PackedFeed(
            windows.lengths,
            fill,
            fingerprint,
            self._length,
            self._slots,
            self._settings.training.global_batch_size,
            self._settings.training.seed,
        )

    def evaluation(self) -> SquadEvaluation:
        path = self._settings.validation.validation_file
        questions, (windows, _, _) = self._read("validation", path)
        is_demo = self._is_synthetic and path is None
        return SquadEvaluation(questions, windows, is_demo)

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return self._model.weights(self.graph, self._settings.training.seed, source)

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        return self._model.loaded_weights(self.graph, self._settings.training.seed, checkpoint)

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        self._model.export(folder, weights, write)

    def _read(
        self, split: Literal["train", "validation"], path: str | None
    ) -> tuple[list[Question], Prepared]:
        data, for_training = self._settings.data, split == "train"
        if path:
            questions = read_questions(path, for_training=for_training)
        elif self._is_synthetic:
            questions = synthetic.generate_questions(split)
        else:
            questions = load_hub_questions(data.dataset, split, for_training=for_training)
        prepared = prepare(
            questions,
            self._model.tokenizer,
            sequence_length=self._length,
            overlap=data.window_overlap,
            max_question_length=data.max_question_length,
        )
        windows = prepared.windows
        logger.info(
            f"{split.capitalize()} data: {len(questions)} questions in {len(windows)} windows, in "
            f"the style of SQuAD {'2.0' if has_unanswerable(questions) else '1.1'}, from "
            f"{path or data.dataset}{' (windows from the cache)' if prepared.is_from_cache else ''}"
        )
        ids = windows.passages.ids
        unknown = np.count_nonzero(ids == self._model.tokenizer.unk_token_id) / max(1, len(ids))
        if unknown > _MOST_UNKNOWN:
            logger.warning(f"The tokenizer doesn't know {unknown:.0%} of these passages' tokens")
        if windows.truncated_questions:
            logger.warning(f"Questions cut to --max_question_length: {windows.truncated_questions}")
        if for_training and windows.unreachable_answers:
            logger.warning(
                f"Answers that no window holds whole, and so teach no span: "
                f"{windows.unreachable_answers}; a larger --window_overlap may help"
            )
        return questions, prepared
