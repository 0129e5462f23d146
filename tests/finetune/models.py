"""Small models with the demo's tokenizer, and their losses in plain Transformers."""

import json
import shutil
from pathlib import Path

import torch
import transformers

from ipu_lm.cli import main
from ipu_lm.tasks.finetune import demo
from tests import families
from tests.runs import flags

PAIRS = [
    ("Hi", "The sky is blue."),
    ("Which colour is the grass?", "green"),
    ("Describe the rose.", "The rose is red. The coal is black."),
    ("Quick!", "snow"),
    ("What colour is the coal?", "The coal is black."),
]


def save_model(family, folder="base", template=True, dtype=torch.float32, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo.model_folder())
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = families.build(family, **ids, **settings).to(dtype)
    model.save_pretrained(folder)
    if not template:
        tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    # Transformers 5 would otherwise rebuild the tokenizer as some families have it.
    shutil.copy(demo.model_folder() / "tokenizer.json", folder)
    return model.float(), tokenizer


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def finetune(**changes):
    if not Path("pairs.jsonl").exists():
        write_lines("pairs.jsonl", ({"prompt": one, "completion": two} for one, two in PAIRS))
    values = {
        "config": "demo",
        "hf_model": "base",
        "train_file": "pairs.jsonl",
        "validation_file": "pairs.jsonl",
        "sequence_length": 32,
        "global_batch_size": len(PAIRS),
        "micro_batch_size": 1,
        "steps": 1,
        "sample_replies": 0,
        "backend": "cpu",
        "executable_cache_dir": None,
        "output_dir": "run",
        **changes,
    }
    return main(["finetune", *flags(**values)])


def prompt_ids(model, tokenizer, prompt):
    if not model.config.is_encoder_decoder:
        prompt = f"<|user|>{prompt}<|end|><|assistant|>"
    return tokenizer(prompt)["input_ids"]


def plain_loss(model, tokenizer):
    """The mean over the replies' tokens, with each of PAIRS given to the model alone."""
    total = count = 0
    for prompt, completion in PAIRS:
        ids, reply = prompt_ids(model, tokenizer, prompt), tokenizer(f"{completion}<|end|>")
        labels = reply = reply["input_ids"]
        if not model.config.is_encoder_decoder:
            ids, labels = ids + reply, [-100] * len(ids) + reply
        result = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels]))
        total, count = total + result.loss * len(reply), count + len(reply)
    return total / count
