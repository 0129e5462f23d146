"""Whether a tiny model of each family learns from Wikipedia text, against simple baselines."""

from __future__ import annotations

import gzip
import json
import random
import re
import tempfile
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from tokenizers import BertWordPieceTokenizer

import ipu_lm
from benchmarks.support.arguments import Parser
from benchmarks.support.data import LEXICON, wikipedia_files
from benchmarks.support.ours import Job
from benchmarks.support.processes import use_one_thread
from benchmarks.support.runs import run_once

PRESETS = {
    "bert": "tiny",
    "albert": "albert_tiny",
    "roberta": "roberta_tiny",
    "ernie": "ernie",
    "skep": "skep",
}
VOCABULARY, LENGTH = 4000, 32
SMALL = {
    "layers": 2,
    "hidden_size": 128,
    "sequence_length": LENGTH,
    "dropout_prob": 0.0,
    "global_batch_size": 48,
    "micro_batch_size": 48,
    "function": "linear",
    "maximum": 2e-3,
    "warmup_proportion": 0.1,
}
# ERNIE's tasks: the order of a sentence's thirds, and whether a sentence opens its article.
TASKS = {
    "mask_language_model": {"num_labels": 0, "prob": 4},
    "order": {"num_labels": 8, "prob": 2, "data_func": "multi_sent_sorted"},
    "opening": {"num_labels": 2, "prob": 1},
}
THREE_SEGMENTS = 2  # the stored label, to which `multi_sent_sorted` adds the permutation


def read_articles(paths: Sequence[Path]) -> list[str]:
    return [
        json.loads(line)["text"]
        for path in paths
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]


def senta_line(tokenizer: Any, segments: Sequence[Sequence[int]], label: int) -> str:
    tokens = [(tokenizer.token_to_id("[CLS]"), 0, -1)]
    for number, ids in enumerate(segments):
        tokens += [(id, number, int(tokenizer.id_to_token(id).startswith("##"))) for id in ids]
        tokens.append((tokenizer.token_to_id("[SEP]"), number, -1))
    ids, types, units = zip(*tokens)
    fields = (ids, types, range(len(ids)), units, [label])
    return ";".join(" ".join(map(str, field)) for field in fields) + "\n"


def task_lines(tokenizer: Any, articles: Sequence[str]) -> Iterator[tuple[str, str]]:
    choose = random.Random(0).choice
    for article in articles:
        lines = (line for line in article.split("\n") if line.endswith("."))  # not the headings
        texts = [text for line in lines for text in re.split(r"(?<=\w\w\.) (?=[A-Z])", line)]
        encoded = tokenizer.encode_batch(texts, add_special_tokens=False)
        sentences = [each.ids for each in encoded if len(each) >= 6]
        for ids in sentences:
            yield "mask_language_model", senta_line(tokenizer, [ids[: LENGTH - 2]], 0)
            if len(ids) <= LENGTH - 4:
                thirds = [third.tolist() for third in np.array_split(ids, 3)]
                yield "order", senta_line(tokenizer, thirds, THREE_SEGMENTS)
        if len(sentences) > 1:
            for label, ids in enumerate([choose(sentences[1:]), sentences[0]]):
                yield "opening", senta_line(tokenizer, [ids[: LENGTH - 2]], label)


def write_task_group(folder: Path, tokenizer: Any, splits: Mapping[str, Sequence[str]]) -> Path:
    group = {name: {"task_name": name, **task} for name, task in TASKS.items()}
    for split, articles in splits.items():
        lines = list(task_lines(tokenizer, articles))
        for name, task in group.items():
            text = "".join(line for owner, line in lines if owner == name)
            (folder / f"{name}.{split}.gz").write_bytes(gzip.compress(text.encode(), 1))
            (folder / f"{name}.{split}.lst").write_text(f"{name}.{split}.gz\t0.5\n")
            task[f"{split}_filelist"] = f"{name}.{split}.lst"
    (folder / "tasks.json").write_text(json.dumps(list(group.values())))
    return folder / "tasks.json"


