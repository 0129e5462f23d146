"""Writes the manual's list of model families from the results of the sweep."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Iterable, Mapping

import torch
import transformers

OUTCOMES = MATCHES, REFUSED, CRASHED, WRONG, NOT_BUILT = (
    "matches",
    "refused",
    "crashed",
    "WRONG",
    "not built",
)
_BACKENDS = {"cpu": "CPU", "popxl": "PopXL", "poptorch": "PopTorch"}
_HEADS = {
    "CAUSAL_LM": "Causal language model",
    "MASKED_LM": "Masked language model",
    "SEQ_TO_SEQ_CAUSAL_LM": "Text to text",
    "SEQUENCE_CLASSIFICATION": "Text classification",
    "IMAGE_CLASSIFICATION": "Image classification",
    "SEMANTIC_SEGMENTATION": "Semantic segmentation",
    "VIDEO_CLASSIFICATION": "Video classification",
    "SPEECH_SEQ_2_SEQ": "Speech to text",
    "AUDIO_CLASSIFICATION": "Audio classification",
    "CTC": "Speech to text, by CTC",
}
_TEMPLATE = Path(__file__).with_suffix(".txt")


def page(results: Mapping[tuple[str, str], Mapping[str, Any]], names: Iterable[str]) -> str:
    """A family counts once `results` has it on each back end."""
    matching, others, not_built, waiting = defaultdict(list), defaultdict(list), [], []
    counts: Counter[tuple[str, str]] = Counter()
    for name in names:
        if any((name, backend) not in results for backend in _BACKENDS):
            waiting.append(name)
            continue
        tries = [results[name, backend] for backend in _BACKENDS]
        outcomes = tuple(each["outcome"] for each in tries)
        counts.update(zip(_BACKENDS, outcomes))
        failures = [each["why"] for each in tries if each["outcome"] != MATCHES]
        if NOT_BUILT in outcomes:
            not_built.append(name)
        elif failures:
            others[(*outcomes, _cause(failures[0]))].append(name)
        else:
            matching[tries[0]["head"]].append(name)
    totals = [(kind, *(counts[each, kind] for each in _BACKENDS)) for kind in OUTCOMES[:-1]]
    heads = [(title, _listed(matching[head])) for head, title in _HEADS.items() if matching[head]]
    causes = [(_listed(families), *row) for row, families in sorted(others.items())]
    text = _TEMPLATE.read_text("utf-8").format(
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        counts=_table(["Families", *_BACKENDS.values()], totals),
        matching=_table(["Head", "Families"], heads),
        others=_table(["Families", *_BACKENDS.values(), "Cause"], causes),
        not_built=_paragraph(not_built),
    )
    if waiting:
        text += f"\nThe sweep has not been run on these {len(waiting)}:\n\n{_paragraph(waiting)}\n"
    return text


def _cause(message: str) -> str:
    """Its first clause, without the place, so that families with one cause share a row."""
    cause = re.sub(r"^.*(\.py:\d+\W*|cannot cut \w+: )", "", message)
    cause = re.sub(r"^.*cannot run this stage, as (it has (?=no rule))?", "", cause)
    return re.split(r"[.;:] | \(", cause)[0].replace("|", "/")


def _paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(_listed(names), 105, break_on_hyphens=False)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
