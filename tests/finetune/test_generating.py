"""`ipu-lm generate` and TextGenerator against Transformers' own `generate`."""

import json
import sys

import pytest
import torch

import ipu_lm
from ipu_lm.cli import main
from tests.finetune.models import finetune, prompt_ids, save_model, write_lines
from tests.runs import flags

PROMPTS = ("Which colour is the sky?", "Hi")
IPU = {"emulate": True, "precision": "float32", "sequence_length": 24, "executable_cache_dir": None}


def their_reply(model, tokenizer, prompt, **options):
    ids = torch.tensor([prompt_ids(model, tokenizer, prompt)])
    written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, **options)
    reply = written[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :]
    return tokenizer.decode(reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def generate(**values):
    return main(["generate", *flags(**{"model": "base", "backend": "cpu", **values})])


@pytest.mark.parametrize(
    "family, backend",
    [
        ("llama", "cpu"),
        ("t5", "cpu"),
        ("llama", "popxl"),
        pytest.param("llama", "poptorch", marks=pytest.mark.slow),
        pytest.param("t5", "popxl", marks=pytest.mark.slow),
    ],
)
def test_greedy_replies_are_transformers(family, backend):
    model, tokenizer = save_model(family, **({"initializer_factor": 4.0} if family == "t5" else {}))
    model.generation_config.update(repetition_penalty=1.5, do_sample=True)
    model.generation_config.save_pretrained("base")
    generator = ipu_lm.TextGenerator("base", backend=backend, **({} if backend == "cpu" else IPU))
    expected = [their_reply(model, tokenizer, each, do_sample=False) for each in PROMPTS]
    assert [generator.generate(each, max_new_tokens=6) for each in PROMPTS] == expected
    assert all(expected) and len({*expected}) == 2


def test_sampling_follows_its_seed_and_pieces_add_up_to_the_reply():
    save_model("llama")
    generator, pieces = ipu_lm.TextGenerator("base", backend="cpu"), []
    options = {"temperature": 1.0, "max_new_tokens": 12}
    reply = generator.generate("Hi", seed=1, on_text=pieces.append, **options)
    assert "".join(pieces) == reply and len(pieces) > 3
    assert generator.generate([{"role": "user", "content": "Hi"}], seed=1, **options) == reply
    assert generator.generate("Hi", seed=2, **options) != reply


@pytest.mark.slow
def test_a_run_its_adapter_and_its_checkpoint_reply_alike(capsys, monkeypatch):
    base, tokenizer = save_model("llama")
    assert finetune(steps=5, do_eval=False) == 0
    expected = their_reply(type(base).from_pretrained("run/model"), tokenizer, "Hi")
    assert expected != their_reply(base, tokenizer, "Hi")
    for model in ("run", "run/adapter", "run/checkpoints"):
        capsys.readouterr()
        monkeypatch.setattr(sys.stdout, "isatty", lambda model=model: model == "run")
        assert generate(model=model, prompt="Hi", max_new_tokens=6) == 0
        assert capsys.readouterr().out == f"{expected}\n"
    assert generate(model="run/checkpoints", prompt="Hi", hf_revision="next") == 1
    assert "has no revision next" in capsys.readouterr().err


def test_a_file_gives_a_line_of_json_for_each_prompt(capsys):
    model, tokenizer = save_model("llama")
    turns = [{"role": "user", "content": PROMPTS[1]}, {"role": "assistant", "content": "Left out"}]
    write_lines("prompts.jsonl", [{"prompt": PROMPTS[0]}, {"messages": turns}])
    assert generate(input_file="prompts.jsonl", max_new_tokens=6) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines == [{"prompt": p, "reply": their_reply(model, tokenizer, p)} for p in PROMPTS]


@pytest.mark.parametrize(
    "values, cause",
    [
        ({}, "either --prompt or --input_file"),
        ({"prompt": " "}, "--prompt: it is empty"),
        ({"prompt": "Hi", "top_p": 0.5}, "needs a --temperature"),
        ({"prompt": "Hi " * 30}, "no room for a reply in a row of 32"),
    ],
)
def test_a_bad_request_gets_one_line(values, cause, capsys):
    save_model("llama")
    capsys.readouterr()
    assert generate(**values) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
