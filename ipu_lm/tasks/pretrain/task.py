"""Pre-training on a streamed corpus."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from graphs.pretraining import Heads, pretraining_graph
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.meta_init import meta_init
from ipu_lm.data.feed import Feed, StepBatch
from ipu_lm.tasks.built_in_encoder import BuiltInEncoder
from ipu_lm.tasks.encoder_model import EncoderTask
from ipu_lm.tasks.pretrain.data import corpus, synthetic
from ipu_lm.tasks.pretrain.data.records import Example, Vocabulary
from ipu_lm.tasks.pretrain.data.shards import find_files
from ipu_lm.tasks.pretrain.objectives import Objectives, PretrainEvaluation, name_classifiers
from ipu_lm.tasks.pretrain.settings import CorpusSettings, PretrainSettings
from ipu_lm.training.task import Monitor, StepResult

_DEMO_NOTE = """
This text is synthetic, so the scores say nothing about real text. To pre-train on your own:

  python run_pretrain.py --config tiny --input_files corpus.txt    (or: ipu-lm pretrain ...)"""


@dataclass(frozen=True)
class CorpusFeed:
    """A streamed corpus as the trainer's feed."""

    corpus: corpus.Corpus
    streams: Callable[[Sequence[Example]], Mapping[str, np.ndarray]]  # of one step
    rows: int

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    @property
    def epoch_steps(self) -> int:
        return self.corpus.epoch_steps

    def most_rows(self, steps: int, exactly: bool = False) -> int:
        return self.rows

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[StepBatch]:
        for examples, after in self.corpus.steps(position):
            yield StepBatch(self.streams(examples), len(examples), after)


def check_corpus_files(settings: PretrainSettings) -> CorpusSettings:
    """Refuse a mistyped name before the model is fetched, and return the data that will be read."""
    data, actions, masking = settings.data, settings.actions, settings.masking
    scored = settings.validation.validation_file
    for patterns, is_read in (data.input_files, actions.do_train), (scored, actions.do_eval):
        if patterns and is_read and not actions.plan:
            find_files(patterns)
    mines_lexicon = masking.masking_strategy == "skep" and not masking.lexicon
    if scored and not (actions.do_train or mines_lexicon):
        return replace(data, dataset=None)  # so that the preset's isn't fetched for nothing
    return data


class PretrainTask(EncoderTask):
    """Pre-training, with a head for each objective and one example in a row."""

    score_files = ("eval_results.txt",)
    changed_data_advice = (
        ", with --load to keep the weights. Adding or removing --validation_file changes the "
        "training data too, since without one a slice of the corpus is held out"
    )

    model: BuiltInEncoder

    def __init__(self, settings: PretrainSettings) -> None:
        super().__init__(settings)
        self._length, masking = settings.model.sequence_length, settings.masking
        self._data = data = check_corpus_files(settings)
        vocabulary = synthetic.vocabulary() if corpus.is_synthetic(settings.data) else None
        self.model = BuiltInEncoder(settings.model, vocabulary)
        self.model.uses_tokenizer = lambda: self._has_tokenizer
        config, tasks = self.model.config, corpus.sentence_tasks(data, masking)
        if 0 < config.task_types < len(tasks):
            raise UserError(
                f"{data.task_group_path} has {len(tasks)} tasks, but the model's "
                f"task_type_vocab_size is {config.task_types}"
            )
        classifiers = name_classifiers(tasks, is_group=data.task_group_path is not None)
        heads = Heads(
            corpus.masked_slots(data, masking, self._length),
            {name: tasks[index].num_labels for index, name in classifiers.items()},
            sentiment=masking.masking_strategy == "skep",
            activation=self.model.family.head_activation,
        )
        with meta_init():
            self.graph = pretraining_graph(config, self._length, heads)
        self.training_outputs = tuple(self.graph.outputs)
        self._objectives = Objectives(self.graph, tasks, classifiers)

    def rows_to_plan_for(self, batch_size: int) -> int:
        return corpus.most_rows(self._data, self._length, batch_size)

    def describe_batch(self, batch_size: int) -> str:
        tokens = self._data.tokens_per_step
        return f"at most {tokens} tokens" if tokens else super().describe_batch(batch_size)

    def feed(self) -> Feed:
        rows = self.rows_to_plan_for(self._settings.training.global_batch_size)
        return CorpusFeed(self._corpus, self._objectives.streams, rows)

    def was_misread(self) -> bool:
        return self._corpus.was_misread()

    def describe_update(self, update: StepResult) -> dict[str, float]:
        streams, counts = update.batch.streams, self._corpus.counts(update.batch.position)
        sums = {name: float(update.outputs[name].sum()) for name in self.training_outputs}
        return {
            **self._objectives.figures(self._objectives.weights(streams), sums),
            "tokens_per_second": int(np.count_nonzero(streams["segment_ids"])) / update.seconds,
            **{name: counts[name] for name in ("epoch", "dropped_lines") if counts[name]},
        }

    def evaluation(self) -> PretrainEvaluation:
        return self._evaluation

    def monitor(self, feed: Feed) -> Monitor | None:
        if not self._settings.actions.do_eval:
            return None
        interval = self._settings.validation.eval_steps
        return Monitor(self._evaluation, interval, self._evaluation.metric)

    @cached_property
    def _has_tokenizer(self) -> bool:
        settings = self._settings
        return self.model.has_own_tokenizer() or corpus.needs_tokenizer(
            self._data, settings.masking, settings.validation
        )

    @cached_property
    def _corpus(self) -> corpus.Corpus:
        settings, config = self._settings, self.model.config
        tokenizer = self.model.tokenizer if self._has_tokenizer else None
        return corpus.Corpus(
            self._data,
            settings.masking,
            settings.validation,
            Vocabulary(config.vocab_size, config.token_types, tokenizer),
            length=self._length,
            batch_size=settings.training.global_batch_size,
            seed=settings.training.seed,
        )

    @cached_property
    def _evaluation(self) -> PretrainEvaluation:
        examples = self._corpus.validation_examples()
        files = self._settings.validation.validation_file
        held_out = "" if files or self._data.task_group_path else " held out of the training data"
        if held_out and not self._settings.actions.do_train:
            held_out = " from the slice that training holds out if it has no --validation_file"
        logger.info(f"Validation data: {len(examples)} examples{held_out}")
        is_demo = corpus.is_synthetic(self._data) and not files
        return PretrainEvaluation(self._objectives, examples, _DEMO_NOTE if is_demo else "")
