"""CPU time and memory to read tables of each format, and then ten times the rows."""

from __future__ import annotations

import csv
import json
import logging
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any, Callable

import pyarrow
import pyarrow.parquet

from benchmarks.support.arguments import Parser
from ipu_lm.tasks.sentiment.labels import find_classes
from ipu_lm.tasks.sentiment.reviews import Columns, read_labelled
from ipu_lm.tasks.squad.questions import read_questions

FILES = [
    *(f"texts.{form}" for form in ("csv", "tsv", "json", "jsonl", "parquet", "txt")),
    *(f"questions.{form}" for form in ("csv", "jsonl", "parquet")),
]


def record(kind: str, number: int) -> dict[str, Any]:
    text = f'Ferry {number} leaves "at dawn", and carries forty sheep. ' * 4
    if kind == "texts":
        return {"text": text, "label": f"class{number % 3}"}
    offset = text.index("forty") + number % 2  # Every other one needs repair.
    return {"question": "How many?", "context": text, "answer": "forty", "answer_start": offset}


def write(path: Path, count: int) -> None:
    records = [record(path.stem, number) for number in range(count)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            separator = "," if path.suffix == ".csv" else "\t"
            writer = csv.DictWriter(file, list(records[0]), delimiter=separator)
            writer.writeheader()
            writer.writerows(records)
        elif path.suffix == ".txt":
            file.writelines(f"__label__{each['label']} {each['text']}\n" for each in records)
        else:
            values = [records] if path.suffix == ".json" else records
            file.writelines(json.dumps(value) + "\n" for value in values)


def read_texts(path: Path) -> list[Any]:
    table = read_labelled(path, Columns())
    return table.reviews(find_classes(table.labels, table.source))


def cost(read: Callable[[Path], Any], path: Path) -> tuple[float, int]:
    """The least CPU seconds of three readings, and Python's peak memory in a fourth."""
    seconds = []
    for _ in range(3):
        began = time.process_time()
        read(path)
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak


def main() -> int:
    parser = Parser(__doc__)
    parser.option("files", FILES, "which to try", quick=["texts.csv"], choices=FILES)
    parser.option("rows", 5000, "in the smaller file", quick=200)
    arguments = parser.parse()
    logging.disable(logging.WARNING)  # of the repairs
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.files:
            path, costs = Path(folder, name), []
            read = (
                read_texts if path.stem == "texts" else partial(read_questions, for_training=True)
            )
            for count in arguments.rows, 10 * arguments.rows:
                write(path, count)
                costs.append(cost(read, path))
            (few_seconds, few_bytes), (seconds, size) = costs
            print(
                f"{name}, {count:,} rows: {seconds:.2f} s and {size / 1e6:.1f} MB, which is "
                f"{seconds / few_seconds:.1f} and {size / few_bytes:.1f} times a tenth's",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
