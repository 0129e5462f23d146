"""Scoring a model on a SQuAD 1.1 file with Transformers, and with none of ipu-lm's data path."""

from __future__ import annotations

import json
import re
import string
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.support.baseline import call_model, collate, load_model

LENGTH, STRIDE, CANDIDATES, LONGEST_ANSWER = 384, 128, 20, 30


class Window(NamedTuple):
    question: dict[str, Any]
    inputs: dict[str, np.ndarray]
    in_passage: np.ndarray
    offsets: list[tuple[int, int]]


def read(path: str) -> list[dict[str, Any]]:
    return [
        {**question, "context": paragraph["context"]}
        for article in json.loads(Path(path).read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def make_windows(model: str, questions: Sequence[dict[str, Any]]) -> list[Window]:
    """Shortest first."""
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(model)(
        [question["question"].strip() for question in questions],
        [question["context"] for question in questions],
        truncation="only_second",
        max_length=LENGTH,
        stride=STRIDE,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        return_token_type_ids=True,
    )
    windows = [
        Window(
            questions[owner],
            {name: np.array(encoded[name][index]) for name in ("input_ids", "token_type_ids")},
            np.array([text == 1 for text in encoded.sequence_ids(index)]),
            encoded["offset_mapping"][index],
        )
        for index, owner in enumerate(encoded["overflow_to_sample_mapping"])
    ]
    return sorted(windows, key=lambda window: len(window.in_passage))


def best_spans(start_logits: Tensor, end_logits: Tensor, in_passage: Tensor) -> Any:
    """For each window, the score, first token and last token of its best span."""
    count = min(CANDIDATES, in_passage.shape[1])
    starts, ends = (
        logits.float().masked_fill(~in_passage, -torch.inf).topk(count)
        for logits in (start_logits, end_logits)
    )
    extents = ends.indices[:, None, :] - starts.indices[:, :, None]
    scores = starts.values[:, :, None] + ends.values[:, None, :]
    scores[(extents < 0) | (extents >= LONGEST_ANSWER)] = -torch.inf
    best, pairs = scores.flatten(1).max(1)
    rows = torch.arange(len(pairs))
    firsts, lasts = starts.indices[rows, pairs // count], ends.indices[rows, pairs % count]
    return zip(best.tolist(), firsts.tolist(), lasts.tolist())


def words(text: str) -> list[str]:
    plain = "".join(letter for letter in text.lower() if letter not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def score(questions: Sequence[dict[str, Any]], answers: dict[str, str]) -> dict[str, float]:
    exact, f1 = [], []
    for question in questions:
        given = words(answers[question["id"]])
        accepted = [words(answer["text"]) for answer in question["answers"]]
        shared = [sum((Counter(given) & Counter(each)).values()) for each in accepted]
        exact.append(given in accepted)
        f1.append(max(n and 2 * n / len(given + each) for n, each in zip(shared, accepted)))
    return {"exact_match": 100 * fmean(exact), "f1": 100 * fmean(f1)}


@torch.inference_mode()
def evaluate(
    model: str, path: str, batch_size: int, precision: str
) -> tuple[dict[str, float], dict[str, str]]:
    """The scores, and each question's answer."""
    network, questions = load_model(model).to(getattr(torch, precision)), read(path)
    windows = make_windows(model, questions)
    best: dict[str, tuple[float, str]] = {}
    for start in range(0, len(windows), batch_size):
        part = windows[start : start + batch_size]
        batch = collate([{**window.inputs, "in_passage": window.in_passage} for window in part])
        output = call_model(network, batch)
        spans = best_spans(output.start_logits, output.end_logits, batch["in_passage"].bool())
        for (question, _, _, offsets), (logit, first, last) in zip(part, spans):
            found = logit, question["context"][offsets[first][0] : offsets[last][1]].strip()
            best[question["id"]] = max(found, best.get(question["id"], found))
    answers = {question: text for question, (_, text) in best.items()}
    return score(questions, answers), answers
