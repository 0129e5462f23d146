"""`ipu-lm classify`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Optional, Sequence

from ipu_lm.config.flags import parse_flags
from ipu_lm.config.keywords import settings_from
from ipu_lm.config.schema import options_of
from ipu_lm.data.sentiment.reviews import read_texts
from ipu_lm.errors import UserError
from ipu_lm.options import option
from ipu_lm.program.settings import ExecutionSettings

SUMMARY = "Classify texts with a trained model."


@dataclass(frozen=True)
class Request:
    model: Optional[str] = option(None, "a model's folder, a run's folder or a hub name")
    text: Optional[str] = option(None, "one text")
    input_file: Optional[str] = option(None, "CSV, TSV or JSON lines, or else a text on each line")
    text_column: Optional[str] = option(None, "by default text, review, sentence or text_a")


@dataclass(frozen=True)
class ClassifySettings:
    request: Request
    execution: ExecutionSettings


def classify(arguments: Sequence[str]) -> int:
    """Print a line of JSON for each text. All else goes to standard error."""
    flags = parse_flags("classify", SUMMARY, options_of(ClassifySettings), arguments)
    text = flags.pop("text", None)  # As a setting, it could be neither empty nor "None".
    settings = settings_from(ClassifySettings, flags)
    request = settings.request
    if request.model is None or (text is None) == (request.input_file is None):
        raise UserError("give --model, and either --text or --input_file")
    texts = read_texts(request.input_file, request.text_column) if request.input_file else [text]
    if not texts:
        raise UserError(f"{request.input_file}: there are no texts in it")

    from ipu_lm.backends.processes import process_index
    from ipu_lm.tasks.sentiment.predictor import Classifier
    from ipu_lm.training.console import set_up_console

    is_leader = process_index() == 0
    set_up_console(None, is_leader)
    with redirect_stdout(sys.stderr):
        results = Classifier(request.model, **asdict(settings.execution)).predict(texts)
    is_unicode = "utf" in (sys.stdout.encoding or "utf").lower()
    for text, result in zip(texts, results) if is_leader else ():
        scores = {label: round(score, 4) for label, score in result.scores.items()}
        line = {"label": result.label, "score": scores[result.label], "scores": scores}
        print(json.dumps({**line, "text": text}, ensure_ascii=not is_unicode))
    return 0
