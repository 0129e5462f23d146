"""Small stand-ins for the files, models and data sets that the manual names.

A folder comes before the hub, so each hub name is a folder here and the commands need no change.
"""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from tfrecord.writer import TFRecordWriter

from ipu_lm.cli import main
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.finetune import demo
from ipu_lm.tasks.pretrain.data import synthetic as texts
from ipu_lm.tasks.sentiment import synthetic as reviews
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.squad import synthetic as questions
from tests.data.pretrain.corpora import senta_line
from tests.finetune.models import save_model
from tests.runs import flags, squad, write_questions

# As deep as the real ones, so that a documented split fits.
LAYERS = {
    "google/bert_uncased_L-2_H-128_A-2": 2,
    "distilbert/distilbert-base-cased-distilled-squad": 6,
    "bert-base-uncased": 12,
    "google-bert/bert-base-uncased": 12,
    "google-bert/bert-large-uncased": 24,
}
SQUAD_RUN, SENTIMENT_RUN = "runs/my-run", "runs/my-classifier"
SDK_SCRIPT = """
import popxl, poptorch

def test_imports():
    print("emulated by", popxl.__name__, poptorch.__name__)
    assert popxl.Ir().main_graph is not None and poptorch.Options() is not None

test_imports()
"""


def make_stand_ins():
    """Fill the working folder."""
    for make in (_models, _chats, _questions, _reviews, _texts, _stored_examples, _runs):
        make()
    _write(SDK_SCRIPT, "train.py", "tests/test_script.py")
    np.savez("old.npz", ckpt={"weight": np.ones(2)})


def _models():
    from transformers import (
        BertConfig,
        BertForPreTraining,
        BertForQuestionAnswering,
        MPNetConfig,
        MPNetModel,
    )

    words = [*questions.vocabulary(), *texts.vocabulary(), *reviews.vocabulary()]
    tokenizer = tokenizer_from_vocabulary(words)
    torch.manual_seed(0)
    for name, layers in LAYERS.items():
        config = BertConfig(
            vocab_size=len(tokenizer),
            num_hidden_layers=layers,
            hidden_size=16,
            num_attention_heads=2,
            intermediate_size=16,
        )
        kind = BertForQuestionAnswering if "squad" in name else BertForPreTraining
        kind(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = MPNetConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (MPNetModel(config), tokenizer):
        part.save_pretrained("sentence-transformers/all-mpnet-base-v2")


def _chats():
    for name in (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
    ):
        shutil.copytree(demo.model_folder(), name)
    save_model("t5", "google-t5/t5-small", num_layers=1)
    chats = demo.generate_chats("train")[:8]
    _write(_json_lines({"messages": chat.messages} for chat in chats), "chats.jsonl")
    _write("mr,ref\n" + "sky,The sky is blue.\n" * 8, "e2e.csv")


def _questions():
    write_questions("questions.jsonl")
    _write(
        Path("questions.jsonl").read_text(),
        *("train.json", "dev.json", "train-v1.1-first44.json.gz", "xquad.en.json.gz"),
        *_splits("rajpurkar/squad", "train", "validation"),
        *_splits("rajpurkar/squad_v2", "train", "validation"),
    )


def _reviews():
    examples = reviews.generate_reviews("train", Labels(["negative", "positive"]))[:40]
    rows = "".join(f"{text},{label}\n" for text, label in examples)
    _write(f"text,label\n{rows}", "train.csv", "test.csv")
    _write("A fine film.\t1\nA dull film.\t0\nA good cast.\t1\n", "no-header.tsv")
    records = [review._asdict() for review in examples]
    _write(_json_lines(records), *_splits("stanfordnlp/imdb", "train", "test"))
    for number, (text, label) in enumerate(examples):
        name = f"{('neg', 'pos')[label]}/{number}.txt"
        _write(text, f"aclImdb/train/{name}", f"aclImdb/test/{name}")
    for name in "aclImdb", "aclImdb_v1":
        shutil.make_archive(name, "gztar", base_dir="aclImdb")
    random = np.random.default_rng(0)
    vectors = [" ".join([word, *map(str, random.random(50))]) for word in reviews.vocabulary()]
    _write("\n".join(vectors), "glove.6B.50d.txt", "glove.6B.50d.10k.txt.gz")
    _write("good\t1.9\nbad\t-2.5\n", "vader_lexicon.txt")


def _texts():
    documents = texts.generate_documents()[:40]
    names = ("wiki/wiki_00", "books/first.txt.gz", "wiki_00.gz", "wiki_07.gz")
    _write("\n\n".join(documents), *names)
    records = _json_lines({"text": text} for text in documents)
    _write(records, *_splits("Salesforce/wikitext", "train"))
    card = "---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_files: train.jsonl\n---\n"
    _write(card, "Salesforce/wikitext/README.md")


def _stored_examples():
    _write("\n".join(senta_line([[10 + n], [50 + n]], n % 2) for n in range(40)), "pairs.gz")
    _write("pairs.gz\t1.0\n", "pairs.lst")
    lists = {"train_filelist": "pairs.lst", "valid_filelist": "pairs.lst"}
    _write(json.dumps([{"task_name": "next", "num_labels": 2, "prob": 1, **lists}]), "tasks.json")
    record = {
        "input_ids": ([2, 4, 3, 9, 3], "int"),
        "input_mask": ([1, 1, 1, 1, 1], "int"),
        "segment_ids": ([0, 0, 0, 1, 1], "int"),
        "masked_lm_positions": ([1], "int"),
        "masked_lm_ids": ([17], "int"),
        "masked_lm_weights": ([1.0], "float"),
        "next_sentence_labels": ([1], "int"),
    }
    writer = TFRecordWriter("dev.tfrecord")
    writer.write(record)
    writer.close()


def _runs():
    assert squad(output_dir=SQUAD_RUN) == 0
    settings = flags(config="demo", steps=2, do_eval=False, output_dir=SENTIMENT_RUN)
    assert main(["sentiment", *settings]) == 0


def _splits(dataset, *splits):
    return [f"{dataset}/{split}.jsonl" for split in splits]


def _json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def _write(text, *names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