def loss_without_context(
    streams: Mapping[str, np.ndarray], unigram: np.ndarray, mask: int
) -> float:
    """Of token frequencies, plus knowing that half of the labels left unmasked are unchanged."""
    rows, slots = np.nonzero(streams["masked_weights"])
    labels = streams["masked_ids"][rows, slots]
    seen = streams["input_ids"][rows, streams["masked_positions"][rows, slots]]
    noise = 1 / len(unigram)
    given_seen = unigram[labels] * ((labels == seen) + noise) / (unigram[seen] + noise)
    losses = -np.log(np.where(seen == mask, unigram[labels], given_seen))
    return float(np.average(losses, weights=streams["masked_weights"][rows, slots]))


def commonest_shares(streams: Mapping[str, np.ndarray]) -> Iterator[tuple[float, int]]:
    """For each head, in the order of the metrics: its commonest label's share, and its labels."""
    columns = []
    if "sentence_labels" in streams:
        columns += zip(streams["sentence_labels"].T, streams["sentence_weights"].T)
    if "polarities" in streams:
        columns.append((streams["polarities"], streams["polarity_weights"]))
    for labels, weights in columns:
        counts = np.bincount(labels[weights > 0])
        yield counts.max() / counts.sum(), counts.sum()


def print_heads(metrics: Mapping[str, float], streams: Mapping[str, np.ndarray]) -> None:
    heads = [name for name in metrics if name.endswith("_accuracy")][1:]
    for name, (share, count) in zip(heads, commonest_shares(streams)):
        print(f"  {name} {metrics[name]:.3f} (commonest of {count} labels {share:.3f})", flush=True)


def main() -> None:
    parser = Parser(__doc__)
    parser.option("families", list(PRESETS), "which to train", quick=["ernie"], choices=PRESETS)
    parser.option("steps", 1400, "updates", quick=2)
    parser.option("max_eval_steps", 60, "held-out steps to score", quick=2)
    parser.option("initializer_range", 0.02, "the first weights' standard deviation")
    parser.option("files", 8, "of Wikipedia; the last of them is held out", quick=2)
    arguments = parser.parse()
    use_one_thread()

    *files, held_out = wikipedia_files()[: arguments.files]
    articles, tokenizer = read_articles(files), BertWordPieceTokenizer()
    tokenizer.train_from_iterator(articles, VOCABULARY, limit_alphabet=100, show_progress=False)
    ids = [each.ids for each in tokenizer.encode_batch(articles, add_special_tokens=False)]
    counts = np.bincount(np.concatenate(ids).astype(int), minlength=VOCABULARY) + 1
    unigram = counts / counts.sum()
    print(f"Unigram entropy: {-unigram @ np.log(unigram):.3f} nats, over {counts.sum()} tokens")

    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            (vocabulary,) = tokenizer.save_model(folder)
            flags = {**SMALL, "tokenizer": vocabulary, "max_eval_steps": arguments.max_eval_steps}
            flags.update(steps=arguments.steps, eval_steps=arguments.steps)
            flags["initializer_range"] = arguments.initializer_range
            if family == "ernie":
                splits = {"train": articles, "valid": read_articles([held_out])}
                flags["task_group_path"] = write_task_group(Path(folder), tokenizer, splits)
            else:
                flags.update(input_files=files, validation_file=held_out)
            if family == "skep":
                flags["lexicon"] = LEXICON.path()
            run = run_once(ipu_lm.pretrain, PRESETS[family], **flags)
            streams = Job("pretrain", PRESETS[family], **flags).task().evaluation().streams
        baseline = loss_without_context(streams, unigram, tokenizer.token_to_id("[MASK]"))
        print(
            f"{family}: {arguments.steps} updates, {run.cpu_minutes:.1f} CPU minutes; "
            f"masked-LM loss {run.metrics['masked_lm_loss']:.3f} (without context {baseline:.3f})"
        )
        print_heads(run.metrics, streams)


if __name__ == "__main__":
    main()
