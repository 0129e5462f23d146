"""Fine-tune any Transformers encoder to find named entities, and score it by entity F1.

    python examples/entities.py train.iob2 test.iob2
    python examples/entities.py train.iob2 test.iob2 --backend popxl --emulate

A file has one word a line with its IOB2 tag last, and an empty line after each sentence. CoNLL-2003
(word first) and Universal NER (word second, after its number) can both be read, also gzipped.
"""

from __future__ import annotations

import argparse
import gzip

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

import ipu_lm

IGNORED = -100  # Transformers' label for a token without a loss


def read_sentences(path: str) -> list[list[tuple[str, str]]]:
    """Each sentence as its words, with their tags."""
    sentences: list[list[tuple[str, str]]] = [[]]
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
        for line in lines:
            if not line.strip():
                sentences.append([])
            elif not line.startswith(("# ", "-DOCSTART-")):
                columns = line.rstrip("\n").split("\t")[1:3] if "\t" in line else line.split()
                sentences[-1].append((columns[0], columns[-1]))
    return [sentence for sentence in sentences if sentence]


def encode(sentence: list[tuple[str, str]], tokenizer, tags: list[str]) -> dict[str, list[int]]:
    """Each word's tag goes on its first token."""
    row = tokenizer([word for word, _ in sentence], is_split_into_words=True, truncation=True)
    words = row.word_ids()
    labels = [
        IGNORED if word in (None, previous) else tags.index(sentence[word][1])
        for previous, word in zip([None, *words], words)
    ]
    return {**row, "labels": labels}


def entities(tags: list[str]) -> set[tuple[str, int, int]]:
    """Each as its kind, its first word and the word after its last."""
    found, kind, start = set(), "", 0
    for index, tag in enumerate([*tags, "O"]):
        if tag != f"I-{kind}":
            found.add((kind, start, index))
            kind, start = tag[2:], index
    return {entity for entity in found if entity[0]}


def entity_f1(logits, rows: list[dict[str, list[int]]], tags: list[str]) -> float:
    right = total = 0
    for scores, row in zip(logits, rows):
        words = [(place, label) for place, label in enumerate(row["labels"]) if label != IGNORED]
        found = entities([tags[scores[place].argmax()] for place, _ in words])
        expected = entities([tags[label] for _, label in words])
        right, total = right + len(found & expected), total + len(found) + len(expected)
    return 200 * right / max(total, 1)


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs=2, help="to train on, and to score")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--save", default="runs/entities", help="a folder for the model")
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--emulate", action="store_true")
    given = parser.parse_args(arguments)

    sentences = [read_sentences(path) for path in given.files]
    tags = sorted({tag for part in sentences for sentence in part for _, tag in sentence})
    tokenizer = AutoTokenizer.from_pretrained(given.model, add_prefix_space=True)
    train, test = ([encode(each, tokenizer, tags) for each in part] for part in sentences)
    torch.manual_seed(0)
    names = dict(enumerate(tags))
    model = AutoModelForTokenClassification.from_pretrained(given.model, id2label=names)

    graph = ipu_lm.to_graph(model, train + test)  # Its rows are as long as the longest of these.
    device = {"backend": given.backend, "emulate": given.emulate}
    rate = {"learning_rate": given.learning_rate, "function": "linear", "warmup_proportion": 0.1}
    ipu_lm.train(graph, train, epochs=given.epochs, **rate, **device)
    model.save_pretrained(given.save)
    tokenizer.save_pretrained(given.save)
    f1 = entity_f1(ipu_lm.predict(graph, test, **device)["logits"], test, tags)
    print(f"Entity F1: {f1:.1f}")
    return f1


if __name__ == "__main__":
    main()
