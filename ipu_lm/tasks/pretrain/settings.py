"""The settings of `ipu-lm pretrain`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
from dataclasses import dataclass
from typing import Iterator, Optional, Tuple

from ipu_lm.data.pretrain.settings import CorpusSettings, MaskingSettings, PretrainValidation
from ipu_lm.options import option
from ipu_lm.tasks.model_settings import MUST_MATCH, ModelSettings
from ipu_lm.training.settings import RunSettings


@dataclass(frozen=True)
class PretrainModel(ModelSettings):
    sequence_length: int = option(128, "the most tokens in an example", minimum=8)
    weight_sharing: Optional[bool] = option(
        None, f"predict tokens with the word embeddings, as by default; {MUST_MATCH}"
    )


@dataclass(frozen=True)
class PretrainSettings(RunSettings):
    model: PretrainModel
    data: CorpusSettings
    masking: MaskingSettings
    validation: PretrainValidation

    def idle_settings(self) -> Iterator[Tuple[bool, Tuple[str, ...], str]]:
        # A task group may name other strategies.
        strategy, alone = self.masking.masking_strategy, self.data.task_group_path is None
        reason = f"with {strategy} masking"
        yield alone and strategy != "ngram", ("ngram", "favor_shorter_ngram"), reason
        yield strategy != "skep", ("lexicon", "positive_words", "negative_words"), reason
        yield bool(self.masking.lexicon), ("positive_words", "negative_words"), "beside --lexicon"
        for_raw_data = (
            "sentence_task",
            "dataset",
            "dataset_config",
            "input_format",
            "short_seq_prob",
        )
        yield not alone, for_raw_data, "beside --task_group_path"
        has_files = bool(self.data.input_files or self.validation.validation_file)
        may_be_senta = not alone or (has_files and self.data.input_format in ("auto", "senta"))
        yield not may_be_senta, ("generate_neg_sample", "hack_old_data"), "without Senta's files"
        yield bool(self.data.input_files), ("dataset", "dataset_config"), "beside --input_files"
        scoring = ("eval_steps", "max_eval_steps", "eval_batch_size")
        yield not self.actions.do_eval, scoring, "with --do_eval False"
