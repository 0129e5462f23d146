"""The commands `ipu-lm sentiment` and `ipu-lm classify`."""

from dataclasses import dataclass
from typing import Any, Dict, Mapping, Optional, Sequence

from ipu_lm.config.files import CONFIGS, Presets
from ipu_lm.core.errors import UserError
from ipu_lm.core.options import option
from ipu_lm.tasks.commands import (
    MODEL,
    Command,
    TaskSpec,
    log_to_stderr,
    print_json_lines,
    read_flags,
)
from ipu_lm.tasks.sentiment.reviews import Columns, Text, parts, read_texts
from ipu_lm.tasks.sentiment.settings import TEXT_COLUMN, TEXT_PAIR_COLUMN, SentimentSettings

_SUMMARY = "Classify texts with a trained model."


@dataclass(frozen=True)
class Request:
    """The settings of `ipu-lm classify`."""

    model: Optional[str] = option(None, MODEL)
    text: Optional[str] = option(None, "one text")
    text_pair: Optional[str] = option(None, "its second text, for a model of pairs")
    input_file: Optional[str] = option(None, "a table, or else a text on each line")
    text_column: Optional[str] = option(None, TEXT_COLUMN)
    text_pair_column: Optional[str] = option(None, TEXT_PAIR_COLUMN)


def classify(arguments: Sequence[str]) -> int:
    """Print a line of JSON for each text."""
    request, execution = read_flags("classify", _SUMMARY, Request, arguments, ("text", "text_pair"))
    with log_to_stderr():
        texts = _texts(request)
        from ipu_lm.tasks.sentiment.predictor import Classifier

        found = Classifier(str(request.model), **execution).predict(texts)
    print_json_lines(map(_line, texts, found))
    return 0


def _texts(request: Request) -> Sequence[Text]:
    columns = Columns(request.text_column, None, request.text_pair_column)
    if request.input_file and request.text is None and request.text_pair is None:
        if texts := read_texts(request.input_file, columns):
            return texts
        raise UserError(f"{request.input_file}: there are no texts in it")
    if request.input_file or request.text is None:
        raise UserError("give either --text or --input_file")
    if any(columns):
        raise UserError(f"--text{'' if columns.text else '_pair'}_column goes with --input_file")
    return [request.text if request.text_pair is None else (request.text, request.text_pair)]


def _line(text: Text, found: Any) -> Dict[str, Any]:
    texts = dict(zip(("text", "text_pair"), parts(text)))
    scores = {label: round(score, 4) for label, score in found.scores.items()}
    return {"label": found.label, "score": scores[found.label], "scores": scores, **texts}


def _make_task(settings: SentimentSettings) -> Any:
    from ipu_lm.tasks.sentiment.task import SentimentTask

    return SentimentTask(settings)


def _open_model(source: str, settings: SentimentSettings, execution: Mapping[str, Any]) -> Any:
    from ipu_lm.tasks.sentiment.predictor import Classifier

    return Classifier(source, **execution)


SENTIMENT = TaskSpec(
    "sentiment",
    "Train a classifier of texts.",
    SentimentSettings,
    Presets(CONFIGS / "sentiment", "lstm"),
    _make_task,
    _open_model,
    {"classify": Command(_SUMMARY, classify)},
)
